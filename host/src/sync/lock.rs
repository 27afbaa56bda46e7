//! A reentrant lock that is nearly free for a thread which has it to itself.

use super::barrier::{heavy, is_available, light};
use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::time::Duration;

/// How many turns in a row earn a thread the bias. Taking it away costs some microseconds.
const STREAK: u32 = 256;

/// A reentrant lock, for a worker that several threads may use.
///
/// The first thread to take it many times in a row becomes its favourite, and then takes it with no
/// atomic instruction until another thread comes.
pub struct Lock<T> {
    /// Set once.
    favourite: AtomicUsize,
    /// How often the favourite holds it by its bias. Only that thread writes this.
    depth: AtomicU32,
    is_biased: AtomicBool,
    /// For everybody else, with the last thread to take it and its turns in a row.
    mutex: ReentrantMutex<Cell<(usize, u32)>>,
    value: T,
}

// SAFETY: one thread at a time reaches the value.
unsafe impl<T: Send> Sync for Lock<T> {}

/// Holds a [`Lock`].
pub struct LockGuard<'a, T> {
    value: &'a T,
    _hold: Result<BiasGuard<'a>, ReentrantMutexGuard<'a, Cell<(usize, u32)>>>,
}

#[inline(always)]
fn this_thread() -> usize {
    let thread;
    // A call here would make every short path save its registers.
    #[cfg(target_arch = "x86_64")]
    // SAFETY: by the ABI, the word at `fs:0` is the address of the thread's own control block.
    unsafe {
        std::arch::asm!("mov {}, fs:0", out(reg) thread, options(pure, nomem, nostack, preserves_flags))
    };
    #[cfg(not(target_arch = "x86_64"))]
    // SAFETY: it has no conditions.
    unsafe {
        thread = libc::pthread_self() as usize
    };
    thread
}

/// Holds a [`Lock`] by its bias.
pub struct BiasGuard<'a> {
    depth: &'a AtomicU32,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl Drop for BiasGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.depth.store(self.depth.load(Relaxed) - 1, Release);
    }
}

impl<T> Lock<T> {
    /// An open lock around a value.
    pub fn new(value: T) -> Self {
        Self {
            favourite: AtomicUsize::new(0),
            depth: AtomicU32::new(0),
            is_biased: AtomicBool::new(false),
            mutex: ReentrantMutex::default(),
            value,
        }
    }

    /// Waits until no other thread holds it.
    #[inline(always)]
    pub fn lock(&self) -> LockGuard<'_, T> {
        let hold = self
            .lock_by_bias()
            .ok_or_else(|| self.lock_mutex(this_thread()));
        LockGuard {
            value: &self.value,
            _hold: hold,
        }
    }

    /// Takes it if this thread has the bias, which needs no wait and no call.
    #[inline(always)]
    pub fn lock_by_bias(&self) -> Option<BiasGuard<'_>> {
        (self.favourite.load(Relaxed) == this_thread()).then_some(())?;
        let depth = self.depth.load(Relaxed);
        self.depth.store(depth + 1, Relaxed);
        let guard = BiasGuard {
            depth: &self.depth,
            _stays_on_its_thread: PhantomData,
        };
        light();
        (self.is_biased.load(Acquire) || depth > 0).then_some(guard)
    }

    /// Whether this thread holds it.
    pub fn is_held(&self) -> bool {
        let is_favourite = self.favourite.load(Relaxed) == this_thread();
        (is_favourite && self.depth.load(Relaxed) > 0) || self.mutex.is_owned_by_current_thread()
    }

    #[inline(never)]
    fn lock_mutex(&self, thread: usize) -> ReentrantMutexGuard<'_, Cell<(usize, u32)>> {
        let is_nested = self.mutex.is_owned_by_current_thread();
        let guard = self.mutex.lock();
        let (last, streak) = guard.get();
        let streak = if last == thread {
            streak.saturating_add(1)
        } else {
            0
        };
        guard.set((thread, streak));
        let favourite = self.favourite.load(Relaxed);
        if favourite != thread && self.is_biased.load(Relaxed) {
            self.take_bias_away();
        } else if streak >= STREAK && !is_nested && [0, thread].contains(&favourite) {
            guard.set((thread, 0));
            if favourite == thread || is_available() {
                self.favourite.store(thread, Relaxed);
                self.is_biased.store(true, Release);
            }
        }
        guard
    }

    #[cold]
    fn take_bias_away(&self) {
        self.is_biased.store(false, Relaxed);
        // A sandbox can deny the fence later on. Any store is seen long before a sleep has ended.
        if !heavy() {
            std::thread::sleep(Duration::from_millis(10));
        }
        for turn in 0u32.. {
            match self.depth.load(Acquire) {
                0 => break,
                _ if turn < 200 => std::hint::spin_loop(),
                _ => std::thread::sleep(Duration::from_micros(20)),
            }
        }
    }
}

impl<T> Deref for LockGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_holder_holds_it_with_or_without_the_bias() {
        let lock = Lock::new(());
        for _ in 0..2 {
            let outer = lock.lock();
            drop(lock.lock());
            assert!(lock.is_held());
            std::thread::scope(|scope| _ = scope.spawn(|| assert!(!lock.is_held())));
            drop(outer);
            assert!(!lock.is_held());
            (0..2 * STREAK).for_each(|_| drop(lock.lock()));
        }
    }

    #[test]
    fn no_turn_is_lost_while_the_bias_comes_and_goes() {
        let lock = Lock::new(Cell::new(0u64));
        let add = || {
            let outer = lock.lock();
            let seen = outer.get();
            lock.lock().set(seen + 1);
        };
        (0..2 * STREAK).for_each(|_| add());
        assert_eq!(lock.is_biased.load(Relaxed), is_available());
        std::thread::scope(|scope| {
            let intruder = scope.spawn(|| {
                for _ in 0..200 {
                    add();
                    std::thread::sleep(Duration::from_micros(200));
                }
            });
            let own = std::iter::from_fn(|| (!intruder.is_finished()).then(add)).count() as u64;
            assert_eq!(lock.lock().get(), u64::from(2 * STREAK) + 200 + own);
        });
    }
}
