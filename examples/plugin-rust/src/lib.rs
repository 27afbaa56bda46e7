//! A Polyrail transport over Unix stream sockets, with the required traits, a counter and a check.
//!
//! The host builds tags, active messages, remote memory access and atomics on top of this.

#![forbid(unsafe_code)]

use polyrail_plugin_api::report::{Checks, Counter, Counters, Severity};
use polyrail_plugin_api::{
    Completion, ConnectionId, Connections, Context, Costs, Device, DeviceFlags, Error, Events,
    Interface, MAX_HEADER, MIN_PAYLOAD, Message, Module, Offer, Reach, Result, Sent, Setting,
    Settings, Transport, export_plugin,
};
use std::hash::{BuildHasher, RandomState};
use std::io::{ErrorKind, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

export_plugin!("uds", module, transports = ["uds"]);

fn module() -> Module {
    let help = "The longest payload of one message. The host splits longer ones.";
    Module::new("uds", env!("CARGO_PKG_VERSION"))
        .settings(&[Setting::size("max_payload", "64 KiB", help)])
        .transport(Offer::<Uds>::new("uds").counters())
        .checks::<Uds>()
}

/// The longest payload that a receiver takes, whatever the sender's settings.
const PAYLOAD_LIMIT: usize = 1 << 20;
/// A frame starts with the header's length in one byte and the payload's in four.
const PREFIX: usize = 5;

/// One for each context.
struct Uds {
    max_payload: usize,
}

impl Transport for Uds {
    type Interface = Sockets;

    fn start(settings: &Settings) -> Result<Self> {
        let max_payload = settings.size("max_payload");
        if !(MIN_PAYLOAD..=PAYLOAD_LIMIT).contains(&max_payload) {
            return Err(Error::unavailable(format!(
                "uds.max_payload is {max_payload}; set it from {MIN_PAYLOAD} to {PAYLOAD_LIMIT}"
            )));
        }
        Ok(Self { max_payload })
    }

    fn devices(&self) -> Vec<Device> {
        // Estimates serve. These rank the transport below shared memory and above TCP.
        let costs = Costs {
            latency_ns: 3_000,
            overhead_ns: 1_000,
            bandwidth: 5_000_000_000,
            poll_ns: 300,
            peer_latency_ps: 300_000,
        };
        let mut device = Device::new("unix", self.max_payload, costs);
        // The socket's name is random, so whoever answers to it owns the address.
        device.flags = DeviceFlags::INTRA_NODE | DeviceFlags::CONNECT_PROVES;
        vec![device]
    }

    fn open(&self, _device: usize) -> Result<Sockets> {
        let address = RandomState::new().hash_one(std::process::id());
        let address = address.to_le_bytes();
        let listener = UnixListener::bind_addr(&socket_name(&address)?).context("cannot listen")?;
        listener.set_nonblocking(true)?;
        Ok(Sockets {
            address,
            listener,
            peers: Connections::default(),
            scratch: vec![0; 64 << 10],
            blocked_sends: 0,
        })
    }
}

/// `polyrail doctor` runs this, even where the transport cannot start.
impl Checks for Uds {
    fn check(_settings: &Settings) -> Result<Vec<(Severity, String)>> {
        Ok(vec![match UnixStream::pair() {
            Ok(_) => (Severity::OK, "Unix sockets can be made".to_owned()),
            Err(error) => (
                Severity::BROKEN,
                format!("no Unix socket can be made ({error}); let the sandbox allow AF_UNIX"),
            ),
        }])
    }
}

/// A name in the abstract namespace, which leaves no file behind. The address is untrusted.
fn socket_name(address: &[u8]) -> Result<SocketAddr> {
    let number = address.try_into().map(u64::from_le_bytes);
    let number = number.map_err(|_| Error::invalid("a uds address has 8 bytes"))?;
    let name = format!("polyrail-uds-{number:016x}");
    Ok(SocketAddr::from_abstract_name(name)?)
}

/// One for each worker.
struct Sockets {
    address: [u8; 8],
    listener: UnixListener,
    peers: Connections<Peer>,
    scratch: Vec<u8>,
    blocked_sends: u64,
}

/// `polyrail stat` shows these for each interface.
impl Counters for Sockets {
    const COUNTERS: &[Counter] = &[Counter::total(
        "blocked_sends",
        "Sends that found the socket full.",
    )];

    fn counter(&self, _index: usize) -> u64 {
        self.blocked_sends
    }
}

impl Interface for Sockets {
    fn address(&self) -> Vec<u8> {
        self.address.to_vec()
    }

    fn reach(&self, address: &[u8]) -> Result<Reach> {
        socket_name(address).map(|_| Reach::DIRECT)
    }

    fn connect(&mut self, id: ConnectionId, address: &[u8]) -> Result<()> {
        // The kernel queues the connection for the peer, up to `net.core.somaxconn` of them.
        let stream = UnixStream::connect_addr(&socket_name(address)?).context("cannot connect")?;
        stream.set_nonblocking(true)?;
        self.peers.insert(id, Peer::new(stream));
        Ok(())
    }

    fn disconnect(&mut self, id: ConnectionId, events: &mut Events<'_>) {
        // What was written is already in the peer's socket, so closing this one loses nothing.
        if let Some(unfinished) = self.peers.remove(id).and_then(|peer| peer.unfinished) {
            events.fail(unfinished, &Error::cancelled());
        }
    }

    fn send(&mut self, id: ConnectionId, message: Message<'_>) -> Result<Sent> {
        let peer = self.peers.get(id)?;
        if peer.unfinished.is_some() {
            self.blocked_sends += 1;
            return Ok(Sent::WouldBlock);
        }
        peer.frame(&message);
        peer.write()?;
        // A send is complete only once it needs no further call from this process.
        if !peer.outbox.is_empty() {
            peer.unfinished = Some(message.defer());
        }
        Ok(Sent::Taken)
    }

    fn progress(&mut self, events: &mut Events<'_>, housekeeping: bool) -> Result<bool> {
        let mut moved = housekeeping && self.accept(events)?;
        for (id, peer) in self.peers.iter_mut().filter(|(_, peer)| !peer.lost) {
            moved |= peer.resume(events);
            // A peer's fault ends its connection, not the interface.
            match peer.read(id, &mut self.scratch, events) {
                Ok(read) => moved |= read,
                Err(reason) => {
                    events.lost(id, reason);
                    (peer.lost, moved) = (true, true);
                }
            }
        }
        Ok(moved)
    }

    fn close(mut self, events: &mut Events<'_>) {
        for id in self.peers.ids() {
            self.disconnect(id, events);
        }
    }
}

impl Sockets {
    fn accept(&mut self, events: &mut Events<'_>) -> Result<bool> {
        let Some((stream, _)) = ready(self.listener.accept()).context("cannot accept")? else {
            return Ok(false);
        };
        stream.set_nonblocking(true)?;
        if let Some(id) = events.accepted() {
            self.peers.insert(id, Peer::new(stream));
        }
        Ok(true)
    }
}

/// One connection.
struct Peer {
    stream: UnixStream,
    /// The part of a frame that the socket had no room for.
    outbox: Vec<u8>,
    /// The send that waits for `outbox` to empty.
    unfinished: Option<Completion>,
    /// The start of a frame that has not all arrived.
    inbox: Vec<u8>,
    lost: bool,
}

impl Peer {
    fn new(stream: UnixStream) -> Self {
        Self {
            stream,
            outbox: Vec::new(),
            unfinished: None,
            inbox: Vec::new(),
            lost: false,
        }
    }

    fn frame(&mut self, message: &Message<'_>) {
        self.outbox.clear();
        self.outbox.push(message.header().len() as u8);
        let length = (message.payload_len() as u32).to_le_bytes();
        self.outbox.extend_from_slice(&length);
        self.outbox.extend_from_slice(message.header());
        for part in message.parts() {
            self.outbox.extend_from_slice(part);
        }
    }

    /// Writes what fits, and says whether anything did.
    fn write(&mut self) -> Result<bool> {
        let written = ready(self.stream.write(&self.outbox)).context("cannot send")?;
        self.outbox.drain(..written.unwrap_or(0));
        Ok(written.is_some())
    }

    /// Carries on with an unfinished send, and says whether it moved.
    fn resume(&mut self, events: &mut Events<'_>) -> bool {
        let Some(send) = self.unfinished.take() else {
            return false;
        };
        match self.write() {
            // `read` reports the loss, after the messages that came before it.
            Err(error) => events.fail(send, &error),
            Ok(_) if self.outbox.is_empty() => events.complete(send),
            Ok(moved) => {
                self.unfinished = Some(send);
                return moved;
            }
        }
        true
    }

    /// Reads once and delivers each whole frame. An error is the reason that the peer is lost.
    fn read(&mut self, id: ConnectionId, scratch: &mut [u8], events: &mut Events) -> Result<bool> {
        match ready(self.stream.read(scratch)).context("cannot receive")? {
            None => return Ok(false),
            Some(0) => return Err(Error::unreachable("the peer closed the connection")),
            Some(count) => self.inbox.extend_from_slice(&scratch[..count]),
        }
        let mut rest = &self.inbox[..];
        while let Some((&[header, a, b, c, d], body)) = rest.split_first_chunk::<PREFIX>() {
            let (header, payload) = (header as usize, u32::from_le_bytes([a, b, c, d]) as usize);
            if !(1..=MAX_HEADER).contains(&header) || payload > PAYLOAD_LIMIT {
                return Err(Error::invalid("the peer sent a malformed frame"));
            }
            let Some((frame, after)) = body.split_at_checked(header + payload) else {
                break;
            };
            events.message(id, &frame[..header], &frame[header..]);
            rest = after;
        }
        self.inbox.drain(..self.inbox.len() - rest.len());
        Ok(true)
    }
}

/// Turns "try again" into `None`.
fn ready<T>(result: std::io::Result<T>) -> std::io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(None)
        }
        other => other.map(Some),
    }
}
