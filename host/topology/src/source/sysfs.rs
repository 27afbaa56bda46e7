//! The kernel's view: NUMA nodes, caches and the PCI tree from sysfs.

use std::collections::HashMap;

use super::tree::{Below, Tree};
use super::{Fault, kfd};
use crate::model::printable;
use crate::{BusId, Cache, CpuSet, Device, DeviceKind, Fabric, NumaNode, Topology, pci};

const PCI_DEVICES: &str = "bus/pci/devices";
const NODES: &str = "devices/system/node";
const CPUS: &str = "devices/system/cpu";

/// The classes that name devices, the best name first, and whether each marks a fabric NIC.
const NAME_CLASSES: [(&str, bool); 4] = [
    ("infiniband", true),
    ("cxi", true),
    ("net", false),
    ("ve", false),
];

/// Reads a snapshot, which may be sysfs itself, hold it as `sys`, or hold that in one more folder.
pub(super) fn read_snapshot(tree: &impl Tree) -> Result<Topology, Fault> {
    let nested = tree.list("").into_iter().map(|name| format!("{name}/sys/"));
    let mut roots = [String::new(), "sys/".to_owned()]
        .into_iter()
        .map(|prefix| Below(tree, prefix));
    let is_sysfs = |root: &Below<'_, _>| {
        [PCI_DEVICES, NODES, CPUS]
            .iter()
            .any(|path| !root.list(path).is_empty())
    };
    if let Some(root) = roots.find(is_sysfs) {
        return Ok(read_all(&root));
    }
    let found: Vec<_> = nested
        .map(|prefix| Below(tree, prefix))
        .filter(is_sysfs)
        .collect();
    match &found[..] {
        [root] => Ok(read_all(root)),
        [] => Err(Fault::whole(format!(
            "is not a sysfs snapshot: it has neither sys/{PCI_DEVICES} nor sys/{CPUS}"
        ))),
        [a, b, ..] => Err(Fault::whole(format!(
            "holds several snapshots, such as {} and {}; name one",
            a.1, b.1
        ))),
    }
}

pub(super) fn read_all(tree: &impl Tree) -> Topology {
    let ids: Vec<BusId> = tree
        .list(PCI_DEVICES)
        .iter()
        .filter_map(|name| name.parse().ok())
        .collect();
    let mut topology = read_devices(tree, &ids);
    topology.caches = read_caches(tree);
    read_names(tree, &mut topology);
    kfd::read_links(tree, &mut topology);
    topology
}

pub(super) fn read_devices(tree: &impl Tree, ids: &[BusId]) -> Topology {
    let mut topology = Topology::default();
    topology
        .numa_nodes
        .extend(read_nodes(tree).into_iter().map(|node| (node.id, node)));
    let mut found: Vec<Found> = ids
        .iter()
        .filter_map(|&id| Found::look_up(tree, id))
        .collect();
    // A link is read once, and differently if a GPU is behind it.
    found.sort_by_key(|found| found.kind != DeviceKind::Gpu);
    let mut links = HashMap::new();
    for found in found {
        let route = pci::route(&found.chain, |upper, lower| {
            let link = found.chain[upper.unwrap_or(lower)];
            *links
                .entry(link)
                .or_insert_with(|| found.link_bandwidth(tree, upper, lower))
        });
        topology.insert(Device {
            bus_id: found.bus_id,
            kind: found.kind,
            names: Vec::new(),
            // The kernel writes -1 for "not known", which does not parse.
            numa_node: tree.value(&found.attribute(found.chain.len() - 1, "numa_node")),
            host_bridge: found.host_bridge,
            route,
            fabric: found.fabric,
        });
    }
    topology
}

pub(super) fn has_device(tree: &impl Tree, id: BusId) -> bool {
    tree.link(&format!("{PCI_DEVICES}/{id}")).is_some()
}

/// A device, and the bridges that its path in sysfs names.
struct Found {
    bus_id: BusId,
    kind: DeviceKind,
    fabric: Option<Fabric>,
    host_bridge: Option<String>,
    /// From the root port down to the device.
    chain: Vec<BusId>,
    /// The folder of each member of `chain`.
    folders: Vec<String>,
}

impl Found {
    /// `None` for a bridge, or a device that is not there.
    fn look_up(tree: &impl Tree, bus_id: BusId) -> Option<Self> {
        let entry = format!("{PCI_DEVICES}/{bus_id}");
        let mut found = Self {
            bus_id,
            kind: DeviceKind::Other,
            fabric: None,
            host_bridge: None,
            chain: Vec::new(),
            folders: Vec::new(),
        };
        let target = tree.link(&entry).unwrap_or_default();
        let mut folder = String::new();
        for part in target.split('/').skip_while(|&part| part != "devices") {
            folder = format!("{folder}{part}/");
            if let Some(root_bus) = part.strip_prefix("pci").filter(|bus| bus.contains(':')) {
                // A device such as Intel's VMD starts a tree of its own.
                found.host_bridge = Some(root_bus.to_owned());
                found.chain.clear();
                found.folders.clear();
            } else if let Ok(id) = part.parse() {
                found.chain.push(id);
                found.folders.push(folder.clone());
            }
        }
        let is_linked = found.chain.last() == Some(&bus_id);
        if !is_linked {
            // A copy that followed the links has the attributes and has lost the tree.
            (found.host_bridge, found.chain, found.folders) =
                (None, vec![bus_id], vec![entry + "/"]);
        }

        let own = |name| tree.read(&found.attribute(found.chain.len() - 1, name));
        match own("class").and_then(|code| pci::class_of(&code)) {
            Some(class) if pci::is_bridge(class) => return None,
            Some(class) => {
                let (vendor, product) =
                    (|| pci::hex(&own("vendor")?), || pci::hex(&own("device")?));
                let kind = pci::kind_of(class, vendor, product);
                let fabric =
                    (kind == DeviceKind::FabricNic).then(|| pci::fabric_of(vendor(), product));
                (found.kind, found.fabric) = (kind, fabric.flatten());
            }
            None if is_linked => {}
            None => return None,
        }
        Some(found)
    }

    fn attribute(&self, index: usize, name: &str) -> String {
        format!("{}{name}", self.folders[index])
    }

    fn link_bandwidth(&self, tree: &impl Tree, upper: Option<usize>, lower: usize) -> Option<u64> {
        let speed = |end, name| pci::lane_bandwidth(&tree.read(&self.attribute(end, name))?);
        let width = |end| pci::lane_count(&tree.read(&self.attribute(end, "current_link_width"))?);
        // An idle GPU slows its link to save power, so go by what both ends can do.
        let best = || {
            let port = upper.and_then(|end| speed(end, "max_link_speed"));
            pci::narrower(Some(speed(lower, "max_link_speed")?), port)
        };
        let current =
            || speed(lower, "current_link_speed").or_else(|| speed(upper?, "current_link_speed"));
        let per_lane = if self.kind == DeviceKind::Gpu {
            best().or_else(current)
        } else {
            current()
        };
        Some(per_lane? * width(lower).or_else(|| width(upper?))?)
    }
}

fn read_nodes(tree: &impl Tree) -> Vec<NumaNode> {
    let ids = tree.numbered(NODES, "node");
    if ids.is_empty() {
        // A kernel built without NUMA.
        let node = |cpus| NumaNode {
            cpus,
            ..NumaNode::default()
        };
        return tree
            .value(&format!("{CPUS}/online"))
            .map(node)
            .into_iter()
            .collect();
    }
    let read_node = |&id: &u32| {
        let row = tree
            .read(&format!("{NODES}/node{id}/distance"))
            .unwrap_or_default();
        let distances = row
            .split_whitespace()
            .map_while(|number| number.parse().ok());
        NumaNode {
            id,
            cpus: tree
                .value(&format!("{NODES}/node{id}/cpulist"))
                .unwrap_or_default(),
            distances: ids.iter().copied().zip(distances).collect(),
        }
    };
    ids.iter().map(read_node).collect()
}

fn read_caches(tree: &impl Tree) -> Vec<Cache> {
    let mut caches: Vec<Cache> = Vec::new();
    for cpu in tree.numbered(CPUS, "cpu") {
        if !caches.iter().any(|cache| cache.cpus.contains(cpu)) {
            caches.extend(last_level_cache(tree, cpu));
        }
    }
    caches
}

fn last_level_cache(tree: &impl Tree, cpu: u32) -> Option<Cache> {
    let folder = format!("{CPUS}/cpu{cpu}/cache");
    let folder = format!("{folder}/index{}", tree.numbered(&folder, "index").last()?);
    let size: Option<String> = tree.value(&format!("{folder}/size"));
    Some(Cache {
        level: tree.value(&format!("{folder}/level"))?,
        bytes: size.and_then(|size| {
            size.strip_suffix('K')?
                .parse::<u64>()
                .ok()?
                .checked_mul(1024)
        }),
        cpus: tree.value::<CpuSet>(&format!("{folder}/shared_cpu_list"))?,
    })
}

fn read_names(tree: &impl Tree, topology: &mut Topology) {
    for (class, is_fabric) in NAME_CLASSES {
        for name in tree.list(&format!("class/{class}")) {
            let target = tree
                .link(&format!("class/{class}/{name}"))
                .unwrap_or_default();
            let owner = target
                .rsplit('/')
                .skip(1)
                .find_map(|part| part.parse::<BusId>().ok());
            if let Some(device) = owner.and_then(|id| topology.devices.get_mut(&id)) {
                device.names.push(printable(&name));
                if is_fabric {
                    device.kind = DeviceKind::FabricNic;
                } else if class == "net" && device.kind == DeviceKind::Other {
                    device.kind = DeviceKind::Nic;
                }
            } else if class != "ve"
                && owner.is_none()
                && target.contains("devices/")
                && !target.contains("/virtual/")
            {
                // Hardware on another bus, as on Hyper-V, IBM Z and many Arm boards.
                let kind = if is_fabric {
                    DeviceKind::FabricNic
                } else {
                    DeviceKind::Nic
                };
                topology.insert_loose(kind, vec![name], None);
            }
        }
    }
}
