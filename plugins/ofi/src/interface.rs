//! One worker's use of one device.
//!
//! Events are reported with no lock held, since the host may deregister memory from within one.
#![forbid(unsafe_code)]

use crate::exchange::{Name, Notice, Packet};
use crate::fabric::{Buffer, Direction, unless_exiting};
use crate::station::{SHORTEST_PAUSE, State, Station, TICK};
use crate::transfers::{Outcome, Transfers};
use crate::wire::{Address, Frame};
use polyrail_plugin_api::optional::{
    Arrived, Delivery, Next, Position, SHORT_HEADER, Short, Transfer, Wakeup,
};
use polyrail_plugin_api::{
    Completion, ConnectionId, Connections, Error, Events, Flow, Interface, LogLevel, Message,
    Reach, Result, Sent, Status, copy, log,
};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The longest that a close waits within an exit handler.
const AT_EXIT: Duration = Duration::from_secs(10);

pub struct OfiInterface {
    /// The station for its messages, which no other interface has.
    home: Arc<Station>,
    /// The station with the device's regions. The first interface on a device has one for both.
    memory: Arc<Station>,
    address: Address,
    realm_variable: Option<&'static str>,
    linger: Duration,

    names: Connections<Name>,
    connections: FxHashMap<Name, ConnectionId>,
    /// Taken from the exchange, and not yet reported.
    inbox: VecDeque<(Name, Notice)>,
    /// How many bytes of frames the first of those has had delivered.
    delivered: usize,
    /// To give back when the lock is next taken.
    spent: Vec<Buffer>,
    /// Sends that are complete once the batches have left.
    batched: Vec<Completion>,
    /// A short message has left since the last poll, so those that follow are a burst.
    is_in_burst: bool,
    /// The next progress must report that something moved.
    has_moved: bool,
    /// Used, and dropped, only under the lock of `memory`.
    transfers: Transfers,
}

pub struct Setup {
    pub home: Arc<Station>,
    pub memory: Arc<Station>,
    pub address: Address,
    pub realm_variable: Option<&'static str>,
    pub linger: Duration,
    pub confirms_gets: bool,
}

impl OfiInterface {
    pub fn new(setup: Setup) -> Self {
        Self {
            home: setup.home,
            memory: setup.memory,
            address: setup.address,
            realm_variable: setup.realm_variable,
            linger: setup.linger,
            names: Connections::default(),
            connections: FxHashMap::default(),
            inbox: VecDeque::new(),
            delivered: 0,
            spent: Vec::new(),
            batched: Vec::new(),
            is_in_burst: false,
            has_moved: false,
            transfers: Transfers::new(setup.confirms_gets),
        }
    }

    fn judge(&self, address: &[u8]) -> Result<Address> {
        let peer = Address::decode(address).ok_or_else(|| {
            Error::invalid("the peer's ofi address is damaged or of another version")
        })?;
        let (ours, theirs) = (&self.address.dialect, &peer.dialect);
        let (from, to) = (self.address.socket.ip(), peer.socket.ip());
        let realms = [&ours.realm, &theirs.realm];
        Err(Error::unreachable(if ours.provider != theirs.provider {
            let (ours, theirs) = (&ours.provider, &theirs.provider);
            format!(
                "the peer uses the provider {theirs}, not {ours}; give both the same libfabric and ofi.provider"
            )
        } else if ours.packet != theirs.packet {
            format!(
                "the peer's packets have {} bytes, not {}",
                theirs.packet, ours.packet
            )
        } else if realms[0] != realms[1] && !realms.iter().any(|it| it.is_empty()) {
            let variable = self.realm_variable.unwrap_or_default();
            format!("the peer has another value of {variable}; start both in one job")
        } else if from.is_loopback() != to.is_loopback() || from.is_ipv4() != to.is_ipv4() {
            format!("a socket on {from} cannot reach {to}; see ofi.socket_device")
        } else {
            return Ok(peer);
        }))
    }

    fn remember(&mut self, name: Name, connection: ConnectionId) {
        self.connections.insert(name, connection);
        self.names.insert(connection, name);
    }

    /// `None` for a link that the host has refused or disconnected, or has seen lost.
    #[inline]
    fn connection(&self, name: Name) -> Option<ConnectionId> {
        self.connections.get(&name).copied()
    }

    /// Drives the exchange, and refills the inbox if that is empty.
    #[inline]
    fn poll(&mut self, housekeeping: bool) -> Result<()> {
        self.is_in_burst = false;
        let mut state = self.home.attend();
        let State {
            exchange,
            domain,
            broken,
            ..
        } = &mut *state;
        if let Some(error) = broken {
            return Err(error.clone());
        }
        while let Some(buffer) = self.spent.pop() {
            exchange.recycle(buffer);
        }
        let mut drive = || {
            if housekeeping {
                exchange.tend(domain, Instant::now())?;
            }
            if self.inbox.is_empty() {
                exchange.poll(domain, true)?;
                exchange.take_notices(domain, &mut self.inbox);
            } else {
                exchange.flush(domain);
            }
            self.has_moved |= exchange.take_unblocked();
            Ok(())
        };
        drive().inspect_err(|error: &Error| *broken = Some(error.clone()))
    }

    #[inline]
    fn pop(&mut self) {
        self.delivered = 0;
        if let Some((_, Notice::Packet(Packet::InPlace(buffer)))) = self.inbox.pop_front() {
            self.spent.push(buffer);
        }
    }

    /// Reports what is in the inbox, until the host has had enough.
    fn deliver(&mut self, events: &mut Events<'_>) {
        while let Some(&(name, ref notice)) = self.inbox.front() {
            match (notice, self.connection(name)) {
                (Notice::Packet(packet), Some(connection)) => {
                    let mut rest = &packet.frames()[self.delivered..];
                    while let Some((frame, after)) = Frame::split(rest) {
                        rest = after;
                        if events.message(connection, frame.header, frame.payload) == Flow::ENOUGH {
                            self.delivered = packet.frames().len() - rest.len();
                            if rest.is_empty() {
                                self.pop();
                            }
                            return;
                        }
                    }
                    if !rest.is_empty() {
                        self.connections.remove(&name);
                        events.lost(connection, "the peer sent a malformed packet");
                    }
                }
                (Notice::Opened, _) => match events.accepted() {
                    Some(connection) => self.remember(name, connection),
                    None => self.close_link(name),
                },
                (
                    &Notice::Answer {
                        ticket,
                        is_registered,
                    },
                    Some(connection),
                ) => {
                    let domain = &mut self.memory.lock().domain;
                    (self.transfers).answered(domain, connection, ticket, is_registered);
                }
                (Notice::Lost(reason), Some(connection)) => {
                    events.lost(connection, reason);
                    self.connections.remove(&name);
                }
                (_, None) => {}
            }
            self.pop();
        }
    }

    fn close_link(&self, name: Name) {
        let State {
            exchange, domain, ..
        } = &mut *self.home.lock();
        exchange.close(domain, name);
    }

    /// Completes the batched sends, which must have left.
    fn complete_batched(&mut self, events: &mut Events<'_>) {
        self.batched
            .drain(..)
            .for_each(|send| events.complete(send));
    }

    pub fn transfer(
        &mut self,
        connection: ConnectionId,
        direction: Direction,
        transfer: Transfer<'_>,
    ) -> Result<Sent> {
        let name = *self.names.get(connection)?;
        if !self.transfers.knows(connection) {
            match self.home.lock().exchange.memory_of(name)? {
                Some(memory) => self.transfers.meet(connection, memory),
                None => return Ok(Sent::WouldBlock),
            }
        }
        let started = (self.transfers).start(
            &mut self.memory.lock().domain,
            connection,
            direction,
            transfer,
        );
        self.ask_questions();
        started.inspect_err(|error| {
            if error.status() != Status::DENIED {
                self.home.lock().exchange.lose(name, error);
            }
        })
    }

    fn ask_questions(&mut self) {
        for question in self.transfers.questions.drain(..) {
            if let Ok(&mut name) = self.names.get(question.connection) {
                let State {
                    exchange, domain, ..
                } = &mut *self.home.lock();
                exchange.ask(domain, name, question.ticket, question.region);
            }
        }
    }

    /// Says whether there was any.
    fn report_transfers(&mut self, events: &mut Events<'_>) -> bool {
        self.ask_questions();
        let has_any = !self.transfers.outcomes.is_empty();
        while let Some(outcome) = self.transfers.outcomes.pop_front() {
            match outcome {
                Outcome::Done(completion) => events.complete(completion),
                Outcome::Failed(completion, error) => events.fail(completion, &error),
                Outcome::Break(connection, error) => {
                    if let Ok(&mut name) = self.names.get(connection) {
                        self.home.lock().exchange.lose(name, error);
                    }
                }
            }
        }
        has_any
    }

    fn cancel_transfers(&mut self, connection: ConnectionId, start: Instant) {
        // The lock is let go between steps, as the peer may be another worker on this device.
        while self.transfers.knows(connection)
            && !(self.transfers).cancel(&mut self.memory.lock().domain, connection, start)
        {
            std::thread::sleep(SHORTEST_PAUSE);
        }
    }
}

impl Interface for OfiInterface {
    fn address(&self) -> Vec<u8> {
        self.address.encode()
    }

    fn reach(&self, address: &[u8]) -> Result<Reach> {
        self.judge(address).map(|_| Reach::DIRECT)
    }

    fn connect(&mut self, connection: ConnectionId, address: &[u8]) -> Result<()> {
        let peer = self.judge(address)?;
        let name = self.home.lock().exchange.dial(peer.socket, peer.secret)?;
        self.remember(name, connection);
        Ok(())
    }

    fn disconnect(&mut self, connection: ConnectionId, events: &mut Events<'_>) {
        let Some(name) = self.names.remove(connection) else {
            return;
        };
        self.connections.remove(&name);
        self.cancel_transfers(connection, Instant::now());
        let mut state = self.home.lock();
        let State {
            exchange, domain, ..
        } = &mut *state;
        exchange.flush(domain);
        exchange.close(domain, name);
        drop(state);
        self.complete_batched(events);
        self.report_transfers(events);
    }

    fn send(&mut self, connection: ConnectionId, message: Message<'_>) -> Result<Sent> {
        let name = *self.names.get(connection)?;
        let State {
            exchange, domain, ..
        } = &mut *self.home.lock();
        let (contents, may_batch) = (
            (message.header(), message.payload_len()),
            message.may_batch(),
        );
        let sent = exchange.send(domain, name, contents, may_batch, |to| {
            message.copy_payload(to)
        })?;
        // The program then calls progress, and so the batch need not wait for the helper.
        if may_batch && sent == Sent::Taken {
            self.batched.push(message.defer());
        }
        Ok(sent)
    }

    fn progress(&mut self, events: &mut Events<'_>, housekeeping: bool) -> Result<bool> {
        if housekeeping || self.inbox.is_empty() || !self.batched.is_empty() {
            self.poll(housekeeping)?;
        }
        let mut moved = std::mem::take(&mut self.has_moved)
            || !self.inbox.is_empty()
            || !self.batched.is_empty();
        self.complete_batched(events);
        self.deliver(events);
        if !self.transfers.is_idle() {
            self.transfers.poll(&mut self.memory.lock().domain)?;
            if housekeeping {
                self.transfers.keep_house(Instant::now());
            }
            moved |= self.report_transfers(events);
        }
        Ok(moved)
    }

    fn close(mut self, events: &mut Events<'_>) {
        if self.home.is_inherited() {
            return std::mem::forget(self);
        }
        let start = Instant::now();
        for connection in self.names.ids() {
            self.cancel_transfers(connection, start);
        }
        let mut state = self.home.lock();
        let State {
            exchange, domain, ..
        } = &mut *state;
        exchange.close_all(domain);
        drop(state);
        self.complete_batched(events);
        self.report_transfers(events);

        loop {
            let mut state = self.home.attend();
            let moved = state
                .broken
                .is_none()
                .then(|| state.stand_in(Instant::now()));
            let (Some(Ok(moved)), true) = (moved, state.exchange.has_unconfirmed_packets()) else {
                break;
            };
            // At exit the helper has stopped, so a peer in this process would never answer.
            let is_exiting = unless_exiting(|| ()).is_none();
            if start.elapsed()
                >= self
                    .linger
                    .min(if is_exiting { AT_EXIT } else { Duration::MAX })
            {
                let line = "a worker closed before a peer had its last messages, so they may be lost; see ofi.linger";
                break log(LogLevel::WARN, line);
            }
            drop(state);
            if !moved {
                std::thread::sleep((start.elapsed() / 8).clamp(SHORTEST_PAUSE, TICK));
            }
        }
    }
}

impl Drop for OfiInterface {
    fn drop(&mut self) {
        let memory = self.memory.lock();
        self.transfers = Transfers::default();
        drop(memory);
        while !self.inbox.is_empty() {
            self.pop();
        }
        let exchange = &mut self.home.lock().exchange;
        self.spent
            .drain(..)
            .for_each(|buffer| exchange.recycle(buffer));
        exchange.vacate();
    }
}

impl Delivery for OfiInterface {
    fn delivery(&mut self, connection: ConnectionId) -> Result<Position> {
        let name = *self.names.get(connection)?;
        let State {
            exchange, domain, ..
        } = &mut *self.home.lock();
        exchange.position(domain, name)
    }
}

impl Wakeup for OfiInterface {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.home.alarm().as_fd()
    }

    fn arm(&mut self) -> Result<bool> {
        let has_work = self.has_moved
            || !self.inbox.is_empty()
            || !self.batched.is_empty()
            || !self.transfers.outcomes.is_empty();
        Ok(!has_work && self.home.sleep(self.transfers.pause())?)
    }
}

impl Short for OfiInterface {
    #[inline]
    fn send_short(
        &mut self,
        connection: ConnectionId,
        header: [u8; SHORT_HEADER],
        payload: &[u8],
    ) -> bool {
        // The host then sends with leave to batch, and many messages share one packet.
        if std::mem::replace(&mut self.is_in_burst, true) {
            return false;
        }
        let Ok(&mut name) = self.names.get(connection) else {
            return false;
        };
        let State {
            exchange, domain, ..
        } = &mut *self.home.lock();
        let fill = |to: &mut [u8]| copy::slice(to, payload);
        exchange.send(domain, name, (&header, payload.len()), false, fill) == Ok(Sent::Taken)
    }

    #[inline]
    fn take_short(&mut self) -> Next<impl Iterator<Item = Arrived<'_>>> {
        // The last call's messages were in this packet.
        if matches!(self.inbox.front(), Some((_, Notice::Packet(it))) if it.frames().len() == self.delivered)
        {
            self.pop();
        }
        if !self.batched.is_empty() || !self.transfers.is_idle() {
            return Next::Other;
        }
        if self.inbox.is_empty() && self.poll(false).is_err() || self.has_moved {
            return Next::Other;
        }
        let Some((name, notice)) = self.inbox.front() else {
            return Next::Nothing;
        };
        let (Notice::Packet(packet), Some(connection)) = (notice, self.connection(*name)) else {
            return Next::Other;
        };
        let (frames, delivered) = (packet.frames(), &mut self.delivered);
        let mut messages = std::iter::from_fn(move || {
            let (frame, rest) = Frame::split(&frames[*delivered..])?;
            let header = frame.header.try_into().ok()?;
            *delivered = frames.len() - rest.len();
            Some((header, frame.payload))
        });
        match messages.next() {
            Some(first) => Next::Messages(connection, first, messages),
            None => Next::Other,
        }
    }
}
