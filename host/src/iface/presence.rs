//! What another thread may know of a worker without entering it.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

#[derive(Debug, Default)]
pub(crate) struct Presence {
    /// When its program last polled it, in nanoseconds since the epoch.
    polled: AtomicU64,
    /// Those of its open interfaces.
    descriptors: Mutex<Vec<RawFd>>,
}

impl Presence {
    pub(super) fn note(&self, at: Instant) {
        self.polled.store((at - *EPOCH).as_nanos() as u64, Relaxed);
    }

    pub fn absence(&self, now: Instant) -> Duration {
        (now - *EPOCH).saturating_sub(Duration::from_nanos(self.polled.load(Relaxed)))
    }

    fn descriptors(&self) -> MutexGuard<'_, Vec<RawFd>> {
        self.descriptors
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// Each must stay open until it is [forgotten](Self::forget).
    pub(super) unsafe fn set_descriptors<'a>(&self, all: impl Iterator<Item = BorrowedFd<'a>>) {
        *self.descriptors() = all.map(|it| it.as_raw_fd()).collect();
    }

    pub(super) fn forget(&self, descriptor: BorrowedFd) {
        self.descriptors()
            .retain(|&it| it != descriptor.as_raw_fd());
    }

    pub fn for_each_descriptor(&self, mut visit: impl FnMut(BorrowedFd)) {
        for &descriptor in self.descriptors().iter() {
            // SAFETY: it is open until it is forgotten, which waits for the lock.
            visit(unsafe { BorrowedFd::borrow_raw(descriptor) });
        }
    }

    /// The first time after that one at which a whole number of periods has passed since the epoch.
    pub fn next_multiple(after: Instant, period: Duration) -> Instant {
        after + until_multiple(after - *EPOCH, period)
    }
}

/// How long it is until a clock that shows this time next shows a whole number of periods.
pub(super) fn until_multiple(clock: Duration, period: Duration) -> Duration {
    period - Duration::from_nanos((clock.as_nanos() % period.as_nanos()) as u64)
}
