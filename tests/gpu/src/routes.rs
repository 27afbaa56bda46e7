//! Which way the bytes go, by the counters of a double and of a simulated NIC.

use crate::application::{Application, Kind, call};
use crate::double::{Counter, Double};
use crate::gpu::{Gpu, pattern};
use crate::side::{Side, contents, context, whole};
use crate::{Check, Needs};
use polyrail::raw::Buffer;
use polyrail::{Memory, MemoryType, Permissions, Protocol, Worker};
use polyrail_loader::abi::MemoryKind;

pub const CHECKS: &[Check] = &[
    ("routes.host_only", Needs::Double, host_only),
    ("routes.warm_host_buffers", Needs::Double, warm_host_buffers),
    ("routes.pinned_later", Needs::Cuda, pinned_later),
    ("routes.gpu_to_gpu", Needs::Double, gpu_to_gpu),
    ("routes.report", Needs::Double, report),
    ("routes.other_gpus", Needs::Double, other_gpus),
    ("routes.pipeline", Needs::Double, pipeline),
    ("routes.nothing_pinned", Needs::Double, nothing_pinned),
    ("routes.nic", Needs::Double, nic),
    (
        "routes.application_memory",
        Needs::Nothing,
        application_memory,
    ),
];

const LENGTH: usize = 1 << 20;

/// The bytes that `work` copies in this process: to the host, from it, and between GPUs.
fn copied(double: &Double, work: impl FnOnce()) -> [usize; 3] {
    double.during(Counter::BYTES, work)
}

/// The sender's memory holds `bytes`, and the receiver's does not yet.
fn ends(side: &Side, memory_type: MemoryType, bytes: &[u8]) -> Memory {
    match side.leads() {
        true => side.memory(memory_type, bytes),
        false => side.memory(memory_type, &vec![0; bytes.len()]),
    }
}

/// `polyrail lanes` shows the copy between GPUs that a local peer makes.
fn report(module: &str) {
    let mut side = Side::in_process(module, "shm", &[]);
    let ranges = side.engine.gpu_lanes(side.endpoint, 0).unwrap().protocols;
    let protocols = Vec::from_iter(ranges.iter().map(|range| range.protocol));
    assert_eq!(protocols, [Protocol::Eager, Protocol::RendezvousGet]);
    side.meet();
}

/// A program that never uses the GPU gets no context, and one that says so costs no call.
fn host_only(module: &str) {
    let double = Double::of(module).unwrap();
    let mut side = Side::new(context(module, "shm", &[]), None);
    let [source, target] = [1, 0].map(|byte| side.memory(MemoryType::Host, &vec![byte; LENGTH]));
    let mut calls = |stated| {
        let before = double.count(Counter::Calls);
        let send = side.send(whole(&source).of_type(stated));
        let receive = side.receive(whole(&target).of_type(stated));
        side.wait(send).and(side.wait(receive)).unwrap();
        double.count(Counter::Calls) - before
    };
    assert_eq!(calls(MemoryType::Host), 0);
    assert!(calls(MemoryType::Unknown) > 0);
    assert_eq!(double.count(Counter::Contexts), 0);
}

/// No driver is asked about a host buffer in use, until its addresses might be a GPU's.
fn warm_host_buffers(module: &str) {
    static IN_IMAGE: [u8; 8] = [1; 8];
    let (double, gpu) = (Double::of(module).unwrap(), Gpu::start(module, &[]));
    let mut side = Side::new(context(module, "shm", &[]), None);
    let is_watched = side.context.registration_cache().is_ok();
    let (on_stack, on_heap, mapped) = ([2u8; 8], vec![3u8; 8], vec![4u8; 64 << 20]);
    let mut target = [0u8; 8];
    let mut calls = |source: *const u8, rounds| {
        let [calls] = double.during([Counter::Calls], || {
            for _ in 0..rounds {
                side.send_to_itself(target.as_mut_ptr() as usize, source as usize, 8);
            }
        });
        (calls, target[0])
    };
    for (byte, source) in (1..).zip([&IN_IMAGE[..], &on_stack, &on_heap]) {
        assert_eq!(calls(source.as_ptr(), 1), (0, byte));
    }
    calls(mapped.as_ptr(), 100);
    assert_eq!(calls(mapped.as_ptr(), 1000).0 == 0, is_watched);

    // The double's managed memory comes from the same kernel as the vector's did.
    let address = mapped.as_ptr();
    drop(mapped);
    let managed = gpu
        .memory
        .allocate(MemoryKind::MANAGED, 0, (64 << 20) + 4096)
        .unwrap();
    assert!((managed.address..managed.address + managed.length).contains(&address.addr()));
    assert!(calls(address, 1).0 > 0);
}

/// The program can still pin a host buffer that is watched, and copy with it.
fn pinned_later(module: &str) {
    let application = Application::start(module);
    let mut side = Side::new(
        context(module, "shm", &[("registration.watch", "always")]),
        None,
    );
    if let Err(why) = side.context.registration_cache() {
        eprintln!("      the buffer cannot be watched here: {why}");
    }
    // This is too long for the heap, which is never watched.
    let mut host = vec![0u8; 64 << 20];
    let (start, block) = (
        host.as_mut_ptr().addr(),
        application.allocate(Kind::Plain, LENGTH),
    );
    (0..100).for_each(|_| side.send_to_itself(block, start, 8));
    let pinned = call(
        application.library,
        "cuMemHostRegister_v2",
        &[start, LENGTH, 0],
    );
    assert_eq!(pinned, 0);
    application.write(block, &pattern(1, LENGTH));
    application.memcpy(start, block, LENGTH);
    application.write(block, &pattern(2, LENGTH));
    side.send_to_itself(block, start, LENGTH);
    assert!(application.read(block, LENGTH) == pattern(1, LENGTH));
    assert_eq!(
        call(application.library, "cuMemHostUnregister", &[start]),
        0
    );
}

/// Messages, puts and gets between two processes' GPU memory touch no host memory.
fn gpu_to_gpu(module: &str) {
    let (mut side, double) = (
        Side::in_process(module, "shm", &[]),
        Double::of(module).unwrap(),
    );
    let memory = side.memory(side.device(), &pattern(0, LENGTH));
    let key = side.swap_keys(&memory);
    let bytes = copied(&double, || {
        side.transfer(whole(&memory)).unwrap();
        if side.leads() {
            side.call(|it, to, cookie| it.put(to, whole(&memory), key.address(), &key, cookie))
                .unwrap();
            side.call(|it, to, cookie| it.get(to, whole(&memory), key.address(), &key, cookie))
                .unwrap();
        }
        side.meet();
    });
    // Whoever owns the destination makes the copy.
    assert_eq!(
        bytes,
        [0, 0, if side.leads() { LENGTH } else { 2 * LENGTH }]
    );
    assert_eq!(double.count(Counter::Imports), 1);
}

/// GPU 1 reaches GPU 0 but not GPU 2, whose bytes go through the host.
fn other_gpus(module: &str) {
    let (mut side, double) = (
        Side::in_process(module, "shm", &[]),
        Double::of(module).unwrap(),
    );
    for (sender, expected) in [(0, [0, 0, LENGTH]), (2, [0, LENGTH, 0])] {
        let (gpu, bytes) = (
            if side.leads() { sender } else { 1 },
            pattern(sender as usize, LENGTH),
        );
        let memory =
            (side.context).allocate_on(side.device(), Some(gpu), LENGTH, Permissions::NONE);
        let memory = memory.unwrap();
        if side.leads() {
            memory.write(0, &bytes).unwrap();
        }
        let found = copied(&double, || _ = side.transfer(whole(&memory)).unwrap());
        assert!(side.leads() || found == expected, "{found:?}");
        assert!(contents(&memory) == bytes);
    }
    side.meet();
}

/// The receiver's GPU has its first bytes long before the sender's gives its last, and a little
/// pinned memory serves the whole transfer.
fn pipeline(module: &str) {
    let (double, bytes) = (Double::of(module).unwrap(), pattern(0, 8 * LENGTH));
    let changes = [
        (&*format!("{module}.ipc"), "false"),
        ("gpu.piece", "64k"),
        ("gpu.pinned", "2M"),
        ("sim.max_payload", "16k"),
        ("sim.window", "8"),
    ];
    Side::in_threads(module, "sim", &changes, |side, _| {
        let memory = ends(side, side.device(), &bytes);
        let counters = [
            Counter::BytesToHost,
            Counter::BytesFromHost,
            Counter::PageableBytes,
        ];
        side.meet();
        let before = counters.map(|counter| double.count(counter));
        let since = |index: usize| (double.count(counters[index]) - before[index]) as usize;
        side.meet();
        if side.leads() {
            side.transfer(whole(&memory)).unwrap();
        } else {
            let receive = side.receive(whole(&memory));
            while !side.has_ended(receive) {
                side.progress();
                assert!(since(0) < since(1) + LENGTH, "the stages do not overlap");
            }
            assert_eq!([0, 1, 2].map(since), [bytes.len(), bytes.len(), 0]);
        }
        side.meet();
        assert!(contents(&memory) == bytes);
    });
}

fn nothing_pinned(module: &str) {
    let changes = [(&*format!("{module}.ipc"), "false"), ("gpu.pinned", "0")];
    let mut side = Side::in_process(module, "shm", &changes);
    let bytes = pattern(0, 3 * LENGTH);
    let memory = ends(&side, side.device(), &bytes);
    side.transfer(whole(&memory)).unwrap();
    assert!(contents(&memory) == bytes);
    side.meet();
}

/// A NIC moves GPU memory only if it takes it, is near enough, and the buffer is within the limit.
fn nic(module: &str) {
    let ipc = format!("{module}.ipc");
    let cases = [
        ("true", "any", "auto", true),
        ("true", "any", "1M", true),
        ("true", "any", "1023k", false),
        ("true", "any", "0", false),
        // The simulated NIC is on no bus, and an unknown distance is never near.
        ("true", "sys", "auto", false),
        ("false", "any", "auto", false),
    ];
    for (dmabuf, within, limit, is_direct) in cases {
        let changes = [
            (&*ipc, "false"),
            ("simrdma.max_payload", "16k"),
            ("simrdma.dmabuf", dmabuf),
            ("gpu.direct_within", within),
            ("gpu.direct_limit", limit),
        ];
        let network = Side::in_threads(module, "simrdma", &changes, |side, network| {
            let gpu = Gpu::start(module, &[]);
            // The second allocation has the first one's address, and must not get its registration.
            for round in 0..2 {
                let (block, before) = (gpu.allocate(LENGTH), network.counters(0).registrations);
                side.meet();
                for seed in [2 * round, 2 * round + 1] {
                    gpu.write(
                        block.address,
                        &pattern(seed + 9 * usize::from(side.serves()), LENGTH),
                    );
                    // SAFETY: the block outlives the transfer.
                    side.transfer(unsafe { Buffer::new(block.address as _, LENGTH) })
                        .unwrap();
                    assert!(gpu.read(block.address, LENGTH) == pattern(seed, LENGTH));
                }
                let made = network.counters(0).registrations - before;
                assert_eq!(made, if is_direct { 2 } else { 0 }, "one for each side");
                side.meet();
            }
        });
        let expected = if is_direct { 4 * LENGTH as u64 } else { 0 };
        assert_eq!(network.counters(0).one_sided_bytes, expected, "{changes:?}");
    }
}

/// Memory that Polyrail did not allocate, through the safe API.
fn application_memory(module: &str) {
    let (context, gpu) = (context(module, "shm", &[]), Gpu::start(module, &[]));
    let (block, bytes) = (gpu.allocate(2 * LENGTH), pattern(0, LENGTH));
    gpu.write(block.address, &bytes);
    let start = block.address as *mut u8;
    assert_eq!(context.memory_type(start), Ok(context.memory_types()[1]));
    assert_eq!(context.memory_type(bytes.as_ptr()), Ok(MemoryType::Host));
    // SAFETY: the block outlives the memory.
    let memory = unsafe { context.register_raw(start, 2 * LENGTH, Permissions::NONE) }.unwrap();
    let worker = Worker::new(&context).unwrap();
    let endpoint = worker.connect(worker.address()).unwrap();
    let receive = worker.receive(1, u64::MAX, memory.window(LENGTH, LENGTH).unwrap());
    let send = endpoint.send(1, memory.window(0, LENGTH).unwrap());
    receive.wait().and(send.wait()).unwrap();
    assert!(gpu.read(block.address + LENGTH, LENGTH) == bytes);

    for memory_type in context.memory_types() {
        let other = context.allocate_on(memory_type, None, 2 * LENGTH, Permissions::NONE);
        let other = other.unwrap();
        assert!(contents(&other) == vec![0; 2 * LENGTH]);
        context.copy(whole(&other), whole(&memory)).unwrap();
        assert!(contents(&other) == bytes.repeat(2));
    }
}
