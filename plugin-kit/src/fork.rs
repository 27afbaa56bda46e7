//! What a forked child must not keep, or must leave alone.
//!
//! A child that held a copy of a socket would hide its parent's death from the peer, and one that
//! used the parent's epoll set would corrupt it. So in the child each number is pointed at an inert
//! file, where every use fails and closing is harmless.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

/// Every open number, with the descriptor itself if it has outlived its interface.
type Registry = BTreeMap<RawFd, Option<OwnedFd>>;
type Locked = MutexGuard<'static, Registry>;

static OPEN: Mutex<Registry> = Mutex::new(BTreeMap::new());

/// Carries the lock from the handler before a fork to those after it.
struct AcrossFork(UnsafeCell<Option<Locked>>);

// SAFETY: only the thread that holds `OPEN` touches the cell.
unsafe impl Sync for AcrossFork {}

static ACROSS_FORK: AcrossFork = AcrossFork(UnsafeCell::new(None));

/// The process in which a value was made.
///
/// A forked child has copies of its parent's values, but none of its threads, and it shares the
/// parent's device queues. It must drop such a value without joining, locking or closing anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    /// This process.
    pub fn current() -> Self {
        Self(std::process::id())
    }

    /// Whether the caller is a forked child of that process. It costs a system call.
    pub fn is_inherited(self) -> bool {
        self != Self::current()
    }
}

/// An open file that a forked child does not keep.
#[derive(Debug)]
pub struct Descriptor(ManuallyDrop<OwnedFd>);

impl Descriptor {
    /// Calls `open`, which must not block, while no thread can fork.
    pub fn new(open: impl FnOnce() -> rustix::io::Result<OwnedFd>) -> rustix::io::Result<Self> {
        static HANDLERS: Once = Once::new();
        // SAFETY: the handlers stay loaded, as a plugin is never unloaded.
        HANDLERS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        let mut numbers = lock();
        let descriptor = open()?;
        numbers.insert(descriptor.as_raw_fd(), None);
        Ok(Self(ManuallyDrop::new(descriptor)))
    }

    /// The descriptor's number.
    pub fn number(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// Shows `visit` every descriptor of this plugin, and of any that is linked with it.
    /// It must not open or close one.
    pub fn for_each(mut visit: impl FnMut(BorrowedFd)) {
        for &number in lock().keys() {
            // SAFETY: a number is open while it is in the registry, which is locked.
            visit(unsafe { BorrowedFd::borrow_raw(number) });
        }
    }

    /// Closes the [orphans](Self::orphan) that are `done`.
    pub fn close_orphans(done: impl Fn(BorrowedFd) -> bool) {
        lock().retain(|_, orphan| !orphan.as_ref().is_some_and(|it| done(it.as_fd())));
    }

    /// Leaves it open until [`close_orphans`](Self::close_orphans) closes it.
    pub fn orphan(self) {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is neither used again nor dropped.
        let descriptor = unsafe { ManuallyDrop::take(&mut this.0) };
        lock().insert(descriptor.as_raw_fd(), Some(descriptor));
    }
}

impl AsFd for Descriptor {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let mut numbers = lock();
        numbers.remove(&self.number());
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) }
    }
}

fn lock() -> Locked {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

unsafe extern "C" fn before_fork() {
    let numbers = lock();
    // SAFETY: this thread holds the lock.
    unsafe { *ACROSS_FORK.0.get() = Some(numbers) }
}

unsafe extern "C" fn in_parent() {
    // SAFETY: this thread has held the lock since `before_fork`.
    drop(unsafe { (*ACROSS_FORK.0.get()).take() });
}

unsafe extern "C" fn in_child() {
    // SAFETY: the child has one thread, and every number in the registry is ours.
    // The calls are all safe after a fork.
    unsafe {
        let Some(numbers) = (*ACROSS_FORK.0.get()).take() else {
            return;
        };
        let Some(&first) = numbers.keys().next() else {
            return;
        };
        // Closing one first leaves room for the stand-in, even at the descriptor limit.
        libc::close(first);
        let inert = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        for &number in numbers.keys().filter(|&&number| number != inert) {
            libc::dup3(inert, number, libc::O_CLOEXEC);
        }
        if inert != first {
            libc::close(inert);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::net::UnixStream;

    #[test]
    fn a_child_knows_that_it_is_one_and_its_copy_of_a_socket_is_inert() {
        let (near, _far) = UnixStream::pair().unwrap();
        let (near, maker) = (Descriptor::new(|| Ok(near.into())), Process::current());
        let near = near.unwrap();
        let is_socket = || rustix::net::getsockname(&near).is_ok();
        let mut status = -1;
        // SAFETY: the child makes only system calls.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(i32::from(is_socket() || !maker.is_inherited())),
                child => libc::waitpid(child, &mut status, 0),
            };
        }
        assert_eq!(status, 0);
        assert!(is_socket() && !maker.is_inherited());
    }
}
