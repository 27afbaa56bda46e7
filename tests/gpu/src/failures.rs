//! Bad pointers, failed copies and lost peers cost only their own requests.

use crate::double::{Counter, Double};
use crate::gpu::{Gpu, config, pattern};
use crate::side::{Side, contents, context, pointer, whole};
use crate::{Check, Needs};
use polyrail::raw::Buffer;
use polyrail::{Context, Error, ErrorKind, MemoryType, Permissions};

pub const CHECKS: &[Check] = &[
    ("failures.freed_pointer", Needs::Nothing, freed_pointer),
    ("failures.past_the_end", Needs::Double, past_the_end),
    ("failures.out_of_memory", Needs::Nothing, out_of_memory),
    ("failures.module_disabled", Needs::Nothing, module_disabled),
    ("failures.released", Needs::Nothing, released),
    ("failures.message_copy", Needs::Double, message_copy),
    ("failures.unknown_code", Needs::Double, unknown_code),
    ("failures.region_copy", Needs::Double, region_copy),
    ("failures.stopped", Needs::Nothing, stopped),
];

const LENGTH: usize = 4 << 20;
const DRIVERS_WORDS: &str = "an illegal memory access was encountered";
const PEERS_GPU: &str = "a copy failed on the peer's GPU";

#[track_caller]
fn says<T: std::fmt::Debug>(result: Result<T, Error>, words: &str) {
    let error = result.unwrap_err();
    assert!(error.to_string().contains(words), "{error}");
}

fn still_works(side: &mut Side) {
    let memory = side.memory(side.device(), &pattern(side.serves().into(), 200_000));
    side.transfer(whole(&memory)).unwrap();
    assert!(contents(&memory) == pattern(0, 200_000));
    side.meet();
}

fn freed_pointer(module: &str) {
    let mut side = Side::in_process(module, "shm", &[]);
    let (_keeps_context, memory) = (
        side.memory(side.device(), &[0]),
        side.memory(side.device(), &vec![0; LENGTH]),
    );
    let stated = [MemoryType::Unknown, side.device()];
    let buffers = stated.map(|stated| whole(&memory).of_type(stated));
    drop(memory);
    for buffer in buffers {
        says(side.transfer(buffer), "is not GPU memory, or was freed: ");
    }
    still_works(&mut side);
}

/// The driver refuses the copy that leaves the allocation.
fn past_the_end(module: &str) {
    let (mut side, gpu) = (
        Side::in_process(module, "shm", &[]),
        Gpu::start(module, &[]),
    );
    let block = gpu.allocate(if side.leads() { LENGTH } else { 2 * LENGTH });
    // SAFETY: the double checks each copy against its allocations.
    let outcome = side.transfer(unsafe { Buffer::new(block.address as _, 2 * LENGTH) });
    says(
        outcome,
        if side.leads() {
            "invalid argument"
        } else {
            PEERS_GPU
        },
    );
    still_works(&mut side);
}

fn out_of_memory(module: &str) {
    let context = context(module, "shm", &[]);
    let allocate = |gpu, length| {
        context.allocate_on(context.memory_types()[1], gpu, length, Permissions::NONE)
    };
    assert_eq!(
        allocate(None, 1 << 42).unwrap_err().kind(),
        ErrorKind::Exhausted
    );
    says(allocate(None, 1 << 42), "out of memory");
    says(allocate(Some(999), 1), "there is no GPU 999");
    allocate(None, 1).unwrap();
}

fn module_disabled(module: &str) {
    let (gpu, name) = (Gpu::start(module, &[]), &*module.to_owned().leak());
    let context = Context::with_config(config(module, &[("modules", "shm")])).unwrap();
    let (mut side, block) = (Side::new(context, None), gpu.allocate(100));
    // SAFETY: the block outlives the call.
    let buffer = unsafe { Buffer::new(block.address as _, 100) };
    let error = side
        .transfer(buffer.of_type(MemoryType::Device(name)))
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    says(
        Err::<(), _>(error.clone()),
        &format!("the module {module}, which is disabled"),
    );
    says(Err::<(), _>(error), "modules");
}

/// A key stops working at release, though the peer has the allocation mapped.
fn released(module: &str) {
    let mut side = Side::in_process(module, "shm", &[]);
    let [local, region] = [1, 2].map(|byte| side.memory(side.device(), &vec![byte; LENGTH]));
    let key = side.swap_keys(&region);
    let get = |side: &mut Side| {
        side.call(|it, to, cookie| it.get(to, whole(&local), key.address(), &key, cookie))
    };
    get(&mut side).unwrap();
    side.meet();
    drop(region);
    side.meet();
    says(get(&mut side), "released");
    let put = side.call(|it, to, cookie| it.put(to, whole(&local), key.address(), &key, cookie));
    says(put.and_then(|_| side.flush()), "released");
    side.meet();
}

fn message_copy(module: &str) {
    let (mut side, double) = (
        Side::in_process(module, "tcp", &[]),
        Double::of(module).unwrap(),
    );
    let (device, managed) = (side.device(), side.context.memory_types()[2]);
    // The memory, its length, whether the sender's copy fails, which one, and what the other side hears.
    let cases = [
        (device, 100, false, 1, None),
        (device, LENGTH, false, 1, Some(PEERS_GPU)),
        (managed, LENGTH, false, 3, None),
        (managed, LENGTH, true, 1, Some(PEERS_GPU)),
        (managed, LENGTH, true, 7, Some(PEERS_GPU)),
    ];
    for (memory_type, length, at_sender, nth, heard) in cases {
        let memory = side.memory(memory_type, &vec![0; length]);
        let fails_here = side.leads() == at_sender;
        double.fail_copy(if fails_here { nth } else { 0 });
        match (
            side.transfer(whole(&memory)),
            fails_here.then_some(DRIVERS_WORDS).or(heard),
        ) {
            (outcome, Some(words)) => says(outcome, words),
            (outcome, None) => _ = outcome.unwrap(),
        }
        still_works(&mut side);
    }
    // Nothing of a short message leaves, so the next one takes its receive.
    if side.leads() {
        let memory = side.memory(device, &[0; 100]);
        double.fail_copy(1);
        says(side.transfer(whole(&memory)), DRIVERS_WORDS);
    }
    still_works(&mut side);
}

/// Later drivers have results that no binding knows.
fn unknown_code(module: &str) {
    let (context, double) = (context(module, "shm", &[]), Double::of(module).unwrap());
    let memory = context.allocate_on(context.memory_types()[1], None, 8, Permissions::NONE);
    let memory = memory.unwrap();
    for code in [226, 721, 916, 12345] {
        double.fail_with(code);
        double.fail_copy(1);
        says(memory.write(0, &[1; 8]), "a copy failed: another error");
    }
    memory.write(0, &[1; 8]).unwrap();
}

fn region_copy(module: &str) {
    let (mut side, double) = (
        Side::in_process(module, "shm", &[]),
        Double::of(module).unwrap(),
    );
    for memory_type in side.context.memory_types() {
        let [local, region] =
            [memory_type, side.device()].map(|it| side.memory(it, &vec![0; LENGTH]));
        let key = side.swap_keys(&region);
        for length in [100, LENGTH] {
            double.fail_copy(side.serves().into());
            side.meet();
            if side.leads() {
                let source = pointer(&local, 0..length);
                let put =
                    side.call(|it, to, cookie| it.put(to, source, key.address(), &key, cookie));
                says(put.and(side.flush()), PEERS_GPU);
            }
            side.meet();
        }
        // A get between GPUs is the initiator's own copy.
        let is_own = memory_type != MemoryType::Host;
        double.fail_copy((side.leads() == is_own).into());
        side.meet();
        if side.leads() {
            let get =
                side.call(|it, to, cookie| it.get(to, whole(&local), key.address(), &key, cookie));
            says(get, if is_own { DRIVERS_WORDS } else { PEERS_GPU });
        }
        side.meet();
        // The copies behind the failed one must not take the next fault.
        while !side.engine.arm().unwrap() {
            side.progress();
        }
    }
    still_works(&mut side);
}

/// A worker that stops in mid-transfer ends its own requests and its peer's, and leaks nothing.
fn stopped(module: &str) {
    let changes = [(&*format!("{module}.ipc"), "false"), ("gpu.piece", "16k")];
    for sender_stops in [true, false] {
        Side::in_threads(module, "sim", &changes, |side, network| {
            let memory = side.memory(side.device(), &vec![0; LENGTH]);
            let cookie = match side.leads() {
                true => side.send(whole(&memory)),
                false => side.receive(whole(&memory)),
            };
            if side.leads() == sender_stops {
                while network.counters(0).message_bytes < 200_000 {
                    side.progress();
                }
                side.engine.stop();
            }
            let kind = side.wait(cookie).unwrap_err().kind();
            assert!(
                matches!(kind, ErrorKind::Closed | ErrorKind::PeerFailed),
                "{kind:?}"
            );
        });
    }
    if let Some(double) = Double::of(module) {
        assert_eq!(double.count(Counter::LiveObjects), 0, "something leaked");
    }
}
