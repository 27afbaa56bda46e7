//! hwloc's XML, versions 2 and 3, as `lstopo machine.xml` writes it.

use std::collections::{BTreeMap, HashMap};

use super::Fault;
use super::xml::Element;
use crate::{
    BusId, Cache, CpuSet, Device, DeviceKind, GpuLinkKind, NumaNode, SyntaxError, Topology, pci,
};

/// The object's place in the tree.
#[derive(Default)]
struct Position {
    numa_node: Option<u32>,
    host_bridge: Option<String>,
    chain: Vec<BusId>,
    /// The link speed that each member of `chain` reports.
    speeds: Vec<Option<u64>>,
}

/// An object that a matrix of GPU links can name.
#[derive(Clone, Copy)]
enum LinkEnd {
    Device(BusId),
    Switch,
}

#[derive(Default)]
struct Reader {
    topology: Topology,
    is_version_3: bool,
    /// By `gp_index`.
    link_ends: HashMap<u64, LinkEnd>,
}

pub(super) fn parse(root: Element) -> Result<Topology, Fault> {
    if !root
        .get("version")
        .is_some_and(|version| version.starts_with(['2', '3']))
    {
        return Err(root.fault(
            "only hwloc XML of version 2 or 3 is read; convert it with `lstopo -i OLD.xml NEW.xml`",
        ));
    }
    let machine = root
        .children_called("object")
        .next()
        .ok_or_else(|| root.fault("<topology> holds no <object>"))?;
    let mut reader = Reader {
        is_version_3: root.get("version").is_some_and(|it| it.starts_with('3')),
        ..Reader::default()
    };
    reader.read_cpu_side(machine, false)?;
    reader.read_io_side(machine, &mut Position::default())?;
    for matrix in root
        .children()
        .filter(|child| child.tag().starts_with("distances2"))
    {
        match (matrix.get("name"), matrix.get("type")) {
            (Some("NVLinkBandwidth"), _) => reader.read_gpu_links(matrix, GpuLinkKind::NvLink)?,
            (Some("XGMIBandwidth"), _) => reader.read_gpu_links(matrix, GpuLinkKind::Xgmi)?,
            (Some("NUMALatency") | None, Some("NUMANode")) => reader.read_numa_distances(matrix)?,
            _ => {}
        }
    }
    Ok(reader.topology)
}

impl Reader {
    fn read_cpu_side(&mut self, object: Element, mut below_cache: bool) -> Result<(), Fault> {
        let cpus = || {
            object
                .optional("cpuset", CpuSet::from_mask)
                .map(Option::unwrap_or_default)
        };
        match object.get("type") {
            Some("NUMANode") => {
                let node = NumaNode {
                    id: object.required("os_index", str::parse)?,
                    cpus: cpus()?,
                    distances: BTreeMap::new(),
                };
                self.topology
                    .add_listed_node(node)
                    .map_err(|problem| object.fault(problem))?;
            }
            Some("L2Cache" | "L3Cache" | "L4Cache" | "L5Cache") if !below_cache => {
                below_cache = true;
                self.topology.caches.push(Cache {
                    level: object.required("depth", str::parse)?,
                    bytes: object
                        .optional("cache_size", str::parse)?
                        .filter(|&bytes| bytes > 0),
                    cpus: cpus()?,
                });
            }
            _ => {}
        }
        object
            .children_called("object")
            .try_for_each(|child| self.read_cpu_side(child, below_cache))
    }

    /// The node that an object's CPUs belong to. Several count as one if they are kinds of memory
    /// beside the same CPUs.
    fn only_node(&self, nodes: &CpuSet) -> Option<u32> {
        let mut nodes = nodes
            .iter()
            .filter_map(|id| self.topology.numa_nodes.get(&id));
        let first = nodes.next()?;
        nodes
            .all(|node| !first.cpus.is_empty() && node.cpus == first.cpus)
            .then_some(first.id)
    }

    fn read_io_side(&mut self, object: Element, at: &mut Position) -> Result<(), Fault> {
        let (numa_node, host_bridge, depth) =
            (at.numa_node, at.host_bridge.clone(), at.chain.len());
        let kind = object.required("type", |kind| Ok::<_, SyntaxError>(kind.to_owned()))?;
        if let Some(nodes) = object.optional("nodeset", CpuSet::from_mask)? {
            at.numa_node = self.only_node(&nodes);
        }
        if kind == "Bridge" && object.get("pci_busid").is_none() {
            // Written like 0000:[3a-41]: a domain and the buses below the host bridge.
            let first_bus = object
                .get("bridge_pci")
                .and_then(|buses| buses.split('-').next());
            at.host_bridge = first_bus.map(|bus| bus.replace('[', ""));
        } else if kind == "Bridge" || kind == "PCIDev" {
            let gigabytes: Option<f64> = object.optional("pci_link_speed", str::parse)?;
            at.chain.push(object.bus_id("pci_busid")?);
            at.speeds.push(
                gigabytes
                    .filter(|rate| rate.is_finite())
                    .map(|rate| (rate * 1e9) as u64)
                    .filter(|&rate| rate > 0),
            );
        }
        if kind == "PCIDev" {
            self.read_device(object, at)?;
        }
        for child in object.children_called("object") {
            if kind != "PCIDev" && self.is_network(child) {
                let names = Vec::from_iter(child.get("name").map(str::to_owned));
                (self
                    .topology
                    .add_listed_loose(is_rdma(&child), names, at.numa_node))
                .map_err(|problem| child.fault(problem))?;
            }
            self.read_io_side(child, at)?;
        }
        (at.numa_node, at.host_bridge) = (numa_node, host_bridge);
        at.chain.truncate(depth);
        at.speeds.truncate(depth);
        Ok(())
    }

    /// Whether an object is a network interface or an RDMA device.
    fn is_network(&self, object: Element) -> bool {
        let types = object
            .get("osdev_type")
            .and_then(|it| it.parse::<u64>().ok());
        // Version 2 numbers the types, and version 3 gives each a bit.
        types.is_some_and(|types| match self.is_version_3 {
            true => types & (16 | 32) != 0,
            false => matches!(types, 2 | 3),
        })
    }

    fn read_device(&mut self, object: Element, at: &Position) -> Result<(), Fault> {
        let bus_id = object.bus_id("pci_busid")?;
        let (class, vendor, product) = object.required("pci_type", parse_pci_type)?;
        let os_devices = || {
            object
                .children_called("object")
                .filter(|child| child.get("type") == Some("OSDev"))
        };
        let end = if object.get("subtype") == Some("NVSwitch") {
            LinkEnd::Switch
        } else {
            LinkEnd::Device(bus_id)
        };
        for named in os_devices().chain([object]) {
            self.link_ends.extend(
                named
                    .optional("gp_index", str::parse::<u64>)?
                    .map(|index| (index, end)),
            );
        }
        if pci::is_bridge(class) {
            return Ok(());
        }

        let mut named: Vec<Element> = os_devices().collect();
        named.sort_by_key(|os_device| {
            (
                !is_rdma(os_device),
                os_device.get("subtype") == Some("OpenCL"),
            )
        });
        let has_rdma = named.iter().any(is_rdma);
        let device = Device {
            bus_id,
            kind: match pci::kind_of(class, || Some(vendor), || Some(product)) {
                _ if has_rdma => DeviceKind::FabricNic,
                // As behind a USB controller.
                DeviceKind::Other if named.iter().any(|it| self.is_network(*it)) => DeviceKind::Nic,
                kind => kind,
            },
            fabric: pci::fabric_of(Some(vendor), || Some(product)),
            names: named
                .iter()
                .filter_map(|os_device| os_device.get("name"))
                .map(str::to_owned)
                .collect(),
            numa_node: at.numa_node,
            host_bridge: at.host_bridge.clone(),
            route: pci::route(&at.chain, |upper, lower| {
                pci::narrower(upper.and_then(|end| at.speeds[end]), at.speeds[lower])
            }),
        };
        self.topology
            .add_listed(device)
            .map_err(|problem| object.fault(problem))
    }

    fn read_numa_distances(&mut self, matrix: Element) -> Result<(), Fault> {
        for (from, row) in read_matrix(matrix)? {
            if let Some(node) = u32::try_from(from)
                .ok()
                .and_then(|id| self.topology.numa_nodes.get_mut(&id))
            {
                let narrow = |(to, distance): (u64, u64)| {
                    Some((to.try_into().ok()?, distance.try_into().ok()?))
                };
                node.distances = row.into_iter().filter_map(narrow).collect();
            }
        }
        Ok(())
    }

    fn read_gpu_links(&mut self, matrix: Element, kind: GpuLinkKind) -> Result<(), Fault> {
        for (from, row) in read_matrix(matrix)? {
            let Some(&LinkEnd::Device(gpu)) = self.link_ends.get(&from) else {
                continue;
            };
            let mut to_switches = 0u64;
            for (to, megabytes) in row {
                let bandwidth = megabytes.saturating_mul(1_000_000);
                match self.link_ends.get(&to) {
                    Some(&LinkEnd::Device(peer)) => {
                        self.topology.add_gpu_link(kind, gpu, Some(peer), bandwidth)
                    }
                    Some(LinkEnd::Switch) => to_switches = to_switches.saturating_add(bandwidth),
                    None => {}
                }
            }
            self.topology.add_gpu_link(kind, gpu, None, to_switches);
        }
        Ok(())
    }
}

/// In every version, only RDMA devices have a GUID.
fn is_rdma(os_device: &Element) -> bool {
    let mut infos = os_device.children_called("info");
    infos.any(|info| info.get("name") == Some("NodeGUID"))
}

/// Class, vendor and product from text like `0302 [10de:20b0] [10de:134f] a1`.
fn parse_pci_type(text: &str) -> Result<(u16, u16, u16), SyntaxError> {
    let mut fields = text
        .split([' ', '[', ':', ']'])
        .filter(|field| !field.is_empty())
        .map(pci::hex);
    let mut next = || {
        fields
            .next()
            .flatten()
            .ok_or_else(|| SyntaxError::new(text, "a class and ids like 0302 [10de:20b0]"))
    };
    Ok((next()?, next()?, next()?))
}

/// One object's index, and its value for each object's index.
type Row = (u64, Vec<(u64, u64)>);

fn read_matrix(matrix: Element) -> Result<Vec<Row>, Fault> {
    let numbers = |tag| {
        let mut numbers = Vec::new();
        for part in matrix.children_called(tag) {
            for word in part.text().split_whitespace() {
                // Where types are mixed, an index is written like OSDev:802.
                let digits = word.rsplit(':').next().unwrap_or(word);
                numbers.push(
                    digits
                        .parse::<u64>()
                        .map_err(|_| part.fault(SyntaxError::new(word, "a whole number")))?,
                );
            }
        }
        Ok(numbers)
    };
    let (indexes, values) = (numbers("indexes")?, numbers("u64values")?);
    if indexes.len().checked_pow(2) != Some(values.len()) {
        return Err(matrix.fault(format!(
            "a matrix of {} objects cannot have {} values",
            indexes.len(),
            values.len()
        )));
    }
    let rows = indexes.iter().zip(values.chunks(indexes.len().max(1)));
    Ok(rows
        .map(|(&from, row)| {
            (
                from,
                indexes.iter().copied().zip(row.iter().copied()).collect(),
            )
        })
        .collect())
}
