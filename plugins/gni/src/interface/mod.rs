//! One worker's domain, and the calls that the host makes on it.

mod completing;
mod link;
mod posting;
mod tending;
mod wiring;

use crate::mailboxes::Mailboxes;
use crate::options::Options;
use crate::transactions::{Transaction, Transactions, Work};
use crate::ugni::{Domain, Endpoint, Event, Nic, Queue};
use crate::wire::Address;
use link::{Links, Stage};
use polyrail_plugin_api::optional::{Delivery, Position, Recall, Search};
use polyrail_plugin_api::{
    ConnectionId, Connections, Error, Events, Interface, Message, Reach, Result, Sent,
};
use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The most entries of a queue, or messages of a mailbox, that one progress call takes.
const BATCH: usize = 64;
/// A NIC ends every transaction by itself, with no help from the peer's CPU, long before this.
const NIC_LIMIT: Duration = Duration::from_secs(30);

pub struct GniInterface {
    // The endpoints come first, so that they are dropped before their memory.
    links: Links,
    /// Unbound endpoints, each with a datagram that offers the mailbox of that number to anyone.
    listeners: Vec<(u32, Endpoint)>,
    mailboxes: Mailboxes,
    transactions: Transactions,
    /// Slots whose next post the NIC has not taken yet.
    stalled: VecDeque<u16>,
    connections: Connections<u32>,
    /// The peers that a datagram is posted to. The driver allows one for each.
    dialled: HashSet<(u32, u32)>,
    completions: Arc<Queue>,
    arrivals: Arc<Queue>,
    domain: Arc<Domain>,
    address: Address,
    options: Options,
    last_probes: Instant,
    listening: bool,
    warned: bool,
    broken: Option<Error>,
}

impl GniInterface {
    pub fn open(nic: Nic, options: Options) -> Result<Self> {
        let domain = Domain::attach(nic)?;
        let depth = u32::from(options.queue_depth);
        // The other half is for the library's own writes.
        let completions = Queue::new(&domain, 2 * depth)?;
        let arrivals = Queue::new(&domain, 8 * depth)?;
        let mut transactions = Transactions::new(&domain, options.queue_depth)?;
        let identity = polyrail_plugin_kit::nonce()? | 1;
        let mut interface = Self {
            address: Address {
                name: domain.name,
                cookie: nic.cookie,
                max_payload: options.max_payload,
                credits: options.credits,
                beacon: transactions.light_beacon(identity),
                identity,
            },
            links: Links::default(),
            listeners: Vec::new(),
            mailboxes: Mailboxes::new(&domain, &arrivals, options)?,
            transactions,
            stalled: VecDeque::new(),
            connections: Connections::default(),
            dialled: HashSet::new(),
            completions,
            arrivals,
            domain,
            options,
            last_probes: Instant::now(),
            listening: true,
            warned: false,
            broken: None,
        };
        interface.listen().map(|()| interface)
    }

    /// The number of a connection's link, unless it is not up yet.
    #[inline]
    fn usable(&mut self, connection: ConnectionId) -> Result<Option<u32>> {
        let number = *self.connections.get(connection)?;
        let link = &self.links[number];
        match &link.failure {
            Some(failure) => Err(failure.clone()),
            None => Ok((link.stage == Stage::Open).then_some(number)),
        }
    }

    #[inline]
    fn note_arrivals(&mut self) -> Result<()> {
        for _ in 0..BATCH {
            match self.arrivals.arrival()? {
                Some(Event::Written(number)) => self.links.wake(number),
                // The messages are safe in their mailboxes, but any of those may have one.
                Some(_) => self.links.wake_each(|_| true),
                None => break,
            }
        }
        Ok(())
    }

    /// Repeats `step` until `done`, for as long as the NIC may take.
    fn wait(
        &mut self,
        done: impl Fn(&Self) -> bool,
        mut step: impl FnMut(&mut Self) -> Result<bool>,
    ) {
        let (start, mut idle) = (Instant::now(), 0);
        while self.broken.is_none() && !done(self) {
            match step(self) {
                Ok(true) => {}
                // The count keeps a process that was stopped from giving up as it resumes.
                Ok(false) if idle > 1000 && start.elapsed() > NIC_LIMIT => {
                    self.give_up(format!(
                        "the NIC has not ended a transaction in {NIC_LIMIT:?}"
                    ));
                }
                Ok(false) => {
                    idle += 1_u64;
                    std::thread::yield_now();
                }
                Err(error) => drop(self.give_up(error)),
            }
        }
    }

    /// Ends the interface when it no longer knows what the NIC is doing. Peers see its beacon go out.
    #[cold]
    fn give_up(&mut self, cause: impl std::fmt::Display) -> Error {
        self.transactions.light_beacon(0);
        self.broken
            .get_or_insert_with(|| Error::broken(cause))
            .clone()
    }

    #[inline]
    fn turn(&mut self, events: &mut Events<'_>, housekeeping: bool) -> Result<bool> {
        let mut moved = self.complete(events)?;
        self.note_arrivals()?;
        if housekeeping {
            moved |= self.wire_up(events);
            self.schedule_probes();
        }
        for _ in 0..self.links.awake() {
            if let Some(number) = self.links.next_awake() {
                moved |= self.tend(number, events, housekeeping);
            }
        }
        Ok(moved)
    }
}

impl Interface for GniInterface {
    fn address(&self) -> Vec<u8> {
        self.address.to_bytes()
    }

    fn reach(&self, address: &[u8]) -> Result<Reach> {
        self.address.peer(address).map(|_| Reach::DIRECT)
    }

    fn connect(&mut self, connection: ConnectionId, address: &[u8]) -> Result<()> {
        self.start_link(connection, self.address.peer(address)?)
    }

    fn disconnect(&mut self, connection: ConnectionId, events: &mut Events<'_>) {
        let Some(number) = self.connections.remove(connection) else {
            return;
        };
        self.links[number].owner = None;
        self.links.wake(number);
        // uGNI cannot cancel a transaction, and its memory is not the host's again until it ends.
        self.wait(
            |this| this.links[number].in_flight == 0,
            |this| this.complete(events),
        );
    }

    #[inline]
    fn send(&mut self, connection: ConnectionId, message: Message<'_>) -> Result<Sent> {
        let (Some(number), Some(slot)) = (self.usable(connection)?, self.transactions.vacancy())
        else {
            return Ok(Sent::WouldBlock);
        };
        let link = &mut self.links[number];
        let sent = self
            .transactions
            .send(slot, number, &mut link.endpoint, message);
        if sent == Ok(Sent::Taken) {
            link.sends.push_back(slot);
            link.position.sent += 1;
            link.in_flight += 1;
        }
        sent.map_err(|error| self.links.fail(number, error))
    }

    #[inline]
    fn progress(&mut self, events: &mut Events<'_>, housekeeping: bool) -> Result<bool> {
        match &self.broken {
            Some(error) => Err(error.clone()),
            None => self
                .turn(events, housekeeping)
                .map_err(|error| self.give_up(error)),
        }
    }

    fn close(mut self, events: &mut Events<'_>) {
        self.listening = false;
        for connection in self.connections.ids() {
            self.disconnect(connection, events);
        }
        // Those who have just connected are refused, and so hear at once.
        self.wire_up(events);
        self.listeners.clear();
        let busy = |link: &link::Link| {
            link.in_flight > 0 || matches!(link.stage, Stage::Open | Stage::Leaving)
        };
        self.wait(
            |this| !this.links.iter().any(busy),
            |this| this.turn(events, false),
        );
        if self.broken.is_some() {
            std::mem::forget(self);
        }
    }
}

impl Delivery for GniInterface {
    fn delivery(&mut self, connection: ConnectionId) -> Result<Position> {
        // A connection that lost its link while it was being made has sent nothing.
        let number = self.connections.get(connection).ok();
        Ok(number.map_or_else(Position::default, |number| self.links[*number].position))
    }
}

impl Recall for GniInterface {
    fn recall(&mut self, connection: ConnectionId, search: &mut Search<'_>) {
        let Ok(&mut number) = self.connections.get(connection) else {
            return;
        };
        for &slot in &self.links[number].sends {
            if let Some(Transaction {
                work: Work::Send(completion, _),
                ..
            }) = self.transactions.get(slot)
            {
                search.deferred(completion);
            }
        }
    }
}
