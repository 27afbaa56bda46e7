//! Making, describing and closing endpoints.

use super::{Engine, LOOPBACK};
use crate::lanes::{self, Candidate, Lanes, Selection};
use crate::protocol::{EndpointId, PeerId, Plan, Started};
use crate::wire::AddressEntry;
use crate::{Address, Error, ErrorKind, Result};

impl Engine {
    /// Makes an endpoint to a worker. Endpoints to one worker share connections, which open on
    /// first use. It fails at once, naming each candidate, if nothing could lead there.
    pub fn connect(&mut self, address: &Address) -> Result<EndpointId> {
        if self.stopped {
            return Err(super::stopped());
        }
        let known = self
            .state
            .peers_by_worker
            .get(&address.worker_id())
            .copied();
        if known.is_none_or(|peer| self.state.peers[peer].plan.is_none()) {
            let plan = self.plan(address);
            if known.is_none() && plan.selection.candidates.is_empty() {
                return Err(self.unreachable(&plan));
            }
            let peer = self.state.peer_for_worker(address.worker_id());
            self.state.peers[peer].plan = Some(plan);
        }
        let peer = self.state.peer_for_worker(address.worker_id());
        Ok(self.state.open_endpoint(peer))
    }

    pub(super) fn plan(&mut self, address: &Address) -> Box<Plan> {
        if address.identity() == &self.state.identity {
            return self.plan_for_self();
        }
        let same_host = address.identity().host == self.state.identity.host;
        let (ports, state) = (&mut self.ports[LOOPBACK + 1..], &self.state);
        let mut selection = lanes::select(
            &state.locals[LOOPBACK + 1..],
            address,
            same_host,
            state.context.tuning(),
            |local, remote| {
                let interface = ports[local]
                    .interface
                    .as_mut()
                    .ok_or("the interface has failed")?;
                interface.reach(remote).map_err(|error| error.to_string())
            },
        );
        selection
            .candidates
            .iter_mut()
            .for_each(|candidate| candidate.local += LOOPBACK + 1);
        Box::new(Plan {
            address: address.clone(),
            selection,
            failures: Vec::new(),
        })
    }

    fn plan_for_self(&self) -> Box<Plan> {
        let local = &self.state.locals[LOOPBACK];
        let (latency_ns, bandwidth) = (local.device.costs.latency_ns, local.device.costs.bandwidth);
        let (transport, device) = (local.transport.clone(), local.device.name.clone());
        let entry = AddressEntry {
            resource: local.resource,
            transport,
            device,
            flags: 0,
            latency_ns,
            bandwidth,
            address: Vec::new(),
        };
        let only = Candidate {
            local: LOOPBACK,
            remote: 0,
            latency_ns,
            bandwidth,
            direct: true,
            last_resort: false,
            intra_node: true,
        };
        let selection = Selection {
            candidates: vec![only],
            rejections: Vec::new(),
        };
        Box::new(Plan {
            address: Address::new(self.state.identity, vec![entry]),
            selection,
            failures: Vec::new(),
        })
    }

    fn explain(&self, plan: &Plan, lane: Option<usize>) -> Lanes {
        plan.selection.explain(
            lane,
            &plan.failures,
            &self.state.locals,
            &plan.address,
            self.state.context.tuning(),
        )
    }

    pub(super) fn unreachable(&self, plan: &Plan) -> Error {
        let mut reasons = Vec::from_iter(
            self.explain(plan, None)
                .rejected
                .iter()
                .map(ToString::to_string),
        );
        if reasons.is_empty() {
            reasons.push("neither has any device; `polyrail modules` says why".to_owned());
        }
        Error::new(
            ErrorKind::Unreachable,
            format!(
                "cannot reach the peer {:016x}: {}",
                plan.address.worker_id(),
                reasons.join("; ")
            ),
        )
    }

    /// The endpoint's lanes and protocols, and why each other candidate lost.
    pub fn lanes(&self, endpoint: EndpointId) -> Result<Lanes> {
        let id = self.state.peer_of(endpoint)?;
        let peer = &self.state.peers[id];
        let mut report = Lanes::default();
        if let Some(plan) = &peer.plan {
            let untried = |index: &usize| plan.failures.iter().all(|failure| failure.0 != *index);
            let lane = match peer.lane {
                Some(link) => self.candidate_of(id, link),
                None => (0..plan.selection.candidates.len()).find(untried),
            };
            report = self.explain(plan, lane);
        }
        if peer.lane.is_some() {
            report.connected = true;
            report.lanes.clear();
            for link in self.state.carriers(id).map(|link| &self.state.links[link]) {
                let mut entries = peer.plan.iter().flat_map(|plan| plan.address.entries());
                let remote = entries.find(|entry| Some(entry.resource) == link.remote_resource);
                report.push(
                    &self.state.locals[link.port],
                    remote,
                    self.state.context.tuning(),
                );
            }
        }
        Ok(report)
    }

    /// The candidate that joins the same two devices as a link.
    pub(super) fn candidate_of(&self, peer: PeerId, link: usize) -> Option<usize> {
        let (plan, link) = (
            self.state.peers[peer].plan.as_ref()?,
            &self.state.links[link],
        );
        plan.selection.candidates.iter().position(|candidate| {
            candidate.local == link.port
                && Some(plan.address.entries()[candidate.remote].resource) == link.remote_resource
        })
    }

    /// Whether the endpoint can still be used, and if not, why.
    pub fn status(&self, endpoint: EndpointId) -> Result<()> {
        self.state.peer_of(endpoint).map(drop)
    }

    /// Flushes an endpoint, then forgets it. Unless puts or atomics are unconfirmed, that needs no
    /// call by the peer. Closing an endpoint that has failed succeeds.
    pub fn close(&mut self, endpoint: EndpointId, cookie: u64) -> Started {
        let started = match self.state.peer_of(endpoint) {
            Ok(peer) => self.start_flush(endpoint, peer, true, cookie),
            Err(_) => {
                self.state.remove_endpoint(endpoint);
                Started::done().with_cookie(cookie)
            }
        };
        self.do_chores();
        started
    }

    /// Forgets an endpoint at once and cancels its operations. Those under way go on only if other
    /// endpoints to the same worker need the connections.
    pub fn close_by_force(&mut self, endpoint: EndpointId) {
        self.state.close_by_force(endpoint);
        self.do_chores();
    }
}
