//! What the text and the picture have in common: labels, the PCIe tree as rows, and the matrix.

use std::collections::BTreeMap;

use polyrail_topology::{BusId, Device, DeviceKind, Hop, NumaNode, PathClass, Topology};

/// Each class with its meaning, nearest first.
pub const LEGEND: [(PathClass, &str); 7] = [
    (PathClass::Nvl, "NVLink or XGMI"),
    (PathClass::Pix, "at most one PCIe switch"),
    (PathClass::Pxb, "several PCIe switches"),
    (PathClass::Phb, "one host bridge"),
    (PathClass::Node, "within a NUMA node"),
    (PathClass::Sys, "between NUMA nodes"),
    (PathClass::Unknown, "not known"),
];

/// One NUMA node, or the devices that have none.
pub struct Section {
    pub title: String,
    pub trees: Vec<Tree>,
}

/// A host bridge and what is below it.
pub struct Tree {
    pub title: String,
    pub rows: Vec<Row>,
}

pub struct Row {
    /// The number of switches above it.
    pub depth: usize,
    /// `None` for a switch.
    pub kind: Option<DeviceKind>,
    pub text: String,
    /// The link that leads to it.
    pub link: String,
}

/// A topology with short labels for its GPUs and NICs.
pub struct Outline<'a> {
    pub topology: &'a Topology,
    /// The GPUs, then the preferred NICs, then the other NICs.
    pub devices: Vec<&'a Device>,
    /// The NICs of each GPU.
    pub shares: BTreeMap<BusId, Vec<BusId>>,
    labels: BTreeMap<BusId, String>,
    preferred: Vec<BusId>,
}

impl<'a> Outline<'a> {
    pub fn of(topology: &'a Topology) -> Self {
        let (gpus, preferred) = (topology.gpus(), topology.preferred_nics());
        let mut nics: Vec<&Device> = topology
            .devices()
            .filter(|device| device.kind.is_nic())
            .collect();
        nics.sort_by_key(|nic| preferred.binary_search(&nic.bus_id).is_err());
        let gpu_labels = gpus
            .iter()
            .enumerate()
            .map(|(n, &id)| (id, format!("GPU{n}")));
        let nic_labels = nics
            .iter()
            .enumerate()
            .map(|(n, nic)| (nic.bus_id, format!("NIC{n}")));
        let labels = gpu_labels.chain(nic_labels).collect();
        let devices = gpus
            .iter()
            .filter_map(|&id| topology.device(id))
            .chain(nics)
            .collect();
        Self {
            topology,
            devices,
            shares: topology.nics_for_gpus(&preferred),
            labels,
            preferred,
        }
    }

    /// Such as `GPU3`.
    pub fn label(&self, id: BusId) -> &str {
        self.labels.get(&id).map_or("", String::as_str)
    }

    /// Such as `2 NUMA nodes, 8 GPUs, 1 NIC`.
    pub fn summary(&self) -> String {
        let gpus = self.shares.len();
        let nodes = self.topology.numa_nodes().count();
        [
            count(nodes, "NUMA node"),
            count(gpus, "GPU"),
            count(self.devices.len() - gpus, "NIC"),
        ]
        .join(", ")
    }

    /// The rows and columns of the matrix.
    pub fn matrix_devices(&self, all: bool) -> &[&'a Device] {
        match self.shares.len() {
            gpus if gpus > 0 && !all => &self.devices[..gpus + self.preferred.len()],
            _ => &self.devices,
        }
    }

    pub fn class(&self, a: BusId, b: BusId) -> PathClass {
        self.topology.path(&a.into(), &b.into()).class
    }

    pub fn sections(&self) -> Vec<Section> {
        let mut by_node: BTreeMap<Option<u32>, Vec<&Device>> = self
            .topology
            .numa_nodes()
            .map(|node| (Some(node.id), Vec::new()))
            .collect();
        for device in &self.devices {
            by_node.entry(device.numa_node).or_default().push(device);
        }
        let homeless = by_node.remove_entry(&None);
        let section = |(id, devices): (Option<u32>, Vec<&Device>)| Section {
            title: match (
                id,
                self.topology.numa_nodes().find(|node| Some(node.id) == id),
            ) {
                (_, Some(node)) => self.describe_node(node),
                (Some(id), None) => format!("NUMA node {id}"),
                (None, None) => "NUMA node unknown".to_owned(),
            },
            trees: self.trees(devices),
        };
        by_node.into_iter().chain(homeless).map(section).collect()
    }

    fn describe_node(&self, node: &NumaNode) -> String {
        let mut parts = vec![match node.cpus.is_empty() {
            true => "no CPUs".to_owned(),
            false => format!("CPUs {}", node.cpus),
        }];
        let caches = self.topology.caches().iter();
        let caches: Vec<_> = caches
            .filter(|cache| cache.cpus.iter().any(|cpu| node.cpus.contains(cpu)))
            .collect();
        if let Some(cache) = caches.first() {
            let size = cache
                .bytes
                .map(|bytes| format!(" of {} MiB", (bytes >> 10) as f64 / 1024.0));
            parts.push(
                count(caches.len(), &format!("L{} cache", cache.level)) + &size.unwrap_or_default(),
            );
        }
        if node.distances.len() > 1 {
            let distances: Vec<String> = node.distances.values().map(u32::to_string).collect();
            parts.push(format!("distances {}", distances.join(" ")));
        }
        format!("NUMA node {}: {}", node.id, parts.join("; "))
    }

    fn trees(&self, mut devices: Vec<&Device>) -> Vec<Tree> {
        let ends = |hop: &Hop| (hop.port, hop.to);
        devices.sort_by_cached_key(|device| {
            (
                device.host_bridge.clone(),
                device.route.iter().map(ends).collect::<Vec<_>>(),
            )
        });
        let tree = |devices: &[&Device]| {
            let mut rows = Vec::new();
            let mut previous: &[Hop] = &[];
            for device in devices {
                let drawn = previous
                    .iter()
                    .zip(&device.route)
                    .take_while(|(a, b)| ends(a) == ends(b))
                    .count();
                for (depth, hop) in device.route.iter().enumerate().skip(drawn) {
                    let link = match (hop.bandwidth, previous.get(depth)) {
                        (_, Some(above)) if depth == drawn && above.is_same_link(hop) => {
                            "same link".to_owned()
                        }
                        (Some(bandwidth), _) => rate(bandwidth),
                        (None, _) => "? GB/s".to_owned(),
                    };
                    let (kind, text) = if depth + 1 == device.route.len() {
                        let text = format!(
                            "{} {} {}",
                            self.label(device.bus_id),
                            match device.bus_id.is_stand_in() {
                                true => "no PCI address".to_owned(),
                                false => device.bus_id.to_string(),
                            },
                            device.names.join(" ")
                        );
                        (Some(device.kind), text.trim_end().to_owned())
                    } else {
                        (None, format!("switch {}", hop.to))
                    };
                    rows.push(Row {
                        depth,
                        kind,
                        text,
                        link,
                    });
                }
                previous = &device.route;
            }
            let title = format!(
                "host bridge {}",
                devices[0].host_bridge.as_deref().unwrap_or("unknown")
            );
            Tree { title, rows }
        };
        devices
            .chunk_by(|a, b| a.host_bridge == b.host_bridge)
            .map(tree)
            .collect()
    }
}

pub fn rate(bytes_per_second: u64) -> String {
    let gigabytes = bytes_per_second as f64 / 1e9;
    format!("{gigabytes:.*} GB/s", if gigabytes < 1.0 { 2 } else { 1 })
}

/// A class in at most four letters, for a cell of the matrix.
pub fn cell(class: PathClass) -> &'static str {
    if class == PathClass::Unknown {
        "?"
    } else {
        class.name()
    }
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
