//! One connection: its state, and its sending side.

use crate::inbox::Inbox;
use crate::liveness::Watch;
use crate::outbox::{self, BATCH_BYTES, Outbox, Spares};
use crate::poller::{Poller, Source};
use crate::{frame, sys};
use polyrail_plugin_api::optional::{Position, Search};
use polyrail_plugin_api::{Call, ConnectionId, Error, Events, Message, Result, Sent};
use polyrail_plugin_kit::Descriptor;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use std::{fmt::Display, net::SocketAddr, os::fd::AsFd};

pub struct Connection {
    id: ConnectionId,
    pub socket: Descriptor,
    pub peer: SocketAddr,
    pub inbox: Inbox,
    outbox: Option<Box<Outbox>>,
    /// In bytes of frames. `delivered` is as it was when the kernel was last asked.
    position: Position,
    pub watch: Watch,
    /// Why it is broken. It is still read until nothing is left.
    pub failure: Option<Error>,
    /// The host has been told of the failure.
    pub lost: bool,
    /// The socket has no room, or is still connecting. No send is taken meanwhile.
    pub blocked: bool,
    /// It is read on every progress call, so epoll need not watch its input.
    pub unwatched: bool,
    /// It is in the interface's list of connections to read, or of those to flush.
    pub in_reads: bool,
    pub in_flushes: bool,
    interest: EventFlags,
}

impl Connection {
    pub fn new(id: ConnectionId, socket: Descriptor, peer: SocketAddr) -> Self {
        Self {
            id,
            socket,
            peer,
            inbox: Inbox::new(),
            outbox: None,
            position: Position::default(),
            watch: Watch::new(),
            failure: None,
            lost: false,
            blocked: false,
            unwatched: false,
            in_reads: false,
            in_flushes: false,
            interest: EventFlags::empty(),
        }
    }

    /// Records the first cause of failure.
    #[cold]
    pub fn fail(&mut self, cause: impl Display) {
        let peer = self.peer;
        let describe =
            || Error::unreachable(format!("the TCP connection with {peer} ended: {cause}"));
        self.failure.get_or_insert_with(describe);
    }

    /// Brings the epoll set up to date with the connection's state.
    #[inline]
    pub fn update_interest(&mut self, poller: &Poller) {
        let mut wanted = EventFlags::empty();
        wanted.set(EventFlags::IN, !self.lost && !self.unwatched);
        wanted.set(EventFlags::OUT, !self.lost && self.blocked);
        if wanted == self.interest {
            return;
        }
        let source = Source::Connection(self.id);
        let changed = if wanted.is_empty() {
            poller.remove(&self.socket);
            Ok(())
        } else if self.interest.is_empty() {
            poller.add(&self.socket, source, wanted)
        } else {
            poller.modify(&self.socket, source, wanted)
        };
        match changed {
            Ok(()) => self.interest = wanted,
            Err(error) => self.fail(error),
        }
    }

    /// Whether it holds sends that are not complete.
    #[inline]
    pub fn is_sending(&self) -> bool {
        self.outbox.is_some()
    }

    #[inline]
    pub fn send(&mut self, message: Message<'_>, spares: &mut Spares) -> Sent {
        if self.blocked || self.failure.is_some() {
            return Sent::WouldBlock;
        }
        let urgent = !message.may_batch() || message.payload_len() >= BATCH_BYTES;
        let (mut written, length) = (0, frame::length(&message));
        if urgent && self.outbox.as_ref().is_none_or(|outbox| outbox.is_empty()) {
            match outbox::write_one(self.socket.as_fd(), &message, &mut spares.scratch) {
                Ok(count) if count == length => {
                    self.position.sent += length as u64;
                    return Sent::Taken;
                }
                Ok(count) => (written, self.blocked) = (count, true),
                Err(error) => {
                    self.write_failed(error);
                    return Sent::WouldBlock;
                }
            }
        }
        let outbox = match Self::room_in(&mut self.outbox, spares) {
            Ok(outbox) => outbox,
            Err(error) => {
                // Progress empties what it holds, and the same memory then serves again.
                if written > 0 || self.outbox.as_ref().is_none_or(|outbox| outbox.is_idle()) {
                    self.fail(error);
                }
                return Sent::WouldBlock;
            }
        };
        let call = message.call();
        self.position.sent += length as u64;
        outbox.push(message, written);
        if urgent || outbox.is_full() {
            self.write(call);
        }
        Sent::Taken
    }

    #[inline]
    fn room_in<'a>(
        outbox: &'a mut Option<Box<Outbox>>,
        spares: &mut Spares,
    ) -> Result<&'a mut Outbox> {
        let outbox = match outbox {
            Some(outbox) => outbox,
            None => outbox.insert(spares.take()?),
        };
        outbox.make_room()?;
        Ok(outbox)
    }

    fn write(&mut self, call: Call<'_>) {
        if let Some(outbox) = &mut self.outbox
            && !(outbox.is_empty() || self.blocked || self.failure.is_some())
        {
            match outbox.write(self.socket.as_fd(), call) {
                Ok(whole) => self.blocked = !whole,
                Err(error) => self.write_failed(error),
            }
        }
    }

    fn write_failed(&mut self, error: Errno) {
        match error {
            Errno::AGAIN | Errno::INTR => self.blocked = true,
            _ => self.fail(error),
        }
    }

    /// Writes what is held, and completes what has left.
    pub fn flush(&mut self, spares: &mut Spares, events: &mut Events<'_>) {
        self.write(events.call());
        if let Some(outbox) = &mut self.outbox {
            outbox.report(events);
        }
        if let Some(outbox) = self.outbox.take_if(|outbox| outbox.is_empty()) {
            spares.give(outbox);
        }
    }

    /// How much was taken, and how much of that the peer's kernel has acknowledged.
    pub fn position(&mut self) -> Position {
        let Position { sent, delivered } = &mut self.position;
        let written = *sent - self.outbox.as_ref().map_or(0, |it| it.unwritten()) as u64;
        if *delivered < written
            && let Ok(unacknowledged) = sys::unacknowledged(self.socket.as_fd())
        {
            *delivered = written
                .saturating_sub(unacknowledged as u64)
                .max(*delivered);
        }
        self.position
    }

    pub fn recall(&mut self, search: &mut Search<'_>) {
        self.inbox.recall(search);
        if let Some(outbox) = &mut self.outbox {
            outbox.recall(search);
        }
    }

    /// Hands back everything it holds. Gives the socket if the peer may still be reading.
    pub fn end(mut self, poller: &Poller, events: &mut Events<'_>) -> Option<(Descriptor, Watch)> {
        self.write(events.call());
        poller.remove(&self.socket);
        let error = self.failure.clone().unwrap_or_else(Error::cancelled);
        if let Some(outbox) = &mut self.outbox {
            outbox.abandon(&error, events);
        }
        self.inbox.abandon(&error, events);
        self.failure.is_none().then_some((self.socket, self.watch))
    }
}
