//! The report for programs. Fields may be added; none is removed or renamed.

use std::collections::BTreeMap;

use polyrail_topology::{BusId, Cache, Device, GpuLink, NumaNode, Topology};
use serde::Serialize;

use super::outline::Outline;

#[derive(Serialize)]
pub struct Report<'a> {
    /// Every two GPUs or NICs, in both orders.
    paths: Vec<PathReport>,
    nics_for_gpu: BTreeMap<BusId, Vec<BusId>>,
    devices: Vec<&'a Device>,
    numa_nodes: Vec<&'a NumaNode>,
    caches: &'a [Cache],
    gpu_links: Vec<&'a GpuLink>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct PathReport {
    a: BusId,
    b: BusId,
    class: &'static str,
    /// The class if NVLink and XGMI are not used.
    pcie_class: &'static str,
    latency_ns: u32,
    bytes_per_second: u64,
}

impl<'a> Report<'a> {
    pub fn of(topology: &'a Topology) -> Self {
        let outline = Outline::of(topology);
        let ids = || outline.devices.iter().map(|device| device.bus_id);
        let pairs = ids()
            .flat_map(|a| ids().map(move |b| (a, b)))
            .filter(|(a, b)| a != b);
        let measure = |(a, b): (BusId, BusId)| {
            let path = topology.path(&a.into(), &b.into());
            PathReport {
                a,
                b,
                class: path.class.name(),
                pcie_class: topology.pcie_path(&a.into(), &b.into()).class.name(),
                latency_ns: path.latency_ns,
                bytes_per_second: path.bandwidth,
            }
        };
        Self {
            paths: pairs.map(measure).collect(),
            nics_for_gpu: outline.shares,
            devices: topology.devices().collect(),
            numa_nodes: topology.numa_nodes().collect(),
            caches: topology.caches(),
            gpu_links: topology.gpu_links().collect(),
            warnings: topology.warnings(),
        }
    }
}
