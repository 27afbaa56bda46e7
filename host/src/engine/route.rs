//! Finding a lane that really works: candidates are dialled in rank order, and raced if slow.

use super::Engine;
use crate::lanes::Protocols;
use crate::protocol::{Chore, Dialing, LinkId, PeerId, Phase, Route};
use crate::wire::Frame;
use crate::{Error, ErrorKind};
use polyrail_loader::abi::{ConnectionId, DeviceFlags};
use std::time::{Duration, Instant};

/// How long a candidate has to itself before others of its transport are dialled too.
const HEAD_START: Duration = Duration::from_millis(200);
/// The same, before a slower transport is dialled or, having answered, is taken.
const TRANSPORT_HEAD_START: Duration = Duration::from_secs(3);
/// The most connections that one search has open at once.
const MAX_RACED: usize = 16;

/// A dialled link that has not been chosen.
#[derive(Clone, Copy)]
struct Attempt {
    link: LinkId,
    candidate: usize,
    welcomed: Option<Instant>,
    told_to_wait: bool,
}

impl Engine {
    /// Takes the search for a peer's lanes as far as it can go now.
    pub(super) fn route(&mut self, id: PeerId) {
        let Some(peer) = self.state.peers.get_mut(id) else {
            return;
        };
        match peer.route {
            Route::Dying { .. } => {}
            Route::Ready => self.tend_rails(id),
            // A connection made by socket address is settled at once; others on first use.
            Route::Idle if !peer.busy && peer.session == 0 => {}
            Route::Idle => {
                peer.route = Route::Dialing(Dialing {
                    next: 0,
                    last_dial: Instant::now(),
                    retried: false,
                });
                self.state.watch(id);
                self.search(id);
            }
            Route::Dialing(_) => self.search(id),
        }
        self.state.protect(id);
        self.state.publish_peer(id);
    }

    fn transport_of_link(&self, link: LinkId) -> &str {
        &self.state.locals[self.state.links[link].port].transport
    }

    fn transport_of(&self, peer: PeerId, candidate: usize) -> Option<&str> {
        let candidate = self.state.peers[peer]
            .plan
            .as_ref()?
            .selection
            .candidates
            .get(candidate)?;
        Some(&self.state.locals[candidate.local].transport)
    }

    fn attempts(&self, id: PeerId) -> Vec<Attempt> {
        let mut attempts = Vec::from_iter(self.state.peers[id].links.iter().filter_map(|&link| {
            match self.state.links[link].phase {
                Phase::Dialed {
                    candidate,
                    welcomed,
                    told_to_wait,
                    ..
                } => Some(Attempt {
                    link,
                    candidate,
                    welcomed,
                    told_to_wait,
                }),
                _ => None,
            }
        }));
        attempts.sort_by_key(|attempt| attempt.candidate);
        attempts
    }

    /// A link that needs no dialling: one that the peer chose, or a server's link from its client.
    fn existing_link(&self, id: PeerId, transport: Option<&str>) -> Option<LinkId> {
        let peer = &self.state.peers[id];
        peer.links.iter().copied().find(|&link| {
            let usable = match self.state.links[link].phase {
                Phase::Open { rail } => !rail,
                Phase::Spare { .. } => {
                    peer.plan.is_some()
                        && !self.state.locals[self.state.links[link].port]
                            .has(DeviceFlags::MANAGER_ONLY)
                }
                _ => false,
            };
            usable && transport.is_none_or(|transport| transport == self.transport_of_link(link))
        })
    }

    fn search(&mut self, id: PeerId) {
        while let Route::Dialing(dialing) = self.state.peers[id].route {
            let attempts = self.attempts(id);
            let best = attempts
                .first()
                .map_or(dialing.next, |attempt| attempt.candidate.min(dialing.next));
            if let Some(link) = self
                .existing_link(id, self.transport_of(id, best))
                .or_else(|| self.winner(id, &attempts))
            {
                return self.choose(id, link);
            }
            let Some(transport) = self.transport_of(id, dialing.next) else {
                return if attempts.is_empty() {
                    self.give_up(id)
                };
            };
            let same_transport = self.transport_of(id, best) == Some(transport);
            let overdue = dialing.last_dial.elapsed()
                >= if same_transport {
                    HEAD_START
                } else {
                    TRANSPORT_HEAD_START
                };
            let unanswered = attempts.iter().all(|attempt| attempt.welcomed.is_none());
            if !(attempts.is_empty() || (overdue && unanswered && attempts.len() < MAX_RACED)) {
                return;
            }
            // Within a transport, the rest are dialled together once the first is overdue.
            let last_dial = if attempts.is_empty() || !same_transport {
                Instant::now()
            } else {
                dialing.last_dial
            };
            self.state.peers[id].route = Route::Dialing(Dialing {
                next: dialing.next + 1,
                last_dial,
                ..dialing
            });
            if attempts
                .iter()
                .all(|attempt| attempt.candidate != dialing.next)
                && let Some(link) = self.dial(id, dialing.next, false)
                && matches!(self.state.links[link].phase, Phase::Open { .. })
            {
                return self.choose(id, link);
            }
        }
    }

    /// The best attempt that was answered, unless a better one deserves more time.
    fn winner(&self, id: PeerId, attempts: &[Attempt]) -> Option<LinkId> {
        let (first, answered) = (
            attempts.first()?,
            attempts.iter().find(|attempt| attempt.welcomed.is_some())?,
        );
        let same_transport =
            self.transport_of(id, first.candidate) == self.transport_of(id, answered.candidate);
        let grace = if same_transport {
            HEAD_START
        } else {
            TRANSPORT_HEAD_START
        };
        let due = first.link == answered.link || answered.welcomed?.elapsed() >= grace;
        (due && !answered.told_to_wait).then_some(answered.link)
    }

    fn give_up(&mut self, id: PeerId) {
        self.state.stop_peer_waiting(id);
        let peer = &self.state.peers[id];
        // The peer may yet choose one of its own connections, or answer a request.
        let hopeful = |phase: &Phase| {
            matches!(phase, Phase::Greeted { .. })
                || (matches!(phase, Phase::Spare { .. }) && peer.plan.is_none())
        };
        if !peer
            .links
            .iter()
            .any(|&link| hopeful(&self.state.links[link].phase))
        {
            let error = match &peer.plan {
                Some(plan) => self.unreachable(plan),
                None => Error::new(
                    ErrorKind::PeerFailed,
                    "the peer closed its connection before it was ready",
                ),
            };
            self.state.chores.push_back(Chore::Bury(id, error));
        }
    }

    pub(super) fn dial(&mut self, id: PeerId, index: usize, rail: bool) -> Option<LinkId> {
        let plan = self.state.peers[id].plan.as_ref()?;
        let (address, candidate) = (plan.address.clone(), plan.selection.candidates[index]);
        let (port, remote) = (candidate.local, &address.entries()[candidate.remote]);
        let phase = match self.state.locals[port].has(DeviceFlags::CONNECT_PROVES) {
            true => Phase::Open { rail },
            false => Phase::Dialed {
                since: Instant::now(),
                candidate: index,
                rail,
                welcomed: None,
                told_to_wait: false,
            },
        };
        let link = self.state.add_link(port, Some(id), phase);
        let connected = match &mut self.ports[port].interface {
            Some(interface) => interface
                .connect(ConnectionId(link as u32), &remote.address)
                .map_err(|error| error.to_string()),
            None => Err("the interface has failed".to_owned()),
        };
        if let Err(cause) = connected {
            self.state.remove_link(link);
            self.state.peers[id]
                .plan
                .as_mut()?
                .note_failure(index, cause);
            return None;
        }
        self.schedule.stir(&mut self.ports[port], port);
        self.state.links[link].remote_resource = Some(remote.resource);
        let hello = self.state.hello(link, id, address.identity().secret);
        self.state.greet(link, hello, Vec::new());
        Some(link)
    }

    /// Makes a link the peer's lane for messages.
    fn choose(&mut self, id: PeerId, lane: LinkId) {
        match std::mem::replace(
            &mut self.state.links[lane].phase,
            Phase::Open { rail: false },
        ) {
            Phase::Open { .. } => {}
            earlier => {
                if matches!(earlier, Phase::Spare { .. }) {
                    self.state.welcome(lane, false);
                }
                self.state
                    .greet(lane, Frame::Select { rail: false }, Vec::new());
            }
        }
        // Its greetings must leave first, so the lane sends them as its first control frames.
        let greetings = std::mem::take(&mut self.state.links[lane].greetings);
        let peer = &mut self.state.peers[id];
        greetings
            .into_iter()
            .rev()
            .for_each(|(frame, _)| peer.control.push_front(frame));
        (peer.route, peer.lane) = (Route::Ready, Some(lane));
        peer.protocols = Protocols::new(
            &self.state.locals[self.state.links[lane].port],
            self.state.context.tuning(),
        );
        if let Some(ticket) = peer.ticket.take() {
            ticket.connected();
        }
        self.state.wake(id);
        self.note_ends(id, lane);
        self.state.stop_peer_waiting(id);
        let is_client = self.state.peers[id].plan.is_none();
        for link in self.state.peers[id].links.clone() {
            // A client drops the link that it asked by; the server must not, lest that arrive first.
            if matches!(self.state.links[link].phase, Phase::Dialed { .. })
                || (is_client && matches!(self.state.links[link].phase, Phase::Spare { .. }))
            {
                self.drop_link(link);
            }
        }
        polyrail_log::info!(
            "the lane to {:016x} is {}",
            self.state.peers[id].worker,
            self.state.locals[self.state.links[lane].port].name()
        );
        self.warn_of_fallback(id, lane);
        self.tend_rails(id);
    }

    fn warn_of_fallback(&self, id: PeerId, lane: LinkId) {
        let Some(plan) = &self.state.peers[id].plan else {
            return;
        };
        let choice = crate::fallback::Choice {
            context: &self.state.context,
            locals: &self.state.locals,
            unopened: &self.unopened,
            selection: &plan.selection,
            failures: &plan.failures,
            same_host: plan.address.identity().host == self.state.identity.host,
            taken: self.state.links[lane].port,
        };
        choice.warn_if_slow();
    }
}
