//! One worker's puts and gets.
//!
//! They use the program's memory, which must be given back when their connection ends, even if the
//! peer has fallen silent. libfabric can only cancel by closing an endpoint. So they leave from an
//! endpoint of their own, which is replaced if it has to be. The others then start again.

use crate::fabric::{Direction, Domain, Endpoint, MemoryRegion, Place, Posted, Remote};
use crate::regions::LocalKey;
use crate::routes::{Route, Routes};
use crate::station::SHORTEST_PAUSE;
use crate::wire::{EndpointName, Key};
use polyrail_plugin_api::optional::{Access, Transfer};
use polyrail_plugin_api::{Completion, ConnectionId, Connections, Error, Result, Sent, Status};
use slab::Slab;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// The most in flight on one connection.
const DEPTH: usize = 64;
/// How long those in flight get to end by themselves, before their endpoint is closed.
const GRACE: Duration = Duration::from_millis(50);
/// Some providers drop an access with a stale key in silence. So the owner is asked about the key
/// of one that has taken this long.
const SUSPICIOUS: Duration = Duration::from_millis(100);

/// What the interface must do for a transfer, once it holds no lock.
pub enum Outcome {
    Done(Completion),
    Failed(Completion, Error),
    Break(ConnectionId, Error),
}

/// To ask a peer about a region. The answer goes to [`Transfers::answered`].
pub struct Question {
    pub connection: ConnectionId,
    pub ticket: u64,
    pub region: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Waiting,
    Posted,
    /// The bytes have been read, but count only if the region is still registered.
    Unconfirmed,
}

struct Operation {
    /// Its index, and a serial number above that.
    ticket: u64,
    connection: ConnectionId,
    direction: Direction,
    stage: Stage,
    place: Place,
    local: LocalKey,
    /// A registration of the local memory for this endpoint alone, where the provider wants one.
    bound: Option<MemoryRegion>,
    region: u64,
    offset: u64,
    key: u64,
    /// When it was first seen unfinished, or the last answer about it came.
    since: Option<Instant>,
    is_asked: bool,
    /// The last answer was that its region is gone.
    is_suspect: bool,
    completion: Completion,
}

struct Target {
    name: EndpointName,
    route: Option<Route>,
    in_flight: usize,
}

#[derive(Default)]
pub struct Transfers {
    /// Before the endpoint, which cannot close while regions are bound to it.
    operations: Slab<Operation>,
    endpoint: Option<Endpoint<usize>>,
    routes: Routes,
    targets: Connections<Target>,
    waiting: VecDeque<usize>,
    ended: Vec<(usize, Result<usize, crate::fabric::Code>)>,
    last_serial: u32,
    /// Whether the provider reads without checking the key.
    confirms_gets: bool,
    /// When one last ended, as far as a sleeping worker has seen.
    idle_since: Option<Instant>,
    pub questions: Vec<Question>,
    pub outcomes: VecDeque<Outcome>,
}

fn denied(reason: impl std::fmt::Display) -> Error {
    Error::new(Status::DENIED, reason)
}

impl Transfers {
    pub fn new(confirms_gets: bool) -> Self {
        Self {
            confirms_gets,
            ..Self::default()
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.operations.is_empty() && self.outcomes.is_empty()
    }

    pub fn knows(&mut self, connection: ConnectionId) -> bool {
        self.targets.get(connection).is_ok()
    }

    pub fn meet(&mut self, connection: ConnectionId, name: EndpointName) {
        (self.targets).insert(
            connection,
            Target {
                name,
                route: None,
                in_flight: 0,
            },
        );
    }

    /// A refusal that leaves the connection whole is `DENIED`.
    pub fn start(
        &mut self,
        domain: &mut Domain,
        connection: ConnectionId,
        direction: Direction,
        transfer: Transfer<'_>,
    ) -> Result<Sent> {
        let key =
            Key::decode(transfer.remote_key).ok_or_else(|| denied("the peer's key is damaged"))?;
        let right = match direction {
            Direction::Put => Access::REMOTE_WRITE,
            Direction::Get => Access::REMOTE_READ,
        };
        if !key.access.contains(right) {
            return Err(denied("the peer's memory is not open to this"));
        }
        let offset = key.offset(transfer.remote_address, transfer.length);
        let offset = offset.ok_or_else(|| denied("the access is outside the peer's memory"))?;
        let local = LocalKey::decode(transfer.local_key).map_err(denied)?;
        if self.targets.get(connection)?.in_flight >= DEPTH {
            return Ok(Sent::WouldBlock);
        }
        // After this refusal the host asks for a get's bytes by message.
        open(&mut self.endpoint, domain).map_err(denied)?;
        let imported = domain.import(key.base, key.provider_key).map_err(denied)?;

        self.targets.get(connection)?.in_flight += 1;
        self.last_serial = self.last_serial.wrapping_add(1);
        let place = Place::on_host(transfer.local.expose_provenance(), transfer.length);
        let index = self.operations.insert(Operation {
            ticket: u64::from(self.last_serial) << 32 | self.operations.vacant_key() as u64,
            connection,
            direction,
            stage: Stage::Waiting,
            place: Place {
                gpu: local.gpu,
                ..place
            },
            local,
            bound: None,
            region: key.region,
            offset,
            key: imported,
            since: None,
            is_asked: false,
            is_suspect: false,
            completion: transfer.defer(),
        });
        self.idle_since = None;
        if !self.post(domain, index) {
            self.waiting.push_back(index);
        } else if self.confirms_gets
            && let Err(error) = self.collect(domain)
        {
            // Such a get ends within its call, and the owner can then answer during the next one.
            self.break_connection(domain, connection, error);
        }
        Ok(Sent::Taken)
    }

    /// Says whether it has stopped waiting.
    fn post(&mut self, domain: &mut Domain, index: usize) -> bool {
        self.try_post(domain, index).unwrap_or_else(|error| {
            self.break_connection(domain, self.operations[index].connection, error);
            true
        })
    }

    fn try_post(&mut self, domain: &mut Domain, index: usize) -> Result<bool> {
        let endpoint = open(&mut self.endpoint, domain)?;
        let operation = &mut self.operations[index];
        let target = self.targets.get(operation.connection)?;
        let route = match &mut target.route {
            Some(route) => route,
            unknown => unknown.insert(self.routes.find(domain, endpoint, &target.name)?),
        };
        let place = operation.place;
        if operation.bound.is_none() && domain.binds_local(place.gpu.is_some()) {
            let access = match operation.direction {
                Direction::Put => Access(0),
                Direction::Get => Access::LOCAL_WRITE,
            };
            // SAFETY: peers get no right.
            operation.bound = Some(unsafe { domain.register(endpoint, place, access) }?);
        }
        let local = (operation.bound.as_ref()).map_or(operation.local.local, MemoryRegion::local);
        let remote = Remote {
            peer: route.address,
            offset: operation.offset,
            key: operation.key,
        };
        let memory = (place.address, place.length, local);
        // SAFETY: the host keeps the memory and its registration until the completion is handed
        // back, which waits for the provider's or for the endpoint's end.
        match unsafe { endpoint.transfer(domain, operation.direction, memory, remote, index) } {
            Posted::Taken => operation.stage = Stage::Posted,
            Posted::Busy(_) => return Ok(false),
            Posted::Failed(_, code) => {
                return Err(code.while_doing("libfabric refused a put or get"));
            }
        }
        Ok(true)
    }

    /// Drives the provider once, and starts those that wait.
    pub fn poll(&mut self, domain: &mut Domain) -> Result<()> {
        self.collect(domain)?;
        let mut busy = None;
        for _ in 0..self.waiting.len() {
            let Some(index) = self.waiting.pop_front() else {
                break;
            };
            let connection = self.operations[index].connection;
            if busy == Some(connection) || !self.post(domain, index) {
                busy = Some(connection);
                self.waiting.push_back(index);
            }
        }
        Ok(())
    }

    fn collect(&mut self, domain: &mut Domain) -> Result<()> {
        if let Some(endpoint) = &mut self.endpoint {
            endpoint.poll(domain, usize::MAX, &mut self.ended)?;
        }
        let (mut ended, mut failures) = (std::mem::take(&mut self.ended), Vec::new());
        for (index, result) in ended.drain(..) {
            let operation = &mut self.operations[index];
            match result {
                Err(code) => failures.push((operation.connection, code)),
                Ok(_) if self.confirms_gets && operation.direction == Direction::Get => {
                    // An answer to an earlier question says nothing about this read.
                    operation.ticket = operation.ticket.wrapping_add(1 << 63);
                    operation.stage = Stage::Unconfirmed;
                    self.questions.push(operation.ask());
                }
                Ok(_) => {
                    let completion = self.finish(domain, index);
                    self.outcomes.push_back(Outcome::Done(completion));
                }
            }
        }
        self.ended = ended;
        failures.dedup_by_key(|failure| failure.0);
        for (connection, code) in failures {
            self.break_connection(domain, connection, code.while_doing("a put or get failed"));
        }
        Ok(())
    }

    /// Asks about those that take long.
    pub fn keep_house(&mut self, now: Instant) {
        for (_, operation) in &mut self.operations {
            if !operation.is_asked && now - *operation.since.get_or_insert(now) >= SUSPICIOUS {
                self.questions.push(operation.ask());
            }
        }
    }

    pub fn answered(
        &mut self,
        domain: &mut Domain,
        connection: ConnectionId,
        ticket: u64,
        is_registered: bool,
    ) {
        let index = ticket as u32 as usize;
        let is_it = |it: &&mut Operation| (it.ticket, it.connection) == (ticket, connection);
        let Some(operation) = self.operations.get_mut(index).filter(is_it) else {
            return;
        };
        match (operation.stage, is_registered) {
            (Stage::Unconfirmed, true) => {
                let completion = self.finish(domain, index);
                self.outcomes.push_back(Outcome::Done(completion));
            }
            // At the first such answer it may just have ended, and its completion be on the way.
            (Stage::Posted, false) if !operation.is_suspect => operation.ask_later(true),
            (_, false) => {
                let error = denied("the peer has released the memory");
                let region = operation.region;
                self.abort(
                    domain,
                    |it| (it.connection, it.region) == (connection, region),
                    &error,
                );
            }
            (_, true) => operation.ask_later(false),
        }
    }

    /// The provider's own connection to the peer does not survive a failure, and it may not notice
    /// that before it has lost later transfers too. So the endpoint is replaced.
    fn break_connection(&mut self, domain: &mut Domain, connection: ConnectionId, error: Error) {
        let error = Error::unreachable(error);
        self.outcomes
            .push_back(Outcome::Break(connection, error.clone()));
        self.abort(domain, |it| it.connection == connection, &error);
    }

    /// Fails the chosen transfers now.
    fn abort(
        &mut self,
        domain: &mut Domain,
        is_chosen: impl Fn(&Operation) -> bool,
        error: &Error,
    ) {
        if self.is_any_posted(&is_chosen) {
            self.close_endpoint();
        }
        self.waiting
            .retain(|&index| !is_chosen(&self.operations[index]));
        let chosen = self.operations.iter().filter(|it| is_chosen(it.1));
        for index in Vec::from_iter(chosen.map(|it| it.0)) {
            let completion = self.finish(domain, index);
            self.outcomes
                .push_back(Outcome::Failed(completion, error.clone()));
        }
    }

    fn finish(&mut self, domain: &mut Domain, index: usize) -> Completion {
        let operation = self.operations.remove(index);
        domain.forget(operation.key);
        if let Ok(target) = self.targets.get(operation.connection) {
            target.in_flight -= 1;
        }
        self.idle_since = None;
        operation.completion
    }

    /// How long a worker may sleep, since no descriptor shows these completions.
    pub fn pause(&mut self) -> Option<Duration> {
        let idle = (!self.operations.is_empty())
            .then(|| self.idle_since.get_or_insert_with(Instant::now).elapsed());
        idle.map(|idle| (idle / 8).clamp(SHORTEST_PAUSE, Duration::from_millis(20)))
    }

    fn is_any_posted(&self, is_chosen: impl Fn(&Operation) -> bool) -> bool {
        (self.operations.iter()).any(|(_, it)| it.stage == Stage::Posted && is_chosen(it))
    }

    /// One step of ending a connection's transfers, begun at `start`. Says whether all have ended.
    pub fn cancel(
        &mut self,
        domain: &mut Domain,
        connection: ConnectionId,
        start: Instant,
    ) -> bool {
        let is_its = |operation: &Operation| operation.connection == connection;
        if self.is_any_posted(is_its) && start.elapsed() < GRACE && self.collect(domain).is_ok() {
            return false;
        }
        self.abort(domain, is_its, &Error::cancelled());
        if let Some(route) = self.targets.remove(connection).and_then(|it| it.route) {
            self.routes.release(route);
        }
        true
    }

    /// Cancels all that is in flight. It waits to start again.
    fn close_endpoint(&mut self) {
        for (index, operation) in &mut self.operations {
            operation.bound = None;
            if operation.stage == Stage::Posted {
                operation.stage = Stage::Waiting;
                self.waiting.push_back(index);
            }
        }
        (self.endpoint, self.routes) = (None, Routes::default());
        self.targets
            .iter_mut()
            .for_each(|(_, target)| target.route = None);
    }
}

impl Operation {
    fn ask_later(&mut self, is_suspect: bool) {
        (self.is_suspect, self.is_asked, self.since) = (is_suspect, false, None);
    }

    fn ask(&mut self) -> Question {
        self.is_asked = true;
        Question {
            connection: self.connection,
            ticket: self.ticket,
            region: self.region,
        }
    }
}

fn open<'a>(
    endpoint: &'a mut Option<Endpoint<usize>>,
    domain: &mut Domain,
) -> Result<&'a mut Endpoint<usize>> {
    match endpoint {
        Some(endpoint) => Ok(endpoint),
        None => Ok(
            endpoint.insert(Endpoint::open(domain, false).map_err(|error| {
                Error::new(
                    error.status(),
                    format!("{error}; ofi.one_sided = false needs one endpoint less"),
                )
            })?),
        ),
    }
}
