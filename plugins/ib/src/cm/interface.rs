//! An `rdmacm` interface: listeners, and connections that become links of an engine.

use super::ffi;
use super::id::{Channel, Event, Id};
use crate::options::Options;
use crate::reliable::{Engine, LinkId, Owner, Role};
use polyrail_plugin_api::optional::{Delivery, Manager, Position, Wakeup};
use polyrail_plugin_api::*;
use polyrail_plugin_kit::{Interest, Poller};
use rustc_hash::FxHashMap;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

/// The most events of the connection manager in one progress call.
const BURST: usize = 32;

pub struct CmInterface {
    /// One for each device in use, made when a connection first needs it.
    engines: Vec<(usize, Engine)>,
    connections: Connections<Connection>,
    /// By the tag of each id. A tag is never used again, so a late event finds nothing.
    tagged: FxHashMap<usize, ConnectionId>,
    listeners: FxHashMap<usize, (ListenerId, Id)>,
    last_tag: usize,
    channel: Arc<Channel>,
    poller: Poller,
    options: Options,
}

struct Connection {
    tag: usize,
    stage: Stage,
    ends: [Option<SocketAddr>; 2],
}

enum Stage {
    Resolving(Arc<Id>),
    /// The link owns the id, as dropping that would cut off its last sends.
    Linked {
        engine: usize,
        link: LinkId,
        id: Weak<Id>,
    },
    Failed(Error),
}

impl CmInterface {
    pub fn new(options: Options) -> Result<Self> {
        let (channel, poller) = (Channel::new()?, Poller::new()?);
        poller.watch(&channel, 0, Interest::IN)?;
        Ok(Self {
            engines: Vec::new(),
            connections: Connections::default(),
            tagged: FxHashMap::default(),
            listeners: FxHashMap::default(),
            last_tag: 0,
            channel,
            poller,
            options,
        })
    }

    fn new_tag(&mut self) -> usize {
        self.last_tag += 1;
        self.last_tag
    }

    /// The index of the engine on the device of `id`.
    fn engine_for(&mut self, id: &Id) -> Result<usize> {
        if let Some(index) = self.engines.iter().position(|it| it.0 == id.device()) {
            return Ok(index);
        }
        let domain = Arc::new(id.new_domain()?);
        let engine = Engine::new(&domain, self.options, &self.poller, Role::Everything)?;
        self.engines.push((id.device(), engine));
        Ok(self.engines.len() - 1)
    }

    fn record(&mut self, connection: ConnectionId, tag: usize, id: Arc<Id>) {
        let (ends, stage) = (id.ends(), Stage::Resolving(id));
        self.connections
            .insert(connection, Connection { tag, stage, ends });
        self.tagged.insert(tag, connection);
    }

    /// Gives a connection its queue pair, and asks or answers the peer.
    fn link(&mut self, connection: ConnectionId, id: Arc<Id>, accepts: bool) -> Result<()> {
        let engine = self.engine_for(&id)?;
        let pair = self.engines[engine].1.new_pair()?;
        if accepts {
            id.join(&pair, &self.options)?;
        }
        id.offer(&pair, accepts)?;
        let state = self.connections.get(connection)?;
        state.ends = id.ends();
        let own = &mut self.engines[engine].1;
        let link = own.add(pair, None, Owner::Host(connection));
        own.accompany(link, Box::new(id.clone()));
        let id = Arc::downgrade(&id);
        state.stage = Stage::Linked { engine, link, id };
        Ok(())
    }

    fn advance(
        &mut self,
        connection: ConnectionId,
        event: &Event,
        events: &mut Events<'_>,
    ) -> Result<()> {
        match (&self.connections.get(connection)?.stage, event.kind) {
            (Stage::Resolving(id), ffi::ADDR_RESOLVED) => id.resolve_route(),
            (Stage::Resolving(id), ffi::ROUTE_RESOLVED) => {
                let id = id.clone();
                self.link(connection, id, false)
            }
            (Stage::Linked { engine, link, id }, ffi::CONNECT_RESPONSE | ffi::ESTABLISHED) => {
                let engine = &mut self.engines[*engine].1;
                if event.kind == ffi::CONNECT_RESPONSE
                    && let (Some(id), Some(pair)) = (id.upgrade(), engine.joining(*link))
                {
                    id.join(pair, &self.options)?;
                    id.establish()?;
                }
                engine.establish(*link, events);
                Ok(())
            }
            (_, ffi::ADDR_CHANGE | ffi::TIMEWAIT_EXIT) => Ok(()),
            _ => Err(event.error()),
        }
    }

    fn hear(&mut self, mut event: Event, events: &mut Events<'_>) -> Option<()> {
        let (connection, result) = if let Some(mut id) = event.arrival.take() {
            let connection = events.accepted_on(self.listeners.get(&event.tag)?.0)?;
            let tag = self.new_tag();
            id.set_tag(tag);
            let id = Arc::new(id);
            self.record(connection, tag, id.clone());
            (connection, self.link(connection, id, true))
        } else {
            let connection = *self.tagged.get(&event.tag)?;
            (connection, self.advance(connection, &event, events))
        };
        let (error, state) = (result.err()?, self.connections.get(connection).ok()?);
        match state.stage {
            Stage::Linked { engine, link, .. } => self.engines[engine].1.fail(link, error),
            Stage::Resolving(_) => {
                events.lost(connection, &error);
                state.stage = Stage::Failed(error);
            }
            Stage::Failed(_) => {}
        }
        Some(())
    }
}

fn manager_only() -> Error {
    Error::invalid("rdmacm connects only to a listener's IP address and port")
}

impl Interface for CmInterface {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn reach(&self, _: &[u8]) -> Result<Reach> {
        Err(manager_only())
    }

    fn connect(&mut self, _: ConnectionId, _: &[u8]) -> Result<()> {
        Err(manager_only())
    }

    fn disconnect(&mut self, connection: ConnectionId, events: &mut Events<'_>) {
        let Some(Connection { tag, stage, .. }) = self.connections.remove(connection) else {
            return;
        };
        self.tagged.remove(&tag);
        if let Stage::Linked { engine, link, .. } = stage {
            self.engines[engine].1.disconnect(link, events);
        }
    }

    fn send(&mut self, connection: ConnectionId, message: Message<'_>) -> Result<Sent> {
        match &self.connections.get(connection)?.stage {
            Stage::Linked { engine, link, .. } => self.engines[*engine].1.send(*link, message),
            Stage::Resolving(_) => Ok(Sent::WouldBlock),
            Stage::Failed(error) => Err(error.clone()),
        }
    }

    fn progress(&mut self, events: &mut Events<'_>, housekeeping: bool) -> Result<bool> {
        let mut moved = false;
        // Reading events is a system call, and none can come before the first id.
        if housekeeping && self.last_tag > 0 {
            let channel = self.channel.clone();
            for event in std::iter::from_fn(|| channel.next_event()).take(BURST) {
                self.hear(event, events);
                moved = true;
            }
        }
        for (_, engine) in &mut self.engines {
            moved |= engine.progress(events, housekeeping)?;
        }
        Ok(moved)
    }

    fn close(mut self, events: &mut Events<'_>) {
        self.listeners.clear();
        let engines = self.engines.into_iter().map(|(_, engine)| engine);
        Engine::finish(engines.collect(), events);
    }
}

impl Delivery for CmInterface {
    fn delivery(&mut self, connection: ConnectionId) -> Result<Position> {
        Ok(match self.connections.get(connection)?.stage {
            Stage::Linked { engine, link, .. } => self.engines[engine].1.delivery(link),
            Stage::Resolving(_) | Stage::Failed(_) => Position::default(),
        })
    }
}

impl Manager for CmInterface {
    fn listen(&mut self, listener: ListenerId, address: SocketAddr) -> Result<SocketAddr> {
        let tag = self.new_tag();
        let id = Id::new(&self.channel, tag)?;
        match id.listen(address) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {
                let reason = format!("no RDMA device has the address {}", address.ip());
                return Err(Error::unavailable(reason));
            }
            listened => listened.context(format!("cannot listen on {address}"))?,
        }
        let [bound, _] = id.ends();
        self.listeners.insert(tag, (listener, id));
        Ok(bound.unwrap_or(address))
    }

    fn stop_listening(&mut self, listener: ListenerId) {
        self.listeners.retain(|_, (other, _)| *other != listener);
    }

    fn dial(
        &mut self,
        connection: ConnectionId,
        remote: SocketAddr,
        local: Option<SocketAddr>,
    ) -> Result<()> {
        let tag = self.new_tag();
        let id = Id::new(&self.channel, tag)?;
        id.resolve_address(local, remote).map_err(|error| {
            Error::unreachable(format!("RDMA does not reach {remote}: {error}"))
        })?;
        self.record(connection, tag, Arc::new(id));
        Ok(())
    }

    fn ends(&mut self, connection: ConnectionId) -> Result<(SocketAddr, SocketAddr)> {
        let [local, remote] = self.connections.get(connection)?.ends;
        local
            .zip(remote)
            .ok_or_else(|| Error::invalid("the connection is not up"))
    }
}

impl Wakeup for CmInterface {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn arm(&mut self) -> Result<bool> {
        let mut engines = self.engines.iter_mut();
        engines.try_fold(true, |idle, (_, engine)| Ok(idle && engine.arm()?))
    }
}
