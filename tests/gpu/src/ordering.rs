//! Living beside the application's own use of its GPU.

use crate::application::{Application, Kind};
use crate::gpu::pattern;
use crate::side::{Side, at, context};
use crate::{Check, Needs};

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
];

fn transfer(side: &mut Side, to: usize, from: usize, length: usize) {
    let (receive, send) = (side.receive(at(to, length)), side.send(at(from, length)));
    side.wait(send).and(side.wait(receive)).unwrap();
}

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
        transfer(&mut side, found.as_mut_ptr() as usize, tail, TAIL);
        assert!(found == bytes, "a send overtook a copy in round {round}");

        let later = pattern(round + 9, TAIL);
        application.memcpy(other, buffer, length);
        transfer(&mut side, tail, later.as_ptr() as usize, TAIL);
        assert!(
            application.read(other_tail, TAIL) == bytes,
            "a receive overtook a copy"
        );
    }
}

/// Another thread makes its first transfers, with all the pinning and mapping that they need.
fn during_capture(module: &str, blocking: bool) {
    const LENGTH: usize = 1 << 20;
    let application = Application::start(module);
    let mut side = Side::in_process(module, "shm", &[]);
    let allocate = |kind| application.allocate(kind, LENGTH);
    let blocks = Vec::from_iter(application.kinds().into_iter().map(allocate));
    for &block in &blocks {
        application.write(block, &pattern(side.serves().into(), LENGTH));
    }
    application.capture(blocking, || {
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for length in [100, LENGTH] {
                    blocks
                        .iter()
                        .for_each(|&it| _ = side.transfer(at(it, length)).unwrap());
                }
                side.meet();
            });
        })
    });
    for block in blocks {
        assert!(application.read(block, LENGTH) == pattern(0, LENGTH));
    }
}
