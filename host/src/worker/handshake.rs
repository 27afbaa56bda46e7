//! The frames that open, confirm and end a connection.

#![forbid(unsafe_code)]

use crate::failover::Report;
use crate::ids::{ConnectionId, PeerId};
use crate::proto::{Deferred, Fault, Rx, failure};
use crate::wire::{Control, PROTOCOL_VERSION};
use crate::wireup::{Admission, Directory, Ending, Flow, Lobby, OUT_OF_TURN, RouteEvent};
use crate::{Error, ErrorKind};

/// What one such frame may touch.
pub(super) struct Handshake<'a> {
    pub rx: &'a mut Rx,
    pub lobby: &'a mut Lobby,
    pub directory: &'a mut Directory,
    pub id: ConnectionId,
}

/// Why a peer of another version is refused.
pub(super) fn other_version(version: u16) -> String {
    format!(
        "it speaks version {version} of the protocol, and this worker {PROTOCOL_VERSION}; run one release of Polyrail on both"
    )
}

/// The peer that stands for a worker, made if need be.
pub(super) fn peer_for(
    rx: &mut Rx,
    directory: &mut Directory,
    worker: u64,
) -> crate::Result<PeerId> {
    if let Some(peer) = directory.by_worker(worker) {
        return Ok(peer);
    }
    let peer = rx.add_peer(worker, 0, directory.next_epoch())?;
    rx.endpoints
        .add_peer(peer, directory.add_worker(worker, peer));
    Ok(peer)
}

/// Has the next mention of a peer's worker make a new peer, while this one drains.
pub(super) fn retire(rx: &Rx, directory: &mut Directory, id: PeerId) {
    directory.remove(id, rx.peers[id].worker, rx.peers[id].session, 0);
}

impl Handshake<'_> {
    pub fn on_frame(mut self, header: &[u8], mut payload: &[u8]) -> Result<(), Fault> {
        if let Some(version) = Control::version_in(header).filter(|&it| it != PROTOCOL_VERSION) {
            let text = other_version(version);
            self.rx
                .report
                .warn_once("version", format_args!("refused a peer: {text}"));
            return Err(Error::new(ErrorKind::Unsupported, text).into());
        }
        let (connection, peer) = (self.id, self.rx.connections[self.id].peer());
        match (
            Control::decode(header, &mut payload)
                .ok_or("it sent a header that cannot be read, or spoke out of turn")?,
            peer,
        ) {
            (hello @ Control::Hello { .. }, None) if self.lobby.expects_hello(connection) => {
                self.on_hello(hello)?
            }
            (
                Control::Request {
                    client_id,
                    session,
                    total,
                    ..
                },
                None,
            ) => {
                if self
                    .lobby
                    .on_request(connection, (client_id, session, total.into()), payload)?
                {
                    self.rx.connections[connection].name = session;
                    self.rx.deferred.push_back(Deferred::Announce(connection));
                }
            }
            (
                Control::Welcome {
                    epoch,
                    resource,
                    wait,
                    ..
                },
                Some(peer),
            ) => match self.rx.peers[peer].life.on_welcome(epoch) {
                true => self.route(
                    peer,
                    RouteEvent::Welcome {
                        connection,
                        resource,
                        wait,
                    },
                )?,
                false => {
                    failure::fail_peer(self.rx, peer, "it has given up its earlier connections")
                }
            },
            (Control::Select { rail }, Some(peer)) => {
                self.route(peer, RouteEvent::Select { connection, rail })?
            }
            (Control::Flow { yours }, Some(peer)) => {
                let kind = if yours { Flow::Ours } else { Flow::Theirs };
                if !self.rx.peers[peer].route.on_flow(connection, kind) {
                    return Err(OUT_OF_TURN.into());
                }
                self.rx.connections[connection].open();
                self.rx.protect(peer);
                self.rx.peers.wake(peer);
                (self.rx.deferred).extend([Deferred::Flow(peer), Deferred::Route(peer)]);
            }
            (Control::WantFlows { count }, Some(peer)) => {
                self.rx.deferred.push_back(Deferred::DialFlows(peer, count))
            }
            (Control::Reject {}, Some(peer))
                if self.rx.peers[peer].route.meeting() == Some(connection) =>
            {
                let error = Error::new(ErrorKind::Rejected, "the server rejected the connection");
                self.rx.deferred.push_back(Deferred::End(peer, error));
            }
            (
                Control::Goodbye {
                    received,
                    listening,
                    cut,
                    aside,
                },
                Some(peer),
            ) => {
                failure::on_ack(self.rx, connection, received);
                self.rx.connections[connection].on_goodbye(listening);
                self.rx.peers[peer].farewell.hear(cut, aside);
                failure::begin_end(self.rx, peer, Ending::Closed);
            }
            (Control::Ack { received }, Some(_)) => failure::on_ack(self.rx, connection, received),
            (
                Control::Severed {
                    name,
                    received,
                    opened,
                    answers,
                },
                Some(peer),
            ) => {
                failure::on_report(
                    self.rx,
                    (connection, peer),
                    Report {
                        name,
                        received,
                        opened,
                    },
                    answers,
                )?;
            }
            (Control::Probe {}, Some(_)) => self.rx.connections.acknowledge(connection),
            _ => return Err(OUT_OF_TURN.into()),
        }
        Ok(())
    }

    fn route(&mut self, peer: PeerId, event: RouteEvent) -> Result<(), Fault> {
        if self.rx.tell_route(peer, event)? {
            self.rx.connections[self.id].open();
            self.rx.protect(peer);
        }
        self.rx.deferred.push_back(Deferred::Route(peer));
        Ok(())
    }

    fn on_hello(&mut self, hello: Control) -> Result<(), Fault> {
        let Control::Hello {
            secret,
            sender,
            session,
            name,
            epoch,
            peer_epoch,
            resource,
            chosen,
            ..
        } = hello
        else {
            return Ok(());
        };
        if secret != self.rx.identity.secret {
            return Err("it does not know this worker's secret".into());
        }
        let peer = loop {
            let id = match session {
                0 => self.meet(sender)?,
                _ => self
                    .directory
                    .by_session(session)
                    .ok_or("it answered a request that is not open")?,
            };
            match self.rx.peers[id].life.on_hello(epoch, peer_epoch, chosen) {
                Admission::Join => break id,
                Admission::Renew => self.renew(id),
                Admission::Supersede if session == 0 => {
                    failure::fail_peer(self.rx, id, "it has given up its earlier connections");
                    retire(self.rx, self.directory, id);
                }
                Admission::Supersede | Admission::Refuse => {
                    self.rx.deferred.push_back(Deferred::Review(id));
                    self.lobby.remove(self.id);
                    failure::lose(
                        self.rx,
                        self.id,
                        "it belongs to connections that have ended",
                    );
                    return Ok(());
                }
            }
        };
        if self.rx.peers[peer].life.is_parting() {
            let goodbye = Control::Goodbye {
                received: 0,
                listening: true,
                cut: false,
                aside: false,
            };
            self.rx.connections.tell(self.id, goodbye);
        }
        self.lobby.remove(self.id);
        self.rx.peers[peer].worker = sender;
        let (connection, leads) = (self.id, self.rx.identity.worker < sender);
        self.rx.connections[connection].name = name;
        self.rx.connections[connection].set_peer(Some(peer));
        let iface = self.rx.connections[connection].iface();
        self.route(
            peer,
            RouteEvent::Hello {
                connection,
                iface,
                resource,
                chosen,
                leads,
            },
        )
    }

    fn meet(&mut self, worker: u64) -> crate::Result<PeerId> {
        if self.directory.by_worker(worker).is_none() {
            // It starts afresh, so its streams pair from the first again.
            for (_, endpoint) in self.directory.take_bequests(worker) {
                self.rx.remove_endpoint(endpoint);
            }
        }
        peer_for(self.rx, self.directory, worker)
    }

    /// Both sides have read all that the old connections carried, so those can go unread.
    fn renew(&mut self, peer: PeerId) {
        for old in Vec::from_iter(self.rx.peers[peer].route.connections()) {
            self.rx.connections[old].set_peer(None);
            failure::lose(self.rx, old, "it was released");
        }
        failure::renew(self.rx, peer, self.directory.next_epoch());
    }
}
