//! An open connection.
#![forbid(unsafe_code)]

use crate::doorbell::Doorbell;
use crate::lane::Lane;
use crate::packet::{self, MAX_PACKET};
use crate::peer;
use crate::poller::{Polled, Poller, Source, is_readable};
use crate::ring::{Consumer, Producer};
use crate::watch::Call;
use polyrail_plugin_api::{Error, LogLevel, log};
use rustix::{io::Errno, net::RecvFlags, process::Pid};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

/// The most packets read from one socket in one call.
const BATCH: usize = 16;
pub const EXITED: &str = "the peer's process ended";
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

/// The ways to the peer's process, which last until the connection ends.
struct Contact {
    socket: Polled,
    _exit: Option<Polled>,
    /// Calls use the socket until this has come, and if it never does.
    doorbell: Option<Doorbell>,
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

pub struct Link {
    pub producer: Producer,
    pub consumer: Consumer,
    /// The ways to the peer, or why the connection ended.
    contact: Result<Contact, Error>,
    /// Nothing more is read from the ring.
    pub corrupt: bool,
    pub attention: Attention,
    /// It is on the interface's list of dozing connections, perhaps from an earlier doze.
    pub listed_dozing: bool,
    pub arrivals: Lull,
    /// Present while the window holds pages.
    pub window_use: Option<Lull>,
    /// The room that had been returned when a send last blocked, until more is.
    pub blocked_at: Option<u64>,
    pub pid: Option<Pid>,
}

impl Link {
    pub fn new(
        id: u32,
        poller: &Poller,
        socket: Polled,
        doorbell: Option<Doorbell>,
        [outgoing, incoming]: [Lane; 2],
        membarrier: bool,
    ) -> Self {
        let pid = peer::pid(socket.as_fd());
        let notice = peer::exit_notice(socket.as_fd());
        let exited = notice
            .as_ref()
            .map_or_else(|error| *error == Errno::SRCH, is_readable);
        let exit = notice
            .map_err(|error| std::io::Error::from(error).into())
            .and_then(|notice| poller.add(notice, Source::Exit(id)));
        if let (Err(error), false) = (&exit, exited) {
            log(
                LogLevel::INFO,
                format_args!("shm: only its socket will tell of a peer's end: {error}"),
            );
        }
        let contact = Contact {
            socket,
            _exit: exit.ok(),
            doorbell,
        };
        Self {
            producer: Producer::new(outgoing, membarrier),
            consumer: Consumer::new(incoming, membarrier),
            contact: if exited {
                Err(Error::unreachable(EXITED))
            } else {
                Ok(contact)
            },
            corrupt: false,
            attention: Attention::Polled,
            listed_dozing: false,
            arrivals: Lull::new(),
            window_use: None,
            blocked_at: None,
            pid,
        }
    }

    /// Why the connection ended, if it has.
    #[inline(always)]
    pub fn ending(&self) -> Option<&Error> {
        self.contact.as_ref().err()
    }

    /// Closes the socket. What is in the ring can still be read.
    pub fn end(&mut self, reason: impl std::fmt::Display) {
        if self.contact.is_ok() {
            self.contact = Err(Error::unreachable(reason));
        }
    }

    #[cold]
    pub fn end_as_corrupt(&mut self) -> Error {
        self.corrupt = true;
        self.consumer.halt();
        self.contact = Err(Error::invalid(GARBAGE));
        Error::invalid(GARBAGE)
    }

    /// Offers our doorbell. If too many descriptors are in flight, the peer does without.
    pub fn welcome(&self, doorbell: BorrowedFd<'_>) {
        if let Ok(contact) = &self.contact {
            let _ = packet::send(&contact.socket, packet::WELCOME, &[], &[doorbell]);
        }
    }

    /// Makes a peer that has stopped polling look at the segment.
    #[cold]
    pub fn call(&self, call: Call) {
        let Ok(contact) = &self.contact else { return };
        if let Some(doorbell) = &contact.doorbell {
            doorbell.ring(call.bit);
        }
        if call.asleep || contact.doorbell.is_none() {
            // A full socket is readable already, and a closed one is noticed in housekeeping.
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
                // Reported once, ahead of the packets that are still queued.
                Err(Errno::CONNRESET) => continue,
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
