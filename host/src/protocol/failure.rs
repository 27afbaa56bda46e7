//! What the loss of a link or a peer means for all that depends on it.

use super::link::{Assembly, Filling};
use super::{Chore, Event, Kind, LinkId, PeerId, Phase, Route, State};
use crate::{Error, ErrorKind};
use std::time::{Duration, Instant};

/// A dial that ends this late may have been dropped as a silent stranger while this worker computed.
const SLOW_DIAL: Duration = Duration::from_secs(1);

impl State {
    /// Stops listening to a link, and has the engine disconnect it.
    #[cold]
    pub fn lose_link(&mut self, id: LinkId, reason: String) {
        let link = &mut self.links[id];
        let phase = std::mem::replace(&mut link.phase, Phase::Broken);
        let (peer, name) = (link.peer, self.locals[link.port].name());
        match (phase, peer) {
            (Phase::Broken, _) => return,
            (Phase::Stranger { .. }, _) => {
                self.counters.strangers_dropped += 1;
                polyrail_log::debug!("dropped a stranger on {name}: {reason}");
            }
            (Phase::Open { .. }, Some(peer)) => {
                let cause = format!("{name}: {reason}");
                if !self.fail_over(id, peer, &cause) {
                    self.sever(id, peer, &cause);
                    self.start_dying(peer, &cause);
                }
            }
            (
                Phase::Dialed {
                    since,
                    candidate,
                    rail,
                    welcomed,
                    ..
                },
                Some(peer),
            ) => {
                let record = &mut self.peers[peer];
                match &mut record.route {
                    Route::Dialing(dialing)
                        if !dialing.retried
                            && welcomed.is_none()
                            && since.elapsed() > SLOW_DIAL =>
                    {
                        (dialing.retried, dialing.next) = (true, dialing.next.min(candidate));
                    }
                    _ => record
                        .plan
                        .iter_mut()
                        .for_each(|plan| plan.note_failure(candidate, reason.clone())),
                }
                polyrail_log::info!(
                    "{} by {name} failed: {reason}",
                    if rail { "a rail" } else { "a connection" }
                );
            }
            // The client hears its answer here, unless the server has begun to dial back.
            (Phase::Spare { .. }, Some(peer))
                if self.peers[peer].plan.is_none() && self.peers[peer].links.len() == 1 =>
            {
                let error = Error::new(
                    ErrorKind::Unreachable,
                    format!("cannot connect to the server by {name}: {reason}"),
                );
                self.chores.push_back(Chore::Bury(peer, error));
            }
            _ => {}
        }
        self.chores.push_back(Chore::Drop(id));
    }

    pub(super) fn start_dying(&mut self, id: PeerId, cause: &str) {
        let peer = &mut self.peers[id];
        if !matches!(peer.route, Route::Dying { .. }) {
            let error = Error::new(
                ErrorKind::PeerFailed,
                format!("lost the peer {:016x}: {cause}", peer.worker),
            );
            peer.route = Route::Dying {
                error,
                quiet_since: Instant::now(),
            };
            peer.lane = None;
            peer.rails.clear();
            self.watch(id);
        }
    }

    /// Why a link's peer is going, if it is.
    pub fn cause_of_death(&self, link: LinkId) -> Option<Error> {
        match &self.peers[self.links[link].peer?].route {
            Route::Dying { error, .. } => Some(error.clone()),
            _ => None,
        }
    }

    /// Ends the message that a disconnected link was in the middle of, or keeps it for another link.
    pub fn abandon_assembly(&mut self, link: LinkId) {
        let mut assembly = self.links[link].assembly.take();
        if let Some(peer) = self.links[link].peer.filter(|_| self.may_fail_over(link)) {
            assembly = assembly.and_then(|assembly| self.peers[peer].interrupted.replace(assembly));
        }
        if let Some(assembly) = assembly {
            let error = self.cause_of_death(link).unwrap_or_else(Error::cancelled);
            self.fail_assembly(assembly, error);
        }
    }

    fn fail_assembly(&mut self, assembly: Assembly, error: Error) {
        match assembly.target {
            Filling::Receive(op) => self.finish(op, Err(error)),
            Filling::Arrival(id) => {
                self.arrivals[id].error = Some(error);
                self.arrival_is_whole(id);
            }
        }
    }

    /// Forgets a peer whose links are all gone. What it had wholly sent can still be received.
    pub fn forget_peer(&mut self, id: PeerId, mut error: Error) {
        if let Some(assembly) = self.peers[id].interrupted.take() {
            self.fail_assembly(assembly, error.clone());
        }
        self.forget_credit(id);
        let Some(peer) = self.peers.remove(id) else {
            return;
        };
        if peer.said_goodbye && error.kind() == ErrorKind::PeerFailed {
            error = Error::new(
                ErrorKind::Closed,
                format!("the peer {:016x} has closed", peer.worker),
            );
        } else if matches!(error.kind(), ErrorKind::PeerFailed | ErrorKind::Unreachable) {
            self.counters.failed_peers += 1;
            (self.meter).note_failure(peer.worker, peer.channels.len(), &error);
            polyrail_log::info!("{error}");
        }
        match peer.session {
            0 => self.peers_by_worker.remove(&peer.worker),
            _ => self
                .peers_by_session
                .get(&peer.session)
                .copied()
                .filter(|&found| found == id)
                .and_then(|_| self.peers_by_session.remove(&peer.session)),
        };
        for endpoint in peer.channels.values() {
            self.endpoints[*endpoint].error = Some(error.clone());
        }
        for (_, arrival) in self
            .arrivals
            .iter_mut()
            .filter(|(_, arrival)| arrival.peer == id && !arrival.envelope.is_eager())
        {
            arrival.error = Some(error.clone());
        }
        for severed in peer.severed {
            for entry in severed.journal.into_entries() {
                self.discard(entry, Some(&error));
            }
        }
        let ops = self
            .ops
            .iter()
            .filter(|(_, op)| op.peer == id && !op.finished);
        // When both sides close at once, neither waits for the other's confirmation.
        let excused = |kind: &Kind| {
            error.kind() == ErrorKind::Closed
                && matches!(
                    kind,
                    Kind::Flush {
                        closes: true,
                        remaining: 0,
                        ..
                    }
                )
        };
        for (op, excused) in Vec::from_iter(ops.map(|(op, state)| (op, excused(&state.kind)))) {
            self.finish(op, if excused { Ok(()) } else { Err(error.clone()) });
        }
        for &endpoint in peer.channels.values() {
            match self.endpoints.get(endpoint).map(|endpoint| endpoint.known) {
                Some(true) => self
                    .events
                    .push_back(Event::EndpointFailed(endpoint, error.clone())),
                Some(false) => self.remove_endpoint(endpoint),
                None => {}
            }
        }
    }
}
