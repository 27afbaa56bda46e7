//! Asking the scheduler to run this thread soon after it wakes.
//!
//! The thread often shares a core with a program that computes, which would first use up its time
//! slice. From Linux 6.12, a thread that asks for a shorter slice goes first, with no larger share.

/// The shortest that the kernel grants, in nanoseconds.
const SLICE: u64 = 100_000;

/// Keeps the thread's policy and priority. An older kernel ignores it, and a sandbox may refuse.
pub(super) fn shorten() {
    const SIZE: usize = size_of::<libc::sched_attr>();
    // SAFETY: all zeros are a valid `sched_attr`, and each call gets one of the size that it is told.
    unsafe {
        let mut attributes = std::mem::zeroed::<libc::sched_attr>();
        let is_known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, SIZE, 0) == 0;
        if is_known && attributes.sched_policy == libc::SCHED_OTHER as u32 {
            attributes.sched_runtime = SLICE;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
