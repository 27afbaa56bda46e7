//! Deciding which connections to read and flush, and doing it.
//!
//! The few connections that were read lately are *hot*: each call reads them without asking epoll
//! first, which saves a system call on the way of every message.

use crate::connection::Connection;
use crate::interface::TcpInterface;
use crate::lull::Lull;
use crate::poller::{Poller, Source};
use crate::socket;
use polyrail_plugin_api::{ConnectionId, Events, Flow, Result};
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;
use std::os::fd::{AsFd, RawFd};
use std::{collections::VecDeque, ops::Range, time::Instant};

const MOST_HOT: usize = 2;
/// A hot connection leaves the epoll set after this many calls, which spares each arriving packet
/// a callback. A worker that sleeps often never gets so far.
const CALLS_TO_UNWATCH: u32 = 256;
/// It stops being hot after this many calls that found nothing.
const CALLS_TO_COOL: u32 = 4096;
/// While some are hot and the rest quiet, epoll is asked once in this many calls.
const CALLS_PER_POLL: u32 = 16;
const READS_PER_TURN: usize = 4;
const ACCEPTS_PER_TURN: usize = 32;

struct Hot {
    id: ConnectionId,
    calls: u32,
    last_active: u32,
}

#[derive(Default)]
pub struct Schedule {
    flushes: Vec<ConnectionId>,
    reads: VecDeque<ConnectionId>,
    /// Bytes in the shared buffer that the host has put off. Nothing is read until they are gone.
    undelivered: Option<(ConnectionId, Range<usize>)>,
    hot: Vec<Hot>,
    /// Calls since epoll last told of a connection that is not hot.
    quiet_calls: u32,
    pub lull: Lull,
}

impl Schedule {
    #[inline]
    pub fn flush_soon(&mut self, id: ConnectionId, connection: &mut Connection) {
        if !std::mem::replace(&mut connection.in_flushes, true) {
            self.flushes.push(id);
        }
    }

    #[inline]
    fn read_soon(&mut self, id: ConnectionId, connection: &mut Connection) {
        if !connection.lost && !std::mem::replace(&mut connection.in_reads, true) {
            self.reads.push_back(id);
        }
    }

    /// Acts on a change in a connection's state.
    #[inline]
    pub fn settle(&mut self, id: ConnectionId, connection: &mut Connection, poller: &Poller) {
        connection.update_interest(poller);
        if connection.failure.is_some() {
            self.read_soon(id, connection);
        }
    }

    pub fn forget(&mut self, id: ConnectionId) {
        self.flushes.retain(|&other| other != id);
        self.reads.retain(|&other| other != id);
        self.undelivered.take_if(|(other, _)| *other == id);
        self.hot.retain(|hot| hot.id != id);
    }

    #[inline]
    fn heat(&mut self, id: ConnectionId) {
        if let Some(hot) = self.hot.iter_mut().find(|hot| hot.id == id) {
            hot.last_active = hot.calls;
        } else if self.hot.len() < MOST_HOT {
            let (calls, last_active) = (0, 0);
            self.hot.push(Hot {
                id,
                calls,
                last_active,
            });
        }
    }

    #[inline]
    fn has_work(&self) -> bool {
        self.undelivered.is_some() || !self.flushes.is_empty() || !self.reads.is_empty()
    }

    #[inline]
    fn poll_is_due(&mut self) -> bool {
        self.quiet_calls = self.quiet_calls.wrapping_add(1);
        self.hot.is_empty()
            || self.lull.is_long()
            || self.quiet_calls < 16 * CALLS_PER_POLL
            || self.quiet_calls.is_multiple_of(CALLS_PER_POLL)
    }
}

impl TcpInterface {
    #[inline]
    pub(crate) fn advance(&mut self, events: &mut Events<'_>, housekeeping: bool) -> Result<bool> {
        let schedule = &mut self.schedule;
        if !(housekeeping || schedule.has_work() || schedule.lull.should_ask(Instant::now)) {
            return Ok(false);
        }
        let moved = self.use_sockets(events, housekeeping)?;
        if moved {
            self.schedule.lull.end();
        }
        Ok(moved)
    }

    #[inline]
    fn use_sockets(&mut self, events: &mut Events<'_>, housekeeping: bool) -> Result<bool> {
        let undelivered = self.schedule.undelivered.is_some();
        let mut moved = false;
        if housekeeping || (!undelivered && self.schedule.poll_is_due()) {
            moved = self.poll(events)?;
        }
        moved |= self.flush(events)?;
        if let Some((id, range)) = self.schedule.undelivered.take() {
            self.deliver(id, range, events)?;
            return Ok(true);
        }
        self.schedule_hot()?;
        for _ in 0..self.schedule.reads.len() {
            let Some(id) = self.schedule.reads.pop_front() else {
                break;
            };
            match self.receive(id, events)? {
                Some(Flow::ENOUGH) => return Ok(true),
                flow => moved |= flow.is_some(),
            }
        }
        Ok(moved)
    }

    pub(crate) fn prepare_to_sleep(&mut self) -> Result<bool> {
        let schedule = &mut self.schedule;
        if schedule.undelivered.is_some() || !schedule.flushes.is_empty() {
            return Ok(false);
        }
        while !self.schedule.hot.is_empty() {
            self.cool(0)?;
        }
        Ok(self.poller.poll()?.next().is_none() && self.schedule.reads.is_empty())
    }

    fn poll(&mut self, events: &mut Events<'_>) -> Result<bool> {
        let mut moved = false;
        for event in self.poller.poll()? {
            match Source::of(event) {
                Source::Connection(id) => moved |= self.notice(id, event.flags)?,
                Source::Listener(number) => moved |= self.accept(number, events),
                Source::Lingering(number) => self.lingering.drain(number, &self.poller),
                Source::Timer => self.tick(),
            }
        }
        Ok(moved)
    }

    /// Schedules what a connection's event allows, and says whether it made room for sends.
    fn notice(&mut self, id: ConnectionId, flags: EventFlags) -> Result<bool> {
        let (connection, schedule) = (self.connections.get(id)?, &mut self.schedule);
        if flags != EventFlags::OUT {
            schedule.read_soon(id, connection);
        }
        if !schedule.hot.iter().any(|hot| hot.id == id) {
            schedule.quiet_calls = 0;
        }
        let has_room = flags.contains(EventFlags::OUT);
        if has_room {
            connection.blocked = false;
            schedule.flush_soon(id, connection);
        }
        Ok(has_room)
    }

    fn accept(&mut self, number: RawFd, events: &mut Events<'_>) -> bool {
        for count in 0..ACCEPTS_PER_TURN {
            if let Err(error) = self.make_room() {
                self.listeners.pause(&error, &mut self.poller);
                return count > 0;
            }
            let Some((listener, socket, peer)) = self.listeners.accept(number, &mut self.poller)
            else {
                return count > 0;
            };
            if socket::tune(&socket, peer, &self.network).is_ok()
                && let Ok(tunnel) = self.tunnel(|keeper| keeper.accept(listener, peer))
                && let Some(id) = events.accepted_on(listener)
            {
                self.adopt(id, socket, tunnel, peer);
            }
        }
        true
    }

    #[cold]
    fn tick(&mut self) {
        let (patience, now) = (self.network.options.patience, Instant::now());
        if !self.poller.take_tick(now) {
            return;
        }
        self.listeners.resume(&self.poller);
        self.lingering.tick(patience, &self.poller);
        self.spares.trim();
        let mut watching = !self.lingering.is_empty();
        for (id, connection) in self.connections.iter_mut() {
            watching = true;
            let socket = connection.socket.as_fd();
            if connection.watch.is_cut(socket, now, patience) {
                connection.fail(format_args!(
                    "its machine has not answered for {:?}, so it is down or the link is cut (see {}.timeout)",
                    patience.silence, self.network.options.module
                ));
                self.schedule.read_soon(id, connection);
            }
        }
        if watching {
            self.poller.want_tick();
        }
    }

    #[inline]
    fn flush(&mut self, events: &mut Events<'_>) -> Result<bool> {
        let count = self.schedule.flushes.len();
        for index in 0..count {
            let id = self.schedule.flushes[index];
            let connection = self.connections.get(id)?;
            connection.in_flushes = false;
            connection.flush(&mut self.spares, events);
            self.schedule.settle(id, connection, &self.poller);
        }
        self.schedule.flushes.clear();
        Ok(count > 0)
    }

    #[inline]
    fn schedule_hot(&mut self) -> Result<()> {
        for index in (0..self.schedule.hot.len()).rev() {
            let hot = &mut self.schedule.hot[index];
            hot.calls = hot.calls.wrapping_add(1);
            if hot.calls.wrapping_sub(hot.last_active) > CALLS_TO_COOL {
                self.cool(index)?;
                continue;
            }
            let (id, connection) = (hot.id, self.connections.get(hot.id)?);
            if hot.calls == CALLS_TO_UNWATCH {
                connection.unwatched = true;
                connection.update_interest(&self.poller);
            }
            self.schedule.read_soon(id, connection);
        }
        Ok(())
    }

    fn cool(&mut self, index: usize) -> Result<()> {
        let id = self.schedule.hot.swap_remove(index).id;
        let connection = self.connections.get(id)?;
        connection.unwatched = false;
        self.schedule.settle(id, connection, &self.poller);
        Ok(())
    }

    /// Gives a connection its turn. `None` means that nothing happened.
    #[inline]
    fn receive(&mut self, id: ConnectionId, events: &mut Events<'_>) -> Result<Option<Flow>> {
        let mut flow = None;
        self.connections.get(id)?.in_reads = false;
        for _ in 0..READS_PER_TURN {
            let connection = self.connections.get(id)?;
            if connection.lost {
                break;
            }
            match connection.read(&mut self.buffer, events.call()) {
                Ok(Some(length)) => {
                    if connection.has_tunnel_work() {
                        self.schedule.flush_soon(id, connection);
                    }
                    connection.flood.on_other_traffic();
                    let more = connection.inbox.expects_more();
                    self.schedule.settle(id, connection, &self.poller);
                    self.schedule.heat(id);
                    flow = Some(self.deliver(id, 0..length, events)?);
                    if more && flow == Some(Flow::MORE) {
                        continue;
                    }
                    break;
                }
                Err(Errno::AGAIN | Errno::INTR) if connection.failure.is_none() => break,
                Err(error) => connection.fail(error),
                Ok(None) => connection.fail("the peer closed it or exited"),
            }
            return self.lose(id, events).map(Some);
        }
        Ok(flow)
    }

    #[inline]
    fn deliver(
        &mut self,
        id: ConnectionId,
        range: Range<usize>,
        events: &mut Events<'_>,
    ) -> Result<Flow> {
        let connection = self.connections.get(id)?;
        let mut bytes = &self.buffer[range.clone()];
        match connection.inbox.deliver(id, &mut bytes, events) {
            Ok(flow) => {
                let rest = range.end - bytes.len()..range.end;
                self.schedule.undelivered = (!rest.is_empty()).then_some((id, rest));
                Ok(flow)
            }
            Err(cause) => {
                connection.fail(cause);
                self.lose(id, events)
            }
        }
    }

    /// Tells the host of a failed connection that has nothing more to deliver.
    #[cold]
    fn lose(&mut self, id: ConnectionId, events: &mut Events<'_>) -> Result<Flow> {
        let connection = self.connections.get(id)?;
        connection.lost = true;
        connection.update_interest(&self.poller);
        self.schedule.hot.retain(|hot| hot.id != id);
        if let Some(failure) = &connection.failure {
            events.lost(id, failure);
        }
        Ok(Flow::MORE)
    }
}
