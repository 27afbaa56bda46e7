//! Opening the extra connections that bulk data is striped over, and again after a loss.

use super::{Action, Node, Phase, Route};
use crate::ids::ConnectionId;
use std::time::{Duration, Instant};

/// How often a lost rail is dialled again.
pub(super) const REDIAL_PERIOD: Duration = Duration::from_secs(1);

impl Route {
    pub(super) fn tend_rails(&mut self, node: Node, now: Instant) {
        let Some(lane) = self.lane.and_then(|lane| self.member(lane)) else {
            return;
        };
        let lane = lane.iface;
        self.forgive_rails(lane, node, now);
        // This also says which of the connections that the peer opened a GPU needs.
        let wanted = self.wanted_rails(node);
        self.gather_rails(lane, node);
        if self.actions.is_empty()
            && let Some(candidate) = wanted
                .into_iter()
                .find(|&it| self.is_missing(lane, it, node))
        {
            self.actions.push_back(Action::Dial { candidate });
        }
    }

    /// Notes that a connection was lost, of `carriers` that there were.
    pub(super) fn miss_rail(&mut self, carriers: usize, now: Instant) {
        let most = self.redial.map_or(2, |(_, most)| most).max(carriers);
        self.redial = self.plan.as_ref().map(|_| (now + REDIAL_PERIOD, most));
    }

    /// Gives the rails that failed another chance, now and then, while a lost one is missed.
    fn forgive_rails(&mut self, lane: usize, node: Node, now: Instant) {
        let carriers = self.lanes().count();
        self.redial.take_if(|(_, most)| carriers >= *most);
        let Some((due, _)) = self.redial.as_mut().filter(|(due, _)| *due <= now) else {
            return;
        };
        *due = now + REDIAL_PERIOD;
        // A connection attempt backs off, so a fresh one finds a mended link sooner.
        let stalled = self
            .members
            .iter()
            .filter(|it| it.connecting_since.is_some());
        for id in Vec::from_iter(stalled.map(|member| member.id)) {
            self.discard(id);
        }
        if let Some(plan) = &mut self.plan {
            let local = |index: usize| &node.locals[plan.selection.candidates[index].local];
            (plan.failures).retain(|it| local(it.0).transport != node.locals[lane].transport);
        }
    }

    /// Takes up the rails that have been answered, and those that the peer chose.
    fn gather_rails(&mut self, lane: usize, node: Node) {
        for place in 0..self.members.len() {
            let member = &self.members[place];
            let (connection, wanted) = (
                member.id,
                self.has_room(lane, (member.iface, member.resource), node),
            );
            match member.phase {
                _ if member.flow.is_some() => {}
                Phase::Dialed {
                    welcomed: Some(_),
                    candidate,
                    ..
                } if !wanted => {
                    self.note_failure(candidate, "other rails were ready first");
                    self.discard(connection);
                }
                Phase::Dialed {
                    welcomed: Some(_), ..
                } => {
                    let rail = true;
                    self.set_phase(connection, Phase::Open { rail });
                    self.actions.push_back(Action::Select { connection, rail });
                    self.add_rail(connection);
                }
                Phase::Open { .. } if wanted => self.add_rail(connection),
                _ => {}
            }
        }
    }

    fn add_rail(&mut self, id: ConnectionId) {
        self.rails.push(id);
        let candidate = self.candidate_of(id);
        if let Some(plan) = &mut self.plan {
            (plan.failures).retain(|failure| Some(failure.0) != candidate);
        }
    }

    /// The candidates that should be rails.
    fn wanted_rails(&mut self, node: Node) -> Vec<usize> {
        let Some((plan, first)) = self
            .plan
            .as_ref()
            .zip(self.lane.and_then(|it| self.candidate_of(it)))
        else {
            return Vec::new();
        };
        let failed = |index| plan.failures.iter().any(|failure| failure.0 == index);
        let verdicts = plan
            .selection
            .rails(first, node.locals, node.tuning, failed);
        let mut wanted = Vec::from_iter(
            verdicts
                .into_iter()
                .filter(|it| it.1.is_ok())
                .map(|it| it.0),
        );
        let choice = (&plan.selection, &plan.address, first);
        wanted.extend(
            (self.pairing).candidates(choice, node.locals, node.tuning, |index| !failed(index)),
        );
        wanted
    }

    /// Whether a candidate has no connection, and is worth dialling.
    fn is_missing(&self, lane: usize, index: usize, node: Node) -> bool {
        let Some(plan) = self
            .plan
            .as_ref()
            .filter(|plan| plan.failures.iter().all(|it| it.0 != index))
        else {
            return false;
        };
        let candidate = &plan.selection.candidates[index];
        let (iface, far) = (
            candidate.local,
            plan.address.entries()[candidate.remote].resource,
        );
        let has_one = self.members.iter().any(|it| {
            it.iface == iface
                && it.flow.is_none()
                && (it.resource == Some(far) || !self.pairing.wants((iface, far)))
                && matches!(it.phase, Phase::Open { .. } | Phase::Dialed { .. })
        });
        !has_one && self.has_room(lane, (iface, Some(far)), node)
    }

    /// Whether a connection between an interface and a device of the peer's would be welcome as one
    /// more rail.
    fn has_room(&self, lane: usize, ends: (usize, Option<u16>), node: Node) -> bool {
        let (local, first) = (&node.locals[ends.0], &node.locals[lane]);
        let is_for_gpu = |(iface, far): (usize, Option<u16>)| {
            far.is_some_and(|far| self.pairing.wants((iface, far)))
        };
        let others = || {
            self.lanes()
                .filter_map(|id| self.member(id))
                .map(|it| (it.iface, it.resource))
        };
        let has_place = match is_for_gpu(ends) {
            true => others().all(|other| other != ends),
            false => {
                others().skip(1).filter(|&it| !is_for_gpu(it)).count() + 1 < node.tuning.max_rails
                    && others().all(|other| other.0 != ends.0)
            }
        };
        // Any rail must be able to carry another's frames.
        has_place
            && (&local.transport, local.device.max_payload)
                == (&first.transport, first.device.max_payload)
    }
}
