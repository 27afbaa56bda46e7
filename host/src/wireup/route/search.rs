//! Finding a lane that really works: candidates are dialled in rank order, and raced if slow.

use super::{Action, Member, Node, Phase, Route, Stage};
use crate::ids::ConnectionId;
use polyrail_loader::abi::DeviceFlags;
use std::time::{Duration, Instant};

/// How long a candidate has to itself before others of its transport are dialled too.
pub(super) const HEAD_START: Duration = Duration::from_millis(200);
/// The same, before a slower transport is dialled or, having answered, is taken.
const TRANSPORT_HEAD_START: Duration = Duration::from_secs(3);
/// The most connections that one search has open at once.
const MAX_RACED: usize = 16;

/// A dialled connection that has not been chosen.
#[derive(Clone, Copy)]
struct Attempt {
    id: ConnectionId,
    candidate: usize,
    welcomed: Option<Instant>,
    told_to_wait: bool,
}

impl Attempt {
    fn of(member: &Member) -> Option<Self> {
        match member.phase {
            Phase::Dialed {
                candidate,
                welcomed,
                told_to_wait,
            } => Some(Self {
                id: member.id,
                candidate,
                welcomed,
                told_to_wait,
            }),
            _ => None,
        }
    }
}

impl Route {
    /// Takes the search as far as its next action.
    pub(super) fn search(&mut self, node: Node, now: Instant) {
        let mut attempts = Vec::from_iter(self.members.iter().filter_map(Attempt::of));
        attempts.sort_by_key(|attempt| attempt.candidate);
        while let Stage::Searching {
            next,
            last_dial,
            retried,
        } = self.stage
        {
            let best = attempts.first().map_or(next, |it| it.candidate.min(next));
            let existing = self.existing(self.transport_of(best, node), node);
            if let Some(lane) = existing.or_else(|| self.winner(&attempts, node, now)) {
                return self.choose(lane);
            }
            if self.transport_of(next, node).is_none() {
                return self.give_up_unless(!attempts.is_empty());
            }
            let head_start = self.head_start(best, next, node);
            let unanswered = attempts.iter().all(|attempt| attempt.welcomed.is_none());
            let may_race =
                now - last_dial >= head_start && unanswered && attempts.len() < MAX_RACED;
            if !attempts.is_empty() && !may_race {
                return;
            }
            // Within a transport, the rest are dialled together once the first is overdue.
            let restarts = attempts.is_empty() || head_start != HEAD_START;
            self.stage = Stage::Searching {
                next: next + 1,
                last_dial: if restarts { now } else { last_dial },
                retried,
            };
            if attempts.iter().all(|attempt| attempt.candidate != next) {
                return self.actions.push_back(Action::Dial { candidate: next });
            }
        }
    }

    fn transport_of<'a>(&self, candidate: usize, node: Node<'a>) -> Option<&'a str> {
        let candidate = self.plan.as_ref()?.selection.candidates.get(candidate)?;
        Some(&node.locals[candidate.local].transport)
    }

    fn head_start(&self, better: usize, worse: usize, node: Node) -> Duration {
        match self.transport_of(better, node) == self.transport_of(worse, node) {
            true => HEAD_START,
            false => TRANSPORT_HEAD_START,
        }
    }

    /// A connection that needs no dialling: one that the peer chose, or a server's from its client.
    fn existing(&self, transport: Option<&str>, node: Node) -> Option<ConnectionId> {
        let found = self.members.iter().find(|member| {
            let local = &node.locals[member.iface];
            let usable = match member.phase {
                Phase::Open { rail } => !rail,
                Phase::Met => self.plan.is_some() && !local.has(DeviceFlags::MANAGER_ONLY),
                _ => false,
            };
            usable && transport.is_none_or(|transport| transport == local.transport)
        });
        found.map(|member| member.id)
    }

    /// The best attempt that was answered, unless a better one deserves more time.
    fn winner(&self, attempts: &[Attempt], node: Node, now: Instant) -> Option<ConnectionId> {
        let first = attempts.first()?;
        let answered = attempts.iter().find(|attempt| attempt.welcomed.is_some())?;
        let grace = self.head_start(first.candidate, answered.candidate, node);
        let due = first.id == answered.id || now - answered.welcomed? >= grace;
        (due && !answered.told_to_wait).then_some(answered.id)
    }

    fn give_up_unless(&mut self, is_dialling: bool) {
        if is_dialling {
            return;
        }
        self.stop_peer_waiting();
        // The peer may yet choose one of its own connections, or answer a request.
        let hopeful = |member: &Member| match member.phase {
            Phase::Greeted { .. } => true,
            Phase::Met => self.plan.is_none(),
            _ => false,
        };
        if !self.members.iter().any(hopeful) {
            self.actions.push_back(Action::GiveUp);
        }
    }

    /// Lets the peer choose for itself after all.
    fn stop_peer_waiting(&mut self) {
        for member in &mut self.members {
            if member.phase == (Phase::Greeted { told_to_wait: true }) {
                let (connection, wait) = (member.id, false);
                member.phase = Phase::Greeted { told_to_wait: wait };
                self.actions.push_back(Action::Welcome { connection, wait });
            }
        }
    }

    /// Makes a connection the lane, and lets go of the others that were tried.
    pub(super) fn choose(&mut self, connection: ConnectionId) {
        let (wait, rail) = (false, false);
        let phase = self.member(connection).map(|member| member.phase.clone());
        if phase == Some(Phase::Met) {
            self.actions.push_back(Action::Welcome { connection, wait });
        }
        if !matches!(phase, Some(Phase::Open { .. })) {
            self.actions.push_back(Action::Select { connection, rail });
        }
        self.set_phase(connection, Phase::Open { rail });
        (self.stage, self.lane) = (Stage::Ready, Some(connection));
        self.actions.push_back(Action::Ready(connection));
        self.stop_peer_waiting();
        // Only the client drops the connection that it asked by. If the server did, the client
        // could see that before the server's own connection, and take it for a refusal.
        let unneeded = self.members.iter().filter(|member| match member.phase {
            Phase::Dialed { .. } => true,
            Phase::Met => self.plan.is_none(),
            _ => false,
        });
        for id in Vec::from_iter(unneeded.map(|member| member.id)) {
            self.discard(id);
        }
    }
}
