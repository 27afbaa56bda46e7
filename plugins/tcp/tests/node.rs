//! A minimal host: one interface and a record of what it reported.

use polyrail_config::Config;
use polyrail_loader::abi::{
    Bytes, ConnectionId, Flow, ListenerId, Message, Placement, SendFlags, Token,
};
use polyrail_loader::driver::{Handler, Interface, Plugin, Posted, Result, Transport};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

/// The id of the connection that a test opens. Accepted ones count from 1.
pub const OUT: ConnectionId = ConnectionId(0);
pub const IN: ConnectionId = ConnectionId(1);
pub const MIB: usize = 1 << 20;
pub const FILLER: usize = 50_000;
pub const NOW: SendFlags = SendFlags(0);
const PLACED: Token = Token(u64::MAX);

pub fn payload(length: usize) -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| (0..MIB).map(|n| (n % 251) as u8).collect());
    &BYTES[..length]
}

pub fn start(settings: &[(&str, &str)]) -> Result<Arc<Transport>> {
    let entry = polyrail_plugin_api::entry!(polyrail_tcp_transport::module);
    let plugin = Plugin::new(entry)?;
    let mut config = Config::defaults();
    for (name, value) in settings {
        config.set(&format!("tcp.{name}"), value).unwrap();
    }
    let values = polyrail_loader::plugin_settings(&mut config, &plugin).unwrap();
    plugin.start(0, &values)
}

#[derive(Default)]
pub struct Record {
    pub accepted: Vec<ListenerId>,
    /// Headers and payloads.
    pub messages: Vec<(Vec<u8>, Vec<u8>)>,
    pub completed: usize,
    pub failed: usize,
    pub lost: Vec<(ConnectionId, String)>,
    pub has_enough: bool,
    pub most_placed: Option<usize>,
    arriving: Option<(Vec<u8>, Vec<u8>)>,
}

// SAFETY: a placement's bytes stay in `arriving` until its token comes back.
unsafe impl Handler for Record {
    fn accepted(&mut self, listener: ListenerId) -> Option<ConnectionId> {
        self.accepted.push(listener);
        Some(ConnectionId(self.accepted.len() as u32))
    }

    fn message(&mut self, _: ConnectionId, header: &[u8], payload: &[u8]) -> Flow {
        self.messages.push((header.to_vec(), payload.to_vec()));
        [Flow::MORE, Flow::ENOUGH][usize::from(self.has_enough)]
    }

    fn place(&mut self, _: ConnectionId, header: &[u8], payload_len: usize) -> Placement {
        assert!(self.arriving.is_none());
        let length = payload_len.min(self.most_placed.unwrap_or(MIB));
        let (_, room) = self.arriving.insert((header.to_vec(), vec![0; length]));
        Placement {
            data: room.as_mut_ptr(),
            length,
            token: PLACED,
        }
    }

    fn completed(&mut self, token: Token, result: Result<u64>) {
        let arrived = self.arriving.take_if(|_| token == PLACED);
        match (result, arrived) {
            (Err(_), _) => self.failed += 1,
            (Ok(_), Some(message)) => self.messages.push(message),
            (Ok(_), None) => self.completed += 1,
        }
    }

    fn lost(&mut self, connection: ConnectionId, reason: String) {
        self.lost.push((connection, reason));
    }
}

pub struct Node {
    pub interface: Interface,
    pub record: Record,
}

impl Node {
    pub fn open(device: &str, settings: &[(&str, &str)]) -> Result<Self> {
        let transport = start(settings)?;
        let mut devices = transport.devices().into_iter().flatten();
        let device = devices.find(|it| it.name == device).unwrap();
        Ok(Self {
            interface: Interface::open(&transport, &device)?,
            record: Record::default(),
        })
    }

    pub fn loopback() -> Self {
        Self::open("lo", &[]).unwrap()
    }

    pub fn pair() -> (Self, Self) {
        let (mut a, mut b) = (Self::loopback(), Self::loopback());
        a.connect(&mut b);
        (a, b)
    }

    /// Connects, and proves it with a message that is then forgotten.
    pub fn connect(&mut self, peer: &mut Self) {
        let address = peer.interface.address().unwrap();
        self.interface.connect(OUT, address).unwrap();
        self.pass(peer, 1);
    }

    /// Moves one payload over `OUT`, and checks it.
    pub fn pass(&mut self, peer: &mut Self, length: usize) {
        until(|| {
            self.progress();
            self.send(OUT, length, NOW) != Posted::WouldBlock
        });
        until(|| {
            self.progress();
            !peer.progress().messages.is_empty()
        });
        assert!(peer.record.messages.pop().unwrap().1 == payload(length));
        self.progress();
        self.record.completed = 0;
    }

    pub fn listen(&mut self) -> SocketAddr {
        let any_port = "127.0.0.1:0".parse().unwrap();
        self.interface.listen(ListenerId(7), any_port).unwrap()
    }

    /// A plain socket connected to this node.
    pub fn stranger(&mut self) -> TcpStream {
        let stream = TcpStream::connect(self.listen()).unwrap();
        stream.set_nodelay(true).unwrap();
        stream
    }

    pub fn send(&mut self, id: ConnectionId, length: usize, flags: SendFlags) -> Posted {
        self.try_send(id, length, flags).unwrap()
    }

    pub fn try_send(
        &mut self,
        id: ConnectionId,
        length: usize,
        flags: SendFlags,
    ) -> Result<Posted> {
        let (front, back) = payload(length).split_at(length / 3);
        let parts = [front, &[], back].map(Bytes::of);
        let message = Message {
            header: Bytes::of(b"head"),
            parts: parts.as_ptr(),
            part_count: parts.len(),
            payload_length: length,
            token: Token(0),
            flags,
        };
        // SAFETY: the payload lives as long as the process.
        unsafe { self.interface.send(id, &message) }
    }

    /// Sends large messages until the socket stays full. Gives how many were complete at
    /// once, and how many pending.
    pub fn fill(&mut self, id: ConnectionId) -> (usize, usize) {
        let (mut done, mut pending, mut refusals) = (0, 0, 0);
        until(|| {
            self.progress();
            match self.send(id, FILLER, NOW) {
                Posted::Done => done += 1,
                Posted::Pending => pending += 1,
                Posted::WouldBlock => refusals += 1,
            }
            refusals == 50
        });
        (done, pending)
    }

    pub fn progress(&mut self) -> &Record {
        self.interface.progress(&mut self.record, true).unwrap();
        &self.record
    }

    /// Sleeps on the wake-up descriptor unless there is work, then makes progress.
    pub fn sleep_and_progress(&mut self) -> &Record {
        use rustix::event::{PollFd, PollFlags, poll};
        if self.interface.arm().unwrap() {
            let descriptor = self.interface.descriptor().unwrap();
            let inputs = &mut [PollFd::new(&descriptor, PollFlags::IN)];
            assert_eq!(poll(inputs, Some(&LIMIT.try_into().unwrap())), Ok(1));
        }
        self.progress()
    }

    pub fn close(mut self) -> Record {
        self.interface.close(&mut self.record);
        self.record
    }
}

const LIMIT: Duration = Duration::from_secs(60);

#[track_caller]
pub fn until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < LIMIT, "it never happened");
        std::thread::sleep(Duration::from_micros(200));
    }
}
