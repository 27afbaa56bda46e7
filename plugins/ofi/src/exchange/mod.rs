//! Connections over one endpoint.
//!
//! A connection is a [`Link`]: a socket, on which it is made, watched and ended, and a numbered
//! stream of packets in each direction on the fabric. What the host must hear is queued as
//! [`Notice`]s, so either the worker or the helper thread may drive an exchange.

mod connecting;
mod probe;
mod receiving;
mod sending;
mod socket;
mod window;

use crate::fabric::{Buffer, Code, Domain, Endpoint, Pool};
use crate::options::Patience;
use crate::regions::Registered;
use crate::routes::{Route, Routes};
use crate::wire::{EndpointName, Header, Signal};
use polyrail_plugin_api::Result;
use polyrail_plugin_kit::{Poller, nonce};
use probe::Probe;
use slab::Slab;
use socket::{Listener, Socket};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;
use window::Window;

/// A link's index in 24 bits, and above them 32 bits of a number that tells it from earlier links.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Name(u64);

impl Name {
    #[inline]
    fn index(self) -> usize {
        self.0 as usize & 0xff_ffff
    }
}

/// Something for the host to hear about a link.
pub enum Notice {
    /// A peer made it.
    Opened,
    Packet(Packet),
    /// The answer to [`Exchange::ask`].
    Answer {
        ticket: u64,
        is_registered: bool,
    },
    /// The last notice.
    Lost(String),
}

/// A packet of frames, with its header.
pub enum Packet {
    /// Give it back with [`Exchange::recycle`].
    InPlace(Buffer),
    Copied(Box<[u8]>),
}

impl Packet {
    #[inline]
    pub fn frames(&self) -> &[u8] {
        match self {
            Self::InPlace(buffer) => &buffer.bytes()[Header::LENGTH..],
            Self::Copied(bytes) => &bytes[Header::LENGTH..],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Phase {
    /// The socket is connecting to an interface with this secret.
    Dialling(u64),
    /// The dialler waits for the answer to its greeting.
    Greeted,
    /// An accepted socket has not shown the secret, for this many sweeps.
    Unauthenticated(u32),
    Open,
    /// The host has let go. The link stays until the peer has every packet and hangs up.
    Closing,
    /// The peer has let go, after this many packets.
    Ending(u32),
    /// The socket has ended, and packets that left before then have until this time to arrive.
    Dying(Instant, String),
    /// It is lost, and keeps its counts until the host lets go.
    Ended,
}

struct Link {
    name: Name,
    phase: Phase,
    socket: Option<Socket>,
    peer: Option<Peer>,
    window: Window,
    probe: Probe,
    /// A packet that later messages may join.
    batch: Option<Buffer>,
    /// Packets that the provider had no room for.
    backlog: VecDeque<Buffer>,
    /// Its buffers that the provider has.
    in_flight: usize,
    /// Questions that came before the peer's greeting.
    unanswered: Vec<Signal>,
}

struct Peer {
    /// Its name for the link.
    link: u64,
    route: Route,
    memory: EndpointName,
}

/// What the endpoint keeps for an operation.
pub enum Flight {
    Receive(Buffer),
    Send(Buffer, Name, Route),
}

/// The sizes that follow from a provider's limits. Peers must agree on `packet`.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub packet: usize,
    pub receives: usize,
    pub registers_buffers: bool,
    pub patience: Patience,
}

/// How an interface is reached, while it is open.
struct Door {
    listener: Listener,
    secret: u64,
    memory: EndpointName,
    /// Accepting has failed, and waits for the next sweep.
    is_paused: bool,
}

pub struct Exchange {
    endpoint: Endpoint<Flight>,
    pool: Pool,
    routes: Routes,
    own: EndpointName,
    shape: Shape,
    longest_inject: usize,
    /// The receives to keep posted, and how many of them are not.
    receives: usize,
    unposted: usize,
    ended: Vec<(Flight, Result<usize, Code>)>,
    registered: Arc<Registered>,

    sockets: Poller,
    door: Option<Door>,
    links: Slab<Link>,
    last_serial: u32,
    next_sweep: Instant,
    /// The links with a batch, with a backlog, and that are dying. Some may no longer be so.
    batched: Vec<Name>,
    backlogged: Vec<Name>,
    dying: Vec<Name>,

    notices: VecDeque<(Name, Notice)>,
    /// A send was refused; and since then, there may be room for it.
    blocked: bool,
    unblocked: bool,
}

impl Exchange {
    pub fn open(domain: &mut Domain, shape: Shape, registered: Arc<Registered>) -> Result<Self> {
        let endpoint = Endpoint::open(domain, true)?;
        let receives = shape.receives.min(domain.info().depths().1).max(2);
        let mut exchange = Self {
            own: EndpointName {
                name: endpoint.name().to_vec(),
                nonce: nonce()?,
            },
            endpoint,
            pool: Pool::new(domain, shape.packet, shape.registers_buffers),
            routes: Routes::default(),
            shape,
            longest_inject: domain.info().longest_inject(),
            receives,
            unposted: receives,
            ended: Vec::new(),
            registered,
            sockets: Poller::new()?,
            door: None,
            links: Slab::new(),
            last_serial: nonce()? as u32,
            next_sweep: Instant::now(),
            batched: Vec::new(),
            backlogged: Vec::new(),
            dying: Vec::new(),
            notices: VecDeque::new(),
            blocked: false,
            unblocked: false,
        };
        exchange.post_receives(domain)?;
        Ok(exchange)
    }

    pub fn endpoint(&mut self) -> &mut Endpoint<Flight> {
        &mut self.endpoint
    }

    pub fn name(&self) -> &EndpointName {
        &self.own
    }

    /// Readable while [`tend`](Self::tend) has work.
    pub fn sockets(&self) -> &Poller {
        &self.sockets
    }

    pub fn has_links(&self) -> bool {
        !self.links.is_empty()
    }

    /// Whether something waits that no descriptor will announce.
    pub fn needs_polling(&self) -> bool {
        !self.batched.is_empty() || !self.backlogged.is_empty() || !self.dying.is_empty()
    }

    /// Whether the host has something to hear.
    pub fn has_news(&self) -> bool {
        self.unblocked || !self.notices.is_empty()
    }

    /// Whether a refused send is worth trying again. Asking clears it.
    #[inline]
    pub fn take_unblocked(&mut self) -> bool {
        std::mem::take(&mut self.unblocked)
    }

    #[inline]
    fn make_room(&mut self) {
        self.unblocked |= std::mem::take(&mut self.blocked);
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.pool.unbind();
    }
}

#[inline]
fn find(links: &mut Slab<Link>, name: Name) -> Option<&mut Link> {
    links.get_mut(name.index()).filter(|link| link.name == name)
}
