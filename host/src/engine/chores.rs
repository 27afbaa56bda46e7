//! The work on connections that the protocols leave for the engine, and the work of the clock.

use super::Engine;
use super::port::Ear;
use crate::memory::Parts;
use crate::protocol::{Chore, Link, LinkId, PeerId, Phase, Purpose, Route, Verdict};
use crate::wire::Frame;
use crate::{Error, ErrorKind};
use polyrail_loader::abi::{Bytes, ConnectionId};
use polyrail_loader::driver::Posted;
use std::time::{Duration, Instant};

/// How long a dying peer's other links may be silent before they are cut.
const LAST_WORDS: Duration = Duration::from_millis(100);
/// With more unproven connections than this, the slow ones are dropped.
const STRANGER_CROWD: usize = 128;
const STRANGER_PATIENCE: Duration = Duration::from_secs(1);
/// With fewer, they get this many times `connect.timeout`: a real peer may compute before it speaks.
const UNCROWDED_TIMEOUTS: u32 = 20;

fn is_connecting(link: &Link) -> bool {
    matches!(link.phase, Phase::Dialed { .. }) && !link.greetings.is_empty()
}

impl Engine {
    /// Says whether anything came of them.
    pub(super) fn do_chores(&mut self) -> bool {
        let (mut moved, mut blocked) = (false, Vec::new());
        while let Some(chore) = self.state.chores.pop_front() {
            match chore {
                Chore::Greet(link) => {
                    let before = self.state.links[link].backlog();
                    self.send_greetings(link);
                    let left = self.state.links[link].backlog();
                    if left > 0 {
                        blocked.push(link);
                    } else if let (Phase::Open { rail: true }, Some(peer)) =
                        (&self.state.links[link].phase, self.state.links[link].peer)
                    {
                        self.route(peer);
                    }
                    if left == before {
                        continue;
                    }
                }
                Chore::Drop(link) => {
                    let peer = self.state.links[link].peer;
                    self.drop_link(link);
                    peer.into_iter().for_each(|peer| self.after_loss(peer));
                }
                Chore::Route(peer) => self.route(peer),
                Chore::Bury(peer, error) => self.bury(peer, error),
                Chore::Announce(link) => self.announce(link),
            }
            moved = true;
        }
        blocked.sort_unstable();
        blocked.dedup();
        blocked.retain(|&link| {
            self.state
                .links
                .get(link)
                .is_some_and(|link| link.backlog() > 0)
        });
        self.state
            .chores
            .extend(blocked.into_iter().map(Chore::Greet));
        moved
    }

    pub(super) fn send_greetings(&mut self, link: LinkId) {
        while let Some((frame, payload)) = self.state.links[link].greetings.pop_front() {
            let mut parts = Parts::new();
            parts.push(Bytes::of(&payload));
            match self.transmit(link, frame, &parts, false) {
                Posted::Done => {}
                Posted::Pending => drop(self.state.lend(link, Purpose::Control(payload))),
                Posted::WouldBlock => {
                    return self.state.links[link]
                        .greetings
                        .push_front((frame, payload));
                }
            }
        }
        self.resend(link);
    }

    /// Disconnects a link and forgets it.
    pub(super) fn drop_link(&mut self, link: LinkId) {
        let port = self.state.links[link].port;
        self.state.links[link].phase = Phase::Broken;
        if let Some(interface) = &mut self.ports[port].interface {
            interface.disconnect(
                ConnectionId(link as u32),
                &mut Ear {
                    state: &mut self.state,
                    port,
                },
            );
        }
        self.state.write_off_loans(link);
        self.state.abandon_assembly(link);
        self.state.remove_link(link);
    }

    fn after_loss(&mut self, id: PeerId) {
        let peer = &self.state.peers[id];
        match &peer.route {
            Route::Dying { error, .. } if peer.links.is_empty() => self.bury(id, error.clone()),
            // Only a handshake ever named it.
            Route::Idle
                if peer.links.is_empty() && peer.channels.is_empty() && peer.session == 0 =>
            {
                self.bury(id, Error::cancelled())
            }
            _ => self.route(id),
        }
    }

    /// Disconnects a peer and fails all that waits for it.
    pub(super) fn bury(&mut self, id: PeerId, error: Error) {
        let Some(peer) = self.state.peers.get_mut(id) else {
            return;
        };
        // A worker that only ever received has no lane, and says goodbye on the peer's.
        let is_open = |link: &LinkId| matches!(self.state.links[*link].phase, Phase::Open { .. });
        if let Some(lane) = peer.lane.or(peer.links.iter().copied().find(is_open)) {
            if error.kind() == ErrorKind::Closed {
                peer.control.push_back(Frame::Goodbye {});
            }
            self.pump_control(id, lane);
        }
        self.state.peers[id].route = Route::Dying {
            error: error.clone(),
            quiet_since: Instant::now(),
        };
        while let Some(&link) = self.state.peers[id].links.last() {
            self.drop_link(link);
        }
        self.state.forget_peer(id, error);
    }

    pub(super) fn has_timers(&self) -> bool {
        !self.state.timed.is_empty() || self.state.strangers > STRANGER_CROWD
    }

    /// Call it just after polling every port, so that silence is real.
    pub(super) fn check_timers(&mut self, now: Instant) {
        for id in std::mem::take(&mut self.state.timed) {
            self.check_peer(id, now);
            if self.state.peers.get(id).is_some_and(|peer| {
                matches!(peer.route, Route::Dialing(_) | Route::Dying { .. })
                    || peer
                        .links
                        .iter()
                        .any(|&link| is_connecting(&self.state.links[link]))
            }) {
                self.state.watch(id);
            }
        }
        if self.state.strangers > 0 {
            self.check_strangers(now);
        }
    }

    fn check_peer(&mut self, id: PeerId, now: Instant) {
        let timeout = self.state.context.tuning().connect_timeout;
        let Some(peer) = self.state.peers.get_mut(id) else {
            return;
        };
        if let Route::Dying { error, quiet_since } = &mut peer.route {
            if peer
                .links
                .iter()
                .filter(|&&link| std::mem::take(&mut self.state.links[link].heard))
                .count()
                > 0
            {
                *quiet_since = now;
            } else if now - *quiet_since > LAST_WORDS {
                self.state.chores.push_back(Chore::Bury(id, error.clone()));
            }
            return;
        }
        for link in peer.links.clone() {
            // A link that has taken its greeting is connected, and a slow peer is not a dead one.
            self.send_greetings(link);
            let record = &self.state.links[link];
            if let Phase::Dialed { since, .. } | Phase::Spare { since } = record.phase
                && !record.greetings.is_empty()
                && now - since > timeout
            {
                self.state.lose_link(
                    link,
                    format!("no connection within {timeout:?} (`connect.timeout`)"),
                );
            }
        }
        if !matches!(self.state.peers[id].route, Route::Ready) {
            self.state.chores.push_back(Chore::Route(id));
        }
    }

    fn check_strangers(&mut self, now: Instant) {
        let timeout = self.state.context.tuning().connect_timeout;
        let patience = match self.state.strangers > STRANGER_CROWD {
            true => STRANGER_PATIENCE,
            false => timeout.saturating_mul(UNCROWDED_TIMEOUTS),
        };
        for link in Vec::from_iter(
            self.state
                .links
                .iter()
                .filter(|(_, link)| link.peer.is_none())
                .map(|(id, _)| id),
        ) {
            match &mut self.state.links[link].phase {
                Phase::Stranger { since, .. } if now - *since > patience => {
                    self.state.lose_link(link, "it stayed silent".to_owned());
                }
                // The client closes the link once it has read this.
                Phase::Requested { ticket, .. }
                    if ticket
                        .as_ref()
                        .is_some_and(|ticket| ticket.verdict() == Some(Verdict::Rejected)) =>
                {
                    *ticket = None;
                    self.state.greet(link, Frame::Reject {}, Vec::new());
                }
                _ => {}
            }
        }
    }
}
