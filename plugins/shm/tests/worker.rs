//! An interface with a host that records what it hears.

use polyrail_loader::abi::{
    Bytes, ConnectionId, Flow, ListenerId, Message, Placement, SendFlags, Token,
};
use polyrail_loader::driver::{
    Device, Handler, Interface, Plugin, Posted, Result, RunLength, Transport,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::time::{Duration, Instant};
use std::{mem::MaybeUninit, sync::Arc};

const TIME_LIMIT: Duration = Duration::from_secs(120);

/// Starts the transport with its defaults, but for `changes`.
pub fn start(changes: &[(&str, &str)]) -> Arc<Transport> {
    let entry = polyrail_plugin_api::entry!(polyrail_shm_transport::module);
    let plugin = Plugin::new(entry).unwrap();
    let mut config = polyrail_config::Config::defaults();
    for (name, value) in changes {
        config.set(&format!("shm.{name}"), value).unwrap();
    }
    let values = polyrail_loader::plugin_settings(&mut config, &plugin).unwrap();
    plugin.start(0, &values).unwrap()
}

#[track_caller]
pub fn wait_for(mut done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !done() {
        assert!(started.elapsed() < TIME_LIMIT, "timed out");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Bytes that differ with their place and the seed.
pub fn pattern(seed: usize, length: usize) -> Vec<u8> {
    (0..length)
        .map(|index| (index % 251 + seed * 7) as u8)
        .collect()
}

#[derive(Default)]
pub struct Heard {
    next_id: u32,
    pub accepted: Vec<ConnectionId>,
    /// The connection, header and payload of each.
    pub messages: Vec<(ConnectionId, Vec<u8>, Vec<u8>)>,
    pub lost: Vec<(ConnectionId, String)>,
    /// Answers each message with [`Flow::ENOUGH`].
    pub sated: bool,
}

impl Heard {
    fn new_id(&mut self) -> ConnectionId {
        self.next_id += 1;
        ConnectionId(self.next_id - 1)
    }
}

// SAFETY: it makes no placement.
unsafe impl Handler for Heard {
    fn accepted(&mut self, _: ListenerId) -> Option<ConnectionId> {
        let id = self.new_id();
        self.accepted.push(id);
        Some(id)
    }

    fn message(&mut self, connection: ConnectionId, header: &[u8], payload: &[u8]) -> Flow {
        assert!(self.lost.iter().all(|(lost, _)| *lost != connection));
        self.messages
            .push((connection, header.to_vec(), payload.to_vec()));
        if self.sated { Flow::ENOUGH } else { Flow::MORE }
    }

    fn place(&mut self, _: ConnectionId, _: &[u8], _: usize) -> Placement {
        unreachable!("shm delivers whole messages")
    }

    fn completed(&mut self, _: Token, _: Result<u64>) {
        unreachable!("shm keeps no token")
    }

    fn lost(&mut self, connection: ConnectionId, reason: String) {
        self.lost.push((connection, reason));
    }
}

pub struct Worker {
    interface: Option<Interface>,
    pub transport: Arc<Transport>,
    pub device: Device,
    pub address: Vec<u8>,
    pub heard: Heard,
}

impl Worker {
    pub fn new() -> Self {
        Self::with(&[])
    }

    pub fn with(changes: &[(&str, &str)]) -> Self {
        let transport = start(changes);
        let device = transport.devices().remove(0).unwrap();
        let interface = Interface::open(&transport, &device).unwrap();
        Self {
            address: interface.address().unwrap().to_vec(),
            interface: Some(interface),
            transport,
            device,
            heard: Heard::default(),
        }
    }

    pub fn interface(&mut self) -> &mut Interface {
        self.interface.as_mut().unwrap()
    }

    pub fn connect(&mut self, address: &[u8]) -> Result<ConnectionId> {
        let id = self.heard.new_id();
        self.interface().connect(id, address).map(|()| id)
    }

    /// Connects to a worker of this process. Gives the id here and the id there.
    pub fn join(&mut self, other: &mut Worker) -> (ConnectionId, ConnectionId) {
        let (id, before) = (
            self.connect(&other.address).unwrap(),
            other.heard.accepted.len(),
        );
        wait_for(|| {
            other.progress(true);
            self.progress(true);
            other.heard.accepted.len() > before
        });
        (id, other.heard.accepted[before])
    }

    /// Whether the message was taken.
    pub fn send(
        &mut self,
        connection: ConnectionId,
        header: &[u8],
        payload: &[u8],
    ) -> Result<bool> {
        let (first, second) = payload.split_at(payload.len() / 3);
        let parts = [Bytes::of(first), Bytes::of(second)];
        let message = Message {
            header: Bytes::of(header),
            parts: parts.as_ptr(),
            part_count: parts.len(),
            payload_length: payload.len(),
            token: Token(0),
            flags: SendFlags(0),
        };
        // SAFETY: the pointers outlive the call, and shm keeps none.
        let posted = unsafe { self.interface().send(connection, &message) }?;
        assert_ne!(posted, Posted::Pending);
        Ok(posted == Posted::Done)
    }

    /// Sends as the host does: by the table for short messages, and the usual way if that declines.
    pub fn send_short(&mut self, connection: ConnectionId, payload: &[u8]) -> Result<bool> {
        let calls = self.interface().short_calls().unwrap();
        // SAFETY: the interface is open, and the payload outlives the call.
        match unsafe { calls.send(connection, [0; 16], Bytes::of(payload)) } {
            true => Ok(true),
            false => self.send(connection, &[0; 16], payload),
        }
    }

    pub fn disconnect(&mut self, connection: ConnectionId) {
        let interface = self.interface.as_mut().unwrap();
        interface.disconnect(connection, &mut self.heard);
    }

    /// Sends until there is no room, and gives the count.
    pub fn fill(&mut self, connection: ConnectionId, payload: &[u8]) -> usize {
        (0..)
            .take_while(|_| self.send(connection, b"fill", payload).unwrap())
            .count()
    }

    pub fn progress(&mut self, housekeeping: bool) -> bool {
        let interface = self.interface.as_mut().unwrap();
        interface.progress(&mut self.heard, housekeeping).unwrap()
    }

    /// Takes a run of short messages, and says whether there was one.
    pub fn take(&mut self) -> bool {
        let (calls, mut run) = (
            self.interface().short_calls().unwrap(),
            MaybeUninit::uninit(),
        );
        // SAFETY: the interface is open, and gets no call while the messages are copied.
        let Ok(run) = (unsafe { calls.take(&mut run, RunLength::nearest(8)) }) else {
            return false;
        };
        for message in run.messages() {
            (self.heard).message(run.connection(), message.header(), message.payload());
        }
        true
    }

    pub fn is_readable_within(&mut self, limit: Duration) -> bool {
        let descriptor = self.interface().descriptor().unwrap();
        let limit = Timespec::try_from(limit).unwrap();
        poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&limit)) != Ok(0)
    }

    /// Makes progress, sleeping whenever it may, so that a lost wake-up is a failure.
    #[track_caller]
    pub fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let started = Instant::now();
        while !done(self) {
            assert!(started.elapsed() < TIME_LIMIT, "timed out");
            if self.interface().arm().unwrap() {
                assert!(
                    self.is_readable_within(TIME_LIMIT),
                    "nothing woke the worker"
                );
            }
            self.progress(true);
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.interface.take().unwrap().close(&mut self.heard);
    }
}
