//! NCCL's XML, as cloud vendors publish it and as `NCCL_TOPO_DUMP_FILE` writes it.
//!
//! It has one `<pci>` for each switch or device, and shows neither ports nor host bridges.

use std::collections::BTreeMap;

use super::Fault;
use super::kfd::DEFAULT_XGMI_BANDWIDTH;
use super::xml::Element;
use crate::{
    BusId, CpuSet, Device, DeviceKind, GpuLinkKind, Hop, NumaNode, SyntaxError, Topology, pci,
};

/// The classes that a link's `tclass` gives to an NVSwitch and to a CPU.
const SWITCH_CLASS: u32 = 0x06_8000;
const CPU_CLASS: u32 = 0x06_8001;

pub(super) fn parse(root: Element) -> Result<Topology, Fault> {
    let mut topology = Topology::default();
    if root.children().next().is_none() {
        return Err(root.fault("<system> holds no <cpu>"));
    }
    for cpu in root.children() {
        if cpu.tag() != "cpu" {
            return Err(cpu.fault(format!(
                "<system> holds <cpu> elements, not <{}>",
                cpu.tag()
            )));
        }
        let numa_node = u32::try_from(cpu.required("numaid", str::parse::<i32>)?).ok();
        let cpus = cpu
            .optional("affinity", CpuSet::from_mask)?
            .unwrap_or_default();
        if let Some(id) = numa_node {
            let node = NumaNode {
                id,
                cpus,
                distances: BTreeMap::new(),
            };
            topology
                .add_listed_node(node)
                .map_err(|problem| cpu.fault(problem))?;
        }
        read_children(&mut topology, cpu, numa_node, &mut Vec::new())?;
    }
    Ok(topology)
}

fn read_children(
    topology: &mut Topology,
    parent: Element,
    numa_node: Option<u32>,
    route: &mut Vec<Hop>,
) -> Result<(), Fault> {
    for element in parent.children() {
        match element.tag() {
            "pci" => {}
            "nic" => {
                for net in element.children_called("net") {
                    let names = Vec::from_iter(net.get("name").map(str::to_owned));
                    (topology.add_listed_loose(is_rdma(net), names, numa_node))
                        .map_err(|problem| net.fault(problem))?;
                }
                continue;
            }
            // A second way between two switches.
            "pcilink" => continue,
            other => {
                return Err(element.fault(format!(
                    "expected <pci> inside <{}>, not <{other}>",
                    parent.tag()
                )));
            }
        }
        let class = element.optional("class", |code| {
            pci::class_of(code).ok_or_else(|| SyntaxError::new(code, "a PCI class like 0x030200"))
        })?;
        let bus_id = element.bus_id("busid")?;
        route.push(Hop {
            port: None,
            to: bus_id,
            bandwidth: link_bandwidth(element)?,
        });
        if class == Some(pci::BRIDGE_CLASS) || element.children_called("pci").next().is_some() {
            read_children(topology, element, numa_node, route)?;
        } else {
            let nets = element
                .children_called("nic")
                .flat_map(|nic| nic.children_called("net"));
            let device = Device {
                bus_id,
                kind: kind_of(element, class),
                names: nets
                    .filter_map(|net| net.get("name"))
                    .map(str::to_owned)
                    .collect(),
                numa_node,
                // Nothing says that two trees share a host bridge, so each gets its own.
                host_bridge: Some(format!("above {}", route[0].to.first_function())),
                route: route.clone(),
                fabric: pci::fabric_of(id(element, "vendor"), || id(element, "device")),
            };
            topology
                .add_listed(device)
                .map_err(|problem| element.fault(problem))?;
            for gpu in element.children_called("gpu") {
                read_gpu_links(topology, bus_id, gpu)?;
            }
        }
        route.pop();
    }
    Ok(())
}

fn id(element: Element, name: &str) -> Option<u16> {
    pci::hex(element.get(name)?)
}

/// NCCL numbers an RDMA device's ports from 1, and gives a socket's interface 0.
fn is_rdma(net: Element) -> bool {
    net.get("port").is_some_and(|port| port != "0")
}

fn kind_of(element: Element, class: Option<u16>) -> DeviceKind {
    let has = |tag| element.children_called(tag).next().is_some();
    let mut nets = (element.children_called("nic")).flat_map(|nic| nic.children_called("net"));
    let (vendor, product) = (|| id(element, "vendor"), || id(element, "device"));
    match class.map_or(DeviceKind::Other, |class| {
        pci::kind_of(class, vendor, product)
    }) {
        _ if has("gpu") => DeviceKind::Gpu,
        _ if nets.any(is_rdma) => DeviceKind::FabricNic,
        // These files often name no vendors.
        _ if class == Some(0x0300) && !pci::is_console(vendor(), product) => DeviceKind::Gpu,
        DeviceKind::Other if has("nic") => DeviceKind::Nic,
        kind => kind,
    }
}

fn link_bandwidth(element: Element) -> Result<Option<u64>, Fault> {
    // Dumps repeat what the kernel says of a link it cannot read: "Unknown", and a width of 0.
    let per_lane = element.optional("link_speed", |speed| match pci::lane_bandwidth(speed) {
        None if !speed.to_ascii_lowercase().starts_with("unknown") => {
            Err(SyntaxError::new(speed, "a speed like 16 GT/s"))
        }
        rate => Ok(rate),
    })?;
    let lanes = element.optional("link_width", |width| match pci::lane_count(width) {
        None if width.parse::<u8>().is_err() => {
            Err(SyntaxError::new(width, "a number of lanes like 16"))
        }
        lanes => Ok(lanes),
    })?;
    Ok(per_lane
        .flatten()
        .zip(lanes.flatten())
        .map(|(per_lane, lanes)| per_lane * lanes))
}

fn read_gpu_links(topology: &mut Topology, bus_id: BusId, gpu: Element) -> Result<(), Fault> {
    // By compute capability.
    let per_nvlink: u64 = match gpu.get("sm").and_then(|sm| sm.parse::<u32>().ok()) {
        None | Some(..70) => 20_000_000_000,
        Some(86) => 14_062_500_000,
        Some(70..100) => 25_000_000_000,
        Some(100..) => 50_000_000_000,
    };
    for (tag, kind, each) in [
        ("nvlink", GpuLinkKind::NvLink, per_nvlink),
        ("xgmi", GpuLinkKind::Xgmi, DEFAULT_XGMI_BANDWIDTH),
    ] {
        let mut counts: BTreeMap<Option<BusId>, u64> = BTreeMap::new();
        for link in gpu.children_called(tag) {
            let peer = match link.get("tclass").and_then(pci::hex) {
                Some(SWITCH_CLASS) => None,
                Some(CPU_CLASS) => continue,
                _ => Some(link.bus_id("target")?),
            };
            *counts.entry(peer).or_default() +=
                u64::from(link.optional("count", str::parse::<u8>)?.unwrap_or(1));
        }
        for (peer, count) in counts {
            topology.add_gpu_link(kind, bus_id, peer, count.saturating_mul(each));
        }
    }
    Ok(())
}
