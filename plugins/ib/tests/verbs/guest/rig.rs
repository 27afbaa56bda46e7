//! Workers of the real host, driven from one thread.

use super::until;
use polyrail::raw::{Buffer, Completion, EndpointId, Engine, Event, Outcome, Started};
use polyrail::{Address, Config, Context};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use std::collections::VecDeque;
use std::sync::LazyLock;

pub const MIB: usize = 1 << 20;
/// Lengths at and around each change of protocol.
pub const LENGTHS: [usize; 11] = [
    0,
    1,
    8,
    211,
    212,
    4005,
    8192,
    8193,
    100_000,
    MIB + 3,
    16 * MIB,
];
/// Settings under which no check of a quiet peer posts, wakes a worker or finds a fault.
pub const UNCHECKED: &[(&str, &str)] = &[("ib.keepalive", "600s"), ("ib.timeout", "600s")];

/// Bytes that differ for each seed, and repeat only at a prime distance.
pub fn pattern(seed: usize, length: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut block = vec![0; 65_537];
        fastrand::Rng::with_seed(1).fill(&mut block);
        block.repeat(260)
    });
    &BYTES[seed % 65_537..][..length]
}

/// A mapping of its own, as a program's large allocation is.
pub struct Pages {
    start: *mut u8,
    length: usize,
}

impl Pages {
    pub fn zeroed(length: usize) -> Self {
        Self::map(std::ptr::null_mut(), length, MapFlags::empty())
    }

    pub fn holding(bytes: &[u8]) -> Self {
        let mut pages = Self::zeroed(bytes.len());
        pages.bytes().copy_from_slice(bytes);
        pages
    }

    /// Replaces the pages by fresh ones, in one step lest another thread be given the address.
    pub fn remap(self) -> Self {
        let old = std::mem::ManuallyDrop::new(self);
        Self::map(old.start, old.length, MapFlags::FIXED)
    }

    fn map(at: *mut u8, length: usize, flags: MapFlags) -> Self {
        let (access, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            flags | MapFlags::PRIVATE,
        );
        // SAFETY: a new mapping, which replaces only pages that their owner has given up.
        let start = unsafe { mmap_anonymous(at.cast(), length.max(1), access, flags) };
        let start = start.unwrap().cast();
        Self { start, length }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is this value's.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.length) }
    }

    pub fn lend(&mut self) -> Buffer {
        // SAFETY: each test keeps its pages until their operations have ended.
        unsafe { Buffer::new(self.start, self.length) }
    }

    #[track_caller]
    pub fn assert_holds(&mut self, bytes: &[u8]) {
        assert!(self.bytes() == bytes, "{} bytes differ", bytes.len());
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: the mapping is this value's.
            unsafe { munmap(self.start.cast(), self.length.max(1)) }.unwrap();
        }
    }
}

pub fn lend(bytes: &'static [u8]) -> Buffer {
    // SAFETY: the bytes last for good, and are only read.
    unsafe { Buffer::new(bytes.as_ptr(), bytes.len()) }
}

/// A worker in a context of its own.
pub struct Side {
    pub engine: Engine,
    pub ended: VecDeque<Completion>,
    pub events: VecDeque<Event>,
}

impl Side {
    pub fn new(settings: &[(&str, &str)]) -> Self {
        let mut config = Config::load().unwrap();
        for (key, value) in settings {
            config.set(key, value).unwrap();
        }
        Self {
            engine: Engine::new(&Context::with_config(config).unwrap()).unwrap(),
            ended: VecDeque::new(),
            events: VecDeque::new(),
        }
    }

    /// Its address as another machine would use it.
    pub fn address(&self) -> Address {
        self.engine.address().network_only()
    }

    pub fn start(&mut self, operation: impl FnOnce(&mut Engine) -> Started) {
        if let Started::Ended(completion) = operation(&mut self.engine) {
            self.ended.push_back(completion);
        }
    }

    pub fn turn(&mut self) {
        self.engine.progress();
        while let Some(event) = self.engine.next_event() {
            match event {
                Event::Completed(completion) => self.ended.push_back(completion),
                other => self.events.push_back(other),
            }
        }
    }

    /// The next operation to end, while only this side runs.
    #[track_caller]
    pub fn next_end(&mut self) -> Completion {
        until("an operation to end", || {
            self.turn();
            !self.ended.is_empty()
        });
        self.ended.pop_front().unwrap()
    }
}

#[track_caller]
pub fn succeeded(completion: Completion) -> Outcome {
    assert!(completion.error.is_none(), "{completion:?}");
    completion.outcome
}

/// Two workers, with an endpoint from the near one to the far one.
pub struct Pair {
    pub near: Side,
    pub far: Side,
    pub to_far: EndpointId,
}

impl Pair {
    pub fn new(settings: &[(&str, &str)]) -> Self {
        Self::of(Side::new(settings), Side::new(settings))
    }

    /// One on each device, with only this transport.
    pub fn across(transport: &str, settings: &[(&str, &str)]) -> Self {
        let on = |device| [&[("transports", transport), ("devices", device)], settings].concat();
        Self::of(Side::new(&on("rxe0:1")), Side::new(&on("rxe1:1")))
    }

    pub fn of(near: Side, far: Side) -> Self {
        let address = far.address();
        Self::by(&address, near, far)
    }

    pub fn by(address: &Address, mut near: Side, far: Side) -> Self {
        let to_far = near.engine.connect(address).unwrap();
        let mut pair = Self { near, far, to_far };
        pair.deliver(lend(b""), Buffer::empty());
        pair
    }

    #[track_caller]
    pub fn run(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        until(what, || {
            self.near.turn();
            self.far.turn();
            done(self)
        });
    }

    /// Runs an operation of the near side's to its end.
    #[track_caller]
    pub fn complete(&mut self, start: impl FnOnce(&mut Engine, EndpointId) -> Started) -> Outcome {
        self.near.start(|engine| start(engine, self.to_far));
        self.run("an operation", |pair| !pair.near.ended.is_empty());
        succeeded(self.near.ended.pop_front().unwrap())
    }

    #[track_caller]
    pub fn far_outcome(&mut self) -> Outcome {
        self.run("the far side", |pair| !pair.far.ended.is_empty());
        succeeded(self.far.ended.pop_front().unwrap())
    }

    /// Sends a tagged message whose receive is waiting.
    #[track_caller]
    pub fn deliver(&mut self, source: Buffer, target: Buffer) {
        let length = source.len();
        self.far.start(|engine| engine.receive(7, !0, target, 0));
        self.complete(|engine, far| engine.send(far, 7, source, 0));
        assert_eq!(self.far_outcome().length, length);
    }

    /// Sends a message and checks every byte.
    #[track_caller]
    pub fn check(&mut self, length: usize) {
        let (bytes, mut target) = (pattern(length, length), Pages::zeroed(length));
        self.deliver(lend(bytes), target.lend());
        target.assert_holds(bytes);
    }

    /// The near side's lanes, each as `transport/device`.
    pub fn lanes(&self) -> Vec<String> {
        let lanes = self.near.engine.lanes(self.to_far).unwrap().lanes;
        Vec::from_iter(
            lanes
                .iter()
                .map(|it| format!("{}/{}", it.transport, it.device)),
        )
    }
}
