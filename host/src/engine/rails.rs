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
        // A rail that a GPU has just come to need may be one that the peer opened earlier.
        self.gather_rails(id, lane);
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
        let verdicts = selection.rails(first, &state.locals, tuning, failed);
        let wanted = verdicts.into_iter().filter(|verdict| verdict.1.is_ok());
        let mut wanted = Vec::from_iter(wanted.map(|verdict| verdict.0));
        wanted.extend(self.state.gpu_candidates(id, first));
        for index in wanted {
            let Some(pair @ (port, far)) = self.state.pair_of(id, index) else {
                continue;
            };
            let peer = &self.state.peers[id];
            let mut links = peer.links.iter().map(|&link| &self.state.links[link]);
            let has_one = links.any(|link| {
                link.port == port
                    && (link.remote_resource == Some(far) || !peer.pairing.wants(pair))
                    && matches!(link.phase, Phase::Open { .. } | Phase::Dialed { .. })
            });
            if !has_one && self.has_room_for_rail(id, lane, port, Some(far)) {
                self.dial(id, index, true);
                self.state.watch(id);
            }
        }
    }

    fn has_room_for_rail(&self, id: PeerId, lane: LinkId, port: usize, far: Option<u16>) -> bool {
        let (state, tuning) = (&self.state, self.state.context.tuning());
        let (local, first) = (&state.locals[port], &state.locals[state.links[lane].port]);
        let for_gpu = |port, far: Option<u16>| {
            far.is_some_and(|far| state.peers[id].pairing.wants((port, far)))
        };
        let others = || {
            state
                .carriers(id)
                .map(|link| (state.links[link].port, state.links[link].remote_resource))
        };
        // Any rail must be able to carry another's frames.
        (&local.transport, local.device.max_payload) == (&first.transport, first.device.max_payload)
            && match for_gpu(port, far) {
                true => others().all(|other| other != (port, far)),
                false => {
                    others().skip(1).filter(|it| !for_gpu(it.0, it.1)).count() + 1
                        < tuning.max_rails
                        && others().all(|other| other.0 != port)
                }
            }
    }

    /// Takes up the rails that have been answered, and those that the peer chose.
    fn gather_rails(&mut self, id: PeerId, lane: LinkId) {
        for link in self.state.peers[id].links.clone() {
            let record = &self.state.links[link];
            let wanted = self.has_room_for_rail(id, lane, record.port, record.remote_resource);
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
