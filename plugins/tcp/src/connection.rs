//! One connection: its state, and its sending side.

use crate::flood::{self, Flood, Step};
use crate::inbox::Inbox;
use crate::liveness::Watch;
use crate::outbox::{self, BATCH_BYTES, Outbox, Spares};
use crate::poller::{Poller, Source};
use crate::tunnel::{Pipe, Tunnel};
use crate::{frame, sys};
use polyrail_plugin_api::optional::{FlowState, Position, Pressure, Search};
use polyrail_plugin_api::{Call, ConnectionId, Error, Events, Message, Result, Sent};
use polyrail_plugin_kit::Descriptor;
use rustix::event::epoll::EventFlags;
use rustix::{io::Errno, net::sockopt};
use std::{fmt::Display, net::SocketAddr, os::fd::AsFd, time::Instant};

pub struct Connection {
    id: ConnectionId,
    pub socket: Descriptor,
    pub tunnel: Option<Box<dyn Tunnel>>,
    pub peer: SocketAddr,
    pub inbox: Inbox,
    outbox: Option<Box<Outbox>>,
    pub flood: Flood,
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
    pub fn new(
        id: ConnectionId,
        socket: Descriptor,
        tunnel: Option<Box<dyn Tunnel>>,
        peer: SocketAddr,
    ) -> Self {
        let mut connection = Self {
            id,
            socket,
            tunnel,
            peer,
            inbox: Inbox::new(),
            outbox: None,
            flood: Flood::default(),
            position: Position::default(),
            watch: Watch::new(),
            failure: None,
            lost: false,
            blocked: false,
            unwatched: false,
            in_reads: false,
            in_flushes: false,
            interest: EventFlags::empty(),
        };
        connection.flush_tunnel();
        connection
    }

    /// Records the first cause of failure, or the tunnel's. A peer's alert says more than the reset
    /// that follows it, which a write may notice first.
    #[cold]
    pub fn fail(&mut self, cause: impl Display) {
        let (peer, tunnel) = (self.peer, self.tunnel.as_ref());
        let kind = if tunnel.is_some() { "TLS" } else { "TCP" };
        let describe = |cause: &dyn Display| {
            Error::unreachable(format!("the {kind} connection with {peer} ended: {cause}"))
        };
        match tunnel.and_then(|it| it.fault()) {
            Some(fault) => self.failure = Some(describe(&fault)),
            None => _ = self.failure.get_or_insert_with(|| describe(&cause)),
        }
    }

    /// As [`Inbox::read`].
    #[inline]
    pub fn read(&mut self, buffer: &mut [u8], call: Call<'_>) -> rustix::io::Result<Option<usize>> {
        let socket = self.socket.as_fd();
        let Some(tunnel) = self.tunnel.as_deref_mut() else {
            return self.inbox.read(socket, buffer, call);
        };
        let read = self.inbox.read_through((tunnel, socket), buffer, call);
        if tunnel.fault().is_some() {
            self.fail(Errno::PROTO);
        }
        read
    }

    /// Whether a read has left its tunnel with something to write, or has let held sends go.
    #[inline]
    pub fn has_tunnel_work(&self) -> bool {
        self.tunnel.as_ref().is_some_and(|tunnel| {
            !self.blocked && (tunnel.has_unsent() || (tunnel.is_open() && self.is_sending()))
        })
    }

    #[inline]
    fn is_handshaking(&self) -> bool {
        self.tunnel.as_ref().is_some_and(|tunnel| !tunnel.is_open())
    }

    #[inline]
    fn flush_tunnel(&mut self) {
        if let Some(tunnel) = &mut self.tunnel
            && !(self.blocked || self.failure.is_some())
            && let Err(error) = tunnel.flush(self.socket.as_fd())
        {
            self.write_failed(error);
        }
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

    /// Comes before a send while a flood is likely. Says whether a new period of corking has begun.
    pub fn follow_flood(&mut self, message: &Message<'_>) -> bool {
        let fits = message.may_batch() && message.payload_len() <= flood::LONGEST;
        let step = self
            .flood
            .on_send(fits && !self.is_sending(), Instant::now());
        // If the kernel refuses, the sends only leave one by one.
        let _ = match step {
            Step::Nothing => Ok(()),
            Step::Cork | Step::Uncork => sockopt::set_tcp_cork(&self.socket, step == Step::Cork),
            // Setting this again sends what the cork holds.
            Step::Push => sockopt::set_tcp_nodelay(&self.socket, true),
        };
        matches!(step, Step::Cork | Step::Push)
    }

    #[inline]
    pub fn send(&mut self, message: Message<'_>, spares: &mut Spares) -> Sent {
        if self.blocked || self.failure.is_some() {
            return Sent::WouldBlock;
        }
        // Sends are taken during a handshake, which waits for the peer's program. A refusal would
        // tell the host that its machine has not answered, and that has a deadline.
        let is_early = self.is_handshaking();
        if is_early && self.outbox.as_ref().is_some_and(|outbox| outbox.is_full()) {
            return Sent::WouldBlock;
        }
        let may_wait = message.may_batch() && !self.flood.is_corked();
        let urgent = !is_early && (!may_wait || message.payload_len() >= BATCH_BYTES);
        let (mut written, length) = (0, frame::length(&message));
        if urgent && self.outbox.as_ref().is_none_or(|outbox| outbox.is_empty()) {
            let (socket, tunnel) = (self.socket.as_fd(), &mut self.tunnel);
            match outbox::write_one(Pipe { socket, tunnel }, &message, &mut spares.scratch) {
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
                if self.blocked || self.outbox.as_ref().is_none_or(|outbox| outbox.is_idle()) {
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
        self.flush_tunnel();
        let may_write = !(self.blocked || self.failure.is_some() || self.is_handshaking());
        if let Some(outbox) = self
            .outbox
            .as_mut()
            .filter(|it| may_write && !it.is_empty())
        {
            let (socket, tunnel) = (self.socket.as_fd(), &mut self.tunnel);
            match outbox.write(Pipe { socket, tunnel }, call) {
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
        match &self.outbox {
            _ if self.flood.on_progress() => _ = sockopt::set_tcp_cork(&self.socket, false),
            Some(it) if it.is_lone(flood::LONGEST) => self.flood.on_lone_batch(Instant::now),
            _ => self.flood.on_other_traffic(),
        }
        self.write(events.call());
        if let Some(outbox) = &mut self.outbox {
            outbox.report(events);
        }
        if let Some(outbox) = self.outbox.take_if(|outbox| outbox.is_empty()) {
            spares.give(outbox);
        }
    }

    /// How much was taken, and how much of that the peer's kernel has acknowledged. With a
    /// tunnel this may understate until the kernel's queue is empty.
    pub fn position(&mut self) -> Position {
        let Position { sent, delivered } = &mut self.position;
        let written = *sent - self.outbox.as_ref().map_or(0, |it| it.unwritten()) as u64;
        if *delivered < written
            && let Ok(unacknowledged) = sys::unacknowledged(self.socket.as_fd())
        {
            // The peer can open no part of a record until it has the whole.
            let partial = self.tunnel.as_ref().filter(|_| unacknowledged > 0);
            let unopened = partial.map_or(0, |tunnel| tunnel.longest_record());
            *delivered = written
                .saturating_sub((unacknowledged + unopened) as u64)
                .max(*delivered);
        }
        self.position
    }

    /// What holds up its sending, for a peer on another machine.
    pub fn flow_state(&self) -> FlowState {
        /// A window this wide is no sign of a slow reader, even if the path keeps it full.
        const WIDE_WINDOW: u64 = 1 << 20;
        let Ok(info) = sys::tcp_info(self.socket.as_fd()) else {
            return FlowState::default();
        };
        let has_room = info.window.is_none_or(|window| {
            window >= WIDE_WINDOW.min(info.bytes_in_flight + 2 * info.segment_bytes)
        });
        FlowState {
            delivered: info.bytes_acknowledged,
            round_trip_ns: info.least_round_trip_us.map_or(0, |it| it * 1000),
            pressure: match (info.unsent_bytes, info.bytes_in_flight) {
                (0, 0) if !self.is_sending() => Pressure::IDLE,
                (1.., _) if has_room => Pressure::HELD_BACK,
                _ => Pressure::BUSY,
            },
        }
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
