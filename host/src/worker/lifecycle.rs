//! Carrying out what a peer's route and life ask for: dialling, disconnecting, and its end.

use super::Worker;
use crate::ids::{ConnectionId, PeerId};
use crate::proto::{Deferred, doubt, failure, pending, report, returned};
use crate::select::Protocols;
use crate::wire::{Control, PROTOCOL_VERSION};
use crate::wireup::{Action, Ending, RouteEvent};
use crate::{Error, ErrorKind};
use polyrail_loader::abi::DeviceFlags;

/// A connection is empty after so many polls in a row that bring nothing.
const QUIET_POLLS: u32 = 8;
const MOST_LAST_POLLS: u32 = 100_000;

impl Worker {
    /// Says whether there was anything to do.
    #[inline(always)]
    pub(super) fn do_deferred(&mut self) -> bool {
        !self.rx.deferred.is_empty() && self.do_all_deferred()
    }

    #[cold]
    fn do_all_deferred(&mut self) -> bool {
        self.tick();
        while let Some(deferred) = self.rx.deferred.pop_front() {
            match deferred {
                Deferred::Disconnect(id)
                    if self.rx.connections.get(id).is_some_and(|it| it.is_broken()) =>
                {
                    self.disconnect(id)
                }
                Deferred::Disconnect(_) => {}
                Deferred::Inquiry(id, about, question) => {
                    doubt::answer(&mut self.rx, id, about, question)
                }
                Deferred::Poll(iface) => self.has_news |= self.poll(iface, false),
                Deferred::Announce(id) => self.announce(id),
                Deferred::Connect(id)
                | Deferred::Route(id)
                | Deferred::Closed(id)
                | Deferred::Review(id)
                | Deferred::Release(id)
                | Deferred::Flow(id)
                | Deferred::DialFlows(id, _)
                | Deferred::End(id, _)
                | Deferred::Cut(id, _)
                    if self.rx.peers.get(id).is_none() => {}
                Deferred::Connect(id) => {
                    _ = self.rx.tell_route(id, RouteEvent::Wanted);
                    self.route(id);
                }
                Deferred::Route(id) => self.route(id),
                Deferred::Closed(id) if self.rx.peers[id].session != 0 => self.part(id),
                Deferred::Closed(id) | Deferred::Review(id) => self.review(id),
                Deferred::Release(id) => self.answer_release(id),
                Deferred::Flow(id) => self.admit_flow(id),
                Deferred::DialFlows(id, count) => self.dial_flows_for(id, count),
                Deferred::End(id, error) => self.cut(id, &error),
                Deferred::Cut(id, error) => {
                    self.read_what_has_come(id);
                    self.rx.deferred.push_front(Deferred::End(id, error));
                }
            }
        }
        true
    }

    /// Takes a peer's route as far as it can go now.
    pub(super) fn route(&mut self, id: PeerId) {
        self.answer_loss_reports(id);
        failure::resume(&mut self.rx, id);
        self.open_flows(id);
        while let Some(action) = self.rx.next_route_action(id) {
            polyrail_log::debug!(
                "{:016x} to {:016x}: {action:?}",
                self.rx.identity.worker,
                self.rx.peers[id].worker
            );
            self.act(id, action);
            self.rx.protect(id);
        }
        let peer = &mut self.rx.peers[id];
        (peer.protocols).set_has_rails(!peer.route.rails().is_empty());
        if peer.life.ending().is_some() {
            self.upkeep.hasten();
            self.ifaces.schedule.hurry();
        } else if peer.route.connections().next().is_none() {
            self.rx.deferred.push_back(Deferred::Review(id));
        }
        self.watch(id);
        report::publish_peer(&mut self.rx, id);
    }

    fn act(&mut self, id: PeerId, action: Action) {
        match action {
            Action::Dial { candidate } => _ = self.dial(id, candidate),
            Action::Welcome { connection, wait } => {
                let (version, (epoch, _)) = (PROTOCOL_VERSION, self.rx.peers[id].life.epochs());
                let resource = self.rx.local_of(connection).resource;
                self.rx.connections.tell(
                    connection,
                    Control::Welcome {
                        version,
                        epoch,
                        resource,
                        wait,
                    },
                );
            }
            Action::Select { connection, rail } => {
                self.rx.connections[connection].open();
                self.rx
                    .connections
                    .tell(connection, Control::Select { rail });
            }
            Action::Ready(lane) => self.take_lane(id, lane),
            Action::Drop(connection) => self.disconnect(connection),
            Action::TimedOut(connection) => {
                let timeout = self.rx.context.tuning().connect_timeout;
                failure::lose(
                    &mut self.rx,
                    connection,
                    &format!("no connection within {timeout:?} (`connect.timeout`)"),
                );
            }
            Action::GiveUp => {
                let error = match self.rx.peers[id].route.plan() {
                    Some(plan) => self.unreachable(plan),
                    None => Error::new(
                        ErrorKind::PeerFailed,
                        "the peer closed its connection before it was ready",
                    ),
                };
                self.rx.peers[id]
                    .life
                    .end(Ending::Unreachable(error), self.rx.now);
            }
        }
    }

    pub(super) fn dial(&mut self, id: PeerId, candidate: usize) -> Option<ConnectionId> {
        let plan = self.rx.peers[id].route.plan()?;
        let (address, way) = (plan.address.clone(), plan.selection.candidates[candidate]);
        let result = self
            .rx
            .add_connection(way.local)
            .map_err(|error| error.to_string())
            .and_then(|connection| {
                let dialled = self.ifaces.connect(
                    way.local,
                    connection,
                    &address.entries()[way.remote].address,
                );
                dialled.map(|()| connection).map_err(|error| {
                    self.rx.connections.remove(connection);
                    error.to_string()
                })
            });
        let connection = result.as_ref().ok().copied();
        let is_open = self
            .rx
            .tell_route(id, RouteEvent::Dialed { candidate, result })
            == Ok(true);
        let connection = connection?;
        let (peer, local) = (&mut self.rx.peers[id], &self.rx.locals[way.local]);
        peer.life.on_dial();
        let (epoch, peer_epoch) = peer.life.epochs();
        let hello = Control::Hello {
            version: PROTOCOL_VERSION,
            secret: address.identity().secret,
            sender: self.rx.identity.worker,
            session: peer.session,
            name: self.rx.connections[connection].name,
            epoch,
            peer_epoch,
            resource: local.resource,
            chosen: local.has(DeviceFlags::CONNECT_PROVES),
        };
        self.rx.connections[connection].set_peer(Some(id));
        self.rx.connections.tell(connection, hello);
        if is_open {
            self.rx.connections[connection].open();
        }
        Some(connection)
    }

    fn take_lane(&mut self, id: PeerId, lane: ConnectionId) {
        let iface = self.rx.connections[lane].iface();
        self.rx
            .connections
            .set_short_calls(lane, self.ifaces.short_calls(iface));
        let local = &self.rx.locals[self.rx.connections[lane].device];
        let peer = &mut self.rx.peers[id];
        peer.protocols = Protocols::new(local, self.rx.context.tuning());
        peer.ticket
            .take()
            .into_iter()
            .for_each(|ticket| ticket.connected());
        polyrail_log::info!("the lane to {:016x} is {}", peer.worker, local.name());
        self.rx.peers.wake(id);
        self.allow_flows(id, lane);
        self.note_ends(id, lane);
        self.warn_of_fallback(id, iface);
    }

    /// Sends the frames that connections must send first, from that place in their list on. Says
    /// whether any left.
    pub(super) fn send_backlogs(&mut self, mut place: usize) -> bool {
        let mut moved = false;
        while let Some(id) = self.rx.connections.backlogged(place) {
            let before = self.rx.connections[id].backlog_len();
            if !self.tx().wire().send_backlog(id) {
                (moved, place) = (
                    moved || self.rx.connections[id].backlog_len() < before,
                    place + 1,
                );
                continue;
            }
            moved = true;
            self.rx.connections.unlist(place);
            if let Some(peer) = self.rx.connections[id]
                .peer()
                .filter(|_| !self.rx.connections[id].is_open())
            {
                _ = self.rx.tell_route(peer, RouteEvent::Connected(id));
            }
        }
        moved
    }

    /// Disconnects a connection and forgets it.
    pub(super) fn disconnect(&mut self, id: ConnectionId) {
        self.tx().wire().observe(id);
        self.rx.connections[id].abandon();
        let iface = self.rx.connections[id].iface();
        let testimony = doubt::take_testimony(&mut self.tx(), id);
        if failure::is_severed(&self.rx, id) {
            self.ifaces.give_up(iface, id);
        }
        self.listening(iface, |ifaces, sink| ifaces.disconnect(iface, id, sink));
        returned::write_off(&mut self.rx, id);
        if self.lobby.remove(id) {
            self.rx.report.count_unauthenticated();
        }
        let connection = self.rx.connections.remove(id);
        self.rx
            .report
            .meter
            .retire(connection.device, &connection.meter);
        failure::on_disconnected(&mut self.rx, id, connection, testimony);
    }

    /// Sends what the peer is still owed and then `Goodbye`, and says whether there was a way to.
    fn say_goodbye(&mut self, id: PeerId, listening: bool) -> bool {
        let (route, connections) = (&self.rx.peers[id].route, &self.rx.connections);
        let open = Vec::from_iter(route.connections().filter(|&it| connections[it].is_open()));
        // A worker that only ever received has no lane, and answers on the peer's.
        if let Some(lane) = route
            .lane()
            .or(open.first().copied().filter(|_| route.is_idle()))
        {
            pending::send_replies(&mut self.tx(), id, lane);
        }
        let lane = self.rx.peers[id].route.lane();
        self.rx.peers[id].route.halt();
        // The peer may have chosen a connection that this end has only greeted.
        for connection in Vec::from_iter(self.rx.peers[id].route.proven()) {
            let received = self.rx.connections[connection].ledger.received();
            self.rx.connections.tell(
                connection,
                Control::Goodbye {
                    received,
                    listening,
                    cut: self.rx.peers[id].has_cut_stream,
                    aside: lane.is_some_and(|lane| lane != connection),
                },
            );
            self.tx().wire().send_backlog(connection);
        }
        !open.is_empty()
    }

    /// Ends a session whose endpoint was closed in order. What the peer has sent is still read.
    fn part(&mut self, id: PeerId) {
        if self.rx.peers[id].life.is_open() {
            match self.say_goodbye(id, true) {
                true => self.rx.peers[id].life.part(),
                false => self.cut(
                    id,
                    &Error::new(ErrorKind::Closed, "the endpoint was closed"),
                ),
            }
        }
    }

    /// The peer may have been told that its messages were delivered, though they are still unread.
    fn read_what_has_come(&mut self, id: PeerId) {
        let heard = |worker: &Self| -> u64 {
            let connections = worker.rx.peers[id].route.connections();
            connections
                .map(|it| worker.rx.connections[it].ledger.received())
                .sum()
        };
        let mut quiet = 0;
        // It ends, since the peer gets no more credit meanwhile, unless that sends puts for ever.
        for _ in 0..MOST_LAST_POLLS {
            let before = heard(self);
            self.poll_all();
            quiet = if heard(self) == before { quiet + 1 } else { 0 };
            if quiet == QUIET_POLLS {
                break;
            }
        }
    }

    /// Disconnects a peer at once, and fails all that waits for it.
    pub(super) fn cut(&mut self, id: PeerId, error: &Error) {
        if !self.rx.peers[id].life.is_parting() {
            self.say_goodbye(id, false);
        }
        self.rx.peers[id]
            .life
            .end(Ending::Failed(error.clone()), self.rx.now);
        self.disconnect_all(id);
        self.remove(id, error, false, 0);
    }

    fn disconnect_all(&mut self, id: PeerId) {
        self.rx.peers[id].route.halt();
        while let Some(connection) = self.rx.peers[id].route.connection(0) {
            self.disconnect(connection);
        }
    }

    /// Nothing more can come from a peer.
    pub(super) fn end(&mut self, id: PeerId, ending: Ending) {
        self.disconnect_all(id);
        let error = ending.error(self.rx.peers[id].worker);
        match ending {
            Ending::Released
                if failure::is_wanted(&mut self.rx, id)
                    || failure::has_unread_streams(&self.rx, id) =>
            {
                failure::renew(&mut self.rx, id, self.directory.next_epoch());
                report::publish_peer(&mut self.rx, id);
            }
            Ending::Released => self.remove(id, &error, true, self.rx.endpoints.next_channel(id)),
            Ending::Closed => {
                // A reader must not take a loss for the end of a stream.
                let error = match self.rx.peers[id].farewell.loss() {
                    Some(loss) => Error::new(ErrorKind::PeerFailed, format!("{error} {loss}")),
                    None => error,
                };
                self.remove(id, &error, true, 0);
            }
            Ending::Failed(_) | Ending::Unreachable(_) => {
                let (worker, endpoints) = (self.rx.peers[id].worker, self.rx.endpoints.count(id).0);
                self.rx.report.count_failure(worker, endpoints, &error);
                self.remove(id, &error, false, 0);
            }
        }
    }

    /// A later life with the same worker will pair its streams from `next_channel`.
    fn remove(&mut self, id: PeerId, error: &Error, by_agreement: bool, next_channel: u64) {
        let (worker, session) = (self.rx.peers[id].worker, self.rx.peers[id].session);
        let (is_current, made) = (
            self.directory.by_worker(worker) == Some(id),
            self.rx.endpoints.next_channel(id),
        );
        self.directory.remove(id, worker, session, next_channel);
        for (channel, endpoint) in failure::remove_peer(&mut self.rx, id, error, by_agreement) {
            let unwanted = match channel.checked_sub(made).filter(|_| is_current) {
                Some(nth) => self.directory.bequeath(worker, nth, endpoint),
                None => Some(endpoint),
            };
            unwanted
                .into_iter()
                .for_each(|it| self.rx.remove_endpoint(it));
        }
    }
}
