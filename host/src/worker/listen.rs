//! Clients and servers that meet by socket address.
//!
//! The connection that they meet on carries the client's worker address. The server then picks lanes
//! as for any peer, so two local processes that meet over TCP talk over shared memory.

use super::Worker;
use crate::context::random_id;
use crate::event::Event;
use crate::ids::{ConnectionId, EndpointId, ListenerId, PeerId};
use crate::proto::failure;
use crate::wire::{Control, PROTOCOL_VERSION};
use crate::wireup::{ConnectionRequest, RouteEvent, Ticket};
use crate::{Address, Error, ErrorKind, Result, sockets};
use polyrail_loader::abi::{DeviceFlags, MIN_PAYLOAD};
use std::net::SocketAddr;

impl Worker {
    /// One interface of each transport that has a connection manager. Those that carry traffic come
    /// first, since they also work where the server cannot dial back.
    fn managers(&self) -> Result<Vec<usize>> {
        self.require_running()?;
        let (locals, mut found) = (&self.rx.locals, Vec::<usize>::new());
        for iface in (0..self.ifaces.len()).filter(|&it| self.ifaces.has_manager(it)) {
            if found
                .iter()
                .all(|&other| locals[other].transport != locals[iface].transport)
            {
                found.push(iface);
            }
        }
        found.sort_by_key(|&iface| locals[iface].has(DeviceFlags::MANAGER_ONLY));
        // A plain listener beside an encrypted one would be a way around its certificates. The
        // context is asked, so that an interface that has failed opens no such way either.
        let context = &self.rx.context;
        let encrypts = context.resources().iter().any(|it| it.device.is_encrypted);
        found.retain(|&iface| !encrypts || locals[iface].device.is_encrypted);
        if found.is_empty() {
            let text = match context.config().encryption_required() {
                Some(demand) => format!(
                    "no encrypted transport can listen or connect by socket address, and there is {demand}; install and allow one, such as tls"
                ),
                None => "no allowed transport can listen or connect by socket address; allow one that can, such as tcp".to_owned(),
            };
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        if let Some(warning) = context
            .modules()
            .encryption_set_up_in_vain(context.config())
        {
            crate::notice::warn_once(&warning, &warning);
        }
        Ok(found)
    }

    pub fn listen(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        let (id, mut bound, mut ifaces) = (
            ListenerId(self.listeners.vacant_key() as u32),
            address,
            Vec::new(),
        );
        for iface in self.managers()? {
            match self
                .ifaces
                .listen(iface, self.rx.context.config(), id, bound)
            {
                Ok(actual) => {
                    bound = actual;
                    ifaces.push(iface);
                }
                Err(error) if ifaces.is_empty() => {
                    return Err(Error::from_plugin(
                        format!("cannot listen on {address}"),
                        &error,
                    ));
                }
                Err(error) => polyrail_log::info!(
                    "{} does not listen on {bound}: {error}",
                    self.rx.locals[iface].transport
                ),
            }
        }
        self.listeners.insert(ifaces);
        Ok((id, bound))
    }

    pub fn stop_listening(&mut self, listener: ListenerId) {
        for iface in self
            .listeners
            .try_remove(listener.0 as usize)
            .unwrap_or_default()
        {
            self.ifaces.stop_listening(iface, listener);
        }
        for id in self.lobby.unannounced(listener) {
            self.lobby.remove(id);
            self.disconnect(id);
        }
        (self.rx.events).retain(
            |event| !matches!(event, Event::ConnectionRequest(it) if it.listener == listener),
        );
    }

    /// Tells the program of a client whose whole request has come.
    pub(super) fn announce(&mut self, connection: ConnectionId) {
        let (listening, ticket) = Ticket::pair(self.ifaces.signal().clone());
        let Some(application) = self.lobby.announce(connection, listening) else {
            return ticket.connected();
        };
        let ends = self
            .ifaces
            .ends(self.rx.connections[connection].iface(), connection);
        let (Ok(address), Some(ends)) = (Address::from_bytes(&application.address), ends) else {
            return failure::lose(
                &mut self.rx,
                connection,
                "its request holds no worker address",
            );
        };
        let (listener, client_id, session) = (
            application.listener,
            application.client_id,
            application.session,
        );
        let iface = self.rx.connections[connection].iface();
        let request = ConnectionRequest {
            identity: self.ifaces.peer_identity(iface, connection),
            listener,
            connection,
            client_id,
            session,
            address,
            ends,
            ticket,
        };
        self.rx
            .events
            .push_back(Event::ConnectionRequest(Box::new(request)));
    }

    pub fn accept(&mut self, request: ConnectionRequest) -> Result<EndpointId> {
        self.require_running()?;
        let ConnectionRequest {
            connection,
            session,
            address,
            ends,
            ticket,
            ..
        } = request;
        let (peer, plan) = (
            self.add_session(address.worker_id(), session)?,
            self.plan(&address),
        );
        self.rx.peers[peer].route.set_plan(plan);
        if self.lobby.holds(connection, &ticket) && !self.rx.connections[connection].is_broken() {
            self.lobby.remove(connection);
            self.meet(peer, connection);
            ticket.connected();
        } else {
            self.rx.peers[peer].ticket = Some(ticket);
        }
        let endpoint = self.open_endpoint(peer);
        self.rx.endpoints.set_ends(endpoint, ends);
        self.rx.connect(peer);
        Ok(endpoint)
    }

    fn add_session(&mut self, worker: u64, session: u64) -> Result<PeerId> {
        self.rx.endpoints.admit()?;
        let peer = self
            .rx
            .add_peer(worker, session, self.directory.next_epoch())?;
        self.rx.endpoints.add_peer(peer, 0);
        Ok(peer)
    }

    /// One interface listens and dials for all of its transport's devices. This finds the one that
    /// a connection crosses, if its name and costs can stand in for the holder's.
    fn crossed_device(&mut self, connection: ConnectionId) -> Option<usize> {
        let (holder, locals) = (self.rx.connections[connection].iface(), &self.rx.locals);
        let traits = |it: usize| (&locals[it].transport, locals[it].device.max_payload);
        let is_alike = |it: &usize| *it != holder && traits(*it) == traits(holder);
        let mut others = (0..locals.len()).filter(is_alike).peekable();
        // Registrations belong to the holder's device.
        others
            .peek()
            .filter(|_| !locals[holder].needs_registration)?;
        let name = sockets::owner_of(self.ifaces.ends(holder, connection)?.0.ip())?;
        others.find(|&it| locals[it].device.name == name)
    }

    fn meet(&mut self, peer: PeerId, connection: ConnectionId) {
        self.tick();
        if let Some(device) = self.crossed_device(connection) {
            let connection = &mut self.rx.connections[connection];
            connection.device = device;
            self.rx.report.meter.relocate(device, &mut connection.meter);
        }
        self.rx.connections[connection].set_peer(Some(peer));
        let iface = self.rx.connections[connection].iface();
        _ = self
            .rx
            .tell_route(peer, RouteEvent::Met { connection, iface });
    }

    pub fn connect_to(
        &mut self,
        server: SocketAddr,
        local: Option<SocketAddr>,
        client_id: u64,
    ) -> Result<EndpointId> {
        let (iface, session, address) =
            (self.managers()?[0], random_id()?, self.address.as_bytes());
        let pieces = Result::<Vec<_>>::from_iter(
            address
                .chunks(MIN_PAYLOAD)
                .map(|it| self.rx.pool.copy(&[it])),
        )?;
        let (version, total) = (PROTOCOL_VERSION, address.len() as u16);
        let connection = self.rx.add_connection(iface)?;
        if let Err(error) =
            self.ifaces
                .dial(iface, self.rx.context.config(), connection, (local, server))
        {
            self.rx.connections.remove(connection);
            return Err(Error::from_plugin(
                format!("cannot connect to {server}"),
                &error,
            ));
        }
        let peer = self
            .add_session(0, session)
            .inspect_err(|_| self.disconnect(connection))?;
        self.rx.connections[connection].name = session;
        self.directory.add_session(session, peer);
        self.meet(peer, connection);
        for piece in pieces {
            (self.rx.connections).tell_with(
                connection,
                Control::Request {
                    version,
                    client_id,
                    session,
                    total,
                },
                piece,
            );
        }
        self.rx.connect(peer);
        Ok(self.open_endpoint(peer))
    }

    /// Keeps a client's socket addresses, before the connection that has them is dropped.
    pub(super) fn note_ends(&mut self, id: PeerId, lane: ConnectionId) {
        let peer = &self.rx.peers[id];
        let met = peer
            .route
            .connections()
            .find(|&it| self.rx.connections[it].name == peer.session)
            .unwrap_or(lane);
        if let Some(endpoint) = self
            .rx
            .endpoints
            .find(id, 0)
            .filter(|_| peer.session != 0 && peer.route.plan().is_none())
            && let Some(ends) = self.ifaces.ends(self.rx.connections[met].iface(), met)
        {
            self.rx.endpoints.set_ends(endpoint.0, ends);
        }
    }
}
