//! Sharing NICs out: which sit behind one link, and who should use which.

use std::collections::BTreeMap;

use crate::path::narrowest;
use crate::{BusId, DEFAULT_LINK_BANDWIDTH, Place, Topology};

/// Devices at the end of one PCIe link, such as the ports or virtual functions of a card.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct SharedLink {
    /// The devices, by bus id.
    pub devices: Vec<BusId>,
    /// Bytes per second in each direction that they have between them, if the source says.
    pub bandwidth: Option<u64>,
}

impl SharedLink {
    /// The bandwidth, or [`DEFAULT_LINK_BANDWIDTH`] where it is not known.
    pub fn bandwidth_or_default(&self) -> u64 {
        self.bandwidth.unwrap_or(DEFAULT_LINK_BANDWIDTH)
    }
}

impl Topology {
    /// Groups `devices` by the PCIe link they end on. A device that is not known is alone on its link.
    pub fn shared_links(&self, devices: &[BusId]) -> Vec<SharedLink> {
        let mut devices = devices.to_vec();
        devices.sort_unstable();
        devices.dedup();
        let last_hop = |id: BusId| self.device(id)?.route.last();
        let mut links: Vec<SharedLink> = Vec::new();
        for id in devices {
            let hop = last_hop(id);
            let bandwidth = hop
                .filter(|hop| hop.bandwidth.is_some())
                .and_then(|hop| narrowest([hop]));
            let is_mine = |link: &&mut SharedLink| {
                hop.zip(last_hop(link.devices[0]))
                    .is_some_and(|(a, b)| a.is_same_link(b))
            };
            match links.iter_mut().find(is_mine) {
                Some(link) => {
                    link.devices.push(id);
                    link.bandwidth = link.bandwidth.max(bandwidth);
                }
                None => links.push(SharedLink {
                    devices: vec![id],
                    bandwidth,
                }),
            }
        }
        links
    }

    /// Those of `candidates` that are nearest to `place`, in the order given.
    pub fn nearest(&self, place: &Place, candidates: &[BusId]) -> Vec<BusId> {
        let measure = |&id: &BusId| (self.path(place, &id.into()).distance(), id);
        let measured: Vec<_> = candidates.iter().map(measure).collect();
        let least = measured.iter().map(|(distance, _)| *distance).min();
        let nearest = measured
            .into_iter()
            .filter(|(distance, _)| Some(*distance) == least);
        nearest.map(|(_, id)| id).collect()
    }

    /// Gives each of `users` its share of the `nics` nearest to it, in the order of `users`.
    ///
    /// Users that are equally near the same NICs split them, keeping the ports of a card together,
    /// or take turns if there are too few. The order of `nics` does not matter, so separate
    /// processes come to the same answer.
    pub fn spread(&self, users: &[Place], nics: &[BusId]) -> Vec<Vec<BusId>> {
        let by_link: Vec<BusId> = self
            .shared_links(nics)
            .into_iter()
            .flat_map(|link| link.devices)
            .collect();
        // Those with the least choice go first.
        let mut groups: BTreeMap<(usize, Vec<BusId>), Vec<usize>> = BTreeMap::new();
        for (index, user) in users.iter().enumerate() {
            let nearest = self.nearest(user, &by_link);
            groups
                .entry((nearest.len(), nearest))
                .or_default()
                .push(index);
        }

        let mut load: BTreeMap<BusId, usize> = by_link.iter().map(|&nic| (nic, 0)).collect();
        let mut shares = vec![Vec::new(); users.len()];
        for ((_, nearest), members) in groups {
            let least = nearest.iter().map(|nic| load[nic]).min();
            let idle: Vec<BusId> = nearest
                .iter()
                .copied()
                .filter(|nic| Some(load[nic]) == least)
                .collect();
            for (turn, &member) in members.iter().enumerate() {
                shares[member] = if idle.len() >= members.len() {
                    let edge = |turn: usize| turn * idle.len() / members.len();
                    idle[edge(turn)..edge(turn + 1)].to_vec()
                } else {
                    nearest
                        .iter()
                        .copied()
                        .min_by_key(|nic| load[nic])
                        .into_iter()
                        .collect()
                };
                for &nic in &shares[member] {
                    *load.entry(nic).or_default() += 1;
                }
            }
        }
        shares
    }

    /// [`Topology::spread`] over every GPU in this topology.
    pub fn nics_for_gpus(&self, nics: &[BusId]) -> BTreeMap<BusId, Vec<BusId>> {
        let gpus = self.gpus();
        let places: Vec<Place> = gpus.iter().map(|&gpu| gpu.into()).collect();
        gpus.into_iter().zip(self.spread(&places, nics)).collect()
    }

    /// The `nics` nearest to a rank at `place`, in the order in which it should take them.
    ///
    /// This is for a rank that knows only its own number on the machine. First choices are even
    /// whether the launcher fills one NUMA node after another or deals ranks out in turn. Every
    /// card comes once before any comes twice.
    pub fn nics_for_rank(&self, place: &Place, local_rank: usize, nics: &[BusId]) -> Vec<BusId> {
        let links = self.shared_links(&self.nearest(place, nics));
        let most_ports = links
            .iter()
            .map(|link| link.devices.len())
            .max()
            .unwrap_or(0);
        let nth_ports = |port| {
            links
                .iter()
                .filter_map(move |link| link.devices.get(port).copied())
        };
        let mut order: Vec<BusId> = (0..most_ports).flat_map(nth_ports).collect();
        let count = order.len();
        if count > 1 {
            // Ranks dealt out over `domains` places arrive here `domains` apart, and `rank % count`
            // would give them all the same few NICs. So shift by one whenever that pattern repeats.
            let domains = self.domain_count(place);
            let period = (1..=count)
                .map(|n| n * domains)
                .find(|n| n % count == 0)
                .unwrap_or(count);
            order.rotate_left((local_rank % count + local_rank / period % count) % count);
        }
        order
    }

    /// How many places like this one a launcher can deal ranks over.
    fn domain_count(&self, place: &Place) -> usize {
        let with_cpus = self
            .numa_nodes()
            .filter(|node| !node.cpus.is_empty())
            .count();
        with_cpus
            .checked_div(self.nodes_of(place).len())
            .unwrap_or(1)
            .max(1)
    }
}
