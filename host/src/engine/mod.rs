//! A worker's engine: it drives the interfaces and feeds the protocols.

mod bulk;
mod chores;
mod connect;
mod express;
mod listen;
mod loopback;
mod messages;
mod one_sided;
mod port;
mod progress;
mod pump;
mod rails;
mod resend;
mod route;
mod shortcuts;
mod sleep;
mod staging;
mod transmit;

pub use express::{Addressee, Found};
pub use listen::ListenerId;
pub use messages::{ActiveOptions, Held, Probed};
pub use sleep::Signal;
pub(crate) use sleep::wait_readable;

use crate::context::random_id;
use crate::protocol::{Completion, Counters, Event, Operation, Outcome, Started, State, Waiting};
use crate::wire::Identity;
use crate::{Address, Context, Error, ErrorKind, Result};
use express::Express;
use polyrail_loader::abi::DeviceFlags;
use port::Port;
use progress::Schedule;
use sleep::Sleep;

/// The port of the lane from a worker to itself.
const LOOPBACK: usize = 0;

/// A worker with no locks, callbacks or ownership of buffers.
///
/// Each operation takes a cookie, and either ends in the call or later yields an [`Event`] with
/// that cookie. Call [`progress`](Self::progress), then [`next_event`](Self::next_event) until it
/// gives `None`. No other call is needed between events, so they may start new operations.
pub struct Engine {
    ports: Vec<Port>,
    unopened: Vec<crate::Rejection>,
    state: State,
    schedule: Schedule,
    express: Express,
    sleep: Sleep,
    listeners: slab::Slab<listen::Listening>,
    address: Address,
    /// A forked child shares the parent's connections, and must leave them alone.
    process: u32,
    stopped: bool,
}

impl Engine {
    /// Opens an interface on each of the context's best devices.
    pub fn new(context: &Context) -> Result<Self> {
        let secret = u128::from(random_id()?) << 64 | u128::from(random_id()?);
        let identity = Identity {
            worker: random_id()?,
            secret,
            host: context.host(),
        };
        let (opened, unopened) = port::open_all(context)?;
        let (ports, locals): (Vec<Port>, Vec<_>) = opened.into_iter().unzip();
        let public = ports
            .iter()
            .zip(&locals)
            .skip(LOOPBACK + 1)
            .filter(|(_, local)| !local.has(DeviceFlags::MANAGER_ONLY));
        let entries = public.map(|(port, local)| local.entry(port.address.clone()));
        let express = Express::among(&ports);
        Ok(Self {
            address: Address::new(identity, entries.collect()),
            schedule: Schedule::new(express.port(), context.tuning().yield_after),
            express,
            sleep: Sleep::new()?,
            state: State::new(context.clone(), identity, locals),
            ports,
            unopened,
            listeners: slab::Slab::new(),
            process: std::process::id(),
            stopped: false,
        })
    }

    /// The context that it was made from.
    pub fn context(&self) -> &Context {
        &self.state.context
    }

    /// What a peer needs to reach this worker.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Counts of what it has seen.
    pub fn counters(&self) -> Counters {
        Counters {
            unexpected_bytes: self.state.budget.held,
            ..self.state.counters
        }
    }

    /// The oldest event not yet taken. Any call can add events, not only progress.
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        self.state.events.pop_front()
    }

    /// Takes the end of one operation ahead of older events, if it has ended.
    #[doc(hidden)]
    pub fn take_completion(&mut self, cookie: u64) -> Option<Completion> {
        let is_it = |event: &Event| matches!(event, Event::Completed(it) if it.cookie == cookie);
        let place = self.state.events.iter().rposition(is_it)?;
        match self.state.events.remove(place) {
            Some(Event::Completed(completion)) => Some(completion),
            _ => None,
        }
    }

    /// Turns an operation that ended in its call into an event, if older ends are yet to be taken.
    /// A flush is then never reported before the operations that it waited for.
    #[doc(hidden)]
    #[inline]
    pub fn behind_events(&mut self, started: Started) -> Started {
        let is_end = |event: &Event| matches!(event, Event::Completed(_));
        match started {
            Started::Ended(completion) if self.state.events.iter().any(is_end) => {
                self.state.events.push_back(Event::Completed(completion));
                Started::Pending(Operation(Waiting::Sent))
            }
            started => started,
        }
    }

    /// Cancels a receive that has not matched, or a send of which nothing has left; it then ends
    /// with [`ErrorKind::Cancelled`]. Any other operation goes on.
    pub fn cancel(&mut self, operation: Operation) {
        match operation.0 {
            Waiting::Receive { order, tag, mask } => {
                if let Some(receive) = self.state.posted.remove(order, tag, mask) {
                    let completion = Completion::new(
                        receive.cookie,
                        Outcome::default(),
                        Some(Error::cancelled()),
                    );
                    self.state.events.push_back(Event::Completed(completion));
                }
            }
            Waiting::Op(op) => drop(self.state.cancel_op(op)),
            Waiting::Sent => {}
        }
    }

    /// Closes every connection in order and ends every pending operation, leaving their events to
    /// be taken. Completed sends still arrive. Dropping the engine does this too.
    pub fn stop(&mut self) {
        if std::mem::replace(&mut self.stopped, true) || self.process != std::process::id() {
            return;
        }
        let closed = stopped();
        for peer in Vec::from_iter(self.state.peers.keys()) {
            self.bury(peer, closed.clone());
        }
        for receive in std::mem::take(&mut self.state.posted).into_values() {
            let completion =
                Completion::new(receive.cookie, Outcome::default(), Some(closed.clone()));
            self.state.events.push_back(Event::Completed(completion));
        }
        self.state
            .events
            .retain(|event| matches!(event, Event::Completed(_)));
        for port in 0..self.ports.len() {
            self.close_port(port, &closed.to_string());
        }
        self.state.drain_copies();
        for (port, local) in self.state.locals.iter().enumerate() {
            let (sent, received) = self.state.meter.frames(port);
            if sent + received > 0 {
                polyrail_log::info!(
                    "{} sent {sent} frames and received {received}",
                    local.name()
                );
            }
        }
    }
}

#[cold]
pub(crate) fn stopped() -> Error {
    Error::new(ErrorKind::Closed, "the worker was closed")
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.stop();
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_tuple("Engine")
            .field(&self.address)
            .finish()
    }
}
