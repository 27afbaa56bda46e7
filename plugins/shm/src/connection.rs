//! An open connection.
#![forbid(unsafe_code)]

use crate::cma::{Cma, Gates};
use crate::direction::Direction;
use crate::doorbell::Doorbell;
use crate::packet::{self, MAX_PACKET};
use crate::poller::Polled;
use crate::ring::{Consumer, Producer};
use crate::watch::Call;
use polyrail_plugin_api::Error;
use rustix::{io::Errno, net::RecvFlags};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

/// The most packets read from one socket in one call.
const BATCH: usize = 16;
const CLOSED: &str = "the peer closed the connection, or its process ended";
const GARBAGE: &str = "the peer wrote garbage into the shared memory";

/// How the interface learns of a connection's messages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attention {
    Polled,
    /// By the doorbell.
    Dozing,
    /// By the doorbell and the socket.
    Asleep,
    /// It was reported lost.
    Never,
}

/// What a new connection has of the peer's process.
pub struct Contact {
    pub socket: Polled,
    /// Calls use the socket until this has come, and if it never does.
    pub doorbell: Option<Doorbell>,
}

/// The ways to the peer's process, which last until the connection ends.
struct Ways {
    socket: Arc<Polled>,
    doorbell: Option<Doorbell>,
    cma: Option<Cma>,
}

/// A counter, and when it was last seen to change.
pub struct Lull {
    count: u64,
    since: Instant,
}

impl Lull {
    pub fn new() -> Self {
        Self {
            count: 0,
            since: Instant::now(),
        }
    }

    /// For how long the counter has stood at `count`.
    pub fn length(&mut self, count: u64, now: Instant) -> std::time::Duration {
        if count != self.count {
            *self = Self { count, since: now };
        }
        now - self.since
    }
}

pub struct Connection {
    pub producer: Producer,
    pub consumer: Consumer,
    /// The ways to the peer, or why the connection ended.
    contact: Result<Ways, Error>,
    /// Nothing more is read from the ring.
    pub corrupt: bool,
    pub attention: Attention,
    /// It is on the interface's list of dozing connections, perhaps from an earlier doze.
    pub listed_dozing: bool,
    /// The same for the list of those that were put to sleep.
    pub listed_asleep: bool,
    pub arrivals: Lull,
    /// Present while the window holds pages.
    pub window_use: Option<Lull>,
    /// The room that had been returned when a send last blocked, until more is.
    pub blocked_at: Option<u64>,
}

impl Connection {
    pub fn new(
        contact: Result<Contact, Error>,
        [outgoing, incoming]: [Direction; 2],
        membarrier: bool,
        gates: Option<&Arc<Gates>>,
    ) -> Self {
        let contact = contact.map(|Contact { socket, doorbell }| {
            let (socket, words) = (Arc::new(socket), [outgoing.gate(), incoming.gate()]);
            Ways {
                cma: gates.and_then(|gates| Cma::new(gates, &socket, words)),
                socket,
                doorbell,
            }
        });
        Self {
            producer: Producer::new(outgoing, membarrier),
            consumer: Consumer::new(incoming, membarrier),
            contact,
            corrupt: false,
            attention: Attention::Polled,
            listed_dozing: false,
            listed_asleep: false,
            arrivals: Lull::new(),
            window_use: None,
            blocked_at: None,
        }
    }

    /// Why the connection ended, if it has.
    #[inline(always)]
    pub fn ending(&self) -> Option<&Error> {
        self.contact.as_ref().err()
    }

    pub fn cma(&mut self) -> Option<&mut Cma> {
        self.contact.as_mut().ok()?.cma.as_mut()
    }

    /// Returns the room of all that was read, and calls the peer if it waits for that.
    pub fn report(&mut self) {
        if let Some(call) = self.consumer.report() {
            self.call(call);
        }
    }

    /// Closes the socket. What is in the ring can still be read.
    pub fn end(&mut self, reason: impl std::fmt::Display) {
        if self.contact.is_ok() {
            self.producer.halt();
            self.contact = Err(Error::unreachable(reason));
        }
    }

    #[cold]
    pub fn end_as_corrupt(&mut self) -> Error {
        self.corrupt = true;
        self.consumer.halt();
        self.producer.halt();
        self.contact = Err(Error::invalid(GARBAGE));
        Error::invalid(GARBAGE)
    }

    /// Offers our doorbell. If too many descriptors are in flight, the peer does without.
    pub fn welcome(&self, doorbell: BorrowedFd<'_>) {
        if let Ok(contact) = &self.contact {
            let _ = packet::send(&contact.socket, packet::WELCOME, &[], &[doorbell]);
        }
    }

    /// Makes a peer that has stopped polling look at the segment. Gives `false`, and ends the
    /// connection, if the peer has refused it, and so may never read what was just written.
    #[cold]
    pub fn call(&mut self, call: Call) -> bool {
        let Ok(contact) = &self.contact else {
            return true;
        };
        if let Some(doorbell) = &contact.doorbell {
            doorbell.ring(call.bit);
        }
        if call.asleep || contact.doorbell.is_none() {
            // A full socket is readable already, and one closed in order is noticed in housekeeping.
            let sent = packet::send(&contact.socket, packet::WAKE, &[], &[]);
            let mut buffer = [0; MAX_PACKET];
            if let Err(Errno::PIPE | Errno::CONNRESET) = sent
                && let Ok([packet::REFUSAL, reason @ ..]) =
                    packet::read(&contact.socket, &mut buffer, RecvFlags::PEEK)
            {
                self.end(packet::refusal(reason));
                return false;
            }
        }
        true
    }

    /// Makes the peer's socket readable. A fault is met again by whatever uses the socket next.
    pub fn knock(&self) {
        if let Ok(contact) = &self.contact {
            let _ = packet::send(&contact.socket, packet::WAKE, &[], &[]);
        }
    }

    /// Reads the packets that have come.
    pub fn hear(&mut self) {
        let mut buffer = [0; MAX_PACKET];
        for _ in 0..BATCH {
            let Ok(contact) = &mut self.contact else {
                return;
            };
            let received = match packet::receive(&contact.socket, &mut buffer, RecvFlags::empty()) {
                Ok(received) => received,
                Err(Errno::AGAIN) => return,
                Err(error) => {
                    return self.end(format_args!("cannot read the peer's socket: {error}"));
                }
            };
            match &buffer[..received.length] {
                [] => self.end(CLOSED),
                [packet::WAKE] => {}
                [packet::WELCOME] => {
                    let file = received.files.first();
                    contact.doorbell = file.and_then(|file| Doorbell::map(file).ok());
                }
                [packet::REFUSAL, reason @ ..] => self.end(packet::refusal(reason)),
                _ => self.end("the peer wrote garbage to its socket"),
            }
        }
    }
}
