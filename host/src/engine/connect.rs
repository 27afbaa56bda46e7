//! Making, describing and closing endpoints.

use super::{Engine, LOOPBACK};
use crate::lanes::{self, Candidate, Gpu, Inquiry, Lanes, Rejection, Selection};
use crate::protocol::{EndpointId, PeerId, Plan, Started};
use crate::{Address, Error, ErrorKind, Result};

/// The most candidates that an error names.
const MAX_REASONS: usize = 24;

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
        let entry = local.entry(Vec::new());
        let only = Candidate {
            local: LOOPBACK,
            remote: 0,
            latency_ns,
            bandwidth,
            remote_slot: local.slot,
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

    fn inquiry<'a>(&'a self, plan: &'a Plan) -> Inquiry<'a> {
        Inquiry {
            selection: &plan.selection,
            failures: &plan.failures,
            locals: &self.state.locals,
            peer: &plan.address,
            tuning: self.state.context.tuning(),
        }
    }

    /// Why each device that has no interface is left out.
    fn left_out(&self) -> impl Iterator<Item = Rejection> {
        let skipped = self.state.context.modules().skipped().iter();
        let skipped = skipped.map(Rejection::of_skipped);
        self.unopened.iter().cloned().chain(skipped)
    }

    pub(super) fn unreachable(&self, plan: &Plan) -> Error {
        let mut rejected = self.inquiry(plan).failed();
        rejected.extend(self.left_out());
        let mut reasons =
            Vec::from_iter(rejected.iter().take(MAX_REASONS).map(ToString::to_string));
        if rejected.is_empty() {
            reasons.push("neither has any device; `polyrail modules` says why".to_owned());
        } else if rejected.len() > MAX_REASONS {
            reasons.push(format!("and {} more", rejected.len() - MAX_REASONS));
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

    /// The endpoint's lanes and protocols for host memory, and why each other candidate lost.
    pub fn lanes(&self, endpoint: EndpointId) -> Result<Lanes> {
        Ok(self.report(self.state.peer_of(endpoint)?, None))
    }

    /// As [`lanes`](Self::lanes), for the memory of a GPU. GPUs count from 0 in their driver's order,
    /// one module after another.
    pub fn gpu_lanes(&self, endpoint: EndpointId, gpu: usize) -> Result<Lanes> {
        let count = self.state.context.site().gpus.len();
        if gpu >= count {
            return Err(Error::invalid(format!(
                "there is no GPU {gpu}: the modules found {count}; `polyrail modules` says why"
            )));
        }
        Ok(self.report(self.state.peer_of(endpoint)?, Some(Gpu(gpu))))
    }

    fn report(&self, id: PeerId, gpu: Option<Gpu>) -> Lanes {
        let peer = &self.state.peers[id];
        let mut report = Lanes::default();
        let carriers = Vec::from_iter(self.state.carriers(id));
        let known = Option::<Vec<usize>>::from_iter(
            carriers
                .iter()
                .map(|&link| self.state.candidate_of(id, link)),
        );
        match (&peer.plan, known) {
            (Some(plan), Some(open)) => report = self.inquiry(plan).explain(&open, gpu),
            // A peer that dialled need not have given its address.
            _ => {
                let locals = carriers.iter().map(|&link| self.state.links[link].port);
                let locals = Vec::from_iter(locals.map(|port| &self.state.locals[port]));
                if !locals.is_empty() {
                    report = Lanes::of_devices(&locals, gpu, self.state.context.tuning());
                }
            }
        }
        report.rejected.extend(self.left_out());
        report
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
