//! XGMI links between AMD GPUs, from the topology that their compute driver puts in sysfs.

use super::tree::Tree;
use crate::{BusId, GpuLinkKind, Topology};

const NODES: &str = "devices/virtual/kfd/kfd/topology/nodes";
const XGMI_LINK_TYPE: u64 = 11;

/// Bytes per second assumed of one XGMI link whose speed is not known: that of the first GPUs to have it.
pub(super) const DEFAULT_XGMI_BANDWIDTH: u64 = 46_000_000_000;

/// The value on the line `name value`.
fn property(properties: &str, name: &str) -> Option<u64> {
    properties.lines().find_map(|line| {
        line.strip_prefix(name)?
            .strip_prefix(' ')?
            .trim()
            .parse()
            .ok()
    })
}

/// The GPU that is this node of the driver's graph. The other nodes are CPUs.
fn gpu_at(tree: &impl Tree, node: u64) -> Option<BusId> {
    let properties = tree.read(&format!("{NODES}/{node}/properties"))?;
    property(&properties, "simd_count").filter(|&count| count > 0)?;
    let domain = property(&properties, "domain")
        .unwrap_or(0)
        .try_into()
        .ok()?;
    Some(BusId::from_packed(
        domain,
        property(&properties, "location_id")?.try_into().ok()?,
    ))
}

pub(super) fn read_links(tree: &impl Tree, topology: &mut Topology) {
    for node in tree.numbered(NODES, "") {
        let Some(gpu) = gpu_at(tree, node.into()) else {
            continue;
        };
        let folder = format!("{NODES}/{node}/io_links");
        for index in tree.numbered(&folder, "") {
            let link = tree
                .read(&format!("{folder}/{index}/properties"))
                .unwrap_or_default();
            if property(&link, "type") == Some(XGMI_LINK_TYPE)
                && let Some(peer) = property(&link, "node_to").and_then(|node| gpu_at(tree, node))
            {
                let megabytes = property(&link, "max_bandwidth").filter(|&rate| rate > 0);
                let bandwidth = megabytes.map_or(DEFAULT_XGMI_BANDWIDTH, |rate| {
                    rate.saturating_mul(1_000_000)
                });
                topology.add_gpu_link(GpuLinkKind::Xgmi, gpu, Some(peer), bandwidth);
            }
        }
    }
}
