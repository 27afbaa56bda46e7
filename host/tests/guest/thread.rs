//! The background thread comes and goes without a trace, and a worker can do without it.

use crate::{alone, context};
use polyrail::Worker;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

/// The kernel lists a thread for a moment after it has been joined.
fn await_threads(count: usize) {
    let start = Instant::now();
    while threads() != count {
        assert!(
            start.elapsed() < Duration::from_secs(60),
            "{} threads, not {count}",
            threads()
        );
        std::thread::yield_now();
    }
}

/// Sends a message that must be matched. Unless `far` is polled, only its thread can do that.
fn exchange([near, far]: &[Worker; 2], is_far_polled: bool) {
    let receive = far.receive(1, u64::MAX, vec![0; 1 << 20]);
    let endpoint = near.connect(far.address()).unwrap();
    let mut send = endpoint.send_sync(1, vec![7; 1 << 20]);
    while !send.is_done() {
        near.progress();
        _ = is_far_polled && far.progress();
    }
    send.wait().unwrap();
    assert!(receive.wait().unwrap().buffer == vec![7; 1 << 20]);
}

fn workers(settings: &[(&str, &str)]) -> [Worker; 2] {
    [(); 2].map(|()| Worker::new(&context(settings)).unwrap())
}

#[test]
fn one_thread_starts_with_the_first_worker_and_ends_with_the_last_context() {
    alone(|| {
        let before = threads();
        let unused = context(&[]);
        exchange(&workers(&[("progress.background", "false")]), true);
        assert_eq!(threads(), before);
        for _ in 0..2 {
            let pair = workers(&[]);
            exchange(&pair, false);
            assert_eq!(threads(), before + 1);
            drop(pair);
            await_threads(before);
        }
        drop(unused);
    });
}

#[test]
fn a_forked_child_starts_a_thread_of_its_own_and_leaves_the_parents_alone() {
    alone(|| {
        let pair = workers(&[]);
        for _ in 0..5 {
            exchange(&pair, false);
            // SAFETY: the child uses only the library and the allocator, and ends without returning.
            let child = unsafe { libc::fork() };
            if child == 0 {
                let worked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                    assert_eq!(threads(), 1);
                    drop(pair);
                    exchange(&workers(&[]), false);
                }));
                // SAFETY: it only ends the process.
                unsafe { libc::_exit(worked.is_err().into()) };
            }
            let mut status = -1;
            // SAFETY: the status outlives the call.
            unsafe { libc::waitpid(child, &mut status, 0) };
            assert_eq!(status, 0);
        }
        exchange(&pair, false);
    });
}

#[test]
fn every_thread_of_the_librarys_blocks_signals() {
    alone(|| {
        let worker = Worker::shared(&context(&[])).unwrap();
        let mut receive = worker.receive(1, u64::MAX, vec![0; 0]);
        let mut blocked = BTreeMap::new();
        // A thread names itself once it runs.
        while !["move", "wake"]
            .iter()
            .all(|&name| blocked.contains_key(name))
        {
            assert!(!receive.wait_at_most(Duration::from_millis(20)));
            for task in std::fs::read_dir("/proc/self/task").unwrap() {
                let status = std::fs::read_to_string(task.unwrap().path().join("status")).unwrap();
                let field = |key| status.lines().find_map(|line| line.strip_prefix(key));
                let mask = u64::from_str_radix(field("SigBlk:\t").unwrap(), 16).unwrap();
                blocked.extend(field("Name:\tpolyrail-").map(|name| (name.to_owned(), mask)));
            }
        }
        for signal in [libc::SIGINT, libc::SIGUSR1, libc::SIGALRM, libc::SIGRTMAX()] {
            assert!(
                blocked.values().all(|mask| mask >> (signal - 1) & 1 == 1),
                "{blocked:x?}"
            );
        }
    });
}

/// Has these system calls fail with `EPERM` in this thread from now on.
fn deny(calls: &[libc::c_long]) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, jf, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut filter = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    for &call in calls {
        filter.push(step(BPF_JMP | BPF_JEQ | BPF_K, 1, call as u32));
        filter.push(step(
            BPF_RET,
            0,
            libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
        ));
    }
    filter.push(step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    // SAFETY: the program outlives the call that copies it.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program),
            0
        );
    }
}

fn polling_works_without(calls: &[libc::c_long]) {
    alone(|| {
        let before = threads();
        deny(calls);
        let pair = workers(&[]);
        exchange(&pair, true);
        assert_eq!(threads(), before);

        let shared = Worker::shared(&context(&[])).unwrap();
        let mut receive = shared.receive(1, u64::MAX, vec![0; 4]);
        assert!(!receive.wait_at_most(Duration::from_millis(20)));
        let endpoint = shared.connect(shared.address()).unwrap();
        endpoint.send_sync(1, "late").wait().unwrap();
        assert_eq!(receive.wait().unwrap().buffer, b"late");
    });
}

#[test]
fn polling_works_where_membarrier_is_denied() {
    polling_works_without(&[libc::SYS_membarrier]);
}

#[test]
fn polling_works_where_new_threads_are_denied() {
    polling_works_without(&[libc::SYS_clone, libc::SYS_clone3]);
}
