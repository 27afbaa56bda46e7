//! Living beside the application's own use of its GPU.

use crate::application::{Application, Kind, call};
use crate::cuda::{self, Handle};
use crate::double::Counter;
use crate::gpu::pattern;
use crate::side::{Side, at, context};
use crate::{Check, Needs};
use std::time::Duration;

pub const CHECKS: &[Check] = &[
    ("ordering.memcpy_plain", Needs::Nothing, |module| {
        after_memcpy(module, 0)
    }),
    ("ordering.memcpy_virtual", Needs::Cuda, |module| {
        after_memcpy(module, 1)
    }),
    ("ordering.memcpy_pooled", Needs::Cuda, |module| {
        after_memcpy(module, 2)
    }),
    ("ordering.capture", Needs::Nothing, |module| {
        during_capture(module, false)
    }),
    ("ordering.blocking_capture", Needs::Nothing, |module| {
        during_capture(module, true)
    }),
    ("ordering.kernel_waits", Needs::Cuda, kernel_waits),
    ("ordering.freed_beside_kernel", Needs::Cuda, |module| {
        freed_beside_kernel(module, Kind::Virtual(Handle::File))
    }),
    ("ordering.no_wait", Needs::Cuda, no_wait),
];

const LENGTH: usize = 1 << 20;

/// A copy that has returned is over, even one made before Polyrail first saw the memory.
fn after_memcpy(module: &str, kind: usize) {
    const TAIL: usize = 4096;
    let application = Application::start(module);
    let mut side = Side::new(context(module, "shm", &[]), None);
    // A real GPU needs a long copy to be overtaken.
    let length = application.double.as_ref().map_or(512 << 20, |_| 4 << 20);
    let buffer = application.allocate(application.kinds()[kind], length);
    let other = application.allocate(Kind::Plain, length);
    let [tail, other_tail] = [buffer, other].map(|start| start + length - TAIL);
    for round in 0..4 {
        let (bytes, mut found) = (pattern(round, TAIL), vec![0; TAIL]);
        application.write(other_tail, &bytes);
        application.memcpy(buffer, other, length);
        side.send_to_itself(found.as_mut_ptr() as usize, tail, TAIL);
        assert!(found == bytes, "a send overtook a copy in round {round}");

        let later = pattern(round + 9, TAIL);
        application.memcpy(other, buffer, length);
        side.send_to_itself(tail, later.as_ptr() as usize, TAIL);
        assert!(
            application.read(other_tail, TAIL) == bytes,
            "a receive overtook a copy"
        );
    }
}

/// Has `beside` run the first transfers of each kind of memory, with all the pinning and mapping
/// that they need.
fn first_transfers(module: &str, beside: impl FnOnce(&Application, &mut (dyn FnMut() + Send))) {
    let application = Application::start(module);
    let mut side = Side::in_process(module, "shm", &[]);
    let allocate = |kind| application.allocate(kind, LENGTH);
    let blocks = Vec::from_iter(application.kinds().into_iter().map(allocate));
    for &block in &blocks {
        application.write(block, &pattern(side.serves().into(), LENGTH));
    }
    beside(&application, &mut || {
        for length in [100, LENGTH] {
            for &block in &blocks {
                side.transfer(at(block, length)).unwrap();
            }
        }
        side.meet();
    });
    for block in blocks {
        assert!(application.read(block, LENGTH) == pattern(0, LENGTH));
    }
    side.meet();
}

fn during_capture(module: &str, blocking: bool) {
    first_transfers(module, |application, transfers| {
        application.capture(blocking, || {
            std::thread::scope(|scope| drop(scope.spawn(transfers)))
        })
    });
}

fn kernel_waits(module: &str) {
    first_transfers(module, |application, transfers| {
        application.beside_kernel(transfers)
    });
}

/// A kernel runs until messages have come, each from memory that its sender then frees.
pub fn freed_beside_kernel(module: &str, kind: Kind) {
    let application = Application::start(module);
    let mut side = Side::in_process(module, "shm", &[]);
    if side.leads() {
        for round in 0..3 {
            let block = application.allocate(kind, LENGTH);
            application.write(block, &pattern(round, LENGTH));
            side.transfer(at(block, LENGTH)).unwrap();
            application.free(kind, block, LENGTH);
            // A real GPU's receiver gets the time to hear of that.
            let pause = application.double.as_ref().map_or(500, |_| 0);
            std::thread::sleep(Duration::from_millis(pause));
        }
    } else {
        let target = application.allocate(Kind::Plain, LENGTH);
        application.beside_kernel(|| {
            for round in 0..3 {
                side.transfer(at(target, LENGTH)).unwrap();
                assert!(application.read(target, LENGTH) == pattern(round, LENGTH));
            }
        });
    }
    if let Some(double) = &application.double {
        assert_eq!(double.count(Counter::Imports), 3 * u64::from(side.serves()));
    }
    side.meet();
}

/// The null stream is left alone if the setting says so, or if the context's copies never return early.
fn no_wait(module: &str) {
    const SYNC_MEMOPS: usize = 0x80;
    let application = Application::start(module);
    let block = application.allocate(Kind::Virtual(Handle::None), LENGTH);
    let sends_beside_work = |changes| {
        let mut side = Side::new(context(module, "shm", changes), None);
        let mut found = [0u8; 8];
        application.write(block, &pattern(1, 8));
        let mut send = || side.send_to_itself(found.as_mut_ptr() as usize, block, 8);
        match &application.double {
            Some(double) => assert_eq!(double.during([Counter::NullStreamWaits], send), [0]),
            None => {
                send();
                cuda::beside_kernel(std::ptr::null_mut(), send);
            }
        }
        assert_eq!(found, *pattern(1, 8));
    };
    if let Some(double) = &application.double {
        let mut side = Side::new(context(module, "shm", &[]), None);
        let send = || side.send_to_itself(block + 8, block, 8);
        assert_ne!(double.during([Counter::NullStreamWaits], send), [0]);
    }
    sends_beside_work(&[("cuda.await_null_stream", "false")]);
    assert_eq!(
        call(application.library, "cuCtxSetFlags", &[SYNC_MEMOPS]),
        0
    );
    sends_beside_work(&[]);
}
