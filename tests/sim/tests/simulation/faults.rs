//! Cuts, stalls and deaths, and which failures each of them excuses.

use super::world::{End, Pair, Pending, What, World};
use polyrail::Error;
use polyrail::raw::{Completion, EndpointId};
use std::collections::BTreeSet;
use std::time::Duration;

#[derive(Default)]
pub struct Faults {
    /// The pairs whose operations may fail.
    broken: BTreeSet<Pair>,
    /// The pairs that have lost a process or every path, so that completed sends may not arrive.
    lossy: BTreeSet<Pair>,
    /// Those of them where even a flush that succeeded promises nothing.
    hopeless: BTreeSet<Pair>,
    /// The devices cut since the workers last had time to recover.
    cut: BTreeSet<usize>,
    stalled: BTreeSet<usize>,
    /// The pairs that had several rails before their traffic began.
    railed: BTreeSet<Pair>,
}

impl World {
    pub fn is_broken(&self, pair: Pair) -> bool {
        self.faults.broken.contains(&pair)
    }

    pub fn is_lossy(&self, pair: Pair) -> bool {
        self.faults.lossy.contains(&pair)
    }

    pub fn is_hopeless(&self, pair: Pair) -> bool {
        self.faults.hopeless.contains(&pair)
    }

    /// A pair whose connections may be released has no second rail until the next are open.
    pub fn forget_rails(&mut self, (a, b): Pair) {
        self.faults
            .railed
            .retain(|&pair| pair != (a, b) && pair != (b, a));
    }

    pub fn is_undisturbed(&self, node: usize) -> bool {
        self.faults.broken.iter().all(|pair| pair.0 != node)
    }

    /// Checks that an operation succeeded, unless a fault excuses it.
    #[track_caller]
    pub fn excuse(&self, pair: Pair, completion: &Completion) {
        let excused = completion.error.is_none() || self.is_broken(pair);
        assert!(excused, "for no reason, {pair:?} got {completion:?}");
    }

    pub fn endpoint_failed(&mut self, node: usize, id: EndpointId, error: &Error) {
        self.note(|_| format!("{node} hears that {id:?} failed: {error}"));
        let found = (self.ends.iter_mut()).find(|end| end.pair.0 == node && end.id == id);
        let Some(end) = found else {
            // It is one to reply on, which the program need not close.
            return assert!(
                self.setup.reconnects || self.setup.deaths,
                "an unknown endpoint failed"
            );
        };
        assert!(!std::mem::replace(&mut end.failed, true), "it failed twice");
        let pair = end.pair;
        assert!(self.is_broken(pair), "for no reason, {pair:?}: {error}");
    }

    pub fn sever(&mut self, (a, b): Pair) {
        self.faults.broken.extend([(a, b), (b, a)]);
        self.faults.lossy.extend([(a, b), (b, a)]);
    }

    /// One random fault of the kinds that the setup allows.
    pub fn strike(&mut self, pair: Pair) {
        let device = self.rng.usize(..self.setup.devices);
        let (cuts, deaths) = (self.setup.cuts, self.setup.deaths);
        match self.rng.u8(..16) {
            0..2 if !self.needs_answers() => self.stall(device),
            2..5 => self.restore(device),
            5..7 => self.heal(),
            7..12 if cuts => self.cut(device),
            12 if deaths => self.kill(pair.0),
            13 if deaths => self.stop(pair.0),
            14 if deaths => self.close_by_force(pair),
            _ => {}
        }
    }

    /// Where the transport cannot say what it has delivered, a worker that stops waits only a second
    /// for its peers to say so. So nothing stalls meanwhile.
    fn needs_answers(&self) -> bool {
        self.setup.transport == "sim" && self.nodes.iter().any(|node| node.stopping)
    }

    pub fn stall(&mut self, device: usize) {
        self.note(|_| format!("device {device} stalls"));
        self.faults.stalled.insert(device);
        self.network.stall(device);
    }

    pub fn restore(&mut self, device: usize) {
        self.note(|_| format!("device {device} works"));
        self.faults.stalled.remove(&device);
        self.network.restore(device);
    }

    pub fn cut(&mut self, device: usize) {
        self.restore(device);
        self.note(|_| format!("device {device} is cut"));
        self.network.cut(device);
        self.faults.cut.insert(device);
        for pair in self.pairs().into_iter().filter(|pair| pair.0 != pair.1) {
            let uncut = |device: &usize| !self.faults.cut.contains(device);
            if !(self.faults.railed.contains(&pair) && self.devices_of(pair).iter().any(uncut)) {
                self.sever(pair);
                // With no table for delivery, `sim` promises that a complete send survives a cut.
                self.faults
                    .hopeless
                    .extend((self.setup.transport == "sim").then_some(pair));
            }
        }
    }

    /// The devices of a pair's open lanes, with the one for messages first.
    pub fn devices_of(&self, pair: Pair) -> Vec<usize> {
        let lanes = self.nodes[pair.0]
            .engine
            .lanes(self.ends[self.open_end(pair)].id);
        let lanes = lanes
            .ok()
            .filter(|lanes| lanes.connected)
            .unwrap_or_default()
            .lanes;
        let number = |name: &str| {
            name.trim_start_matches(char::is_alphabetic)
                .parse()
                .unwrap()
        };
        Vec::from_iter(lanes.iter().map(|lane| number(&lane.device)))
    }

    /// Opens every connection. A pair that then has several rails must survive the loss of any.
    pub fn open_rails(&mut self) {
        let pairs = Vec::from_iter(self.pairs().into_iter().filter(|pair| pair.0 != pair.1));
        for &pair in &pairs {
            self.count(pair, true);
        }
        self.settle(Duration::from_millis(500));
        let railed = pairs
            .into_iter()
            .filter(|&pair| self.devices_of(pair).len() > 1);
        self.faults.railed = railed.collect();
    }

    /// Restores every device, and gives the workers time to notice.
    pub fn heal(&mut self) {
        (0..self.setup.devices).for_each(|device| self.restore(device));
        if !std::mem::take(&mut self.faults.cut).is_empty() {
            self.settle(Duration::from_secs(1));
        }
    }

    pub fn kill(&mut self, node: usize) {
        self.note(|_| format!("{node} dies"));
        for interface in self.nodes[node].interfaces.clone() {
            self.network.kill(interface);
        }
        for other in 0..self.nodes.len() {
            self.sever((node, other));
            self.faults
                .hopeless
                .extend((self.setup.transport == "sim").then_some((node, other)));
        }
        let connected = |end: &End| {
            let lanes = self.nodes[end.pair.0].engine.lanes(end.id);
            let is_listening = end.open && self.nodes[end.pair.0].alive;
            is_listening && end.pair.1 == node && lanes.is_ok_and(|lanes| lanes.connected)
        };
        let mut tied = Vec::from_iter((0..self.ends.len()).filter(|&at| connected(&self.ends[at])));
        self.stop(node);
        if self.faults.stalled.is_empty() && self.rng.bool() {
            self.settle(Duration::from_millis(900));
            tied.retain(|&end| self.ends[end].pair.0 != node && !self.ends[end].failed);
            assert_eq!(tied, [0; 0], "these endpoints missed a death for a second");
        }
    }

    /// Closes a worker in order.
    pub fn stop(&mut self, node: usize) {
        self.note(|_| format!("{node} stops"));
        for other in 0..self.nodes.len() {
            self.faults.broken.extend([(node, other), (other, node)]);
            self.faults.lossy.insert((other, node));
            self.faults.hopeless.insert((other, node));
        }
        self.nodes[node].stopping |= std::mem::take(&mut self.nodes[node].alive);
        if self.needs_answers() {
            self.faults
                .stalled
                .clone()
                .into_iter()
                .for_each(|device| self.restore(device));
        }
        self.progress(node);
    }

    /// Closes all of a pair's endpoints or only some, and may then connect again.
    pub fn close_by_force(&mut self, pair: Pair) {
        // It may cut the connections, and then reads no more of them.
        self.sever(pair);
        self.faults.hopeless.insert((pair.1, pair.0));
        self.forget_rails(pair);
        let takes = |op: &Pending| {
            op.node == pair.0 && matches!(op.what, What::Receive(_) | What::Fetch(_))
        };
        for cookie in Vec::from_iter(self.pending.iter().filter(|op| takes(op.1)).map(|op| *op.0)) {
            self.may_give_back(cookie);
        }
        for end in 0..self.ends.len() {
            if self.ends[end].pair == pair && self.ends[end].open && self.rng.u8(..4) > 0 {
                self.note(|_| format!("{} closes endpoint {end} by force", pair.0));
                self.ends[end].open = false;
                self.nodes[pair.0].engine.close_by_force(self.ends[end].id);
                self.take_events(pair.0);
            }
        }
        if self.rng.bool() {
            self.open(pair);
        }
    }
}
