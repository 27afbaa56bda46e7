//! The sequence numbers of one link, in both directions.
#![forbid(unsafe_code)]

use super::Name;
use super::packet::{HEADER, Header, Kind};
use super::protocol::Wire;
use polyrail_plugin_api::optional::Position;
use std::collections::{BTreeMap, VecDeque};

/// The most messages that may be sent and not yet handed to the receiver's host. An
/// acknowledgement has one bit for each.
pub const WINDOW: u64 = 64;
/// An acknowledgement does not wait for a tick once this many messages are news.
const ACK_EVERY: u64 = WINDOW / 4;
/// Ticks before a retry. The wait doubles each time, up to the longest.
const FIRST_WAIT: u32 = 4;
const LONGEST_WAIT: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Waiting for the first answer of the interface with this nonce.
    Opening(u64),
    Open,
    /// The host has let go. What it sent is delivered, and then `Close` is tried this often.
    Closing(u32),
    /// Kept to answer stragglers, so that a late `Open` cannot start the link again.
    Ended,
}

/// A message that has arrived and waits for the host.
pub struct Stored {
    pub split: usize,
    pub body: Box<[u8]>,
}

struct Flight<P> {
    packet: P,
    /// It was sent again because later ones arrived without it.
    hurried: bool,
}

pub struct Link<W: Wire> {
    name: Name,
    route: W::Route,
    pub phase: Phase,
    /// Sweeps since the peer was last heard.
    pub silence: u32,
    /// It is in the protocol's list of links to tick.
    pub listed: bool,

    /// The messages just before `next`, until they are acknowledged.
    flights: VecDeque<Flight<W::Packet>>,
    next: u64,
    /// How many the peer has acknowledged, and `next` as it was when it was last asked to.
    delivered: u64,
    asked: u64,
    /// The first message that the peer has no room for.
    limit: u64,
    countdown: u32,
    wait: u32,

    /// The first message that has not arrived.
    expected: u64,
    early: BTreeMap<u64, Stored>,
    /// How many messages the host has taken.
    pub consumed: u64,
    /// `expected` and `consumed`, as the peer was last told.
    told: (u64, u64),
}

impl<W: Wire> Link<W> {
    pub fn new(name: Name, route: W::Route, phase: Phase) -> Self {
        Self {
            name,
            route,
            phase,
            silence: 0,
            listed: false,
            flights: VecDeque::new(),
            next: 0,
            delivered: 0,
            asked: 0,
            limit: 0,
            countdown: FIRST_WAIT,
            wait: FIRST_WAIT,
            expected: 0,
            early: BTreeMap::new(),
            consumed: 0,
            told: (0, 0),
        }
    }

    #[inline]
    fn header(&mut self, kind: Kind, split: u8, number: u64) -> Header {
        self.told = (self.expected, self.consumed);
        Header {
            kind,
            split,
            room: (self.consumed + WINDOW - self.expected) as u8,
            name: self.name ^ 1,
            number,
            ack: self.expected,
        }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.next < self.limit
    }

    /// Whether the peer has everything that was sent.
    pub fn is_flushed(&self) -> bool {
        self.flights.is_empty()
    }

    /// In messages.
    pub fn position(&self) -> Position {
        Position {
            sent: self.next,
            delivered: self.delivered,
        }
    }

    /// Asks for an acknowledgement now, which would otherwise wait for the peer's tick.
    pub fn seek_confirmation(&mut self, wire: &mut W) {
        if !self.is_flushed() && std::mem::replace(&mut self.asked, self.next) < self.next {
            self.signal(wire, Kind::Ping);
        }
    }

    /// Sends a message that `fill` writes, unless the wire has no buffer.
    #[inline]
    pub fn send(
        &mut self,
        wire: &mut W,
        (split, length): (usize, usize),
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let write = |bytes: &mut [u8]| {
            fill(self.header(Kind::Data, split as u8, self.next).write(bytes));
        };
        let Some(mut packet) = wire.compose(false, HEADER + length, write) else {
            return false;
        };
        wire.transmit(&self.route, &mut packet);
        let hurried = false;
        // A whole window at once, so that late acknowledgements cause no allocation later.
        if self.flights.capacity() == 0 {
            self.flights.reserve(WINDOW as usize);
        }
        self.flights.push_back(Flight { packet, hurried });
        self.next += 1;
        true
    }

    /// Sends a packet that is not kept. If it is lost, a timer on one side makes up for it.
    pub fn signal(&mut self, wire: &mut W, kind: Kind) {
        let (number, body) = match (kind, self.phase) {
            (Kind::Open, Phase::Opening(nonce)) => (nonce, wire.address()),
            _ => {
                let arrived = self
                    .early
                    .keys()
                    .map(|number| 1 << (number - self.expected));
                (arrived.sum(), Vec::new())
            }
        };
        let write = |bytes: &mut [u8]| {
            let rest = self.header(kind, 0, number).write(bytes);
            rest.copy_from_slice(&body);
        };
        if let Some(mut packet) = wire.compose(true, HEADER + body.len(), write) {
            wire.transmit(&self.route, &mut packet);
            wire.recycle(packet);
        }
    }

    /// Learns from any packet what the peer has. Says whether that made room to send.
    #[inline]
    pub fn acknowledged(&mut self, wire: &mut W, header: &Header) -> bool {
        let oldest = self.next - self.flights.len() as u64;
        if !(oldest..=self.next).contains(&header.ack) {
            return false;
        }
        for flight in self.flights.drain(..(header.ack - oldest) as usize) {
            wire.recycle(flight.packet);
        }
        if header.ack > oldest {
            self.delivered = header.ack;
            self.restart_timer();
        }
        if matches!(header.kind, Kind::Ack | Kind::Ping) && header.number != 0 {
            let overtaken = header.number.ilog2() as usize;
            for (bit, flight) in self.flights.iter_mut().enumerate().take(overtaken) {
                if header.number >> bit & 1 == 0 && !std::mem::replace(&mut flight.hurried, true) {
                    wire.transmit(&self.route, &mut flight.packet);
                }
            }
        }
        let before = self.limit;
        self.limit = before.max(header.ack + WINDOW.min(header.room.into()));
        self.limit > before || header.ack > oldest
    }

    /// Takes note of a message, and says whether it is the next in order. An early one is kept.
    #[inline]
    pub fn arrived(&mut self, wire: &mut W, header: &Header, body: &[u8]) -> bool {
        if (self.expected..self.consumed + WINDOW).contains(&header.number) {
            if header.number == self.expected {
                self.expected += 1;
                return true;
            }
            let (split, body) = (header.split.into(), body.into());
            self.early.insert(header.number, Stored { split, body });
        }
        self.signal(wire, Kind::Ack);
        false
    }

    /// An early message whose turn has come.
    #[inline]
    pub fn next_in_order(&mut self) -> Option<Stored> {
        let stored = self.early.remove(&self.expected)?;
        self.expected += 1;
        Some(stored)
    }

    /// Acknowledges now, if there is much to tell.
    #[inline]
    pub fn report(&mut self, wire: &mut W) {
        if self.expected >= self.told.0 + ACK_EVERY || self.consumed >= self.told.1 + ACK_EVERY {
            self.signal(wire, Kind::Ack);
        }
    }

    pub fn restart_timer(&mut self) {
        (self.countdown, self.wait) = (FIRST_WAIT, FIRST_WAIT);
    }

    /// Acknowledges and retries as due. Says whether there will be more to do.
    pub fn tick(&mut self, wire: &mut W) -> bool {
        if self.phase == Phase::Ended {
            return false;
        }
        if self.told != (self.expected, self.consumed) {
            self.signal(wire, Kind::Ack);
        }
        if self.phase == Phase::Open && self.is_flushed() {
            return false;
        }
        self.countdown -= 1;
        if self.countdown == 0 {
            self.wait = LONGEST_WAIT.min(self.wait * 2);
            self.countdown = self.wait;
            self.retry(wire);
        }
        true
    }

    pub fn retry(&mut self, wire: &mut W) {
        // The answer to the newest shows every gap before it.
        let newest = self.flights.len().saturating_sub(1);
        for (index, flight) in self.flights.iter_mut().enumerate() {
            flight.hurried = index == 0 || index == newest;
            if flight.hurried {
                wire.transmit(&self.route, &mut flight.packet);
            }
        }
        match self.phase {
            Phase::Opening(_) => self.signal(wire, Kind::Open),
            Phase::Closing(0) => self.end(wire),
            Phase::Closing(tries) if self.is_flushed() => {
                self.phase = Phase::Closing(tries - 1);
                self.signal(wire, Kind::Close);
            }
            _ => {}
        }
    }

    pub fn end(&mut self, wire: &mut W) {
        (self.phase, self.silence) = (Phase::Ended, 0);
        self.early.clear();
        for flight in self.flights.drain(..) {
            wire.recycle(flight.packet);
        }
    }
}
