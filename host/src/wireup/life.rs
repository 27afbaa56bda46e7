//! A peer's life, from its first connection until the last is released or lost.
//!
//! ```text
//!          ┌──► Proposed ──┐       both sides have no endpoint left
//! Open ────┼──► Agreed ────┼──► Draining ──► released, or failed
//!          ├──► Parting ───┤       this side closed a session
//!          └───────────────┘       the peer closed or died
//! ```
//!
//! Each life has an epoch, which `Hello` and `Welcome` carry. So a connection that belongs to a new
//! life is never mistaken for a part of one that is ending, with its credit and its failure.

use super::Silence;
use crate::{Error, ErrorKind};
use std::time::Instant;

/// How a life ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// Nobody used the connections. Endpoints that were made meanwhile go on in a new life.
    Released,
    /// The peer said `Goodbye`.
    Closed,
    /// No way to the peer was found. If it connects here after all, the life goes on.
    Unreachable(Error),
    Failed(Error),
}

impl Ending {
    /// The error of all that waits for the worker with this id.
    pub fn error(&self, worker: u64) -> Error {
        match self {
            Self::Released => Error::new(
                ErrorKind::Closed,
                format!("the peer {worker:016x} has closed its endpoints"),
            ),
            Self::Closed => Error::new(
                ErrorKind::Closed,
                format!("the peer {worker:016x} has closed"),
            ),
            Self::Unreachable(error) | Self::Failed(error) => error.clone(),
        }
    }
}

enum Phase {
    Open,
    /// This side has sent `Release`.
    Proposed,
    /// This side has agreed to a `Release`, and waits for the peer to disconnect.
    Agreed,
    /// This side has said `Goodbye`, and reads on until the peer disconnects.
    Parting,
    /// What the peer sent is read to its end, on connections not yet accepted too.
    Draining(Ending, Silence),
}

/// What to do with a connection whose `Hello` names this peer.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Admission {
    Join,
    /// This life was being released, and the peer has begun the next.
    Renew,
    /// The peer has given this life up, and the connection starts another.
    Supersede,
    /// It belongs to a life that is over.
    Refuse,
}

/// What to do about the peer's `Release`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Consent {
    Agree,
    Decline,
    /// It crossed this side's own, which the peer will answer.
    Nothing,
}

/// What a sweep over all interfaces showed.
pub(crate) struct Sweep {
    /// Changes whenever something comes from this peer.
    pub heard: u64,
    /// Whether any connection was accepted, behind which one of this peer's may wait.
    pub accepted: bool,
    /// Whether an open connection has neither said `Goodbye` nor been lost.
    pub may_deliver: bool,
    /// Whether a transfer or a confirmation that would change the outcome is still under way.
    pub unsettled: bool,
}

pub(crate) struct Life {
    phase: Phase,
    epoch: u32,
    /// 0 until the peer has said it.
    peer_epoch: u32,
    /// Whether the peer is thought to have an endpoint on the connections, and the converse.
    peer_uses: bool,
    thought_in_use: bool,
}

impl Life {
    pub fn new(epoch: u32) -> Self {
        Self {
            phase: Phase::Open,
            epoch,
            peer_epoch: 0,
            peer_uses: false,
            thought_in_use: false,
        }
    }

    /// This side's epoch, and the peer's as far as it is known.
    pub fn epochs(&self) -> (u32, u32) {
        (self.epoch, self.peer_epoch)
    }

    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    pub fn is_parting(&self) -> bool {
        matches!(self.phase, Phase::Parting)
    }

    /// Whether the connections are being released, so that the program's operations must wait.
    pub fn is_releasing(&self) -> bool {
        matches!(
            self.phase,
            Phase::Proposed | Phase::Agreed | Phase::Draining(Ending::Released, _)
        )
    }

    /// Whether the peer is to disconnect next, so that no rail need carry on.
    pub fn expects_disconnection(&self) -> bool {
        matches!(self.phase, Phase::Agreed | Phase::Parting)
    }

    /// Whether its endpoints are about to fail.
    pub fn is_failing(&self) -> bool {
        self.ending()
            .is_some_and(|ending| *ending != Ending::Released)
    }

    pub fn ending(&self) -> Option<&Ending> {
        match &self.phase {
            Phase::Draining(ending, _) => Some(ending),
            _ => None,
        }
    }

    /// Judges a `Hello`. A `chosen` connection may already hold the peer's last messages.
    pub fn on_hello(&mut self, epoch: u32, ours: u32, chosen: bool) -> Admission {
        let is_same = epoch == self.peer_epoch;
        let is_older = self.peer_epoch != 0 && (epoch.wrapping_sub(self.peer_epoch) as i32) < 0;
        let admission = match &self.phase {
            _ if is_older || (ours != 0 && ours != self.epoch) => Admission::Refuse,
            _ if self.is_releasing() && !is_same => Admission::Renew,
            _ if self.peer_epoch != 0 && !is_same => Admission::Supersede,
            Phase::Open | Phase::Proposed | Phase::Draining(Ending::Unreachable(_), _) => {
                Admission::Join
            }
            _ if chosen => Admission::Join,
            _ if is_same => Admission::Refuse,
            _ => Admission::Supersede,
        };
        if admission == Admission::Join {
            self.peer_uses |= !is_same;
            self.peer_epoch = epoch;
            self.revive();
        }
        admission
    }

    /// Notes a `Welcome`; `false` if it shows that the peer has given this life up.
    pub fn on_welcome(&mut self, epoch: u32) -> bool {
        [0, epoch].contains(&std::mem::replace(&mut self.peer_epoch, epoch))
    }

    /// The peer takes a dial as a sign that this side has an endpoint.
    pub fn on_dial(&mut self) {
        self.thought_in_use = true;
    }

    /// Takes back a verdict of "unreachable".
    pub fn revive(&mut self) {
        if let Some(Ending::Unreachable(_)) = self.ending() {
            self.phase = Phase::Open;
        }
    }

    /// Starts to drain, unless a better reason is known already.
    pub fn end(&mut self, ending: Ending, now: Instant) {
        let ending = match (&self.phase, ending) {
            (Phase::Parting, _) | (_, Ending::Closed) => Ending::Closed,
            (Phase::Draining(Ending::Unreachable(_), _), ending @ Ending::Failed(_)) => ending,
            (Phase::Draining(..), _) => return,
            (Phase::Proposed | Phase::Agreed, _) => Ending::Released,
            (Phase::Open, ending) => ending,
        };
        self.phase = Phase::Draining(ending, Silence::new(now));
    }

    pub fn part(&mut self) {
        if self.is_open() {
            self.phase = Phase::Parting;
        }
    }

    /// Gives the ending once nothing more can come.
    pub fn on_sweep(&mut self, sweep: Sweep, now: Instant) -> Option<Ending> {
        let Phase::Draining(ending, silence) = &mut self.phase else {
            return None;
        };
        silence.on_sweep(sweep.heard, sweep.accepted, now);
        let waits = match ending {
            // A peer that closes in order ends each connection itself.
            Ending::Closed if sweep.may_deliver => return None,
            Ending::Released => sweep.unsettled,
            _ => sweep.unsettled || sweep.may_deliver,
        };
        (silence.is_drained(now) && (!waits || silence.is_long(now))).then(|| ending.clone())
    }

    /// Whether a side with no endpoint has anything to do about the connections.
    pub fn wants_review(&self) -> bool {
        self.is_open() && (self.thought_in_use || !self.peer_uses)
    }

    /// This side has nothing to do with the connections; says whether to tell the peer by `Unused`.
    pub fn on_idle(&mut self) -> bool {
        std::mem::take(&mut self.thought_in_use)
    }

    pub fn on_unused(&mut self) {
        self.peer_uses = false;
    }

    /// Says whether to send `Release`.
    pub fn propose(&mut self) -> bool {
        let proposes = self.is_open() && !self.peer_uses;
        if proposes {
            self.phase = Phase::Proposed;
        }
        proposes
    }

    /// When two proposals cross, the side that `yields` answers.
    pub fn on_release(&mut self, is_idle: bool, yields: bool) -> Consent {
        self.peer_uses = false;
        match self.phase {
            Phase::Open if !is_idle => {
                self.thought_in_use = true;
                return Consent::Decline;
            }
            Phase::Open => {}
            Phase::Proposed if yields => {}
            _ => return Consent::Nothing,
        }
        self.phase = Phase::Agreed;
        Consent::Agree
    }

    /// The answer to this side's `Release`.
    pub fn on_released(&mut self, agreed: bool, now: Instant) {
        match self.phase {
            Phase::Proposed if agreed => self.end(Ending::Released, now),
            Phase::Proposed => (self.phase, self.peer_uses) = (Phase::Open, true),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    fn met() -> Life {
        let mut life = Life::new(1);
        assert_eq!(life.on_hello(7, 0, false), Admission::Join);
        life
    }

    fn failure() -> Ending {
        Ending::Failed(Error::cancelled())
    }

    fn sweeps(life: &mut Life, may_deliver: bool, now: Instant) -> Option<Ending> {
        (0..5).find_map(|_| {
            let sweep = Sweep {
                heard: 0,
                accepted: false,
                may_deliver,
                unsettled: false,
            };
            life.on_sweep(sweep, now)
        })
    }

    #[test]
    fn epochs_keep_lives_apart() {
        assert_eq!(met().on_hello(7, 1, false), Admission::Join);
        assert_eq!(met().on_hello(8, 0, false), Admission::Supersede);
        assert_eq!(met().on_hello(6, 0, false), Admission::Refuse);
        assert_eq!(Life::new(2).on_hello(7, 1, false), Admission::Refuse);
        assert!(met().on_welcome(7) && !met().on_welcome(8));
    }

    #[test]
    fn a_dead_peers_unaccepted_connection_is_still_read() {
        let mut life = Life::new(1);
        life.end(failure(), Instant::now());
        assert_eq!(life.on_hello(7, 0, true), Admission::Join);
        assert_eq!(life.on_hello(7, 0, false), Admission::Refuse);
        assert_eq!(life.ending(), Some(&failure()));
    }

    #[test]
    fn a_peer_that_was_unreachable_may_connect_after_all() {
        let mut life = Life::new(1);
        life.end(Ending::Unreachable(Error::cancelled()), Instant::now());
        assert_eq!(life.on_hello(7, 0, false), Admission::Join);
        assert!(life.is_open());
    }

    #[test]
    fn an_open_connection_delays_a_failure_and_holds_up_a_close() {
        let (now, later) = (Instant::now(), Instant::now() + Duration::from_secs(9));
        let mut life = met();
        life.end(failure(), now);
        assert_eq!(sweeps(&mut life, true, now), None);
        assert_eq!(sweeps(&mut life, true, later), Some(failure()));
        life.end(Ending::Closed, now);
        assert_eq!(sweeps(&mut life, true, now), None);
        assert_eq!(sweeps(&mut life, true, later), None);
        assert_eq!(sweeps(&mut life, false, now), Some(Ending::Closed));
    }

    #[test]
    fn a_release_needs_both_sides_idle() {
        let (mut near, mut far, now) = (Life::new(7), met(), Instant::now());
        assert!(!far.propose() && near.propose());
        assert_eq!(far.on_release(false, false), Consent::Decline);
        near.on_released(false, now);
        assert!(near.is_open() && !near.propose() && far.on_idle());
        near.on_unused();
        assert!(near.propose());
        assert_eq!(far.on_release(true, false), Consent::Agree);
        near.on_released(true, now);
        assert_eq!(sweeps(&mut near, true, now), Some(Ending::Released));
        assert_eq!(far.on_hello(8, 0, true), Admission::Renew);
    }

    #[test]
    fn of_two_proposals_that_cross_one_is_answered() {
        let answers = [true, false].map(|yields| {
            let mut life = Life::new(1);
            assert!(life.propose());
            life.on_release(false, yields)
        });
        assert_eq!(answers, [Consent::Agree, Consent::Nothing]);
    }
}
