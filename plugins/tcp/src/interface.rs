//! One worker's use of one device: the calls that the host makes.

use crate::connection::Connection;
use crate::linger::Lingering;
use crate::listeners::Listeners;
use crate::outbox::Spares;
use crate::poller::Poller;
use crate::progress::Schedule;
use crate::tunnel::{Keeper, Tunnel};
use crate::{Network, address, flood, frame, inbox, socket};
use ipnet::IpNet;
use polyrail_plugin_api::optional::{
    Delivery, Encryption, FlowState, Flows, Manager, Position, Recall, Search, Wakeup,
};
use polyrail_plugin_api::{
    ConnectionId, Connections, Context, Error, Events, Interface, ListenerId, LogLevel, Message,
    Reach, Result, Sent, Status, ensure_room, log,
};
use polyrail_plugin_kit::Descriptor;
use std::{net::SocketAddr, os::fd::BorrowedFd, sync::Arc};

/// One worker's sockets on one device.
pub struct TcpInterface {
    /// With one, every connection goes through a tunnel.
    keeper: Option<Box<dyn Keeper>>,
    pub(crate) network: Arc<Network>,
    device: usize,
    /// The device's addresses that it listens on, of which there is at least one.
    subnets: Vec<IpNet>,
    sockets: Vec<SocketAddr>,
    pub(crate) poller: Poller,
    pub(crate) listeners: Listeners,
    pub(crate) connections: Connections<Connection>,
    most_connections: usize,
    pub(crate) lingering: Lingering,
    pub(crate) schedule: Schedule,
    pub(crate) spares: Spares,
    /// Every connection reads into this. It is made for the first one.
    pub(crate) buffer: Vec<u8>,
}

impl TcpInterface {
    pub(crate) fn open(
        network: Arc<Network>,
        device: usize,
        keeper: Option<Box<dyn Keeper>>,
    ) -> Result<Self> {
        let (link, options) = (&network.links[device], &network.options);
        let poller = Poller::new(options.patience.tick)?;
        let (mut listeners, mut subnets, mut sockets) = (Listeners::default(), vec![], vec![]);
        let mut failure = Error::unavailable("it has no IP address");
        for subnet in link.offered() {
            let (listener, bound) = match socket::listen((subnet.addr(), 0).into(), options) {
                Ok(listening) => listening,
                // An address may be gone, or still being checked for duplicates.
                Err(error) if error.status() == Status::INVALID => {
                    log(LogLevel::DEBUG, format_args!("{}: {error}", options.module));
                    failure = error;
                    continue;
                }
                Err(error) => return Err(error),
            };
            if options.bind_device && network.has_rival(link, subnet.addr()) {
                match socket::listen_by_device(&listener, bound, &link.name, options) {
                    Ok(tied) => listeners.add(ListenerId::NONE, tied, &poller)?,
                    Err(error) => log(
                        LogLevel::INFO,
                        format_args!(
                            "{}: cannot tie {bound} to {}: {error}",
                            options.module, link.name
                        ),
                    ),
                }
            }
            listeners.add(ListenerId::NONE, listener, &poller)?;
            subnets.push(subnet);
            sockets.push(bound);
        }
        if sockets.is_empty() {
            return Err(failure);
        }
        Ok(Self {
            keeper,
            network,
            device,
            subnets,
            sockets,
            poller,
            listeners,
            connections: Connections::default(),
            most_connections: 0,
            lingering: Lingering::default(),
            schedule: Schedule::default(),
            spares: Spares::default(),
            buffer: Vec::new(),
        })
    }

    /// Comes before each new socket, so that a shortage of memory loses nothing that a peer sent.
    pub(crate) fn make_room(&mut self) -> Result<()> {
        self.buffer
            .try_reserve_exact(inbox::BUFFER - self.buffer.len())?;
        self.buffer.resize(inbox::BUFFER, 0);
        // The table of connections may have to double.
        ensure_room(2 * self.most_connections * size_of::<Connection>())
    }

    /// The tunnel of a new connection, if this interface has any.
    pub(crate) fn tunnel(
        &mut self,
        make: impl FnOnce(&mut dyn Keeper) -> Result<Box<dyn Tunnel>>,
    ) -> Result<Option<Box<dyn Tunnel>>> {
        self.keeper
            .as_mut()
            .map(|keeper| make(&mut **keeper))
            .transpose()
    }

    fn proof(&self) -> &[u8] {
        self.keeper.as_ref().map_or(&[], |keeper| keeper.proof())
    }

    /// A peer's sockets, and its proof.
    fn split<'a>(&self, address: &'a [u8]) -> (&'a [u8], &'a [u8]) {
        address.split_at(address.len().saturating_sub(self.proof().len()))
    }

    pub(crate) fn adopt(
        &mut self,
        id: ConnectionId,
        socket: Descriptor,
        tunnel: Option<Box<dyn Tunnel>>,
        peer: SocketAddr,
    ) {
        self.most_connections = self.most_connections.max(id.0 as usize + 1);
        let connection = self
            .connections
            .insert(id, Connection::new(id, socket, tunnel, peer));
        self.schedule.settle(id, connection, &self.poller);
        self.poller.want_tick();
    }
}

impl Interface for TcpInterface {
    fn address(&self) -> Vec<u8> {
        [&address::encode(&self.sockets), self.proof()].concat()
    }

    fn reach(&self, address: &[u8]) -> Result<Reach> {
        Ok(address::route(&self.subnets, self.split(address).0)?.reach)
    }

    fn connect(&mut self, id: ConnectionId, address: &[u8]) -> Result<()> {
        self.make_room()?;
        let (sockets, proof) = self.split(address);
        let route = address::route(&self.subnets, sockets)?;
        let tunnel = self.tunnel(|keeper| keeper.connect(proof))?;
        let network = &self.network;
        // Within a machine no link is used, and a tied socket reaches only its own device's addresses.
        let is_local = network.is_local(route.to.ip());
        let from = if is_local { route.to.ip() } else { route.from };
        let tied = network.options.bind_device && !is_local;
        let device = tied.then_some(network.links[self.device].name.as_str());
        let socket = socket::connect(route.to, Some((from, 0).into()), device, network)?;
        self.adopt(id, socket, tunnel, route.to);
        Ok(())
    }

    fn disconnect(&mut self, id: ConnectionId, events: &mut Events<'_>) {
        let Some(connection) = self.connections.remove(id) else {
            return;
        };
        self.schedule.forget(id);
        if let Some((socket, watch)) = connection.end(&self.poller, events) {
            self.lingering.add(socket, watch, &self.poller);
        }
        self.listeners.resume(&self.poller);
    }

    #[inline]
    fn send(&mut self, id: ConnectionId, message: Message<'_>) -> Result<Sent> {
        if !frame::within_limits(message.header().len(), message.payload_len()) {
            return Err(Error::invalid(
                "the header or payload length is out of range",
            ));
        }
        let connection = self.connections.get(id)?;
        self.schedule.lull.end();
        if connection.flood.is_likely() && connection.follow_flood(&message) {
            self.schedule.flush_soon(id, connection);
            // If the flood ends and no call follows, this calls the host's background thread.
            self.poller.ring_in(flood::PERIOD * 3 / 2);
        }
        let sent = connection.send(message, &mut self.spares);
        if connection.is_sending() && sent == Sent::Taken {
            self.schedule.flush_soon(id, connection);
        }
        self.schedule.settle(id, connection, &self.poller);
        match &connection.failure {
            Some(error) if sent == Sent::WouldBlock => Err(error.clone()),
            _ => Ok(sent),
        }
    }

    #[inline]
    fn progress(&mut self, events: &mut Events<'_>, housekeeping: bool) -> Result<bool> {
        self.advance(events, housekeeping)
    }

    fn close(mut self, events: &mut Events<'_>) {
        self.listeners.remove(|_| true, &self.poller);
        for id in self.connections.ids() {
            self.disconnect(id, events);
        }
        self.lingering.finish(&self.network.options);
    }
}

impl Wakeup for TcpInterface {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.descriptor()
    }

    fn arm(&mut self) -> Result<bool> {
        self.prepare_to_sleep()
    }
}

impl Delivery for TcpInterface {
    fn delivery(&mut self, id: ConnectionId) -> Result<Position> {
        Ok(self.connections.get(id)?.position())
    }
}

impl Flows for TcpInterface {
    fn flow_state(&mut self, id: ConnectionId) -> Result<FlowState> {
        let connection = self.connections.get(id)?;
        Ok(match self.network.is_local(connection.peer.ip()) {
            true => FlowState::default(),
            false => connection.flow_state(),
        })
    }
}

impl Encryption for TcpInterface {
    fn peer_identity(&mut self, id: ConnectionId) -> Option<(&str, &[u8])> {
        self.connections.get(id).ok()?.tunnel.as_ref()?.identity()
    }
}

impl Recall for TcpInterface {
    fn recall(&mut self, id: ConnectionId, search: &mut Search<'_>) {
        if let Ok(connection) = self.connections.get(id) {
            connection.recall(search);
        }
    }
}

impl Manager for TcpInterface {
    fn listen(&mut self, listener: ListenerId, address: SocketAddr) -> Result<SocketAddr> {
        if let Some(keeper) = &mut self.keeper {
            keeper.prepare_to_listen()?;
        }
        let (socket, bound) = socket::listen(address, &self.network.options)?;
        self.listeners.add(listener, socket, &self.poller)?;
        Ok(bound)
    }

    fn stop_listening(&mut self, listener: ListenerId) {
        self.listeners.remove(|id| id == listener, &self.poller);
    }

    fn dial(&mut self, id: ConnectionId, to: SocketAddr, from: Option<SocketAddr>) -> Result<()> {
        if let Some(from) = from.filter(|from| from.is_ipv4() != to.is_ipv4()) {
            let line = format!("cannot connect to {to} from {from}: their IP versions differ");
            return Err(Error::invalid(line));
        }
        self.make_room()?;
        let tunnel = self.tunnel(|keeper| keeper.dial(to))?;
        let socket = socket::connect(to, from, None, &self.network)?;
        self.adopt(id, socket, tunnel, to);
        Ok(())
    }

    fn ends(&mut self, id: ConnectionId) -> Result<(SocketAddr, SocketAddr)> {
        let connection = self.connections.get(id)?;
        let local = rustix::net::getsockname(&connection.socket).and_then(socket::plain);
        let local = local.context("cannot read the connection's local address")?;
        Ok((local, connection.peer))
    }
}
