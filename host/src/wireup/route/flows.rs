//! Further connections between two devices that already have one, for networks that limit each.
//!
//! Either end may dial a flow, but only the end that wanted it sends bulk data there and closes it.
//! So the two directions never disagree about how many they need. A flow is lost, or closed, as a
//! rail is lost: both ends say what they got, and the rest is sent again.

use super::{Loss, Member, Node, Phase, Route, Stage};
use crate::ids::ConnectionId;

/// Whose flow a connection is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    Ours,
    /// It takes no more, and is closed once the peer has all that it took.
    Retiring,
    Theirs,
}

impl Member {
    pub(super) fn is_open_flow(&self) -> bool {
        self.flow.is_some() && matches!(self.phase, Phase::Open { .. })
    }
}

impl Route {
    /// The connections that are such flows, open or on their way.
    pub fn flows(&self, kind: Flow) -> impl Iterator<Item = ConnectionId> + '_ {
        let is_it =
            move |it: &&Member| it.flow == Some(kind) && !matches!(it.phase, Phase::Lost(_));
        self.members.iter().filter(is_it).map(|member| member.id)
    }

    pub fn is_flow(&self, id: ConnectionId) -> bool {
        self.member(id).is_some_and(|member| member.flow.is_some())
    }

    /// The lane and the rails, without the flows beside them.
    pub fn lanes(&self) -> impl Iterator<Item = ConnectionId> + '_ {
        self.carriers().filter(|&id| !self.is_flow(id))
    }

    /// The candidates that flows are dialled by: those of the lanes. A lane that was made by socket
    /// address is none, and the best of its transport stands for it.
    pub fn flow_candidates(&self, node: Node) -> Vec<usize> {
        let (Some(plan), Some(lane)) = (self.plan(), self.lane.and_then(|it| self.member(it)))
        else {
            return Vec::new();
        };
        let all = &plan.selection.candidates;
        let is_alike = |index: &usize| {
            node.locals[all[*index].local].transport == node.locals[lane.iface].transport
        };
        let used = self.lanes().filter_map(|id| self.candidate_of(id));
        match Vec::from_iter(used.filter(is_alike)) {
            used if used.is_empty() => Vec::from_iter((0..all.len()).find(is_alike)),
            used => used,
        }
    }

    /// A dial was for a flow. Its failure says nothing against the devices, which carry a lane.
    pub fn on_flow_dialed(&mut self, candidate: usize, id: Option<ConnectionId>, kind: Flow) {
        match (id, &mut self.plan) {
            (Some(id), _) => _ = self.member_mut(id).map(|member| member.flow = Some(kind)),
            (None, Some(plan)) => plan.failures.retain(|failure| failure.0 != candidate),
            (None, None) => {}
        }
    }

    /// Opens a flow that was dialled and has been answered, for the caller to tell the peer.
    pub fn open_answered_flow(&mut self) -> Option<(ConnectionId, Flow)> {
        let (id, kind) = self.members.iter().find_map(|member| match member.phase {
            Phase::Dialed { welcomed, .. } => welcomed.and(Some((member.id, member.flow?))),
            _ => None,
        })?;
        self.lane.map(|_| self.open_flow(id, kind))?;
        Some((id, kind))
    }

    /// The peer says that a connection which it dialled is a flow. `false` if it is out of turn.
    pub fn on_flow(&mut self, id: ConnectionId, kind: Flow) -> bool {
        let is_greeted = |member: &Member| matches!(member.phase, Phase::Greeted { .. });
        let is_due = self.member(id).is_some_and(is_greeted);
        if is_due {
            self.open_flow(id, kind);
        }
        is_due
    }

    fn open_flow(&mut self, id: ConnectionId, kind: Flow) {
        if let Ok(member) = self.member_mut(id) {
            (member.phase, member.flow) = (Phase::Open { rail: true }, Some(kind));
        }
        if kind == Flow::Ours && self.is_ready() {
            self.rails.push(id);
        }
    }

    /// Stops giving data to a flow of ours.
    pub fn retire_flow(&mut self, id: ConnectionId) {
        self.rails.retain(|&rail| rail != id);
        _ = self.member_mut(id).map(|it| it.flow = Some(Flow::Retiring));
    }

    /// What the loss of a flow means, unless it is as for any connection. No rail is missed, and
    /// there is no cause to warn of.
    pub(super) fn on_flow_lost(&mut self, id: ConnectionId) -> Option<Loss> {
        let was_open = self
            .member(id)
            .filter(|it| it.flow.is_some())?
            .is_open_flow();
        let others = self.members.iter().filter(|it| it.id != id);
        let mut survivors =
            others.filter(|it| it.protected && matches!(it.phase, Phase::Open { .. }));
        if was_open && (survivors.next().is_none() || self.stage == Stage::Halted) {
            return None;
        }
        self.rails.retain(|&rail| rail != id);
        let member = self.member_mut(id).ok()?;
        member.connecting_since = None;
        member.phase = Phase::Lost(was_open.then(|| (false, String::new())));
        Some(if was_open {
            Loss::Survivable
        } else {
            Loss::Harmless
        })
    }

    /// The lane, if it is alone again and keeps its frames only because it had flows beside it.
    pub fn needlessly_protected(&self) -> Option<ConnectionId> {
        match &self.members[..] {
            [only] if only.protected && !self.protected => self.lane,
            _ => None,
        }
    }

    pub fn unprotect(&mut self, id: ConnectionId) {
        _ = self.member_mut(id).map(|member| member.protected = false);
    }
}
