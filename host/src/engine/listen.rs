//! Clients and servers that meet by socket address.
//!
//! The link that they meet on carries the client's worker address. The server then picks lanes as
//! for any peer, so two local processes that meet over TCP talk over shared memory.

use super::Engine;
use crate::context::random_id;
use crate::protocol::{Chore, ConnectionRequest, EndpointId, Event, LinkId, PeerId, Phase, Ticket};
use crate::wire::{Frame, PROTOCOL_VERSION};
use crate::{Address, Error, ErrorKind, Result, sockets};
use polyrail_loader::abi::{self, ConnectionId, DeviceFlags, MIN_PAYLOAD};
use std::{net::SocketAddr, time::Instant};

/// Names a listener of one engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListenerId(u32);

/// The ports that listen for one listener.
pub(super) struct Listening(Vec<usize>);

impl Engine {
    /// One port of each transport that has a connection manager. Those that carry traffic come
    /// first, since they also work where the server cannot dial back.
    fn managers(&self) -> Result<Vec<usize>> {
        let locals = &self.state.locals;
        let mut ports = Vec::<usize>::new();
        for (index, port) in self.ports.iter().enumerate() {
            if port.has_manager
                && port.interface.is_some()
                && ports
                    .iter()
                    .all(|&other| locals[other].transport != locals[index].transport)
            {
                ports.push(index);
            }
        }
        ports.sort_by_key(|&port| locals[port].has(DeviceFlags::MANAGER_ONLY));
        if ports.is_empty() {
            let text = "no allowed transport can listen or connect by socket address; allow one that can, such as tcp";
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        Ok(ports)
    }

    /// Listens on a socket address, and gives it back with the port that was bound.
    pub fn listen(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        let id = self.listeners.vacant_key() as u32;
        let (mut bound, mut ports) = (address, Vec::new());
        for port in self.managers()? {
            let Some(interface) = &mut self.ports[port].interface else {
                continue;
            };
            match sockets::listen(
                self.state.context.config(),
                interface,
                abi::ListenerId(id),
                bound,
            ) {
                Ok(actual) => {
                    bound = actual;
                    ports.push(port);
                }
                Err(error) if ports.is_empty() => {
                    return Err(Error::from_plugin(
                        format!("cannot listen on {address}"),
                        &error,
                    ));
                }
                Err(error) => polyrail_log::info!(
                    "{} does not listen on {bound}: {error}",
                    self.state.locals[port].transport
                ),
            }
        }
        self.listeners.insert(Listening(ports));
        Ok((ListenerId(id), bound))
    }

    /// Stops listening. Endpoints that were accepted stay open.
    pub fn stop_listening(&mut self, listener: ListenerId) {
        let Some(Listening(ports)) = self.listeners.try_remove(listener.0 as usize) else {
            return;
        };
        let id = abi::ListenerId(listener.0);
        for port in ports {
            self.ports[port]
                .interface
                .iter_mut()
                .for_each(|interface| interface.stop_listening(id));
        }
        let unannounced = self.state.links.iter().filter(
            |(_, link)| matches!(link.phase, Phase::Stranger { listener, .. } if listener == id),
        );
        for link in Vec::from_iter(unannounced.map(|(link, _)| link)) {
            self.drop_link(link);
        }
        self.state.events.retain(|event| !matches!(event, Event::ConnectionRequest(request) if request.listener == listener));
    }

    /// Tells the program of a client whose whole request has come.
    pub(super) fn announce(&mut self, link: LinkId) {
        let (ends, signal) = (self.ends_of(link), self.signal());
        let Phase::Requested {
            client_id,
            session,
            listener,
            address,
            ticket,
        } = &mut self.state.links[link].phase
        else {
            return;
        };
        let (Ok(address), Some(ends)) = (Address::from_bytes(&std::mem::take(address)), ends)
        else {
            return self
                .state
                .lose_link(link, "its request holds no worker address".to_owned());
        };
        let (listening, answering) = Ticket::pair(signal);
        *ticket = Some(listening);
        let (listener, client_id, session) = (ListenerId(listener.0), *client_id, *session);
        let request = ConnectionRequest {
            listener,
            link,
            client_id,
            session,
            address,
            ends,
            ticket: answering,
        };
        self.state
            .events
            .push_back(Event::ConnectionRequest(Box::new(request)));
    }

    fn ends_of(&mut self, link: LinkId) -> Option<(SocketAddr, SocketAddr)> {
        self.ports[self.state.links[link].port]
            .interface
            .as_mut()?
            .ends(ConnectionId(link as u32))
            .ok()
    }

    /// Accepts a client, whichever worker's listener it came to.
    pub fn accept(&mut self, request: ConnectionRequest) -> Result<EndpointId> {
        if self.stopped {
            return Err(super::stopped());
        }
        let ConnectionRequest {
            link,
            session,
            address,
            ends,
            ticket,
            ..
        } = request;
        let peer = self.state.add_peer(address.worker_id(), session);
        if let Some(record) = self.state.links.get_mut(link)
            && matches!(&record.phase, Phase::Requested { ticket: Some(listening), .. } if listening.pairs_with(&ticket))
        {
            record.phase = Phase::Spare {
                since: Instant::now(),
            };
            self.state.adopt_link(link, peer);
        } else {
            self.state.peers[peer].ticket = Some(ticket);
            return Ok(self.start_session(peer, Some(&address), Some(ends)));
        }
        ticket.connected();
        Ok(self.start_session(peer, Some(&address), Some(ends)))
    }

    fn start_session(
        &mut self,
        peer: PeerId,
        address: Option<&Address>,
        ends: Option<(SocketAddr, SocketAddr)>,
    ) -> EndpointId {
        self.state.peers[peer].plan = address.map(|address| self.plan(address));
        let endpoint = self.state.open_endpoint(peer);
        self.state.endpoints[endpoint].ends = ends.map(Box::new);
        self.state.chores.push_back(Chore::Route(peer));
        self.work();
        endpoint
    }

    /// Connects to a listener. Operations may start at once, and fail if the server rejects.
    pub fn connect_to(
        &mut self,
        server: SocketAddr,
        local: Option<SocketAddr>,
        client_id: u64,
    ) -> Result<EndpointId> {
        let (port, session) = (self.managers()?[0], random_id()?);
        let peer = self.state.add_peer(0, session);
        let link = self.state.add_link(
            port,
            Some(peer),
            Phase::Spare {
                since: Instant::now(),
            },
        );
        if let Some(Err(error)) = self.ports[port].interface.as_mut().map(|interface| {
            sockets::dial(
                self.state.context.config(),
                interface,
                ConnectionId(link as u32),
                server,
                local,
            )
        }) {
            self.state.remove_link(link);
            self.state.peers.remove(peer);
            return Err(Error::from_plugin(
                format!("cannot connect to {server}"),
                &error,
            ));
        }
        self.schedule.stir(&mut self.ports[port], port);
        self.state.links[link].name = session;
        self.state.peers_by_session.insert(session, peer);
        let address = self.address.as_bytes();
        for piece in address.chunks(MIN_PAYLOAD) {
            let request = Frame::Request {
                version: PROTOCOL_VERSION,
                client_id,
                session,
                total: address.len() as u16,
            };
            self.state.greet(link, request, piece.to_vec());
        }
        Ok(self.start_session(peer, None, None))
    }

    /// Keeps a client's socket addresses, before the link that has them is dropped.
    pub(super) fn note_ends(&mut self, id: PeerId, lane: LinkId) {
        let peer = &self.state.peers[id];
        let spare = peer
            .links
            .iter()
            .copied()
            .find(|&link| matches!(self.state.links[link].phase, Phase::Spare { .. }));
        if let Some(&endpoint) = peer
            .channels
            .get(&0)
            .filter(|_| peer.session != 0 && peer.plan.is_none())
        {
            self.state.endpoints[endpoint].ends = self.ends_of(spare.unwrap_or(lane)).map(Box::new);
        }
    }

    /// The local and remote socket addresses of an endpoint made by them, once it is connected.
    pub fn socket_addresses(&self, endpoint: EndpointId) -> Option<(SocketAddr, SocketAddr)> {
        self.state.endpoints.get(endpoint)?.ends.as_deref().copied()
    }
}
