//! What is known about a machine.
//!
//! Each device carries its whole route from its host bridge. Routes that start alike form the PCIe
//! tree, so a few devices can be described, or corrected, without the rest of the machine.
//!
//! The serialized names are version 1 of the saved form. A new field needs `#[serde(default)]`, and
//! none may be renamed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{BusId, CpuSet};

/// A machine, or the part of it that was asked for. The default knows nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Topology {
    pub(crate) numa_nodes: BTreeMap<u32, NumaNode>,
    pub(crate) caches: Vec<Cache>,
    pub(crate) devices: BTreeMap<BusId, Device>,
    /// By their two ends, the lower id first.
    pub(crate) gpu_links: BTreeMap<(BusId, Option<BusId>), GpuLink>,
    /// What went wrong while reading, short of an error.
    pub(crate) notes: Vec<String>,
}

/// Memory and the CPUs nearest to it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NumaNode {
    /// The kernel's number for the node.
    pub id: u32,
    /// Its CPUs; none for a node that is only memory.
    pub cpus: CpuSet,
    /// The firmware's distance to each node by id, where 10 means local. May be empty.
    pub distances: BTreeMap<u32, u32>,
}

/// A last-level cache.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Cache {
    /// 3 for an L3 cache.
    pub level: u8,
    /// Its size, if known.
    pub bytes: Option<u64>,
    /// The CPUs that share it.
    pub cpus: CpuSet,
}

/// What a PCI device is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DeviceKind {
    /// A GPU or another accelerator with memory of its own. A server's console adapter is not one.
    Gpu,
    /// A NIC that moves data without the kernel: InfiniBand, RoCE, EFA, Omni-Path or Slingshot.
    FabricNic,
    /// Any other network adapter.
    Nic,
    /// Anything else.
    Other,
}

impl DeviceKind {
    /// Whether this is a network adapter of either kind.
    pub fn is_nic(self) -> bool {
        matches!(self, Self::FabricNic | Self::Nic)
    }
}

/// The kind of network behind a fabric NIC, which decides what can drive it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Fabric {
    /// InfiniBand, RoCE or Omni-Path, which have verbs with reliable connections.
    Verbs,
    /// Amazon's Elastic Fabric Adapter.
    Efa,
    /// HPE's Slingshot.
    Slingshot,
}

/// One PCI function, or a NIC that is on no PCI bus.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Device {
    /// Its address, or a [stand-in](BusId::is_stand_in).
    #[serde(rename = "pci_bus_id")]
    pub bus_id: BusId,
    /// What it is for.
    pub kind: DeviceKind,
    /// What the system calls it, such as `mlx5_0` and `ib0`. Free of control characters.
    pub names: Vec<String>,
    /// Its NUMA node, if known.
    pub numa_node: Option<u32>,
    /// A label for its host bridge, equal for devices under the same one, if known.
    pub host_bridge: Option<String>,
    /// The links from the host bridge down. The last leads to the device, the others to switches.
    pub route: Vec<Hop>,
    /// The fabric that its vendor and product ids tell of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) fabric: Option<Fabric>,
}

impl Device {
    /// The network behind it, if it is a fabric NIC.
    pub fn fabric(&self) -> Option<Fabric> {
        let is_named = |start| self.names.iter().any(|name| name.starts_with(start));
        (self.kind == DeviceKind::FabricNic).then(|| match self.fabric {
            Some(fabric) => fabric,
            None if is_named("cxi") || is_named("hsn") => Fabric::Slingshot,
            None if is_named("efa") => Fabric::Efa,
            None => Fabric::Verbs,
        })
    }
}

/// One PCIe link on the way to a device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Hop {
    /// The root port or switch port at the upper end, if the source shows one.
    pub port: Option<BusId>,
    /// The switch or device at the lower end.
    pub to: BusId,
    /// Bytes per second in each direction, if known.
    #[serde(rename = "bytes_per_second")]
    pub bandwidth: Option<u64>,
}

impl Hop {
    /// Whether two hops that leave the same switch or host bridge are the same wire.
    pub fn is_same_link(&self, other: &Self) -> bool {
        self.port == other.port
            && (self.port.is_some() || self.to.first_function() == other.to.first_function())
    }
}

/// The make of a link between GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum GpuLinkKind {
    /// NVIDIA's NVLink.
    NvLink,
    /// AMD's XGMI, or Infinity Fabric.
    Xgmi,
    /// A link that a driver reports without naming it.
    Other,
}

/// All the direct links from a GPU to one other GPU, or to the machine's GPU switches.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GpuLink {
    /// Its make.
    pub kind: GpuLinkKind,
    /// One GPU.
    pub gpu: BusId,
    /// The other, or `None` for the switches, which join every GPU that reaches them.
    pub peer: Option<BusId>,
    /// Bytes per second in each direction, over all the links together.
    #[serde(rename = "bytes_per_second")]
    pub bandwidth: u64,
}

impl Topology {
    /// The NUMA nodes, by id.
    pub fn numa_nodes(&self) -> impl Iterator<Item = &NumaNode> {
        self.numa_nodes.values()
    }

    /// The last-level caches. [`Topology::for_devices`] does not read them.
    pub fn caches(&self) -> &[Cache] {
        &self.caches
    }

    /// The devices, by bus id. Bridges appear only in their routes.
    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        self.devices.values()
    }

    /// The device at an address.
    pub fn device(&self, bus_id: BusId) -> Option<&Device> {
        self.devices.get(&bus_id)
    }

    /// The GPUs, by bus id.
    pub fn gpus(&self) -> Vec<BusId> {
        self.ids_of(DeviceKind::Gpu)
    }

    /// The NICs that a job would use: the fabric NICs or, if there is none, all of them.
    pub fn preferred_nics(&self) -> Vec<BusId> {
        let fabric = self.ids_of(DeviceKind::FabricNic);
        if fabric.is_empty() {
            self.ids_of(DeviceKind::Nic)
        } else {
            fabric
        }
    }

    fn ids_of(&self, kind: DeviceKind) -> Vec<BusId> {
        let of_kind = self.devices().filter(|device| device.kind == kind);
        of_kind.map(|device| device.bus_id).collect()
    }

    /// The links between GPUs, each pair once.
    pub fn gpu_links(&self) -> impl Iterator<Item = &GpuLink> {
        self.gpu_links.values()
    }

    /// Records a link that a GPU's driver reports, replacing what was known about that pair.
    ///
    /// `peer` is `None` for links to NVSwitches. `bandwidth` is bytes per second in each direction,
    /// summed over the pair's links. A link of no bandwidth, or to the GPU itself, is ignored.
    pub fn add_gpu_link(
        &mut self,
        kind: GpuLinkKind,
        gpu: BusId,
        peer: Option<BusId>,
        bandwidth: u64,
    ) {
        if bandwidth > 0 && peer != Some(gpu) {
            let (gpu, peer) = peer.map_or((gpu, None), |peer| (gpu.min(peer), Some(gpu.max(peer))));
            self.gpu_links.insert(
                (gpu, peer),
                GpuLink {
                    kind,
                    gpu,
                    peer,
                    bandwidth,
                },
            );
        }
    }

    /// What is missing or doubtful in this topology, one sentence each, with the fix if there is one.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = self.notes.clone();
        let mut used = self.gpus();
        let has_gpus = !used.is_empty();
        used.extend(
            self.preferred_nics()
                .into_iter()
                .filter(|id| !id.is_stand_in()),
        );
        let count =
            |test: fn(&Device) -> bool| used.iter().filter(|id| test(&self.devices[id])).count();
        let total = used.len();

        let homeless = count(|device| device.numa_node.is_none());
        if homeless > 0 && self.numa_nodes.len() > 1 {
            warnings.push(format!(
                "{homeless} of {total} GPUs and NICs have no NUMA node, so their distance from the CPUs is \
                 unknown; set topology.file to a file that places them"
            ));
        }
        let flat = count(|device| matches!(device.route[..], [Hop { port: None, .. }]));
        if has_gpus && total > 1 && flat == total {
            warnings.push(
                "the PCIe tree is flat, as in a virtual machine that hides its switches; set topology.file \
                 to the vendor's NCCL topology file"
                    .to_owned(),
            );
        }
        let unrated = count(|device| device.route.iter().any(|hop| hop.bandwidth.is_none()));
        if unrated > 0 {
            warnings.push(format!(
                "{unrated} of {total} GPUs and NICs are behind a link of unknown speed, taken as PCIe 3.0 x16"
            ));
        }
        warnings
    }

    /// Adds a NIC that is on no PCI bus, such as a bond or a hypervisor's own.
    pub(crate) fn insert_loose(
        &mut self,
        kind: DeviceKind,
        names: Vec<String>,
        numa_node: Option<u32>,
    ) {
        let earlier = self.devices.keys().rev().take_while(|id| id.is_stand_in());
        let bus_id = BusId::stand_in(earlier.count() as u16);
        self.insert(Device {
            bus_id,
            kind,
            names,
            numa_node,
            host_bridge: None,
            route: vec![Hop {
                port: None,
                to: bus_id,
                bandwidth: None,
            }],
            fabric: None,
        });
    }

    /// Every source adds its devices here, so that no file can put terminal escapes in a report.
    pub(crate) fn insert(&mut self, mut device: Device) {
        for text in device.names.iter_mut().chain(&mut device.host_bridge) {
            *text = printable(text);
        }
        self.devices.insert(device.bus_id, device);
    }
}

/// `text` without the characters that a terminal acts on or XML cannot hold.
pub(crate) fn printable(text: &str) -> String {
    text.replace(
        |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'),
        "\u{fffd}",
    )
}
