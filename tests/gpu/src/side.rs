//! One of two workers that run the same check, in two processes or two threads.

use crate::gpu::config;
use crate::partner::Partner;
use polyrail::raw::{Buffer, Completion, EndpointId, Engine, Event, MessageId, Outcome, Started};
use polyrail::{Address, Context, Error, Memory, MemoryType, Permissions, RemoteKey};
use polyrail_plugin_api::entry;
use polyrail_sim::Network;
use std::collections::{HashMap, VecDeque};
use std::ops::Range;

pub const ACTIVE_ID: u32 = 7;

/// A context with a GPU module and one transport.
pub fn context(module: &str, transport: &str, changes: &[(&str, &str)]) -> Context {
    let both = format!("{transport},{module}");
    let devices = if transport == "tcp" { "lo" } else { "all" };
    let base = [
        ("modules", &*both),
        ("modules.required", &*both),
        ("devices", devices),
    ];
    let linked = [
        ("sim", entry!(polyrail_sim::module)),
        ("simrdma", entry!(polyrail_sim::one_sided_module)),
    ];
    Context::with_modules(config(module, &[&base, changes].concat()), &linked).unwrap()
}

/// Some of a memory's bytes as a bare pointer, whose type is not stated.
pub fn pointer(memory: &Memory, range: Range<usize>) -> Buffer {
    assert!(range.end <= memory.len());
    // SAFETY: the checks keep each memory until they have waited for its operations.
    unsafe { Buffer::new(memory.as_ptr().wrapping_add(range.start), range.len()) }
}

/// Bytes that the application has allocated for itself.
pub fn at(address: usize, length: usize) -> Buffer {
    // SAFETY: the checks keep each allocation until they have waited for its operations.
    unsafe { Buffer::new(address as _, length) }
}

pub fn whole(memory: &Memory) -> Buffer {
    pointer(memory, 0..memory.len())
}

pub fn contents(memory: &Memory) -> Vec<u8> {
    let mut bytes = vec![0; memory.len()];
    memory.read(0, &mut bytes).unwrap();
    bytes
}

pub struct Side {
    pub engine: Engine,
    pub endpoint: EndpointId,
    pub context: Context,
    ended: HashMap<u64, Completion>,
    messages: VecDeque<MessageId>,
    last_cookie: u64,
    partner: Option<Partner>,
}

impl Side {
    /// Starts a second process, or in that one finds the first.
    pub fn in_process(module: &str, transport: &str, changes: &[(&str, &str)]) -> Self {
        Self::new(context(module, transport, changes), Some(Partner::meet()))
    }

    /// Runs `check` on two threads, joined by a simulated transport.
    pub fn in_threads(
        module: &str,
        transport: &str,
        changes: &[(&str, &str)],
        check: impl Fn(&mut Self, &Network) + Sync,
    ) -> Network {
        let (network, key) = (Network::new(), format!("{transport}.network"));
        let changes = [changes, &[(&*key, network.name())]].concat();
        std::thread::scope(|scope| {
            for partner in Partner::in_threads() {
                scope.spawn(|| {
                    let mut side = Self::new(context(module, transport, &changes), Some(partner));
                    check(&mut side, &network);
                    side.meet();
                });
            }
        });
        network
    }

    /// With no partner, the worker is both sides.
    pub fn new(context: Context, mut partner: Option<Partner>) -> Self {
        let mut engine = Engine::new(&context).unwrap();
        engine.accept_active(ACTIVE_ID, 1).unwrap();
        let address = match &mut partner {
            Some(partner) => Address::from_bytes(&partner.swap(engine.address().as_bytes())),
            None => Ok(engine.address().clone()),
        };
        Self {
            endpoint: engine.connect(&address.unwrap()).unwrap(),
            engine,
            context,
            ended: HashMap::new(),
            messages: VecDeque::new(),
            last_cookie: 0,
            partner,
        }
    }

    /// Whether it sends messages and starts one-sided operations.
    pub fn leads(&self) -> bool {
        self.partner.as_ref().is_none_or(Partner::is_first)
    }

    /// Whether it receives messages and is the target of one-sided operations.
    pub fn serves(&self) -> bool {
        self.partner.as_ref().is_none_or(|other| !other.is_first())
    }

    /// The module's device memory.
    pub fn device(&self) -> MemoryType {
        self.context.memory_types()[1]
    }

    /// Every pair of host, device and managed memory.
    pub fn pairs(&self) -> Vec<(MemoryType, MemoryType)> {
        let types = self.context.memory_types();
        assert_eq!(types.len(), 3);
        let with = |&from| types.iter().map(move |&to| (from, to));
        types.iter().flat_map(with).collect()
    }

    /// New memory that holds `bytes`.
    pub fn memory(&self, memory_type: MemoryType, bytes: &[u8]) -> Memory {
        let all = Permissions::READ_WRITE;
        let memory = (self.context).allocate_on(memory_type, None, bytes.len(), all);
        memory.inspect(|it| it.write(0, bytes).unwrap()).unwrap()
    }

    pub fn progress(&mut self) {
        if !self.engine.progress() {
            std::thread::yield_now();
        }
        self.take_events();
    }

    /// The same without yielding, for a worker whose peers are on this thread.
    pub fn poll(&mut self) {
        self.engine.progress();
        self.take_events();
    }

    /// Runs `work` on the leader, or on the other side, while its partner does nothing.
    pub fn in_turn(&mut self, leader: bool, work: impl FnOnce(&mut Self)) {
        self.partner.as_mut().unwrap().swap(&[]);
        if self.leads() == leader {
            work(self);
        }
        self.partner.as_mut().unwrap().swap(&[]);
    }

    fn take_events(&mut self) {
        while let Some(event) = self.engine.next_event() {
            match event {
                Event::Completed(end) => assert!(self.ended.insert(end.cookie, end).is_none()),
                Event::Message(message) => self.messages.push_back(message),
                _ => {}
            }
        }
    }

    /// Sends bytes to the other side and gives its own, progressing meanwhile.
    pub fn swap(&mut self, bytes: &[u8]) -> Vec<u8> {
        let Some(mut partner) = self.partner.take() else {
            return bytes.to_vec();
        };
        let theirs = partner.swap_while(bytes, || self.progress());
        self.partner = Some(partner);
        theirs
    }

    pub fn meet(&mut self) {
        self.swap(&[]);
    }

    /// The key to the other side's memory.
    pub fn swap_keys(&mut self, memory: &Memory) -> RemoteKey {
        let packed = self.swap(&memory.packed_key());
        self.engine.remote_key(&packed).unwrap()
    }

    /// Starts an operation, and gives its cookie.
    pub fn start(&mut self, call: impl FnOnce(&mut Engine, EndpointId, u64) -> Started) -> u64 {
        self.last_cookie += 1;
        if let Started::Ended(end) = call(&mut self.engine, self.endpoint, self.last_cookie) {
            self.ended.insert(end.cookie, end);
        }
        self.last_cookie
    }

    pub fn send(&mut self, buffer: Buffer) -> u64 {
        self.start(|engine, to, cookie| engine.send(to, 1, buffer, cookie))
    }

    pub fn receive(&mut self, buffer: Buffer) -> u64 {
        self.start(|engine, _, cookie| engine.receive(1, u64::MAX, buffer, cookie))
    }

    /// Sends a buffer or receives into it, whichever is this side's part.
    pub fn transfer(&mut self, buffer: Buffer) -> Result<Outcome, Error> {
        let cookie = match self.leads() {
            true => self.send(buffer),
            false => self.receive(buffer),
        };
        self.wait(cookie)
    }

    /// Moves bytes between two addresses as a message, on a side with no partner.
    pub fn send_to_itself(&mut self, to: usize, from: usize, length: usize) {
        let (receive, send) = (self.receive(at(to, length)), self.send(at(from, length)));
        self.wait(send).and(self.wait(receive)).unwrap();
    }

    pub fn has_ended(&self, cookie: u64) -> bool {
        self.ended.contains_key(&cookie)
    }

    pub fn wait(&mut self, cookie: u64) -> Result<Outcome, Error> {
        loop {
            match self.ended.remove(&cookie) {
                Some(end) => return end.error.map_or(Ok(end.outcome), Err),
                None => self.progress(),
            }
        }
    }

    /// Makes no progress call until these operations and the partner's have succeeded.
    pub fn sleep_through(&mut self, cookies: &[u64]) {
        while !cookies.iter().all(|&cookie| self.has_ended(cookie)) {
            std::thread::sleep(std::time::Duration::from_millis(20));
            self.take_events();
        }
        self.partner.as_mut().unwrap().swap(&[]);
        cookies.iter().for_each(|&it| _ = self.wait(it).unwrap());
    }

    /// Starts an operation and waits for it.
    pub fn call(
        &mut self,
        call: impl FnOnce(&mut Engine, EndpointId, u64) -> Started,
    ) -> Result<Outcome, Error> {
        let cookie = self.start(call);
        self.wait(cookie)
    }

    pub fn flush(&mut self) -> Result<Outcome, Error> {
        self.call(|engine, to, cookie| engine.flush(to, cookie))
    }

    pub fn next_message(&mut self) -> MessageId {
        loop {
            match self.messages.pop_front() {
                Some(message) => return message,
                None => self.progress(),
            }
        }
    }
}
