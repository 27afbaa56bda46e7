//! The sequence numbers of one link, in both directions.
#![forbid(unsafe_code)]

use super::Name;
use super::congestion::{Congestion, FIRST_WINDOW};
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
const FIRST_WAIT: u32 = 3;
const LONGEST_WAIT: u32 = 256;
/// After so many retries with no answer, the path seems to be down.
const STALLED_AFTER: u32 = 7;
/// A link may hold this part of the buffers that are left, so that silent peers never hold all.
const SHARE: usize = 8;
/// The room for packets in flight that a link starts with. Most links of a large job need no more.
const FEW_FLIGHTS: usize = 2;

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
    /// How many pings had gone before it was last sent.
    pings: u32,
}

pub struct Link<W: Wire> {
    name: Name,
    pub route: W::Route,
    pub phase: Phase,
    /// Sweeps since the peer was last heard, and how many of them it owed an answer.
    pub silence: u32,
    pub overdue: u32,
    /// Pings and retries since it was last heard.
    unanswered: u32,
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
    /// A send waits for that room, and the packet that announces it could be lost.
    starved: bool,
    congestion: Congestion,
    pings: u32,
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
            overdue: 0,
            unanswered: 0,
            listed: false,
            flights: VecDeque::new(),
            next: 0,
            delivered: 0,
            asked: 0,
            limit: 0,
            starved: false,
            congestion: Congestion::default(),
            pings: 0,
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
    pub fn has_room(&self, wire: &W) -> bool {
        let most = self.congestion.window().min(1 + wire.spare() / SHARE);
        self.next < self.limit && self.flights.len() < most
    }

    /// A send has found no room. Sees to it that the answer which makes some waits for no timer.
    #[cold]
    pub fn seek_room(&mut self, wire: &mut W) {
        self.starved = self.next >= self.limit && self.phase == Phase::Open;
        if (self.flights.len() as u64) < ACK_EVERY {
            self.seek_confirmation(wire);
        }
    }

    /// A packet has come from the peer.
    #[inline]
    pub fn hear(&mut self) {
        (self.silence, self.overdue, self.unanswered) = (0, 0, 0);
    }

    /// Whether neither end has let go of it.
    #[inline]
    pub fn is_held(&self) -> bool {
        matches!(self.phase, Phase::Opening(_) | Phase::Open)
    }

    pub fn owes_an_answer(&self) -> bool {
        self.unanswered > 0 || !self.is_flushed() || self.phase != Phase::Open
    }

    pub fn is_stalled(&self) -> bool {
        self.unanswered >= STALLED_AFTER && self.is_held()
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
        if !self.is_flushed() && self.asked < self.next {
            self.ping(wire);
        }
    }

    /// Checks a peer that has been silent.
    pub fn check(&mut self, wire: &mut W) {
        self.unanswered += 1;
        self.ping(wire);
    }

    fn ping(&mut self, wire: &mut W) {
        (self.asked, self.pings) = (self.next, self.pings.wrapping_add(1));
        self.signal_with(wire, Kind::Ping, &self.pings.to_le_bytes());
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
        // A busy link gets a whole window at once, so that it allocates no more later.
        match self.flights.len() {
            0 => self.flights.reserve_exact(FEW_FLIGHTS),
            FIRST_WINDOW => self.flights.reserve_exact(WINDOW as usize - FIRST_WINDOW),
            _ => {}
        }
        self.flights.push_back(Flight {
            packet,
            hurried: false,
            pings: self.pings,
        });
        self.next += 1;
        true
    }

    /// Sends a packet that is not kept. If it is lost, a timer on one side makes up for it.
    pub fn signal(&mut self, wire: &mut W, kind: Kind) {
        self.signal_with(wire, kind, &[]);
    }

    pub fn signal_with(&mut self, wire: &mut W, kind: Kind, body: &[u8]) {
        let number = match (kind, self.phase) {
            (Kind::Open, Phase::Opening(nonce)) => nonce,
            _ => (self.early.keys().map(|it| 1 << (it - self.expected))).sum(),
        };
        let write = |bytes: &mut [u8]| {
            let rest = self.header(kind, 0, number).write(bytes);
            rest.copy_from_slice(body);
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
        if header.ack > oldest {
            (self.congestion).on_acknowledged(header.ack - oldest, self.flights.len());
            for flight in self.flights.drain(..(header.ack - oldest) as usize) {
                wire.recycle(flight.packet);
            }
            self.delivered = header.ack;
            self.restart_timer();
        }
        let before = self.limit;
        self.limit = before.max(header.ack + WINDOW.min(header.room.into()));
        self.starved &= self.limit == before;
        self.limit > before || header.ack > oldest
    }

    /// Sends again what an acknowledgement shows to be lost, and gives how many that was. Time alone
    /// never causes that, so a slow receiver is not sent what it has yet to read.
    pub fn repair(&mut self, wire: &mut W, header: &Header, body: &[u8]) -> u64 {
        let answered = body.try_into().ok().map(u32::from_le_bytes);
        let answered = answered.filter(|_| header.kind == Kind::Pong);
        if header.ack != self.next - self.flights.len() as u64 {
            return 0;
        }
        let (overtaken, mut resent) = (header.number.checked_ilog2().unwrap_or(0) as usize, 0);
        for (bit, flight) in self.flights.iter_mut().enumerate() {
            let is_before = |ping: u32| ping.wrapping_sub(flight.pings) as i32 > 0;
            let is_lost = (bit < overtaken && !flight.hurried) || answered.is_some_and(is_before);
            if header.number >> bit & 1 == 0 && is_lost {
                (self.congestion).on_loss(header.ack + bit as u64, self.next);
                (flight.hurried, flight.pings) = (true, self.pings);
                wire.transmit(&self.route, &mut flight.packet);
                resent += 1;
                if resent == self.congestion.window() {
                    break;
                }
            }
        }
        if resent > 0 {
            // Its answer shows what is still missing.
            self.ping(wire);
        }
        resent as u64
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

    /// How many of the next ticks would only count down a wait that has grown.
    pub fn idle_ticks(&self) -> u32 {
        match self.wait > FIRST_WAIT && self.told == (self.expected, self.consumed) {
            true => self.countdown - 1,
            false => 0,
        }
    }

    /// A timer that was started again meanwhile has not waited them.
    pub fn skip_ticks(&mut self, count: u32) {
        if self.wait > FIRST_WAIT {
            self.countdown -= count.min(self.countdown - 1);
        }
    }

    /// Acknowledges and retries as due. Says whether there will be more to do.
    pub fn tick(&mut self, wire: &mut W) -> bool {
        if self.phase == Phase::Ended {
            return false;
        }
        if self.told != (self.expected, self.consumed) {
            self.signal(wire, Kind::Ack);
        }
        if self.phase == Phase::Open && self.is_flushed() && !self.starved {
            return false;
        }
        self.countdown -= 1;
        if self.countdown == 0 {
            self.wait = LONGEST_WAIT.min(self.wait * 2);
            // Senders that overran one receiver together must not all come back together.
            let scatter = (self.name ^ u64::from(self.pings)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            self.countdown = self.wait - (scatter >> 40) as u32 % (self.wait / 2);
            if self.unanswered > 0 {
                self.congestion.on_silence();
            }
            self.retry(wire);
        }
        true
    }

    pub fn retry(&mut self, wire: &mut W) {
        self.unanswered += 1;
        match self.phase {
            Phase::Opening(_) => self.signal_with(wire, Kind::Open, &wire.address()),
            Phase::Closing(0) => self.end(wire),
            Phase::Closing(tries) if self.is_flushed() => {
                self.phase = Phase::Closing(tries - 1);
                self.signal(wire, Kind::Close);
            }
            _ => self.ping(wire),
        }
    }

    pub fn end(&mut self, wire: &mut W) {
        (self.phase, self.silence) = (Phase::Ended, 0);
        self.early.clear();
        self.drop_flights(wire);
    }

    /// Stops sending what has not been acknowledged.
    pub fn drop_flights(&mut self, wire: &mut W) {
        for flight in std::mem::take(&mut self.flights) {
            wire.recycle(flight.packet);
        }
    }
}
