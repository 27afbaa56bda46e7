//! Opening and closing the flows of peers that get bulk data, as each one's [`Governor`] says.

use super::Worker;
use crate::ids::{ConnectionId, PeerId};
use crate::proto::{failure, report};
use crate::wire::Control;
use crate::wireup::{Flow, Governor, Node, SAMPLE_PERIOD, Sample};
use polyrail_loader::abi::Pressure;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// Flows are given up after so long with no bulk data.
const IDLE: Duration = Duration::from_secs(2);
/// How often a peer is looked at while nothing is measured.
const REST_PERIOD: Duration = Duration::from_millis(25);
/// A worker holds this many times `rails.flows` for all the peers that send to it.
const GUESTS: usize = 8;

/// The peers that get bulk data, or have flows.
#[derive(Default)]
pub(super) struct Flows {
    peers: BTreeMap<PeerId, Watch>,
    /// How many of them get bulk data. They share `rails.flows`, since they share the devices.
    senders: usize,
}

struct Watch {
    /// While it gets bulk data, with the time of the last.
    sending: Option<(Governor, Instant)>,
    /// When to look next, and whether a sleeper must wake for that.
    due: Instant,
    is_urgent: bool,
    /// Whether the peer was asked to dial the latest flows, and whether none came of those. After a
    /// failure the other end has a turn, since a firewall may let only one of them through.
    has_asked: bool,
    has_failed: bool,
    /// What the lane had delivered when flows were last due to be given up.
    lane_delivered: Option<u64>,
}

impl Flows {
    fn watch(&mut self, id: PeerId, now: Instant) -> &mut Watch {
        self.peers.entry(id).or_insert(Watch {
            sending: None,
            due: now,
            is_urgent: false,
            has_asked: false,
            has_failed: false,
            lane_delivered: None,
        })
    }
}

impl Worker {
    /// Has a new lane report its bulk data, if more flows could help with that.
    pub(super) fn allow_flows(&mut self, id: PeerId, lane: ConnectionId) {
        let iface = self.rx.connections[lane].iface();
        if self.rx.context.tuning().max_flows > 1
            && self.ifaces.flow_state(iface, lane).pressure != Pressure::SOLITARY
        {
            self.rx.peers[id].may_have_flows = true;
            self.rx.connections[lane].reports_bulk = true;
        }
    }

    /// How soon a sleeper must wake for the flows' sake.
    pub(super) fn flows_alarm(&self) -> Option<Duration> {
        let has_flows = |id: &PeerId| {
            let route = self.rx.peers.get(*id).map(|peer| &peer.route);
            route.is_some_and(|it| it.flows(Flow::Ours).chain(it.flows(Flow::Retiring)).count() > 0)
        };
        if self.rx.connections.has_sent_bulk() || self.flows.peers.values().any(|it| it.is_urgent) {
            return Some(SAMPLE_PERIOD);
        }
        self.flows.peers.keys().any(has_flows).then_some(IDLE / 8)
    }

    /// Call it in each sweep.
    pub(super) fn tend_flows(&mut self) {
        if self.flows.peers.is_empty() && !self.rx.connections.has_sent_bulk() {
            return;
        }
        let now = Instant::now();
        while let Some(peer) = self.rx.connections.take_bulk_receiver() {
            let watch = self.flows.watch(peer, now);
            watch
                .sending
                .get_or_insert_with(|| (Governor::new(), now))
                .1 = now;
        }
        let watches = || self.flows.peers.iter();
        let due = Vec::from_iter(watches().filter(|it| it.1.due <= now).map(|it| *it.0));
        self.flows.senders = watches().filter(|it| it.1.sending.is_some()).count();
        for id in due {
            if let Some(mut watch) = self.flows.peers.remove(&id)
                && self.rx.peers.get(id).is_some()
                && self.tend_peer(id, &mut watch, now)
            {
                self.flows.peers.insert(id, watch);
            }
        }
    }

    /// Says whether the peer must be looked at again.
    fn tend_peer(&mut self, id: PeerId, watch: &mut Watch, now: Instant) -> bool {
        (watch.due, watch.is_urgent) = (now + REST_PERIOD, false);
        let peer = &self.rx.peers[id];
        if peer.route.lane().is_none() || !peer.life.is_open() {
            return true;
        }
        for carrier in peer.route.carriers() {
            self.rx.connections[carrier].reports_bulk = peer.may_have_flows;
        }
        // After a failover each end's lane may be the other's flow, so they must not close together.
        let turn = IDLE / 2 * u32::from(self.rx.identity.worker > self.rx.peers[id].worker);
        watch.sending.take_if(|(_, last)| now - *last > IDLE + turn);
        let wanted = self.govern(id, watch, now);
        if self.may_give_up_flows(id, watch, wanted - 1) {
            self.keep_flows(id, wanted - 1);
        }
        let route = &self.rx.peers[id].route;
        let has_flows = route.connections().any(|it| route.is_flow(it));
        !self.try_unprotect(id) || has_flows || watch.sending.is_some()
    }

    /// Opens the flows that the governor asks for, and gives how many it wants in all.
    fn govern(&mut self, id: PeerId, watch: &mut Watch, now: Instant) -> usize {
        let Some((governor, last)) = &mut watch.sending else {
            return 1;
        };
        let most = (self.rx.context.tuning().max_flows / self.flows.senders.max(1)).max(1);
        let route = &self.rx.peers[id].route;
        let flows = 1 + route
            .rails()
            .iter()
            .filter(|&&it| route.is_flow(it))
            .count();
        watch.has_failed &= flows == 1;
        if !governor.is_measuring((flows, most), now) {
            return governor.wanted();
        }
        let mut sample = Sample {
            flows,
            is_opening: watch.has_asked || 1 + route.flows(Flow::Ours).count() > flows,
            is_draining: route.flows(Flow::Retiring).next().is_some(),
            ..Sample::default()
        };
        for carrier in route.carriers() {
            let state = (self.ifaces).flow_state(self.rx.connections[carrier].iface(), carrier);
            sample.delivered = sample.delivered.wrapping_add(state.delivered);
            let round_trip = Duration::from_nanos(state.round_trip_ns);
            // A flow that opened behind a queue has never seen the path without it.
            if route.lane() == Some(carrier) {
                sample.round_trip = round_trip;
            }
            sample.is_busy |= ![Pressure::SOLITARY, Pressure::IDLE].contains(&state.pressure);
            sample.is_held_back |= state.pressure == Pressure::HELD_BACK;
        }
        watch.due = now + SAMPLE_PERIOD;
        watch.is_urgent = sample.is_busy && now - *last < 4 * REST_PERIOD;
        let more = governor.on_sample(sample, most, now);
        if more > 0 {
            watch.has_asked ^= std::mem::replace(&mut watch.has_failed, flows == 1);
            watch.has_asked = watch.has_asked || !self.dial_flows(id, more, Flow::Ours);
            // The newest flow has the shortest queue.
            if let Some(by) =
                (self.rx.peers[id].route.carriers().last()).filter(|_| watch.has_asked)
            {
                let count = more.try_into().unwrap_or(u16::MAX);
                self.rx.connections.tell(by, Control::WantFlows { count });
            }
        }
        governor.wanted()
    }

    /// `false` if this end does not know where the peer listens.
    fn dial_flows(&mut self, id: PeerId, count: usize, kind: Flow) -> bool {
        let (locals, tuning) = (&self.rx.locals[..], self.rx.context.tuning());
        let route = &self.rx.peers[id].route;
        let (candidates, open) = (
            route.flow_candidates(Node { locals, tuning }),
            route.flows(kind),
        );
        for &candidate in candidates.iter().cycle().skip(open.count()).take(count) {
            let connection = self.dial(id, candidate);
            (self.rx.peers[id].route).on_flow_dialed(candidate, connection, kind);
        }
        self.watch(id);
        !candidates.is_empty()
    }

    /// How many more flows this worker would hold for peers that send to it.
    fn room_for_guests(&self) -> isize {
        let peers = self
            .flows
            .peers
            .keys()
            .filter_map(|&id| self.rx.peers.get(id));
        let held: usize = peers.map(|it| it.route.flows(Flow::Theirs).count()).sum();
        let most = GUESTS.saturating_mul(self.rx.context.tuning().max_flows - 1);
        (most.min(isize::MAX as usize) as isize) - held as isize
    }

    /// The peer cannot dial the flows that it wants.
    pub(super) fn dial_flows_for(&mut self, id: PeerId, count: u16) {
        let peer = &self.rx.peers[id];
        if peer.may_have_flows && peer.life.is_open() {
            self.flows.watch(id, Instant::now());
            let count = self.room_for_guests().clamp(0, count as isize);
            self.dial_flows(id, count as usize, Flow::Theirs);
        }
    }

    /// The peer has opened a flow.
    pub(super) fn admit_flow(&mut self, id: PeerId) {
        self.flows.watch(id, Instant::now());
        let newest = self.rx.peers[id].route.flows(Flow::Theirs).last();
        if let Some(flow) = newest.filter(|_| self.room_for_guests() < 0) {
            failure::lose(&mut self.rx, flow, "`rails.flows` allows no more");
        }
    }

    /// Tells the peer of the flows that it has answered.
    pub(super) fn open_flows(&mut self, id: PeerId) {
        while let Some((flow, kind)) = self.rx.peers[id].route.open_answered_flow() {
            self.rx.connections[flow].open();
            self.rx.protect(id);
            let yours = kind == Flow::Theirs;
            self.rx.connections.tell(flow, Control::Flow { yours });
            self.rx.peers.wake(id);
        }
    }

    /// Whether there are flows to give up, and the lane is seen to work. Traffic that has stopped may
    /// be waiting for a lane that is cut, and then those flows are what carries on.
    fn may_give_up_flows(&mut self, id: PeerId, watch: &mut Watch, kept: usize) -> bool {
        let route = &self.rx.peers[id].route;
        let mut surplus = route
            .flows(Flow::Ours)
            .skip(kept)
            .chain(route.flows(Flow::Retiring));
        let before = watch.lane_delivered.take();
        let Some(lane) = surplus.next().and(route.lane()) else {
            return false;
        };
        let state = (self.ifaces).flow_state(self.rx.connections[lane].iface(), lane);
        watch.lane_delivered = Some(state.delivered);
        state.pressure == Pressure::IDLE || before.is_some_and(|it| it < state.delivered)
    }

    /// Gives up all but the oldest `count` of our flows, and closes those that have drained.
    fn keep_flows(&mut self, id: PeerId, count: usize) {
        let mut ours = Vec::from_iter(self.rx.peers[id].route.flows(Flow::Ours));
        ours.sort_by_key(|&flow| !self.rx.connections[flow].is_open());
        for flow in ours.into_iter().skip(count) {
            self.rx.peers[id].route.retire_flow(flow);
            if self.rx.connections[flow].is_open() {
                self.rx.connections.tell(flow, Control::Probe {});
            }
            report::publish_peer(&mut self.rx, id);
        }
        for flow in Vec::from_iter(self.rx.peers[id].route.flows(Flow::Retiring)) {
            if (self.rx.connections[flow].retransmit()).is_none_or(|queue| queue.is_empty()) {
                failure::lose(&mut self.rx, flow, "the flow is not needed");
            }
        }
    }

    /// Has a lane that is alone again stop keeping its frames. `false` if that must wait.
    fn try_unprotect(&mut self, id: PeerId) -> bool {
        let peer = &self.rx.peers[id];
        let Some(lane) = peer.route.needlessly_protected() else {
            return true;
        };
        let is_due = peer.recovery.is_idle() && self.rx.connections[lane].backlog_len() == 0;
        if is_due {
            failure::unprotect(&mut self.rx, id, lane);
        }
        is_due
    }
}
