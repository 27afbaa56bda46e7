//! The work that time and silence bring: timeouts, draining, and releasing unused connections.

use super::Worker;
use crate::ids::{ConnectionId, PeerId};
use crate::proto::{failure, flush};
use crate::wire::{Control, Frame};
use crate::wireup::{Consent, Ending, Overdue, Silence, Sweep};
use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

/// The most that one gap between two looks at the clock counts for. So time that the program spent
/// elsewhere never runs a timeout out.
const LONGEST_GAP: Duration = Duration::from_millis(250);
/// How often a sleeper wakes while something is timed, at the most and at the least.
const ALARMS: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(200));

pub(super) struct Upkeep {
    last_tick: Instant,
    /// The peers that are searched for, lack a rail or are going.
    watched: BTreeSet<PeerId>,
    /// Connections that the peer has lost, with their names. Its kernel may have said that frames
    /// arrived which are still unread here.
    draining: Vec<(ConnectionId, u64, Silence)>,
    /// Peers with no endpoint that were not idle when last looked at, and those that were.
    unreviewed: BTreeSet<PeerId>,
    idle: VecDeque<PeerId>,
    /// The lobby's count of connections at the last sweep.
    accepted: u64,
    is_urgent: bool,
    pub trials: super::outage::Trials,
}

impl Upkeep {
    pub fn new() -> Self {
        Self {
            last_tick: Instant::now(),
            watched: BTreeSet::new(),
            draining: Vec::new(),
            unreviewed: BTreeSet::new(),
            idle: VecDeque::new(),
            accepted: 0,
            is_urgent: false,
            trials: Default::default(),
        }
    }

    /// Something has begun to drain, which takes several sweeps and should not take long.
    pub fn hasten(&mut self) {
        self.is_urgent = true;
    }

    pub fn is_urgent(&self) -> bool {
        self.is_urgent
    }

    pub fn take_urgency(&mut self) -> bool {
        std::mem::take(&mut self.is_urgent)
    }
}

impl Worker {
    /// Advances the clock that timeouts go by.
    pub(super) fn tick(&mut self) {
        let now = Instant::now();
        self.rx.now += (now - std::mem::replace(&mut self.upkeep.last_tick, now)).min(LONGEST_GAP);
    }

    fn patience(&self, id: PeerId) -> Option<Duration> {
        let peer = self.rx.peers.get(id)?;
        (peer.life.ending().map(|_| Duration::ZERO)).or_else(|| peer.route.patience(self.rx.now))
    }

    pub(super) fn watch(&mut self, id: PeerId) {
        if self.patience(id).is_some() {
            self.upkeep.watched.insert(id);
        }
    }

    /// How soon a sleeper must wake though nothing happens.
    pub(super) fn alarm(&self) -> Option<Duration> {
        let is_timed = self.lobby.is_crowded()
            || !self.upkeep.draining.is_empty()
            || !self.upkeep.trials.is_empty();
        let is_awaited = (self.lobby.unauthenticated() > 0).then_some(Duration::MAX);
        let patiences = self
            .upkeep
            .watched
            .iter()
            .filter_map(|&id| self.patience(id));
        (patiences
            .chain(is_timed.then_some(Duration::ZERO))
            .chain(is_awaited)
            .min())
        .map(|it| it.clamp(ALARMS.0, ALARMS.1))
        .into_iter()
        .chain(self.flows_alarm())
        .min()
    }

    /// Call it just after polling every interface, so that silence is real.
    pub(super) fn keep_up(&mut self) {
        let accepted = self.lobby.accepted();
        let accepted = std::mem::replace(&mut self.upkeep.accepted, accepted) != accepted;
        for id in std::mem::take(&mut self.upkeep.watched) {
            match self
                .rx
                .peers
                .get(id)
                .map(|peer| peer.life.ending().is_some())
            {
                Some(true) => self.drain(id, accepted),
                Some(false) => self.route(id),
                None => {}
            }
        }
        self.leave_stalled_rails();
        self.drain_lost_connections();
        self.tend_flows();
        for id in std::mem::take(&mut self.upkeep.unreviewed) {
            self.review(id);
        }
        if self.lobby.len() > 0 {
            for (id, need) in self
                .lobby
                .overdue(self.rx.context.tuning().connect_timeout, self.rx.now)
            {
                match need {
                    Overdue::Drop => failure::lose(&mut self.rx, id, "it stayed silent"),
                    Overdue::Reject => self.rx.connections.tell(id, Control::Reject {}),
                }
            }
        }
    }

    fn drain(&mut self, id: PeerId, accepted: bool) {
        let connections =
            || (self.rx.peers[id].route.connections()).map(|it| &self.rx.connections[it]);
        let heard = connections().map(|it| it.ledger.received() + 1).sum();
        let (may_deliver, is_read) = (
            connections().any(|it| it.may_deliver()),
            connections().any(|it| it.is_half_closed()),
        );
        // The peer may have chosen such a connection, and sent on it behind its choice.
        let is_unchosen = |it| !self.rx.connections[it].is_open();
        let may_open = self.rx.peers[id].route.proven().any(is_unchosen);
        let unsettled = may_open || (is_read && !flush::is_delivered(&mut self.tx(), id));
        let sweep = Sweep {
            heard,
            accepted,
            may_deliver,
            unsettled,
        };
        match self.rx.peers[id].life.on_sweep(sweep, self.rx.now) {
            Some(ending) => self.end(id, ending),
            None => self.watch(id),
        }
    }

    /// Acts on the peer's reports of connections that this end has not lost.
    pub(super) fn answer_loss_reports(&mut self, id: PeerId) {
        for (name, by) in self.rx.peers[id].recovery.unanswered() {
            let found = self.rx.peers[id]
                .route
                .connections()
                .find(|&it| self.rx.connections[it].name == name);
            match found {
                None if self.rx.peers[id].life.ending().is_none() => {
                    failure::disown(&mut self.rx, id, (name, by))
                }
                Some(connection) if self.upkeep.draining.iter().all(|it| it.1 != name) => {
                    self.upkeep
                        .draining
                        .push((connection, name, Silence::new(self.rx.now)));
                    self.upkeep.hasten();
                    self.ifaces.schedule.hurry();
                }
                _ => {}
            }
        }
    }

    fn drain_lost_connections(&mut self) {
        self.upkeep.draining.retain_mut(|(id, name, silence)| {
            let Some(connection) = self.rx.connections.get(*id).filter(|it| it.name == *name)
            else {
                return false;
            };
            silence.on_sweep(connection.ledger.received(), false, self.rx.now);
            let is_drained = silence.is_drained(self.rx.now);
            if is_drained {
                failure::lose(&mut self.rx, *id, "the peer lost this connection");
            }
            !is_drained
        });
    }

    /// Lets go of a peer's connections, in time, if no endpoint on either side uses them.
    pub(super) fn review(&mut self, id: PeerId) {
        let Some(peer) = self
            .rx
            .peers
            .get(id)
            .filter(|it| it.session == 0 && it.life.is_open())
        else {
            return;
        };
        let is_connected = peer.route.connections().next().is_some();
        // The connection to itself holds no descriptor, and nobody could agree to its release.
        let is_kept =
            is_connected && (!peer.life.wants_review() || peer.worker == self.rx.identity.worker);
        if is_kept || self.rx.endpoints.count(id).1 > 0 {
            return;
        }
        if !failure::is_idle(&mut self.rx, id) {
            flush::settle_unwatched(&mut self.rx, id);
            self.upkeep.unreviewed.insert(id);
        } else if !is_connected {
            self.end(id, Ending::Released);
        } else {
            if self.rx.peers[id].life.on_idle() {
                self.rx.peers.tell(id, Frame::Unused {});
            }
            self.keep_idle(id);
        }
    }

    fn keep_idle(&mut self, id: PeerId) {
        let (idle, rx) = (&mut self.upkeep.idle, &mut self.rx);
        idle.retain(|&other| other != id);
        idle.push_back(id);
        idle.retain(|&id| {
            rx.peers.get(id).is_some_and(|it| it.life.wants_review())
                && rx.endpoints.count(id).1 == 0
        });
        if idle.len() as u64 > rx.context.tuning().idle_peers
            && let Some(oldest) = idle.pop_front()
        {
            if !failure::is_idle(rx, oldest) {
                self.upkeep.unreviewed.insert(oldest);
            } else if rx.peers[oldest].life.propose() {
                rx.peers[oldest].follow_life();
                rx.peers.tell(oldest, Frame::Release {});
            }
        }
    }

    pub(super) fn answer_release(&mut self, id: PeerId) {
        let (is_idle, peer) = (failure::is_idle(&mut self.rx, id), &mut self.rx.peers[id]);
        let answer = peer.life.on_release(
            is_idle && peer.session == 0,
            self.rx.identity.worker > peer.worker,
        );
        peer.follow_life();
        if answer != Consent::Nothing {
            self.rx.peers.tell(
                id,
                Frame::Released {
                    agreed: answer == Consent::Agree,
                },
            );
            self.review(id);
        }
    }
}
