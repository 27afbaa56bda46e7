//! Opening the extra links that bulk data is striped over, and opening them again after a loss.

use super::Engine;
use crate::protocol::{LinkId, PeerId, Phase, REDIAL_PERIOD};
use crate::wire::Frame;
use std::time::Instant;

impl Engine {
    pub(super) fn tend_rails(&mut self, id: PeerId) {
        let Some(lane) = self.state.peers[id].lane else {
            return;
        };
        self.forgive_rails(id, lane);
        self.gather_rails(id, lane);
        self.dial_rails(id, lane);
    }

    /// Gives the rails that failed another chance, now and then, while a lost one is missed.
    fn forgive_rails(&mut self, id: PeerId, lane: LinkId) {
        let now = Instant::now();
        let whole = self.state.carriers(id).count() >= self.state.peers[id].most_carriers.max(2);
        let peer = &mut self.state.peers[id];
        if peer.redial.take_if(|due| whole || *due <= now).is_none() || whole {
            return;
        }
        peer.redial = Some(now + REDIAL_PERIOD);
        // A connection attempt backs off, so a fresh one finds a mended link sooner.
        for link in peer.links.clone() {
            let record = &self.state.links[link];
            if matches!(record.phase, Phase::Dialed { .. }) && !record.greetings.is_empty() {
                self.drop_link(link);
            }
        }
        let transport = &self.state.locals[self.state.links[lane].port].transport;
        if let Some(plan) = &mut self.state.peers[id].plan {
            let local = |index: usize| &self.state.locals[plan.selection.candidates[index].local];
            (plan.failures).retain(|failure| local(failure.0).transport != *transport);
        }
    }

    fn dial_rails(&mut self, id: PeerId, lane: LinkId) {
        let (state, tuning) = (&self.state, self.state.context.tuning());
        let (Some(plan), Some(first)) = (&state.peers[id].plan, state.candidate_of(id, lane))
        else {
            return;
        };
        let failed = |index| plan.failures.iter().any(|failure| failure.0 == index);
        let selection = &plan.selection;
        let mut verdicts = selection.rails(first, &state.locals, tuning, failed);
        if let Some(gpu) = state.peers[id].gpu {
            let usable = |index| !failed(index);
            verdicts.extend(selection.gpu_rails(first, gpu, &state.locals, tuning, usable));
        }
        let wanted = verdicts.into_iter().filter(|verdict| verdict.1.is_ok());
        let wanted = wanted.map(|(index, _)| (index, selection.candidates[index].local));
        for (index, port) in Vec::from_iter(wanted) {
            let links = self.state.peers[id].links.iter();
            let mut links = links.map(|&link| &self.state.links[link]);
            let has_one = links.any(|link| {
                link.port == port && matches!(link.phase, Phase::Open { .. } | Phase::Dialed { .. })
            });
            if !has_one && self.has_room_for_rail(id, lane, port) {
                self.dial(id, index, true);
                self.state.watch(id);
            }
        }
    }

    fn has_room_for_rail(&self, id: PeerId, lane: LinkId, port: usize) -> bool {
        let (state, tuning) = (&self.state, self.state.context.tuning());
        let (local, first) = (&state.locals[port], &state.locals[state.links[lane].port]);
        let for_gpu = (state.peers[id].gpu).map_or(0, |_| tuning.max_gpu_rails);
        // Any rail must be able to carry another's frames.
        (&local.transport, local.device.max_payload) == (&first.transport, first.device.max_payload)
            && state.carriers(id).count() < tuning.max_rails.saturating_add(for_gpu)
            && (state.carriers(id)).all(|other| state.links[other].port != port)
    }

    /// Takes up the rails that have been answered, and those that the peer chose.
    fn gather_rails(&mut self, id: PeerId, lane: LinkId) {
        for link in self.state.peers[id].links.clone() {
            let wanted = self.has_room_for_rail(id, lane, self.state.links[link].port);
            match self.state.links[link].phase {
                Phase::Dialed {
                    welcomed: Some(_), ..
                } if wanted => {
                    self.state.links[link].phase = Phase::Open { rail: true };
                    self.state
                        .greet(link, Frame::Select { rail: true }, Vec::new());
                    self.send_greetings(link);
                }
                Phase::Dialed {
                    welcomed: Some(_),
                    candidate,
                    ..
                } => {
                    if let Some(plan) = &mut self.state.peers[id].plan {
                        plan.note_failure(candidate, "other rails were ready first".to_owned());
                    }
                    self.drop_link(link);
                    continue;
                }
                Phase::Open { .. } if wanted => {}
                _ => continue,
            }
            if self.state.links[link].greetings.is_empty() {
                let candidate = self.state.candidate_of(id, link);
                let peer = &mut self.state.peers[id];
                peer.rails.push(link);
                if let Some(plan) = &mut peer.plan {
                    (plan.failures).retain(|failure| Some(failure.0) != candidate);
                }
            }
        }
    }
}
