//! The distance between two places.
//!
//! Link bandwidths come from the source. Latencies and the bandwidth between NUMA nodes are
//! estimates, meant to put paths in the right order.

use std::fmt;

use crate::{BusId, CpuSet, Device, Hop, Topology};

/// Bytes per second assumed of a PCIe link whose speed is not known: that of PCIe 3.0 x16.
pub const DEFAULT_LINK_BANDWIDTH: u64 = 15_753_846_144;

const SHARED_CACHE_NS: u32 = 30;
const GPU_LINK_NS: u32 = 100;
const SWITCH_NS: u32 = 150;
const HOST_BRIDGE_NS: u32 = 250;
/// For each unit of NUMA distance, so local memory is 100 ns away.
const NUMA_UNIT_NS: u32 = 10;

const LOCAL_DISTANCE: u32 = 10;
/// Between two nodes for which the source gives none; the kernel's own default.
const DEFAULT_DISTANCE: u32 = 20;
/// The most that firmware can express.
const GREATEST_DISTANCE: u32 = 255;
const LOCAL_MEMORY_BANDWIDTH: u64 = 100_000_000_000;
/// Divided by their distance, the bytes per second between two nodes: 20 GB/s at distance 20.
const INTERCONNECT_BANDWIDTH: u64 = 400_000_000_000;

/// One end of a path.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// Any of these CPUs, such as a process's binding.
    Cpus(CpuSet),
    /// The memory of a NUMA node.
    Numa(u32),
    /// A PCI device, or its memory.
    Device(BusId),
}

impl From<BusId> for Place {
    fn from(bus_id: BusId) -> Self {
        Self::Device(bus_id)
    }
}

/// What a path crosses, as `nvidia-smi topo -m` names it. Nearer classes compare less.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum PathClass {
    /// NVLink or XGMI.
    Nvl,
    /// At most one PCIe switch.
    Pix,
    /// Several PCIe switches, and no host bridge.
    Pxb,
    /// One host bridge. Also a device and the CPUs or memory of its own NUMA node.
    Phb,
    /// The inside of one NUMA node.
    Node,
    /// The interconnect between NUMA nodes.
    Sys,
    /// The source does not say.
    Unknown,
}

impl PathClass {
    /// The name in upper case, such as `PIX`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Nvl => "NVL",
            Self::Pix => "PIX",
            Self::Pxb => "PXB",
            Self::Phb => "PHB",
            Self::Node => "NODE",
            Self::Sys => "SYS",
            Self::Unknown => "UNKNOWN",
        }
    }
}

impl fmt::Display for PathClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The way between two places.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// What it crosses.
    pub class: PathClass,
    /// Estimated one-way latency. An unknown path's is above that of every known path.
    pub latency_ns: u32,
    /// Bytes per second through its narrowest link. Never zero.
    pub bandwidth: u64,
}

impl Path {
    /// A key that sorts nearer paths first. Paths with equal keys are equally near.
    pub fn distance(&self) -> impl Ord + Copy + use<> {
        (self.class, self.latency_ns)
    }
}

/// The bandwidth of the narrowest of some links, if there is any.
pub(crate) fn narrowest<'a>(hops: impl IntoIterator<Item = &'a Hop>) -> Option<u64> {
    let rated = |hop: &Hop| {
        hop.bandwidth
            .filter(|&rate| rate > 0)
            .unwrap_or(DEFAULT_LINK_BANDWIDTH)
    };
    hops.into_iter().map(rated).min()
}

fn switch_count(route: &[Hop]) -> u32 {
    route.len().saturating_sub(1) as u32
}

/// The path between two devices, if it stays below their host bridge.
fn below_host_bridge(a: &Device, b: &Device) -> Option<Path> {
    if a.host_bridge != b.host_bridge {
        return None;
    }
    let is_same_switch =
        |(x, y): &(&Hop, &Hop)| x.port == y.port && x.to == y.to && x.to != a.bus_id;
    let shared = a
        .route
        .iter()
        .zip(&b.route)
        .take_while(is_same_switch)
        .count();
    let (rest_a, rest_b) = (&a.route[shared..], &b.route[shared..]);
    let on_one_link = rest_a.first()?.is_same_link(rest_b.first()?);
    if shared == 0 && !on_one_link {
        return None;
    }
    let switches = switch_count(rest_a) + switch_count(rest_b) + u32::from(!on_one_link);
    Some(Path {
        class: if switches <= 1 {
            PathClass::Pix
        } else {
            PathClass::Pxb
        },
        latency_ns: switches * SWITCH_NS,
        bandwidth: narrowest(rest_a.iter().chain(rest_b))?,
    })
}

/// Whether the source vouches for two devices having one host bridge.
fn share_host_bridge(a: &Device, b: &Device) -> bool {
    let has_root_port =
        |device: &Device| device.route.first().is_some_and(|hop| hop.port.is_some());
    a.host_bridge.is_some()
        && a.host_bridge == b.host_bridge
        && match (a.numa_node, b.numa_node) {
            (Some(x), Some(y)) => x == y,
            // A hypervisor lists devices from all over the machine on one root bus.
            _ => has_root_port(a) && has_root_port(b),
        }
}

impl Topology {
    /// The best path between two places, the same in both directions.
    ///
    /// A CPU set that spans NUMA nodes gets the class and bandwidth of its farthest node, and a
    /// latency halfway between those of its nearest and farthest.
    pub fn path(&self, a: &Place, b: &Place) -> Path {
        if let (Place::Device(a), Place::Device(b)) = (a, b)
            && let Some(bandwidth) = self.gpu_link_bandwidth(*a, *b)
        {
            return Path {
                class: PathClass::Nvl,
                latency_ns: GPU_LINK_NS,
                bandwidth,
            };
        }
        self.pcie_path(a, b)
    }

    /// The path between two places when NVLink and XGMI are not used.
    pub fn pcie_path(&self, a: &Place, b: &Place) -> Path {
        let ends = [a, b].map(|place| match place {
            Place::Device(id) => self.device(*id),
            _ => None,
        });
        let routes = || ends.iter().flatten().map(|device| &device.route[..]);
        let links = narrowest(routes().flatten());
        let switches_ns = routes().map(switch_count).sum::<u32>() * SWITCH_NS;

        if let [Some(a), Some(b)] = ends {
            if let Some(path) = below_host_bridge(a, b) {
                return path;
            }
            if share_host_bridge(a, b) {
                let bandwidth = links.unwrap_or(DEFAULT_LINK_BANDWIDTH);
                return Path {
                    class: PathClass::Phb,
                    latency_ns: switches_ns + HOST_BRIDGE_NS,
                    bandwidth,
                };
            }
        }

        let Some((nearest, farthest)) = self.distance_range(a, b) else {
            let unlisted =
                |place: &Place| matches!(place, Place::Device(id) if self.device(*id).is_none());
            let assumed = (unlisted(a) || unlisted(b)).then_some(DEFAULT_LINK_BANDWIDTH);
            return self.unknown_path(crate::pci::narrower(links, assumed));
        };
        let host_bridges = routes().count() as u32;
        let (class, fabric) = match (farthest, host_bridges) {
            (LOCAL_DISTANCE, 1) => (PathClass::Phb, LOCAL_MEMORY_BANDWIDTH),
            (LOCAL_DISTANCE, _) => (PathClass::Node, LOCAL_MEMORY_BANDWIDTH),
            _ => (PathClass::Sys, INTERCONNECT_BANDWIDTH / u64::from(farthest)),
        };
        let fabric_ns = if class == PathClass::Node && self.share_cache(a, b) {
            SHARED_CACHE_NS
        } else {
            (nearest + farthest) * NUMA_UNIT_NS / 2
        };
        Path {
            class,
            latency_ns: fabric_ns + host_bridges * HOST_BRIDGE_NS + switches_ns,
            bandwidth: links.map_or(fabric, |links| links.min(fabric)),
        }
    }

    /// A little worse than the worst path that this machine could have.
    fn unknown_path(&self, links: Option<u64>) -> Path {
        let distances = self
            .numa_nodes()
            .flat_map(|node| node.distances.values().copied());
        let distance = distances
            .fold(DEFAULT_DISTANCE, u32::max)
            .min(GREATEST_DISTANCE)
            + 1;
        let deepest = self
            .devices()
            .map(|device| switch_count(&device.route))
            .max();
        let fabric = INTERCONNECT_BANDWIDTH / u64::from(distance);
        Path {
            class: PathClass::Unknown,
            latency_ns: distance * NUMA_UNIT_NS
                + 2 * (HOST_BRIDGE_NS + deepest.unwrap_or(0) * SWITCH_NS),
            bandwidth: links.map_or(fabric, |links| links.min(fabric)),
        }
    }

    fn gpu_link_bandwidth(&self, a: BusId, b: BusId) -> Option<u64> {
        let link = |gpu, peer| self.gpu_links.get(&(gpu, peer)).map(|link| link.bandwidth);
        let switched = link(a, None).zip(link(b, None)).map(|(a, b)| a.min(b));
        link(a.min(b), Some(a.max(b)))
            .max(switched)
            .filter(|_| a != b)
    }

    fn share_cache(&self, a: &Place, b: &Place) -> bool {
        let (Place::Cpus(a), Place::Cpus(b)) = (a, b) else {
            return false;
        };
        self.caches
            .iter()
            .any(|cache| a.is_subset(&cache.cpus) && b.is_subset(&cache.cpus))
    }

    /// The NUMA nodes that a place may be on; none if any part of it is unaccounted for.
    pub(crate) fn nodes_of(&self, place: &Place) -> Vec<u32> {
        match place {
            Place::Numa(id) => self
                .numa_nodes
                .get(id)
                .map(|node| node.id)
                .into_iter()
                .collect(),
            Place::Device(id) => self
                .device(*id)
                .and_then(|device| device.numa_node)
                .into_iter()
                .collect(),
            Place::Cpus(cpus) => {
                // hwloc gives a node that is only memory the CPUs of its neighbour, so the first wins.
                let mut left = cpus.clone();
                let mut nodes = Vec::new();
                for node in self.numa_nodes() {
                    if left.intersects(&node.cpus) {
                        left = left.without(&node.cpus);
                        nodes.push(node.id);
                    }
                }
                if left.is_empty() { nodes } else { Vec::new() }
            }
        }
    }

    /// The least and greatest NUMA distance between two places.
    fn distance_range(&self, a: &Place, b: &Place) -> Option<(u32, u32)> {
        let (from, to) = (self.nodes_of(a), self.nodes_of(b));
        let distances = || {
            from.iter()
                .flat_map(|&x| to.iter().map(move |&y| self.numa_distance(x, y)))
        };
        distances().min().zip(distances().max())
    }

    fn numa_distance(&self, a: u32, b: u32) -> u32 {
        if a == b {
            return LOCAL_DISTANCE;
        }
        let stated = |from, to| self.numa_nodes.get(&from)?.distances.get(&to).copied();
        let distance = stated(a, b).max(stated(b, a)).unwrap_or(DEFAULT_DISTANCE);
        distance.clamp(LOCAL_DISTANCE + 1, GREATEST_DISTANCE)
    }
}
