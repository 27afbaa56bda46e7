//! Every operation between every pair of memory types, with every byte checked.

use crate::double::Double;
use crate::gpu::pattern;
use crate::side::{ACTIVE_ID, Side, contents, context, pointer, whole};
use crate::{Check, Needs};
use polyrail::raw::Buffer;
use polyrail::{ActiveOptions, Atomic, AtomicOp, ErrorKind, Memory, MemoryType, Permissions};

#[rustfmt::skip]
pub const CHECKS: &[Check] = &[
    ("operations.shm", Needs::Nothing, |module| between_processes(module, "shm", "true")),
    ("operations.shm_staged", Needs::Nothing, |module| between_processes(module, "shm", "false")),
    ("operations.tcp", Needs::Nothing, |module| between_processes(module, "tcp", "true")),
    ("operations.tcp_staged", Needs::Nothing, |module| between_processes(module, "tcp", "false")),
    ("operations.self", Needs::Nothing, with_itself),
    ("operations.unruly_rails", Needs::Nothing, over_unruly_rails),
    ("operations.unattended_shm", Needs::Nothing, |module| unattended(module, "shm")),
    ("operations.unattended_tcp", Needs::Nothing, |module| unattended(module, "tcp")),
    ("operations.nic", Needs::Double, through_a_nic),
];

/// Bytes before and after each transfer, which must stay as they were.
const GUARD: usize = 3;

/// Each side of the thresholds, and several pieces. A real GPU is quick enough for many.
fn lengths(module: &str) -> Vec<usize> {
    let longest = Double::of(module).map_or(33 << 20, |_| 1 << 20);
    vec![0, 1, 8 << 10, (8 << 10) + 1, 70_001, longest + 77_777]
}

fn between_processes(module: &str, transport: &str, ipc: &str) {
    let key = format!("{module}.ipc");
    let piece = Double::of(module).map_or("auto", |_| "64k");
    let mut side = Side::in_process(module, transport, &[(&key, ipc), ("gpu.piece", piece)]);
    everything(&mut side, &lengths(module));
}

fn with_itself(module: &str) {
    let mut side = Side::new(context(module, "shm", &[]), None);
    everything(&mut side, &lengths(module));
}

/// A message, a put and a get each end while neither program makes a call.
fn unattended(module: &str, transport: &str) {
    let mut side = Side::in_process(module, transport, &[]);
    let (host, gpu) = (MemoryType::Host, side.device());
    for types in [[gpu, gpu], [gpu, host], [host, gpu]] {
        for length in [8, 1_500_000] {
            let memory = side.memory(types[usize::from(side.serves())], &vec![0; length]);
            let key = side.swap_keys(&memory);
            for (seed, way) in ["send", "put", "get"].into_iter().enumerate() {
                let (bytes, buffer, there) = (pattern(seed, length), whole(&memory), key.address());
                if side.leads() != (way == "get") {
                    memory.write(0, &bytes).unwrap();
                }
                side.meet();
                let cookies = match (way, side.leads()) {
                    ("send", true) => vec![side.send(buffer)],
                    ("send", false) => vec![side.receive(buffer)],
                    (_, false) => Vec::new(),
                    ("put", true) => vec![
                        side.start(|it, to, cookie| it.put(to, buffer, there, &key, cookie)),
                        side.start(|it, to, cookie| it.flush(to, cookie)),
                    ],
                    _ => vec![side.start(|it, to, cookie| it.get(to, buffer, there, &key, cookie))],
                };
                side.sleep_through(&cookies);
                assert!(contents(&memory) == bytes, "{way} of {length}, {types:?}");
                side.meet();
            }
        }
    }
}

/// Two rails that hold buffers, place payloads late and overtake each other.
fn over_unruly_rails(module: &str) {
    let changes = [
        (&*format!("{module}.ipc"), "false"),
        ("gpu.piece", "20k"),
        ("sim.chaos", "true"),
        ("sim.devices", "2"),
        ("sim.max_payload", "9k"),
    ];
    Side::in_threads(module, "sim", &changes, |side, _| {
        everything(side, &[1, 5000, 70_001, 300_001]);
    });
}

fn through_a_nic(module: &str) {
    let changes = [
        (&*format!("{module}.ipc"), "false"),
        ("gpu.direct_within", "any"),
        ("simrdma.dmabuf", "true"),
        ("simrdma.chaos", "true"),
        ("simrdma.devices", "2"),
        ("simrdma.max_payload", "9k"),
    ];
    let network = Side::in_threads(module, "simrdma", &changes, |side, _| {
        everything(side, &[1, 5000, 300_001]);
    });
    for counters in [0, 1].map(|device| network.counters(device)) {
        assert!(
            counters.puts > 0 && counters.gets > 0 && counters.violations == 0,
            "{counters:?}"
        );
        assert_eq!(counters.registrations, counters.deregistrations);
    }
}

fn everything(side: &mut Side, lengths: &[usize]) {
    for (seed, (from, to)) in side.pairs().into_iter().enumerate() {
        for &length in lengths {
            let mut case = Case::new(side, (from, to), pattern(seed + length, length));
            for way in [
                Way::Expected,
                Way::Unexpected,
                Way::Sync,
                Way::Active,
                Way::Stream,
            ] {
                case.message(side, way);
            }
            case.one_sided(side);
        }
        burst(side, from, to);
        truncated(side, from, to);
    }
    for memory_type in side.context.memory_types() {
        atomics(side, memory_type);
    }
    gathered(side, 100);
    gathered(side, 150_000);
    side.meet();
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Expected,
    Unexpected,
    Sync,
    Active,
    Stream,
}

struct Case {
    source: Memory,
    target: Memory,
    /// What the target holds before a transfer, and after.
    before: Vec<u8>,
    after: Vec<u8>,
}

impl Case {
    fn new(side: &Side, (from, to): (MemoryType, MemoryType), bytes: Vec<u8>) -> Self {
        let guarded = |guard| [&[guard; GUARD][..], &bytes, &[guard; GUARD]].concat();
        let before = vec![0xee; bytes.len() + 2 * GUARD];
        Self {
            source: side.memory(from, &guarded(0x11)),
            target: side.memory(to, &before),
            before,
            after: guarded(0xee),
        }
    }

    fn length(&self) -> usize {
        self.source.len() - 2 * GUARD
    }

    fn inside(&self, memory: &Memory) -> Buffer {
        pointer(memory, GUARD..GUARD + self.length())
    }

    fn check(&mut self, what: impl std::fmt::Debug) {
        let types = (self.source.memory_type(), self.target.memory_type());
        let is_right = contents(&self.target) == self.after;
        assert!(is_right, "{what:?} of {} bytes, {types:?}", self.length());
        self.target.write(0, &self.before).unwrap();
    }

    fn message(&mut self, side: &mut Side, way: Way) {
        let (source, target) = (self.inside(&self.source), self.inside(&self.target));
        let mut target = side.serves().then_some(target);
        let early = target.take_if(|_| way == Way::Expected);
        let early = early.map(|target| side.receive(target));
        side.meet();
        let send = side.leads().then(|| {
            side.start(|engine, to, cookie| match way {
                Way::Expected | Way::Unexpected => engine.send(to, 1, source, cookie),
                Way::Sync => engine.send_sync(to, 1, source, cookie),
                Way::Stream => engine.send_stream(to, source, cookie),
                Way::Active => {
                    let options = ActiveOptions::default();
                    engine.send_active(to, ACTIVE_ID, b"header", source, options, cookie)
                }
            })
        });
        let late = target.map(|target| match way {
            Way::Stream => {
                side.start(|it, to, cookie| it.receive_stream(to, target, true, 1, cookie))
            }
            Way::Active => {
                let message = side.next_message();
                assert_eq!(side.engine.held(message).unwrap().header, b"header");
                side.start(|engine, _, cookie| engine.fetch(message, target, cookie))
            }
            _ => {
                while side.engine.probe(1, u64::MAX, false).is_none() {
                    side.progress();
                }
                side.receive(target)
            }
        });
        if let Some(receive) = early.or(late) {
            assert_eq!(side.wait(receive).unwrap().length, self.length());
            self.check(way);
        }
        if let Some(send) = send {
            side.wait(send).unwrap();
        }
    }

    fn one_sided(&mut self, side: &mut Side) {
        let (key, source) = (side.swap_keys(&self.target), self.inside(&self.source));
        if side.leads() {
            let address = key.address() + GUARD as u64;
            let put = side.call(|it, to, cookie| it.put(to, source, address, &key, cookie));
            put.and_then(|_| side.flush()).unwrap();
        }
        side.meet();
        if side.serves() {
            self.check("put");
        }
        let (key, target) = (side.swap_keys(&self.source), self.inside(&self.target));
        if side.leads() {
            let address = key.address() + GUARD as u64;
            side.call(|it, to, cookie| it.get(to, target, address, &key, cookie))
                .unwrap();
            self.check("get");
        }
        side.meet();
    }
}

/// Many messages at once keep their order, whichever way each goes.
fn burst(side: &mut Side, from: MemoryType, to: MemoryType) {
    let mut end = 0;
    let ranges = Vec::from_iter((0..40).map(|index| {
        let start = end;
        end += [7, 3000, 20_000, 1, 110_000][index % 5];
        start..end
    }));
    let bytes = pattern(end, end);
    let (source, target) = (side.memory(from, &bytes), side.memory(to, &vec![0; end]));
    let mut cookies = Vec::new();
    for range in ranges {
        cookies.extend(
            side.leads()
                .then(|| side.send(pointer(&source, range.clone()))),
        );
        cookies.extend(side.serves().then(|| side.receive(pointer(&target, range))));
    }
    for cookie in cookies {
        side.wait(cookie).unwrap();
    }
    assert!(
        !side.serves() || contents(&target) == bytes,
        "{from:?} to {to:?}"
    );
}

fn truncated(side: &mut Side, from: MemoryType, to: MemoryType) {
    for (length, room) in [(100, 10), (60_000, 40_000), (200_000, 150_000)] {
        let mut bytes = pattern(room, length);
        let (source, target) = (side.memory(from, &bytes), side.memory(to, &vec![0; length]));
        let receive = side
            .serves()
            .then(|| side.receive(pointer(&target, 0..room)));
        side.meet();
        if side.leads() {
            let send = side.send(whole(&source));
            side.wait(send).unwrap();
        }
        if let Some(receive) = receive {
            assert_eq!(side.wait(receive).unwrap_err().kind(), ErrorKind::Truncated);
            bytes[room..].fill(0);
            assert!(contents(&target) == bytes, "{from:?} to {to:?}");
        }
    }
}

/// Both sides add to both words, so each owner's own atomics meet its peer's.
fn atomics(side: &mut Side, memory_type: MemoryType) {
    let memory = side.memory(memory_type, &[0; 16]);
    let key = side.swap_keys(&memory);
    let mut apply = |offset, atomic, fetch| {
        let address = key.address() + offset;
        let applied =
            side.call(|it, to, cookie| it.atomic(to, atomic, fetch, address, &key, cookie));
        applied.unwrap().value
    };
    for round in 0..10 {
        apply(0, Atomic::u64(AtomicOp::Add, 1 << 32), round % 2 == 0);
        memory.atomic(0, Atomic::u64(AtomicOp::Add, 1)).unwrap();
    }
    assert_eq!(apply(8, Atomic::u32(AtomicOp::Swap, 5), true), 0);
    assert_eq!(apply(8, Atomic::u32(AtomicOp::CompareSwap(4), 6), true), 5);
    assert_eq!(apply(8, Atomic::u32(AtomicOp::CompareSwap(5), 7), true), 5);
    side.flush().unwrap();
    side.meet();
    assert_eq!(memory.load(0), Ok(10 << 32 | 10));
    assert_eq!(
        contents(&memory)[8..],
        [7u32, 0].map(u32::to_ne_bytes).concat()
    );
}

/// Lists whose pieces are of every type, and are cut at other places on each side.
fn gathered(side: &mut Side, unit: usize) {
    let (bytes, types) = (pattern(unit, 6 * unit), side.context.memory_types());
    let list = |units: [usize; 3], mut bytes: &[u8]| {
        let pieces = Vec::from_iter(types.iter().zip(units).map(|(&memory_type, units)| {
            side.memory(memory_type, bytes.split_off(..units * unit).unwrap())
        }));
        let spans = pieces.iter().map(|it| (it.as_ptr().cast_const(), it.len()));
        // SAFETY: the pieces are kept until the operations have ended.
        (unsafe { Buffer::gather(spans) }, pieces)
    };
    let (source, _sources) = list([1, 2, 3], &bytes);
    let (target, targets) = list([2, 3, 1], &vec![0; 6 * unit]);
    let send = side.leads().then(|| side.send(source));
    if side.serves() {
        let receive = side.receive(target);
        side.wait(receive).unwrap();
        let found = targets.iter().flat_map(contents);
        assert_eq!(found.zip(&bytes).position(|(a, b)| a != *b), None, "{unit}");
    }
    if let Some(send) = send {
        side.wait(send).unwrap();
    }

    // Host memory that peers cannot map takes another way than what was allocated.
    let private = side
        .context
        .register(vec![0; 6 * unit], Permissions::READ_WRITE);
    let (private, on_gpu) = (private.unwrap(), side.memory(side.device(), &bytes));
    let key = side.swap_keys(&private);
    let put = side.call(|it, to, cookie| it.put(to, whole(&on_gpu), key.address(), &key, cookie));
    put.and_then(|_| side.flush()).unwrap();
    on_gpu.write(0, &vec![0; 6 * unit]).unwrap();
    side.call(|it, to, cookie| it.get(to, whole(&on_gpu), key.address(), &key, cookie))
        .unwrap();
    side.meet();
    assert!(contents(&private) == bytes && contents(&on_gpu) == bytes);
}
