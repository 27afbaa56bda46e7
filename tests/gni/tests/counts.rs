//! The work that an operation takes, and what a failed transaction does, by the double's controls.

use super::*;
use polyrail::{Context, Done, Endpoint, ErrorKind, Failed, Memory, Permissions, RemoteKey};
use polyrail::{Request, Worker};
use std::cell::Cell;

/// As in `fabric.h`.
#[repr(C)]
struct Controls {
    sends: Cell<u64>,
    registrations: Cell<u64>,
    fma_bytes: Cell<u64>,
    bte_bytes: Cell<u64>,
    failures: Cell<u64>,
    glitches: Cell<u64>,
    overrun: Cell<u64>,
}

const LONG: usize = 1 << 20;

struct Rig {
    out: Endpoint,
    key: RemoteKey,
    memory: Memory,
    workers: [Worker; 2],
    controls: &'static Controls,
}

impl Rig {
    fn end<B: Send>(&self, mut request: Request<B>) -> Result<Done<B>, Failed<B>> {
        while !request.is_done() {
            self.workers.iter().for_each(|worker| _ = worker.progress());
        }
        request.wait()
    }

    fn deliver(&self, bytes: Vec<u8>, room: Vec<u8>) -> (Vec<u8>, Vec<u8>) {
        let receive = self.workers[1].receive(0, 0, room);
        let sent = self.end(self.out.send(0, bytes)).unwrap();
        (sent.buffer, self.end(receive).unwrap().buffer)
    }
}

/// Runs the calling test again as a process of the job, where it gets its rig.
fn in_a_job(test: impl FnOnce(&Rig)) {
    if std::env::var_os("POLYRAIL_TEST_GNI").is_none() {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args([
            "--ignored",
            "--exact",
            std::thread::current().name().unwrap(),
        ]);
        let report = Cray::new("aries").launch(again).succeeds_within(300);
        return assert!(report.contains("1 passed"), "{report}");
    }
    let context = Context::new().unwrap();
    let workers = [(); 2].map(|()| Worker::new(&context).unwrap());
    let memory = context
        .register(vec![0; LONG], Permissions::READ_WRITE)
        .unwrap();
    // SAFETY: the plugin keeps the double loaded, and only this thread calls it.
    let controls = unsafe {
        let double = libloading::Library::new("libugni.so.0").unwrap();
        &**double.get::<*const Controls>(b"ugni_controls").unwrap()
    };
    let rig = Rig {
        out: workers[0].connect(workers[1].address()).unwrap(),
        key: workers[0].remote_key(&memory.packed_key()).unwrap(),
        memory,
        workers,
        controls,
    };
    rig.deliver(vec![0; 8], vec![0; 8]);
    test(&rig);
}

/// Counts the allocations of this program and of the plugin, which has its own Rust allocator.
#[unsafe(no_mangle)]
extern "C" fn malloc(size: usize) -> *mut u8 {
    unsafe extern "C" {
        safe fn __libc_malloc(size: usize) -> *mut u8;
    }
    ALLOCATIONS.set(ALLOCATIONS.get() + 1);
    __libc_malloc(size)
}

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

#[test]
#[ignore = "needs the plugins built: cargo xtask test gni"]
fn a_warm_small_send_is_one_call_and_no_allocation() {
    in_a_job(|rig| {
        let mut buffers = (vec![1; 8], vec![0; 8]);
        assert!(ALLOCATIONS.get() > 0);
        // A run can also hold a grant of credit, or a queue's growth.
        let runs = [(); 6].map(|()| {
            let before = [rig.controls.sends.get(), ALLOCATIONS.get()];
            for _ in 0..100 {
                buffers = rig.deliver(
                    std::mem::take(&mut buffers.0),
                    std::mem::take(&mut buffers.1),
                );
            }
            [
                rig.controls.sends.get() - before[0],
                ALLOCATIONS.get() - before[1],
            ]
        });
        assert!(runs.contains(&[100, 0]), "{runs:?}");
    });
}

#[test]
#[ignore = "needs the plugins built: cargo xtask test gni"]
fn a_long_message_is_moved_by_the_engine_and_registered_once() {
    in_a_job(|rig| {
        let controls = rig.controls;
        let buffers = rig.deliver(vec![7; LONG + 1], vec![0; LONG + 1]);
        let counts = || {
            [
                &controls.bte_bytes,
                &controls.fma_bytes,
                &controls.registrations,
            ]
            .map(Cell::get)
        };
        let before = counts();
        let (sent, received) = rig.deliver(buffers.0, buffers.1);
        let [bte, fma, registrations] = [0, 1, 2].map(|index| counts()[index] - before[index]);
        assert!(sent == received);
        // The last byte is read as a word, and a quiet peer may be probed.
        assert!(bte == LONG as u64 && fma % 8 == 4, "{bte} and {fma}");
        let is_cached = rig.workers[0].context().registration_cache().is_ok();
        assert_eq!(registrations, if is_cached { 0 } else { 2 });
    });
}

#[test]
#[ignore = "needs the plugins built: cargo xtask test gni"]
fn a_passing_error_is_retried_and_a_lasting_one_fails_the_request_and_the_lane() {
    in_a_job(|rig| {
        rig.controls.glitches.set(3);
        rig.end(rig.out.put(&rig.key, 0, vec![9; LONG])).unwrap();
        assert_eq!(rig.controls.glitches.get(), 0);
        assert_eq!(rig.memory.load(LONG - 8), Ok(0x0909_0909_0909_0909));

        rig.controls.failures.set(1);
        let failed = rig
            .end(rig.out.get(&rig.key, 0, vec![0; LONG]))
            .unwrap_err();
        assert!(
            failed.to_string().contains("the target refused it"),
            "{failed}"
        );
        let error = rig.end(rig.out.send_sync(0, "")).unwrap_err().error;
        assert_eq!(error.kind(), ErrorKind::PeerFailed);
    });
}

#[test]
#[ignore = "needs the plugins built: cargo xtask test gni"]
fn lost_completions_fail_the_interface_and_keep_its_buffers() {
    in_a_job(|rig| {
        rig.controls.overrun.set(1);
        let failed = rig
            .end(rig.out.put(&rig.key, 0, vec![9; LONG]))
            .unwrap_err();
        assert!(failed.to_string().contains("overran"), "{failed}");
        assert!(failed.buffer.is_none());
    });
}

#[test]
#[ignore = "needs the plugins built: cargo xtask test gni"]
fn lost_arrival_events_lose_no_message() {
    in_a_job(|rig| {
        let [_, far] = &rig.workers;
        // Together they send more than the double's queue of events holds.
        let senders = [(); 8].map(|()| Worker::new(far.context()).unwrap());
        let endpoints = senders
            .each_ref()
            .map(|it| it.connect(far.address()).unwrap());
        for round in 0..2 {
            let sends = endpoints
                .iter()
                .flat_map(|it| [(); 12].map(|()| it.send(round, "")));
            let _sends = Vec::from_iter(sends);
            (0..200).for_each(|_| senders.iter().for_each(|it| _ = it.progress()));
            for _ in 0..8 * 12 {
                let mut receive = far.receive(round, u64::MAX, vec![0; 0]);
                while !receive.is_done() {
                    senders.iter().chain([far]).for_each(|it| _ = it.progress());
                }
                assert_eq!(receive.wait().unwrap().tag, round);
            }
        }
    });
}
