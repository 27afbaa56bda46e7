//! Placing a worker's devices in the machine, and deciding which of them it opens.

use super::lane::ranking_time;
use super::local::{GpuView, Slot};
use super::{Local, Rejection, Tuning};
use polyrail_loader::abi::{Capabilities, DeviceFlags};
use polyrail_loader::driver::Device;
use polyrail_topology::{BusId, CpuSet, PathClass, Place, Topology};
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// How many devices of a transport may be opened beyond the default limit, for their routes.
const MAX_OWN_NETWORKS: usize = 64;

/// An index into a site's GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Gpu(pub usize);

/// A GPU, as its module numbers it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Accelerator {
    /// An index into the modules that have device memory.
    pub module: usize,
    pub device: u32,
    pub bus_id: Option<BusId>,
}

/// What a process knows of its machine.
#[derive(Clone, Debug, Default)]
pub(crate) struct Site {
    pub topology: Topology,
    pub gpus: Vec<Accelerator>,
    pub local_rank: usize,
}

/// A place from which every path is unknown.
fn nowhere() -> Place {
    Place::Cpus(CpuSet::default())
}

fn bus_id(local: &Local) -> Option<BusId> {
    local.device.pci_bus_id.as_ref()?.parse().ok()
}

impl Site {
    /// The GPU that a module's extent names.
    pub fn gpu(&self, module: usize, device: u32) -> Option<Gpu> {
        let is_it = |gpu: &Accelerator| (gpu.module, gpu.device) == (module, device);
        self.gpus.iter().position(is_it).map(Gpu)
    }

    pub fn distance_to(&self, gpu: Gpu, nic: &Device) -> PathClass {
        let id = nic
            .pci_bus_id
            .as_ref()
            .and_then(|id| id.parse::<BusId>().ok());
        let there = id.map_or_else(nowhere, Place::from);
        self.topology.pcie_path(&self.place_of(gpu), &there).class
    }

    fn place_of(&self, gpu: Gpu) -> Place {
        self.gpus[gpu.0].bus_id.map_or_else(nowhere, Place::from)
    }

    /// Places `locals` as seen from `cpus`, and opens the most useful of each transport with
    /// `open`. Gives those, best first, and why each other one is left out.
    pub fn open_best<T>(
        &self,
        mut locals: Vec<Local>,
        cpus: impl FnOnce() -> CpuSet,
        tuning: &Tuning,
        mut open: impl FnMut(&Local) -> Result<T, String>,
    ) -> (Vec<(T, Local)>, Vec<Rejection>) {
        let rates = Vec::from_iter(locals.iter().map(|local| local.device.costs.bandwidth));
        let mut turns = vec![0; locals.len()];
        if !self.gpus.is_empty() || locals.iter().any(|local| bus_id(local).is_some()) {
            turns = self.place(&mut locals, &Place::Cpus(cpus()), tuning);
        }
        let mut ranked = Vec::from_iter(locals.into_iter().zip(rates).zip(turns));
        ranked.sort_by_key(|((local, rate), turn)| {
            let costs = local.device.costs;
            (
                !local.has(DeviceFlags::INTRA_NODE),
                local.has(DeviceFlags::LAST_RESORT),
                ranking_time(costs.latency_ns, costs.bandwidth),
                Reverse(*rate),
                // Among virtual interfaces, which all claim one speed, routes are the only hint.
                bus_id(local).is_none() && !local.has(DeviceFlags::GATEWAY),
                *turn,
            )
        });
        let locals = Vec::from_iter(ranked.into_iter().map(|((local, _), _)| local));

        let mut outcomes = Vec::from_iter(locals.iter().map(|_| None));
        for rivals in group(&locals, |local| &local.transport) {
            let mut open_some = |wanted: Vec<usize>, mut room: usize| {
                for index in wanted {
                    if room > 0 && outcomes[index].is_none() {
                        room -= usize::from(outcomes[index].insert(open(&locals[index])).is_ok());
                    }
                }
            };
            open_some(
                self.by_need(&locals, &rivals, tuning),
                tuning.max_interfaces,
            );
            // Nothing says yet which network a peer is on, and an address cannot grow later.
            if !tuning.interfaces_are_limited {
                let leads_out = |index: &usize| locals[*index].has(DeviceFlags::OWN_NETWORK);
                let mut others = Vec::from_iter(rivals.into_iter().filter(leads_out));
                others.sort_by_key(|&index| !locals[index].has(DeviceFlags::GATEWAY));
                open_some(others, MAX_OWN_NETWORKS);
            }
        }
        let (mut opened, mut left_out) = (Vec::new(), Vec::new());
        for (local, outcome) in locals.into_iter().zip(outcomes) {
            let outcome = match outcome {
                None if local.can(Capabilities::NO_BUS) => open(&local),
                None => Err("not opened: `interfaces.max` is reached".to_owned()),
                Some(outcome) => outcome,
            };
            match outcome {
                Ok(iface) => opened.push((iface, local)),
                Err(reason) => left_out.push(Rejection::new(Some(&local), None, reason)),
            }
        }
        (opened, left_out)
    }

    /// Adds each device's distances to it, and gives its turn among those that are as near.
    fn place(&self, locals: &mut [Local], here: &Place, tuning: &Tuning) -> Vec<usize> {
        let ids = Vec::from_iter(locals.iter().map(bus_id));
        let links = self.topology.shared_links(&distinct(&ids, 0..ids.len()));
        // A slow port beside the fast ones must not take a rank's or a GPU's turn.
        let alike = group(locals, |local| {
            let device = &local.device;
            let routes = DeviceFlags::OWN_NETWORK | DeviceFlags::GATEWAY;
            (
                &local.transport,
                device.costs.bandwidth,
                device.flags.0 & !routes.0,
            )
        });
        let gpus = Vec::from_iter((0..self.gpus.len()).map(|gpu| self.place_of(Gpu(gpu))));

        for (local, id) in locals.iter_mut().zip(&ids) {
            if local.can(Capabilities::NO_BUS) {
                continue;
            }
            let there = id.map_or_else(nowhere, Place::from);
            let path = self.topology.path(here, &there);
            local.distance = Some(path.class);
            let rate = local.device.one_sided.bandwidth;
            let (costs, one_sided) = (&mut local.device.costs, &mut local.device.one_sided);
            costs.latency_ns = costs.latency_ns.saturating_add(path.latency_ns.into());
            one_sided.latency_ns = one_sided.latency_ns.saturating_add(path.latency_ns.into());
            if let Some(link) = id.and_then(|id| links.iter().position(|l| l.devices.contains(&id)))
            {
                local.slot = Slot {
                    id: (link as u16).saturating_add(1),
                    bandwidth: payload_rate(links[link].bandwidth_or_default()),
                };
                costs.bandwidth = costs.bandwidth.min(payload_rate(path.bandwidth));
                one_sided.bandwidth = one_sided.bandwidth.min(payload_rate(path.bandwidth));
            }
            local.gpus = Vec::from_iter(gpus.iter().map(|gpu| {
                let path = self.topology.pcie_path(gpu, &there);
                GpuView {
                    path,
                    bandwidth: rate.min(payload_rate(path.bandwidth)),
                    near: path.class <= tuning.gpu_distance,
                    turn: None,
                }
            }));
        }

        let mut turns = vec![0; locals.len()];
        for members in alike {
            let nics = distinct(&ids, members.iter().copied());
            for (turn, index) in self.in_turn(here, &nics, &members, &ids) {
                turns[index] = turn;
            }
            for (gpu, share) in self.topology.spread(&gpus, &nics).iter().enumerate() {
                for (turn, index) in self.in_turn(&gpus[gpu], share, &members, &ids) {
                    locals[index].gpus[gpu].turn = Some(turn);
                }
            }
        }
        turns
    }

    /// Numbers those of `members` that are ports of `nics`, in the order this rank takes them.
    fn in_turn(
        &self,
        place: &Place,
        nics: &[BusId],
        members: &[usize],
        ids: &[Option<BusId>],
    ) -> Vec<(usize, usize)> {
        let (mut left, mut order) = (nics.to_vec(), Vec::new());
        while !left.is_empty() {
            let nearest = self.topology.nics_for_rank(place, self.local_rank, &left);
            left.retain(|nic| !nearest.contains(nic));
            // One PCI function can have several ports, which come after every other function.
            let mut tier = Vec::new();
            for &nic in &nearest {
                let is_port = |index: &usize| ids[*index] == Some(nic);
                let mut ports = Vec::from_iter(members.iter().copied().filter(is_port));
                let shift = self.local_rank / nearest.len() % ports.len();
                ports.rotate_left(shift);
                tier.extend(ports.into_iter().enumerate());
            }
            tier.sort_by_key(|&(round, _)| round);
            order.extend(tier.into_iter().map(|(_, index)| index));
        }
        order.into_iter().enumerate().collect()
    }

    /// The devices of one transport, most needed first and with repeats. `rivals` are best first.
    fn by_need(&self, locals: &[Local], rivals: &[usize], tuning: &Tuning) -> Vec<usize> {
        let useful = |index: &usize| !locals[*index].has(DeviceFlags::LAST_RESORT);
        let useful = || rivals.iter().copied().filter(useful);
        let share = |gpu: usize| {
            let turn = |index: usize| {
                let (local, view) = (&locals[index], locals[index].gpus.get(gpu)?);
                let turn = view
                    .turn
                    .filter(|_| view.near && local.takes_gpu_memory())?;
                Some((Reverse(view.bandwidth), view.path.distance(), turn, index))
            };
            let mut share = Vec::from_iter(useful().filter_map(turn));
            share.sort_unstable();
            share.into_iter().map(|(.., index)| index)
        };
        // A worker opens its devices before it sees a buffer. Jobs give rank n the nth GPU.
        let count = self.gpus.len();
        let mut gpus = (0..count).map(|step| (self.local_rank % count + step) % count);
        let mut order = Vec::from_iter(useful().take(tuning.max_rails));
        order.extend(
            gpus.next()
                .into_iter()
                .flat_map(share)
                .take(tuning.max_gpu_rails),
        );
        order.extend(useful().find(|&index| locals[index].has(DeviceFlags::GATEWAY)));
        order.extend(useful().min_by_key(|&index| Reverse(locals[index].device.costs.bandwidth)));
        // Virtual interfaces claim high speeds, and there may be hundreds.
        order.extend(useful().find(|&index| bus_id(&locals[index]).is_some()));
        order.extend(gpus.filter_map(|gpu| share(gpu).next()));
        order.extend(useful().filter(|&index| locals[index].has(DeviceFlags::OWN_NETWORK)));
        order.extend(rivals);
        order
    }
}

/// What is left of a PCIe link's rate after packet headers.
fn payload_rate(raw: u64) -> u64 {
    raw / 8 * 7
}

fn distinct(ids: &[Option<BusId>], members: impl Iterator<Item = usize>) -> Vec<BusId> {
    let mut found = Vec::from_iter(members.filter_map(|index| ids[index]));
    found.sort_unstable();
    found.dedup();
    found
}

/// The indexes of the devices on a bus, by `key`.
fn group<'a, K: Ord>(locals: &'a [Local], key: impl Fn(&'a Local) -> K) -> Vec<Vec<usize>> {
    let mut groups = BTreeMap::<K, Vec<usize>>::new();
    for (index, local) in locals.iter().enumerate() {
        if !local.can(Capabilities::NO_BUS) {
            groups.entry(key(local)).or_default().push(index);
        }
    }
    groups.into_values().collect()
}
