//! Making endpoints by worker address, and describing their lanes.

use super::{Worker, handshake};
use crate::event::Event;
use crate::ids::{EndpointId, PeerId};
use crate::iface::LOOPBACK;
use crate::proto::{report, stream};
use crate::select::{self, Candidate, Choice, Gpu, Lanes, Rejection, Selection};
use crate::wire::PROTOCOL_VERSION;
use crate::wireup::Plan;
use crate::{Address, Error, ErrorKind, Result};

/// The most candidates that an error names.
const MAX_REASONS: usize = 24;

impl Worker {
    pub fn connect(&mut self, address: &Address) -> Result<EndpointId> {
        self.require_running()?;
        self.rx.endpoints.admit()?;
        let worker = address.worker_id();
        if address.protocol_version() != PROTOCOL_VERSION {
            let cause = handshake::other_version(address.protocol_version());
            return Err(Error::new(
                ErrorKind::Unreachable,
                format!("cannot reach the peer {worker:016x}: {cause}"),
            ));
        }
        if let Some(peer) = self
            .directory
            .by_worker(worker)
            .filter(|&it| self.rx.peers[it].life.is_failing())
        {
            handshake::retire(&self.rx, &mut self.directory, peer);
        }
        let known = self.directory.by_worker(worker);
        if let Some(endpoint) = known
            .is_none()
            .then(|| self.directory.claim_bequest(worker))
            .flatten()
        {
            return Ok(self.inherit(endpoint));
        }
        let plan = (known.is_none_or(|peer| self.rx.peers[peer].route.plan().is_none()))
            .then(|| self.plan(address));
        if let Some(plan) = plan
            .as_ref()
            .filter(|it| known.is_none() && it.selection.candidates.is_empty())
        {
            return Err(self.unreachable(plan));
        }
        let peer = handshake::peer_for(&mut self.rx, &mut self.directory, worker)?;
        plan.into_iter()
            .for_each(|plan| self.rx.peers[peer].route.set_plan(plan));
        Ok(self.open_endpoint(peer))
    }

    /// Gives the program an endpoint that holds the last stream bytes of a worker that has gone.
    fn inherit(&mut self, endpoint: EndpointId) -> EndpointId {
        self.rx.endpoints.hand_over(endpoint);
        stream::feed(&mut self.rx, endpoint);
        let failure = self.rx.endpoints.failure(endpoint).cloned();
        self.rx
            .events
            .extend(failure.map(|error| Event::EndpointFailed(endpoint, error)));
        endpoint
    }

    pub(super) fn open_endpoint(&mut self, peer: PeerId) -> EndpointId {
        let endpoint = self.rx.endpoints.open(peer);
        // Its stream may have begun before it was made.
        stream::feed(&mut self.rx, endpoint);
        report::publish_peer(&mut self.rx, peer);
        endpoint
    }

    pub(super) fn plan(&mut self, address: &Address) -> Box<Plan> {
        if address.identity() == &self.rx.identity {
            return self.plan_for_self();
        }
        let (first, same_host) = (
            LOOPBACK + 1,
            address.identity().host == self.rx.identity.host,
        );
        let reach = |local, remote: &[u8]| {
            self.ifaces
                .reach(first + local, remote)
                .map_err(|error| error.to_string())
        };
        let mut selection = select::select(
            &self.rx.locals[first..],
            address,
            same_host,
            self.rx.context.tuning(),
            reach,
        );
        (selection.candidates.iter_mut()).for_each(|candidate| candidate.local += first);
        Box::new(Plan {
            address: address.clone(),
            selection,
            failures: Vec::new(),
        })
    }

    fn plan_for_self(&self) -> Box<Plan> {
        let local = &self.rx.locals[LOOPBACK];
        let only = Candidate {
            local: LOOPBACK,
            remote: 0,
            latency_ns: local.device.costs.latency_ns,
            bandwidth: local.device.costs.bandwidth,
            remote_slot: local.slot,
            direct: true,
            last_resort: false,
            intra_node: true,
        };
        let selection = Selection {
            candidates: vec![only],
            rejections: Vec::new(),
        };
        let address = Address::new(self.rx.identity, vec![local.entry(Vec::new())]);
        Box::new(Plan {
            address,
            selection,
            failures: Vec::new(),
        })
    }

    fn choice<'a>(&'a self, plan: &'a Plan) -> Choice<'a> {
        Choice {
            selection: &plan.selection,
            failures: &plan.failures,
            locals: &self.rx.locals,
            peer: &plan.address,
            is_near: plan.address.identity().host == self.rx.identity.host,
            tuning: self.rx.context.tuning(),
        }
    }

    /// Why each device that has no interface is left out.
    fn left_out(&self) -> impl Iterator<Item = Rejection> {
        let skipped = self.rx.context.modules().skipped().iter();
        self.unopened
            .iter()
            .cloned()
            .chain(skipped.map(Rejection::of_skipped))
    }

    pub(super) fn unreachable(&self, plan: &Plan) -> Error {
        let mut rejected = self.choice(plan).failed();
        rejected.extend(self.left_out());
        let mut reasons =
            Vec::from_iter(rejected.iter().take(MAX_REASONS).map(ToString::to_string));
        if rejected.is_empty() {
            reasons.push("neither has any device; `polyrail modules` says why".to_owned());
        } else if rejected.len() > MAX_REASONS {
            reasons.push(format!("and {} more", rejected.len() - MAX_REASONS));
        }
        let text = format!(
            "cannot reach the peer {:016x}: {}",
            plan.address.worker_id(),
            reasons.join("; ")
        );
        Error::new(ErrorKind::Unreachable, text)
    }

    pub(super) fn warn_of_fallback(&self, id: PeerId, taken: usize) {
        if let Some(plan) = self.rx.peers[id].route.plan() {
            let choice = crate::fallback::Choice {
                context: &self.rx.context,
                locals: &self.rx.locals,
                unopened: &self.unopened,
                selection: &plan.selection,
                failures: &plan.failures,
                same_host: plan.address.identity().host == self.rx.identity.host,
                taken,
            };
            choice.warn_if_slow();
        }
    }

    fn find_gpu(&self, gpu: Option<usize>) -> Result<Option<Gpu>> {
        let count = self.rx.context.site().gpus.len();
        if let Some(gpu) = gpu.filter(|&gpu| gpu >= count) {
            return Err(Error::invalid(format!(
                "there is no GPU {gpu}: the modules found {count}; `polyrail modules` says why"
            )));
        }
        Ok(gpu.map(Gpu))
    }

    pub fn lanes_to(&mut self, address: &Address, gpu: Option<usize>) -> Result<Lanes> {
        let (gpu, plan) = (self.find_gpu(gpu)?, self.plan(address));
        let mut report = self.choice(&plan).explain(&[], gpu);
        report.rejected.extend(self.left_out());
        Ok(report)
    }

    pub fn lanes(&self, endpoint: EndpointId, gpu: Option<usize>) -> Result<Lanes> {
        let gpu = self.find_gpu(gpu)?;
        let route = &self.rx.peers[self.rx.endpoints.require_open(endpoint)?.0].route;
        let open = Option::<Vec<usize>>::from_iter(route.lanes().map(|it| route.candidate_of(it)));
        let locals = Vec::from_iter(route.lanes().map(|it| self.rx.local_of(it)));
        let mut report = match route.plan().zip(open) {
            Some((plan, open)) => self.choice(plan).explain(&open, gpu),
            None if locals.is_empty() => Lanes::default(),
            // A peer that dialled need not have given its address.
            None => Lanes::of_devices(&locals, gpu, self.rx.context.tuning()),
        };
        for flow in route.carriers().filter(|&it| route.is_flow(it)) {
            let (device, lanes) = (&self.rx.local_of(flow).device.name, &mut report.lanes);
            let place = lanes.iter().position(|lane| lane.device == *device);
            (lanes.get_mut(place.unwrap_or(0)).into_iter()).for_each(|lane| lane.flows += 1);
        }
        report.rejected.extend(self.left_out());
        Ok(report)
    }
}
