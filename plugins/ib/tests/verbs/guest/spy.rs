//! The controls of `spy.c`.

use std::ffi::{CStr, c_uint};

#[derive(Clone, Copy)]
pub enum Count {
    Posts,
    Sends,
    Inline,
    Signalled,
    ReceivePosts,
    Reads,
    Writes,
    Atomics,
    Datagrams,
    Lost,
    /// Those of users' memory.
    Registrations,
    Relaxed,
    Allocations,
    /// RC queue pairs that were made.
    Pairs,
    SignalledWrites,
}

fn function(name: &CStr) -> extern "C" fn(c_uint) -> u64 {
    // SAFETY: each of the spy's functions takes one unsigned number, and any result is a `u64`.
    let found: Option<_> =
        unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr())) };
    found.expect("the spy is preloaded")
}

/// A count since the process began.
pub fn total(count: Count) -> u64 {
    function(c"spy_count")(count as _)
}

/// How far each count rises while `work` runs.
pub fn during<const N: usize>(counts: [Count; N], work: impl FnOnce()) -> [u64; N] {
    rise(function(c"spy_count"), counts, work)
}

/// As [`during`], but only what the calling thread does.
pub fn own_during<const N: usize>(counts: [Count; N], work: impl FnOnce()) -> [u64; N] {
    rise(function(c"spy_count_own"), counts, work)
}

fn rise<const N: usize>(
    count: extern "C" fn(c_uint) -> u64,
    counts: [Count; N],
    work: impl FnOnce(),
) -> [u64; N] {
    let before = counts.map(|which| count(which as _));
    work();
    std::array::from_fn(|index| count(counts[index] as _) - before[index])
}

/// The most RC queue pairs that rxe0 has at once while `work` runs.
pub fn most_pairs(work: impl FnOnce()) -> u64 {
    let measure = function(c"spy_most_pairs");
    measure(0);
    work();
    measure(0)
}

/// Runs `work` while one datagram in twenty is lost.
pub fn with_loss(work: impl FnOnce()) {
    struct Mend;
    impl Drop for Mend {
        fn drop(&mut self) {
            function(c"spy_lose")(0);
        }
    }
    let _mend = Mend;
    function(c"spy_lose")(5);
    let [sent, lost] = during([Count::Datagrams, Count::Lost], work);
    assert!(
        lost.abs_diff(sent / 20) <= 2 && lost > 0,
        "lost {lost} of {sent}"
    );
}
