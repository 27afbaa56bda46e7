//! When a worker's program last polled it, for another thread to read.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Nanoseconds since the epoch.
#[derive(Default)]
pub(crate) struct Presence(AtomicU64);

impl Presence {
    pub(super) fn note(&self, at: Instant) {
        self.0.store((at - *EPOCH).as_nanos() as u64, Relaxed);
    }

    pub fn absence(&self, now: Instant) -> Duration {
        (now - *EPOCH).saturating_sub(Duration::from_nanos(self.0.load(Relaxed)))
    }

    /// The next time at which a whole number of periods has passed since the epoch.
    pub fn next_multiple(period: Duration) -> Instant {
        let period = period.as_nanos() as u64;
        *EPOCH + Duration::from_nanos((EPOCH.elapsed().as_nanos() as u64 / period + 1) * period)
    }
}
