//! What the interfaces of one test share, and the test's handle on it.

use crate::memory::Grants;
use polyrail_plugin_api::{Error, Result};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};

pub(crate) type Shared = Arc<Mutex<State>>;

static NETWORKS: Mutex<BTreeMap<String, Weak<Mutex<State>>>> = Mutex::new(BTreeMap::new());

/// A failed test must not take the others with it, so poison is ignored.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A number that nothing else in the process has.
pub(crate) fn unique() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub(crate) fn join(name: &str) -> Result<Shared> {
    static COMMON: LazyLock<Shared> = LazyLock::new(Shared::default);
    if name.is_empty() {
        return Ok(COMMON.clone());
    }
    let found = lock(&NETWORKS).get(name).and_then(Weak::upgrade);
    found.ok_or_else(|| Error::unavailable(format!("there is no network named {name}")))
}

/// What has happened on a network.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Connections started.
    pub connections: u64,
    /// Messages sent.
    pub messages: u64,
    /// The bytes of their payloads.
    pub message_bytes: u64,
    /// Puts done.
    pub puts: u64,
    /// Gets done.
    pub gets: u64,
    /// The bytes of both.
    pub one_sided_bytes: u64,
    /// Atomics done.
    pub atomics: u64,
    /// Registrations made.
    pub registrations: u64,
    /// Registrations ended.
    pub deregistrations: u64,
    /// Operations refused for their key, bounds, rights or length.
    pub violations: u64,
}

#[derive(Clone)]
pub(crate) struct Packet {
    pub header: Vec<u8>,
    pub payload: Vec<u8>,
}

/// A connection. Side 0 connected and side 1 accepts.
#[derive(Default)]
pub(crate) struct Wire {
    pub interfaces: [u64; 2],
    pub device: usize,
    /// The device that was dialled, which differs only on a switched network.
    pub far_device: usize,
    /// What each side has yet to receive.
    pub queues: [VecDeque<Packet>; 2],
    /// How many packets each side has taken from its queue, and how many have reached its machine,
    /// where a cut or a stall no longer touches them.
    pub taken: [u64; 2],
    pub arrived: [u64; 2],
    /// The messages that each side has given its interface.
    pub sent: [u64; 2],
    /// Why nothing more can be sent.
    pub ended: Option<&'static str>,
    pub released: [bool; 2],
}

impl Wire {
    fn cut(&mut self, reason: &'static str) {
        for side in 0..2 {
            self.queues[side].truncate(self.waiting_locally(side));
        }
        self.ended.get_or_insert(reason);
    }

    /// The packets that have reached a side's machine and are still to be taken.
    pub fn waiting_locally(&self, side: usize) -> usize {
        (self.arrived[side] - self.taken[side]) as usize
    }

    pub fn take(&mut self, side: usize) -> Option<Packet> {
        let packet = self.queues[side].pop_front()?;
        self.taken[side] += 1;
        self.arrived[side] = self.arrived[side].max(self.taken[side]);
        Some(packet)
    }
}

/// An open interface.
pub(crate) struct Port {
    pub device: usize,
    /// Wires to accept.
    pub backlog: Vec<u64>,
    pub killed: bool,
}

#[derive(Default)]
pub(crate) struct State {
    /// In the order that they were opened, closed ones included.
    pub opened: Vec<u64>,
    pub ports: BTreeMap<u64, Port>,
    pub wires: BTreeMap<u64, Wire>,
    pub grants: Grants,
    pub down: BTreeSet<usize>,
    pub stalled: BTreeSet<usize>,
    /// The answer to each question that may be asked.
    pub receipts: BTreeMap<[u64; 2], u64>,
    counters: BTreeMap<usize, Counters>,
}

impl State {
    pub fn count(&mut self, device: usize) -> &mut Counters {
        self.counters.entry(device).or_default()
    }

    /// Lets go of one side of a wire. What that side sent still arrives.
    pub fn release(&mut self, id: u64, side: usize) {
        let wire = self.wires.get_mut(&id).expect("a side still holds it");
        wire.ended.get_or_insert("the peer closed the connection");
        wire.queues[side].clear();
        wire.released[side] = true;
        if wire.released == [true; 2] {
            self.wires.remove(&id);
        }
    }

    fn cut(&mut self, reason: &'static str, chosen: impl Fn(&Wire) -> bool) {
        let wires = self.wires.values_mut().filter(|wire| chosen(wire));
        wires.for_each(|wire| wire.cut(reason));
    }
}

/// A network of its own for one test. Devices are named by their number.
pub struct Network {
    name: String,
    shared: Shared,
}

impl Default for Network {
    fn default() -> Self {
        Self::new()
    }
}

impl Network {
    /// Makes a network that no other test knows.
    pub fn new() -> Self {
        let (name, shared) = (format!("net{}", unique()), Shared::default());
        lock(&NETWORKS).insert(name.clone(), Arc::downgrade(&shared));
        Self { name, shared }
    }

    /// The value for the setting `sim.network` or `simrdma.network`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Breaks a device's connections, losing messages in flight even if their sends completed,
    /// unless their sender was told that they had been delivered.
    /// New connections fail until [`restore`](Self::restore).
    pub fn cut(&self, device: usize) {
        let mut state = lock(&self.shared);
        state.down.insert(device);
        state.cut("the link was cut", |wire| wire.device == device);
    }

    /// Stops deliveries and completions on a device, with no error, until [`restore`](Self::restore).
    pub fn stall(&self, device: usize) {
        lock(&self.shared).stalled.insert(device);
    }

    /// Ends a cut or a stall.
    pub fn restore(&self, device: usize) {
        let mut state = lock(&self.shared);
        state.down.remove(&device);
        state.stalled.remove(&device);
    }

    /// How many interfaces were ever opened. The next one has this index.
    pub fn interfaces(&self) -> usize {
        lock(&self.shared).opened.len()
    }

    /// Fails the interface that was opened `index`th: its progress gives an error, and its peers
    /// lose their connections.
    ///
    /// # Panics
    /// If there is no such open interface.
    pub fn kill(&self, index: usize) {
        let mut state = lock(&self.shared);
        let id = state.opened[index];
        state.ports.get_mut(&id).expect("it is closed").killed = true;
        state.cut("the peer died", |wire| wire.interfaces.contains(&id));
    }

    /// What has happened on one device.
    pub fn counters(&self, device: usize) -> Counters {
        let mut state = lock(&self.shared);
        let mut counters = state.count(device).clone();
        let grants = lock(&state.grants);
        let live = grants.values().filter(|grant| grant.device == device);
        counters.deregistrations = counters.registrations - live.count() as u64;
        counters
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        lock(&NETWORKS).remove(&self.name);
    }
}
