//! All the links of one interface: opening, delivery, liveness and closing.
#![forbid(unsafe_code)]

use super::link::{Link, Phase, Stored};
use super::packet::{Header, Kind};
use polyrail_plugin_api::optional::Position;
use polyrail_plugin_api::{Error, Flow, Result, Sent};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// Names a link. Its two ends differ in the lowest bit, so an interface can connect to itself.
pub type Name = u64;

/// Whether the other end opened the link that this end knows by `name`.
pub fn opened_by_peer(name: Name) -> bool {
    name & 1 == 1
}

/// The reason for the loss of a link that its peer closed.
pub const CLOSED: &str = "the peer closed the connection";

/// The bit of a name that marks a link to the peer's plugin, and not to its host.
const ASIDE: Name = 2;

/// Whether a link was [opened aside](Protocol::open_aside), by either end.
pub fn is_aside(name: Name) -> bool {
    name & ASIDE != 0
}

/// About the most idle links that one sweep checks, so that a large job does not spend its fabric
/// on keepalives.
const CHECKS_PER_SWEEP: usize = 128;
/// With fewer buffers left, each message asks to be acknowledged at once.
const SCARCE: usize = 16;
/// After these, the peer is left to find out by its own timeout.
const CLOSE_TRIES: u32 = 5;

/// Carries datagrams, and may lose, repeat or reorder them.
pub trait Wire {
    /// The way to one peer, such as an address handle.
    type Route;
    /// A datagram that is kept until it is acknowledged.
    type Packet;

    /// The setting to name when a peer times out.
    const TIMEOUT_SETTING: &str;

    /// This interface's address.
    fn address(&self) -> Vec<u8>;
    /// The way to an address, and the nonce in it.
    fn route(&mut self, address: &[u8]) -> Result<(Self::Route, u64)>;
    /// How many more packets could be kept for messages.
    fn spare(&self) -> usize {
        usize::MAX
    }
    /// A packet that `write` fills, if there is a buffer. Some are kept back for `urgent` ones.
    fn compose(
        &mut self,
        urgent: bool,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Option<Self::Packet>;
    /// Sends a packet, perhaps not for the first time. A failure counts as a loss.
    fn transmit(&mut self, route: &Self::Route, packet: &mut Self::Packet);
    /// Takes back a packet that will not be sent again.
    fn recycle(&mut self, packet: Self::Packet);
}

/// Something that happened on a link.
pub enum Event<'a> {
    /// A peer opened it.
    Opened,
    /// A message's header and payload.
    Message(&'a [u8], &'a [u8]),
    /// Why it ended, and how far its messages had come. The link may already be forgotten.
    Lost(&'a str, Position),
}

enum Notice {
    Opened,
    Message(Stored),
    Lost(String, Position),
}

/// The events for the host, and those of the links that peers opened aside.
#[derive(Default)]
struct Notices([VecDeque<(Name, Notice)>; 2]);

impl Notices {
    #[inline]
    fn place(name: Name) -> usize {
        usize::from(is_aside(name) && opened_by_peer(name))
    }

    fn push(&mut self, name: Name, notice: Notice) {
        self.0[Self::place(name)].push_back((name, notice));
    }
}

/// All the links of one interface.
pub struct Protocol<W: Wire> {
    /// What it sends on.
    pub wire: W,
    nonce: u64,
    last_name: Name,
    /// How many sweeps a peer may stay silent.
    patience: u32,
    links: FxHashMap<Name, Link<W>>,
    ticking: Vec<Name>,
    notices: Notices,
    stalled: Vec<Name>,
    resent: u64,
    sweeps: u64,
    /// A send was refused; and since then, there may be room for it.
    blocked: bool,
    unblocked: bool,
    /// A send was refused for want of a buffer, which no packet will announce.
    congested: bool,
}

impl<W: Wire> Protocol<W> {
    /// `nonce` is the one in the wire's address. A peer may stay silent for `patience` sweeps.
    pub fn new(wire: W, nonce: u64, patience: u32) -> Self {
        Self {
            wire,
            nonce,
            last_name: nonce & !(ASIDE | 1),
            patience,
            links: FxHashMap::default(),
            ticking: Vec::new(),
            notices: Notices::default(),
            stalled: Vec::new(),
            resent: 0,
            sweeps: 0,
            blocked: false,
            unblocked: false,
            congested: false,
        }
    }

    /// Starts a link. Sends would block until the peer has answered.
    pub fn open(&mut self, address: &[u8]) -> Result<Name> {
        self.open_as(address, 0)
    }

    /// Starts a link whose events at the peer come from [`deliver_aside`](Self::deliver_aside), so
    /// that the plugin can answer there while the program is away. Here they come as usual.
    pub fn open_aside(&mut self, address: &[u8]) -> Result<Name> {
        self.open_as(address, ASIDE)
    }

    fn open_as(&mut self, address: &[u8], kind: Name) -> Result<Name> {
        let (route, nonce) = self.wire.route(address)?;
        self.last_name = self.last_name.wrapping_add(2 * ASIDE);
        let name = self.last_name | kind;
        let mut link = Link::new(name, route, Phase::Opening(nonce));
        link.retry(&mut self.wire);
        enlist(&mut self.ticking, name, &mut link);
        self.links.insert(name, link);
        Ok(name)
    }

    /// Delivers what was sent, and then tells the peer. Events already queued still come.
    pub fn close(&mut self, name: Name) {
        let Some(link) = self.links.get_mut(&name) else {
            return;
        };
        if link.is_held() {
            link.phase = Phase::Closing(CLOSE_TRIES);
            link.restart_timer();
            if link.is_flushed() {
                link.retry(&mut self.wire);
            }
            enlist(&mut self.ticking, name, link);
        }
    }

    /// As [`close`](Self::close), but what has not arrived is dropped. So the link ends within some
    /// hundreds of ticks even if its peer is silent.
    pub fn abandon(&mut self, name: Name) {
        if let Some(link) = self.links.get_mut(&name) {
            link.drop_flights(&mut self.wire);
        }
        self.close(name);
    }

    /// Closes every link. Those opened aside are abandoned, but only by a call that finds the others
    /// over, since the peer may take the loss of one for a failure.
    pub fn close_all(&mut self) {
        let is_busy =
            |(&name, link): (&Name, &Link<W>)| !is_aside(name) && link.phase != Phase::Ended;
        let spares_aside = self.links.iter().any(is_busy);
        for name in Vec::from_iter(self.links.keys().copied()) {
            if !is_aside(name) {
                self.close(name);
            } else if !spares_aside {
                self.abandon(name);
            }
        }
    }

    /// Ends every link at once.
    pub fn fail_all(&mut self, reason: &str) {
        for name in Vec::from_iter(self.links.keys().copied()) {
            self.end(name, reason);
        }
    }

    /// Ends a link at once. Its loss is an event, after the messages that have arrived.
    pub fn end(&mut self, name: Name, reason: &str) {
        let Some(link) = self.links.get_mut(&name) else {
            return;
        };
        if link.is_held() {
            let notice = Notice::Lost(reason.into(), link.position());
            self.notices.push(name, notice);
        }
        link.end(&mut self.wire);
    }

    /// Sends `header`, then `length` bytes that `payload` writes.
    #[inline]
    pub fn send(
        &mut self,
        name: Name,
        header: &[u8],
        length: usize,
        payload: impl FnOnce(&mut [u8]),
    ) -> Result<Sent> {
        let link = self.links.get_mut(&name);
        // After `abandon`, a message would wait for ever behind those that were dropped.
        let Some(link) = link.filter(|link| link.is_held()) else {
            return Err(Error::unreachable("the connection has ended"));
        };
        let fill = |body: &mut [u8]| {
            let (start, rest) = body.split_at_mut(header.len());
            start.copy_from_slice(header);
            payload(rest);
        };
        if !link.has_room(&self.wire) {
            link.seek_room(&mut self.wire);
        } else if link.send(&mut self.wire, (header.len(), header.len() + length), fill) {
            if self.wire.spare() < SCARCE {
                link.seek_confirmation(&mut self.wire);
            }
            enlist(&mut self.ticking, name, link);
            return Ok(Sent::Taken);
        } else {
            self.blocked = true;
            self.seek_buffers();
            return Ok(Sent::WouldBlock);
        }
        enlist(&mut self.ticking, name, link);
        self.blocked = true;
        Ok(Sent::WouldBlock)
    }

    /// Asks the peers whose messages hold the buffers to acknowledge them now.
    #[cold]
    fn seek_buffers(&mut self) {
        if !std::mem::replace(&mut self.congested, true) {
            for name in &self.ticking {
                if let Some(link) = self.links.get_mut(name) {
                    link.seek_confirmation(&mut self.wire);
                }
            }
        }
    }

    /// How far a link's messages have come, unless it ended long ago. It asks the peer for news.
    pub fn delivery(&mut self, name: Name) -> Option<Position> {
        let link = self.links.get_mut(&name)?;
        link.seek_confirmation(&mut self.wire);
        Some(link.position())
    }

    /// Takes in a packet. If `direct`, a message that waits behind nothing is given back as its
    /// link, header and payload; any other is copied and queued.
    #[inline]
    pub fn receive<'a>(
        &mut self,
        packet: &'a [u8],
        direct: bool,
    ) -> Option<(Name, &'a [u8], &'a [u8])> {
        let (header, body) = Header::parse(packet)?;
        let name = header.name;
        if header.kind == Kind::Open && !self.links.contains_key(&name) {
            self.admit(&header, body)?;
        }
        let (link, wire) = (self.links.get_mut(&name)?, &mut self.wire);
        match (link.phase, header.kind) {
            (_, Kind::Close | Kind::Closed) => {
                link.acknowledged(wire, &header);
                if header.kind == Kind::Close {
                    link.signal(wire, Kind::Closed);
                }
                self.end(name, CLOSED);
                return None;
            }
            (Phase::Ended, _) => {
                link.signal(wire, Kind::Close);
                return None;
            }
            (Phase::Opening(_), _) => {
                link.phase = Phase::Open;
                self.unblocked = true;
                link.restart_timer();
            }
            _ => {}
        }
        link.hear();
        if link.acknowledged(wire, &header) {
            self.unblocked |= std::mem::take(&mut self.blocked);
            if link.phase == Phase::Closing(CLOSE_TRIES) && link.is_flushed() {
                link.retry(wire);
            }
        }
        match header.kind {
            Kind::Data => {}
            Kind::Open => link.signal(wire, Kind::Ack),
            _ => self.resent += link.repair(wire, &header, body),
        }
        if let (Kind::Ping, Some(serial)) = (header.kind, body.first_chunk::<4>()) {
            link.signal_with(wire, Kind::Pong, serial);
        }
        if header.kind != Kind::Data || !link.arrived(wire, &header, body) {
            return None;
        }

        let split = header.split.into();
        let direct = direct && Notices::place(name) == 0 && self.notices.0[0].is_empty();
        if direct {
            link.consumed += 1;
        } else {
            let body = body.into();
            (self.notices).push(name, Notice::Message(Stored { split, body }));
        }
        while let Some(stored) = link.next_in_order() {
            self.notices.push(name, Notice::Message(stored));
        }
        link.report(wire);
        enlist(&mut self.ticking, name, link);
        direct.then(|| (name, &body[..split], &body[split..]))
    }

    #[cold]
    fn admit(&mut self, header: &Header, address: &[u8]) -> Option<()> {
        // A wrong nonce was meant for an earlier owner of the queue pair's number.
        if !opened_by_peer(header.name) || header.number != self.nonce {
            return None;
        }
        let (route, _) = self.wire.route(address).ok()?;
        let link = Link::new(header.name, route, Phase::Open);
        self.links.insert(header.name, link);
        self.notices.push(header.name, Notice::Opened);
        Some(())
    }

    /// Hands over the oldest queued event, if there is one.
    #[inline]
    pub fn deliver(&mut self, to: &mut impl FnMut(Name, Event<'_>) -> Flow) -> Option<Flow> {
        let (name, notice) = self.notices.0[0].pop_front()?;
        Some(self.hand_over(name, notice, to))
    }

    /// The same for the links that peers opened aside.
    #[inline]
    pub fn deliver_aside<R>(&mut self, to: &mut impl FnMut(Name, Event<'_>) -> R) -> Option<R> {
        let (name, notice) = self.notices.0[1].pop_front()?;
        Some(self.hand_over(name, notice, to))
    }

    fn hand_over<R>(
        &mut self,
        name: Name,
        notice: Notice,
        to: &mut impl FnMut(Name, Event<'_>) -> R,
    ) -> R {
        match notice {
            Notice::Opened => to(name, Event::Opened),
            Notice::Lost(reason, position) => to(name, Event::Lost(&reason, position)),
            Notice::Message(Stored { split, body }) => {
                let link = self.links.get_mut(&name);
                if let Some(link) = link.filter(|link| link.phase != Phase::Ended) {
                    link.consumed += 1;
                    link.report(&mut self.wire);
                    enlist(&mut self.ticking, name, link);
                }
                to(name, Event::Message(&body[..split], &body[split..]))
            }
        }
    }

    /// The links whose peers had not answered for some hundreds of ticks, as of the last.
    pub fn stalled(&self) -> &[Name] {
        &self.stalled
    }

    /// The way to the peer of a link that is neither closed nor lost.
    pub fn route(&self, name: Name) -> Option<&W::Route> {
        let link = self.links.get(&name)?;
        link.is_held().then_some(&link.route)
    }

    /// How many links there are, with those that have ended lately.
    #[inline]
    pub fn links(&self) -> usize {
        self.links.len()
    }

    /// How many messages have been sent again.
    pub fn resent(&self) -> u64 {
        self.resent
    }

    /// Whether a refused send is worth trying again. Asking clears it.
    #[inline]
    pub fn take_unblocked(&mut self) -> bool {
        std::mem::take(&mut self.unblocked)
    }

    /// Whether the host has something to hear.
    pub fn has_news(&self) -> bool {
        self.unblocked || !self.notices.0[0].is_empty()
    }

    /// Whether [`tick`](Self::tick) has work, so that an idle interface needs no timer.
    pub fn needs_ticks(&self) -> bool {
        self.congested || !self.ticking.is_empty()
    }

    /// How many of the next ticks have no work, unless a packet or a call comes first. A plugin may
    /// sleep through them, so that a wait for a peer that computes costs little.
    pub fn idle_ticks(&self) -> u32 {
        let links = self.ticking.iter().map(|name| self.links.get(name));
        let least = links.map(|it| it.map_or(0, Link::idle_ticks)).min();
        least.filter(|_| !self.congested).unwrap_or(0)
    }

    /// Counts [idle ticks](Self::idle_ticks) that were slept through.
    pub fn skip_ticks(&mut self, count: u32) {
        for name in &self.ticking {
            if let Some(link) = self.links.get_mut(name) {
                link.skip_ticks(count);
            }
        }
    }

    /// Whether [`sweep`](Self::sweep) has work.
    pub fn needs_sweeps(&self) -> bool {
        !self.links.is_empty()
    }

    /// Whether any link is open, or is still delivering what was sent before it closed.
    pub fn has_live_links(&self) -> bool {
        self.links.values().any(|link| link.phase != Phase::Ended)
    }

    /// The fast timer: late acknowledgements and retries.
    pub fn tick(&mut self) {
        self.unblocked |= std::mem::take(&mut self.congested);
        self.stalled.clear();
        self.ticking.retain(|name| {
            self.links.get_mut(name).is_some_and(|link| {
                let was_stalled = link.is_stalled();
                link.listed = link.tick(&mut self.wire);
                if link.is_stalled() {
                    self.stalled.push(*name);
                    self.unblocked |= !was_stalled;
                }
                link.listed
            })
        });
    }

    /// The slow timer: checks quiet peers and forgets ended links. Silence is counted in sweeps,
    /// not in time, so a stall on this side is not blamed on the peer.
    pub fn sweep(&mut self) {
        let (mut silent, period) = (
            Vec::new(),
            self.links.len().div_ceil(CHECKS_PER_SWEEP) as u64,
        );
        self.sweeps += 1;
        self.links.retain(|&name, link| {
            link.silence += 1;
            link.overdue += u32::from(link.owes_an_answer());
            let is_its_turn = (name >> 2).wrapping_add(self.sweeps).is_multiple_of(period);
            match link.phase {
                Phase::Ended => return link.silence <= self.patience,
                _ if link.overdue > self.patience => silent.push(name),
                Phase::Open if link.silence > 1 && (is_its_turn || link.overdue > 0) => {
                    link.check(&mut self.wire)
                }
                _ => {}
            }
            true
        });
        for name in silent {
            let setting = W::TIMEOUT_SETTING;
            let reason = format!(
                "the peer did not answer within {setting}: its process ended or was \
                stopped, or the path to it is down"
            );
            self.end(name, &reason);
        }
    }
}

#[inline]
fn enlist<W: Wire>(ticking: &mut Vec<Name>, name: Name, link: &mut Link<W>) {
    if !std::mem::replace(&mut link.listed, true) {
        ticking.push(name);
    }
}
