//! Saying what was chosen, and why the rest was not.

use super::MemoryClass;
use super::rails::{Bundle, Verdicts};
use super::{
    Candidate, Gpu, Lane, Lanes, Local, ProtocolRange, Protocols, Rejection, Role, Selection,
    Tuning,
};
use crate::wire::Address;
use polyrail_loader::abi::DeviceFlags;
use polyrail_topology::PathClass;

const EVERY_ROLE: &[Role] = &[Role::Messages, Role::Bulk, Role::OneSided, Role::Atomics];
const RAIL_ROLES: &[Role] = &[Role::Bulk, Role::OneSided];

/// A selection, and all that went into it.
pub(crate) struct Choice<'a> {
    pub selection: &'a Selection,
    /// Candidates that were tried in vain, with the cause.
    pub failures: &'a [(usize, String)],
    pub locals: &'a [Local],
    pub peer: &'a Address,
    /// Whether the peer is on this machine.
    pub is_near: bool,
    pub tuning: &'a Tuning,
}

fn taken(verdicts: &Verdicts) -> impl Iterator<Item = usize> {
    let taken = verdicts.iter().filter(|verdict| verdict.1.is_ok());
    taken.map(|verdict| verdict.0)
}

impl Choice<'_> {
    fn local(&self, index: usize) -> &Local {
        &self.locals[self.selection.candidates[index].local]
    }

    fn has_failed(&self, index: usize) -> bool {
        self.failures.iter().any(|failure| failure.0 == index)
    }

    fn lost(&self, index: usize, reason: String) -> Rejection {
        let remote = &self.peer.entries()[self.selection.candidates[index].remote];
        Rejection::new(Some(self.local(index)), Some(remote), reason)
    }

    /// The pairs of devices that were tried in vain, then those that were never worth trying.
    pub fn failed(&self) -> Vec<Rejection> {
        let tried = self.failures.iter();
        let tried = tried.map(|(index, cause)| self.lost(*index, cause.clone()));
        tried.chain(self.selection.rejections.clone()).collect()
    }

    /// Describes the lanes for host memory, or for a GPU's. `open` are the candidates in use, with
    /// the lane for messages first; if there is none, it describes the plan.
    pub fn explain(&self, open: &[usize], gpu: Option<Gpu>) -> Lanes {
        self.explain_towards(open, gpu, None)
    }

    /// The same where the peer's memory is a GPU's, and is registered only with the resources `far`.
    pub fn explain_towards(&self, open: &[usize], gpu: Option<Gpu>, far: Option<&[u16]>) -> Lanes {
        let (selection, locals, tuning) = (self.selection, self.locals, self.tuning);
        let mut report = Lanes {
            connected: !open.is_empty(),
            ..Lanes::default()
        };
        let best = (0..selection.candidates.len()).find(|&index| !self.has_failed(index));
        let Some(lane) = open.first().copied().or(best) else {
            report.rejected = self.failed();
            return report;
        };
        let rails = selection.rails(lane, locals, tuning, |index| self.has_failed(index));
        let for_gpu = gpu.map_or_else(Verdicts::new, |gpu| {
            let leads_there = |index: usize| {
                let remote = &self.peer.entries()[selection.candidates[index].remote];
                far.is_none_or(|far| far.contains(&remote.resource))
            };
            let usable = |index| !self.has_failed(index) && leads_there(index);
            let elsewhere = (0..selection.candidates.len()).filter(|&index| !leads_there(index));
            let why = || Err("the peer's device is not one of its GPU's".to_owned());
            let mut verdicts = selection.gpu_rails(lane, gpu, locals, tuning, usable);
            verdicts.extend(elsewhere.map(|index| (index, why())));
            verdicts
        });
        let direct = gpu.filter(|_| taken(&for_gpu).next().is_some());

        let mut used = Vec::from_iter([lane]);
        let mut bundle = Bundle::new(locals);
        if let Some(gpu) = direct {
            used.extend(taken(&for_gpu).filter(|&index| index != lane));
            let first = &selection.candidates[lane];
            let roles = [Role::Messages, Role::Atomics];
            report.lanes = vec![self.lane(first, &roles, first.bandwidth, Some(gpu))];
            for index in taken(&for_gpu) {
                let candidate = selection.for_gpu(index, gpu, locals);
                let gain = bundle.add(&candidate);
                match index == lane {
                    true => report.lanes[0] = self.lane(&candidate, EVERY_ROLE, gain, Some(gpu)),
                    false => {
                        (report.lanes).push(self.lane(&candidate, RAIL_ROLES, gain, Some(gpu)))
                    }
                }
            }
        } else {
            match open {
                [] => used.extend(taken(&rails)),
                [_, rest @ ..] => used.extend(rest),
            }
            for &index in &used {
                let candidate = &selection.candidates[index];
                let roles = if index == lane {
                    EVERY_ROLE
                } else {
                    RAIL_ROLES
                };
                let gain = bundle.add(candidate);
                report.lanes.push(self.lane(candidate, roles, gain, gpu));
            }
        }
        let memory = MemoryClass::new(gpu, self.is_near, direct.is_some());
        report.protocols = ranges(self.local(lane), &report.lanes, memory, tuning);

        let mut losers = if direct.is_some() { for_gpu } else { rails };
        losers.retain(|(index, _)| !used.contains(index));
        losers.sort_by_key(|loser| loser.0);
        for (index, verdict) in losers {
            let as_rail = verdict.err();
            let as_rail = as_rail.as_deref().unwrap_or("it is not open as a rail yet");
            let reason = format!("{}, and {as_rail}", self.why_not(index, lane));
            report.rejected.push(self.lost(index, reason));
        }
        if let Some(gpu) = gpu.filter(|_| memory == MemoryClass::Staged) {
            for local in used.iter().map(|&index| self.local(index)) {
                let no_far_end = far.filter(|far| far.is_empty());
                let no_far_end =
                    no_far_end.map(|_| "no device can reach the peer's GPU".to_owned());
                if let Some(why) = local
                    .distance
                    .and(local.check_gpu(gpu).err().or(no_far_end))
                {
                    let reason = format!("it gets this GPU's data through host memory: {why}");
                    (report.rejected).push(Rejection::new(Some(local), None, reason));
                }
            }
        }
        report.rejected.extend(self.failed());
        report
    }

    fn lane(&self, candidate: &Candidate, roles: &[Role], gain: u64, gpu: Option<Gpu>) -> Lane {
        Lane {
            remote_device: Some(self.peer.entries()[candidate.remote].device.clone()),
            latency_ns: candidate.latency_ns,
            bandwidth: gain,
            ..Lane::of_device(&self.locals[candidate.local], roles, gpu)
        }
    }

    /// Why a candidate is not the lane for messages.
    fn why_not(&self, index: usize, lane: usize) -> String {
        let (loser, winner) = (self.local(index), self.local(lane));
        let [ours, theirs] = [index, lane].map(|index| &self.selection.candidates[index]);
        let (time, best) = (ours.score(), theirs.score());
        match loser.distance.zip(winner.distance) {
            _ if index < lane => "the other lane was ready first".to_owned(),
            _ if ours.last_resort && !theirs.last_resort => "a last resort".to_owned(),
            _ if theirs.direct && !ours.direct => "behind a router".to_owned(),
            Some((far, near))
                if far > near && time > best && loser.transport == winner.transport =>
            {
                format!("farther from the CPUs ({far} against {near})")
            }
            _ if time > best => format!("slower ({time} ns against {best} ns)"),
            _ if ours.local != theirs.local && loser.slot.id != 0 => {
                format!(
                    "as near, but it is {}'s turn for this rank",
                    winner.device.name
                )
            }
            _ => "no faster".to_owned(),
        }
    }
}

impl Lane {
    fn of_device(local: &Local, roles: &[Role], gpu: Option<Gpu>) -> Self {
        let costs = local.device.costs;
        let from_gpu = gpu.and_then(|gpu| Some(local.gpus.get(gpu.0)?.path.class));
        Self {
            roles: roles.to_vec(),
            transport: local.transport.clone(),
            device: local.device.name.clone(),
            remote_device: None,
            distance: from_gpu.or(local.distance).map(PathClass::name),
            latency_ns: costs.latency_ns.saturating_add(costs.overhead_ns),
            bandwidth: costs.bandwidth,
            encrypted: local.device.is_encrypted,
            flows: 1,
        }
    }
}

impl Lanes {
    /// Describes open lanes whose far ends are not known. The first carries messages.
    pub(crate) fn of_devices(locals: &[&Local], gpu: Option<Gpu>, tuning: &Tuning) -> Self {
        let roles = std::iter::once(EVERY_ROLE).chain(std::iter::repeat(RAIL_ROLES));
        let lanes = locals.iter().zip(roles);
        let lanes = Vec::from_iter(lanes.map(|(local, roles)| Lane::of_device(local, roles, gpu)));
        let direct = gpu.is_some_and(|gpu| locals.iter().any(|local| local.check_gpu(gpu).is_ok()));
        let memory = MemoryClass::new(gpu, locals[0].has(DeviceFlags::INTRA_NODE), direct);
        Self {
            connected: true,
            protocols: ranges(locals[0], &lanes, memory, tuning),
            lanes,
            rejected: Vec::new(),
        }
    }
}

impl MemoryClass {
    fn new(gpu: Option<Gpu>, is_near: bool, direct: bool) -> Self {
        match gpu {
            None => Self::Host,
            Some(_) if is_near => Self::Shared,
            Some(_) if direct => Self::Direct,
            Some(_) => Self::Staged,
        }
    }
}

fn ranges(
    lane: &Local,
    lanes: &[Lane],
    memory: MemoryClass,
    tuning: &Tuning,
) -> Vec<ProtocolRange> {
    let protocols = Protocols::new(lane, tuning);
    let rails = lanes.iter().filter(|lane| lane.roles.contains(&Role::Bulk));
    let striped_from = (rails.count() > 1).then(|| protocols.striped_from());
    let range_at = |from: usize| ProtocolRange {
        from,
        protocol: protocols.choose(from, memory),
        striped: striped_from.is_some_and(|size| match from < protocols.rendezvous_from {
            true => from >= protocols.striped_eager_from(),
            false => from >= size,
        }),
    };
    let mut edges = vec![
        0,
        lane.device.max_payload.saturating_add(1),
        protocols.rendezvous_from,
        protocols.gpu_copy_from,
        protocols.threshold_beside_rails(),
        protocols.striped_eager_from(),
    ];
    edges.extend(protocols.get_from.into_iter().chain(striped_from));
    edges.sort_unstable();
    let mut ranges = Vec::from_iter(edges.into_iter().map(range_at));
    ranges.dedup_by_key(|range| (range.protocol, range.striped));
    ranges
}
