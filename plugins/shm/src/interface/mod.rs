//! One worker's connections, and the paths that each message takes.
#![forbid(unsafe_code)]

mod attention;
mod housekeeping;
mod pool;
mod short;

use crate::Shm;
use crate::address::Address;
use crate::cma::Gates;
use crate::connection::{Attention, Connection};
use crate::dial::Dial;
use crate::direction::{MAX_HEADER, MAX_PAYLOAD};
use crate::doorbell::Doorbell;
use crate::listener::Listener;
use crate::lookout::Lookout;
use crate::poller::Poller;
use crate::ring::{Corrupt, Pushed, unlikely};
use housekeeping::Timer;
use polyrail_plugin_api::{
    ConnectionId, Error, Events, Flow, Interface, Message, Reach, Result, Sent,
};
use pool::Pool;
use std::{os::fd::OwnedFd, path::PathBuf, sync::Arc, time::Instant};

/// The most messages taken from one ring in one call.
const BURST: usize = 32;

/// The open connections, by id.
#[derive(Default)]
struct Connections(Vec<Option<Connection>>);

impl Connections {
    #[inline(always)]
    fn get(&mut self, id: u32) -> Option<&mut Connection> {
        match self.0.get_mut(id as usize) {
            Some(Some(connection)) => Some(connection),
            _ => {
                unlikely();
                None
            }
        }
    }

    /// A connection on one of the interface's lists, all of which `disconnect` takes it off.
    #[inline(always)]
    fn listed(&mut self, id: u32) -> &mut Connection {
        self.get(id).expect("a listed connection is open")
    }
}

/// A connection whose ring each progress call reads.
struct Ring {
    id: u32,
    /// Unchanged only while the connection has no news. It must be forgotten before room is returned,
    /// since a later lap's payload could give the word its old value.
    lookout: Lookout,
}

impl Ring {
    fn new(id: u32, connection: &Connection) -> Self {
        let lookout = connection.consumer.direction().lookout();
        Self { id, lookout }
    }

    /// For a connection that has no news.
    #[inline(always)]
    fn watch(&mut self, connection: &Connection) {
        match connection.consumer.awaited() {
            Some((word, value)) => self.lookout.watch(word, value),
            None => self.lookout.forget(),
        }
    }
}

pub struct ShmInterface {
    connections: Connections,
    polled: Vec<Ring>,
    /// The one that last had a short message, where the next is looked for first.
    latest: u32,
    /// The connections that could not wake a sleeping worker, and some that no longer doze.
    dozing: Vec<u32>,
    /// The connections that were put to sleep since the host last disarmed the interface.
    asleep: Vec<u32>,
    /// The connections on which a send waits for room.
    blocked: Vec<u32>,
    /// A connection that would have woken a sleeper no longer would, which the host must hear of.
    is_disarmed: bool,
    dials: Vec<(u32, Dial)>,
    pool: Pool,
    doorbell: Doorbell,
    doorbell_file: OwnedFd,
    listener: Listener,
    poller: Poller,
    timer: Timer,
    last_tick: Instant,
    ticks: usize,
    address: Address,
    directory: Option<PathBuf>,
    membarrier: bool,
    /// Present if CMA is allowed.
    pub gates: Option<Arc<Gates>>,
}

impl ShmInterface {
    pub fn open(transport: &Shm) -> Result<Self> {
        let directory = transport.directory.clone();
        let address = Address::generate(directory.is_some())?;
        let poller = Poller::new()?;
        let (doorbell, doorbell_file) = Doorbell::create()?;
        Ok(Self {
            connections: Connections::default(),
            polled: Vec::new(),
            latest: 0,
            dozing: Vec::new(),
            asleep: Vec::new(),
            blocked: Vec::new(),
            is_disarmed: false,
            dials: Vec::new(),
            pool: Pool::new(transport.pool),
            doorbell,
            doorbell_file,
            listener: Listener::open(&poller, &address, directory.as_deref())?,
            timer: Timer::new(&poller)?,
            poller,
            last_tick: Instant::now(),
            ticks: 0,
            address,
            directory,
            membarrier: transport.membarrier,
            gates: transport.gates.clone(),
        })
    }

    /// A connection that has not ended, or `None` while it is being made.
    pub fn live_connection(
        &mut self,
        ConnectionId(id): ConnectionId,
    ) -> Result<Option<&mut Connection>> {
        if let Some(error) = self
            .connections
            .get(id)
            .and_then(|connection| connection.ending().cloned())
        {
            // It has no socket left to wake the worker, and its loss is yet to be reported.
            self.attend(id);
            return Err(error);
        }
        match self.connections.get(id) {
            Some(connection) => Ok(Some(connection)),
            None if self.dials.iter().any(|(dialing, _)| *dialing == id) => Ok(None),
            None => Err(Error::invalid("the connection is not open")),
        }
    }

    /// Reads the polled rings, from the one at `first`, which has something to report.
    #[inline(never)]
    fn deliver(&mut self, first: usize, events: &mut Events<'_>) {
        let mut index = first;
        while let Some(ring) = self.polled.get_mut(index) {
            if ring.lookout.is_unchanged() {
                index += 1;
                continue;
            }
            ring.lookout.forget();
            let connection = self.connections.listed(ring.id);
            match drain(ring.id, connection, events) {
                Drained::Open => index += 1,
                Drained::Enough => {
                    // The next call starts with the others, so that a busy peer starves nobody.
                    if index + 1 < self.polled.len() {
                        self.polled.rotate_left(index + 1);
                    }
                    return;
                }
                Drained::Lost => {
                    connection.attention = Attention::Never;
                    connection.consumer.halt();
                    self.polled.remove(index);
                }
            }
        }
    }
}

enum Drained {
    Open,
    /// The host wants no more messages in this call.
    Enough,
    Lost,
}

#[inline(always)]
fn drain(id: u32, connection: &mut Connection, events: &mut Events<'_>) -> Drained {
    let id = ConnectionId(id);
    if !connection.corrupt {
        for taken in 1.. {
            match (connection.consumer).pop(|header, payload| events.message(id, header, payload)) {
                Ok(Some((flow, call))) => {
                    if let Some(call) = call {
                        connection.call(call);
                    }
                    if flow == Flow::ENOUGH {
                        return Drained::Enough;
                    }
                    if taken == BURST {
                        return Drained::Open;
                    }
                    if taken > 1 {
                        connection.consumer.look_ahead();
                    }
                }
                Ok(None) => {
                    if connection.consumer.owes_room() {
                        connection.report();
                    }
                    break;
                }
                Err(Corrupt) => {
                    connection.end_as_corrupt();
                    break;
                }
            }
        }
    }
    // The end was noticed before the ring was found empty, so nothing is left behind.
    match connection.ending() {
        Some(reason) => {
            events.lost(id, reason);
            Drained::Lost
        }
        None => Drained::Open,
    }
}

#[inline(always)]
fn has_news(connection: &Connection) -> bool {
    !connection.consumer.is_empty()
        || connection.consumer.owes_room()
        || connection.ending().is_some()
}

impl Interface for ShmInterface {
    fn address(&self) -> Vec<u8> {
        self.address.to_bytes()
    }

    fn reach(&self, address: &[u8]) -> Result<Reach> {
        self.address.judge(address).map(|_| Reach::DIRECT)
    }

    fn connect(&mut self, ConnectionId(id): ConnectionId, address: &[u8]) -> Result<()> {
        let dial = Dial::new(self.address.judge(address)?, self.directory.as_deref())?;
        self.advance(id, dial).map(drop)
    }

    fn disconnect(&mut self, ConnectionId(id): ConnectionId, _: &mut Events<'_>) {
        self.dials.retain(|(dialing, _)| *dialing != id);
        // The peer's mapping, or the hello on its way there, keeps what was sent.
        if let Some(connection) = self
            .connections
            .0
            .get_mut(id as usize)
            .and_then(Option::take)
        {
            self.pool.forget(id, &connection);
            self.polled.retain(|ring| ring.id != id);
            for list in [&mut self.dozing, &mut self.asleep, &mut self.blocked] {
                list.retain(|&listed| listed != id);
            }
        }
    }

    fn send(&mut self, ConnectionId(id): ConnectionId, message: Message<'_>) -> Result<Sent> {
        let (header, length) = (message.header(), message.payload_len());
        if !(1..=MAX_HEADER).contains(&header.len()) || length > MAX_PAYLOAD {
            return Err(Error::invalid(
                "the header or the payload has a length that shm cannot send",
            ));
        }
        if self.live_connection(ConnectionId(id))?.is_none() {
            return Ok(Sent::WouldBlock);
        }
        let connection = self.connections.listed(id);
        match self
            .pool
            .push(id, connection, header, length, message.parts())
        {
            Ok(Pushed::Done(call)) => {
                if call.is_some_and(|call| !connection.call(call)) {
                    return self
                        .live_connection(ConnectionId(id))
                        .map(|_| Sent::WouldBlock);
                }
                Ok(Sent::Taken)
            }
            Ok(Pushed::Full) => {
                if connection
                    .blocked_at
                    .replace(connection.producer.returned())
                    .is_none()
                {
                    self.blocked.push(id);
                }
                Ok(Sent::WouldBlock)
            }
            Err(Corrupt) => {
                let error = connection.end_as_corrupt();
                self.attend(id);
                Err(error)
            }
        }
    }

    #[inline(always)]
    fn progress(&mut self, events: &mut Events<'_>, housekeeping: bool) -> Result<bool> {
        let moved = housekeeping && self.keep_house(events)?;
        if self.doorbell.has_rung() {
            self.answer_doorbell();
        }
        let moved = moved | std::mem::take(&mut self.is_disarmed);
        let connections = &mut self.connections;
        let mut rings = self.polled.iter();
        let Some(first) =
            rings.position(|it| !it.lookout.is_unchanged() && has_news(connections.listed(it.id)))
        else {
            return Ok(moved);
        };
        self.deliver(first, events);
        Ok(true)
    }

    fn close(self, _: &mut Events<'_>) {}
}
