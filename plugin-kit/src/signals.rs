//! Keeping the program's signals away from a library's threads.

use std::mem::MaybeUninit;

/// Runs `call` with every signal blocked. A thread started within it inherits that, and so never
/// takes a signal that was meant for the program.
pub fn without_signals<R>(call: impl FnOnce() -> R) -> R {
    struct Restore(libc::sigset_t);

    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: the set is the one that this thread had.
            unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, std::ptr::null_mut()) };
        }
    }

    let (mut all, mut before) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
    // SAFETY: each set is filled before it is read.
    let _restore = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        Restore(before.assume_init())
    };
    call()
}

#[cfg(test)]
mod tests {
    fn blocks_termination() -> bool {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
        let mask = status.lines().find_map(|it| it.strip_prefix("SigBlk:"));
        u128::from_str_radix(mask.unwrap().trim(), 16).unwrap() >> (libc::SIGTERM - 1) & 1 == 1
    }

    #[test]
    fn the_new_thread_blocks_signals_and_its_parent_takes_them_again() {
        let thread = super::without_signals(|| std::thread::spawn(blocks_termination));
        assert!(thread.join().unwrap());
        assert!(!blocks_termination());
    }
}
