//! Where topologies come from, and telling the kinds of file apart.

#[cfg(feature = "archive")]
mod archive;
mod hwloc;
mod kfd;
mod nccl;
mod saved;
mod sysfs;
mod tree;
mod xml;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::model::printable;
use crate::{BusId, Device, DeviceKind, Error, Topology};
use tree::Folder;

const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_DEPTH: usize = 256;
const MAX_DEVICES: usize = 8192;
/// The most that Linux can be built for.
const MAX_NUMA_NODES: usize = 1024;

const KINDS: &str = "hwloc XML, NCCL XML, a sysfs snapshot (folder or .tar.bz2) or a file from `polyrail topo --save`";

/// What is wrong with a file, before its name is attached.
struct Fault {
    line: Option<usize>,
    problem: String,
}

impl Fault {
    fn at(line: usize, problem: impl ToString) -> Self {
        Self {
            line: Some(line),
            problem: problem.to_string(),
        }
    }

    fn whole(problem: impl ToString) -> Self {
        Self {
            line: None,
            problem: problem.to_string(),
        }
    }

    fn too_large() -> Self {
        Self::whole(format!(
            "holds more than {} MiB, the limit for a topology file",
            MAX_FILE_BYTES >> 20
        ))
    }

    fn too_deep(text: &str, offset: usize) -> Self {
        let problem =
            format!("nested more than {MAX_DEPTH} levels deep, the limit for a topology file");
        Self::at(xml::line_at(text, offset), problem)
    }

    fn in_file(self, file: &Path) -> Error {
        let (file, problem) = (file.to_owned(), printable(&self.problem));
        match self.line {
            Some(line) => Error::Malformed {
                file,
                line,
                problem,
            },
            None => Error::Refused { file, problem },
        }
    }
}

impl Topology {
    /// Reads only the NUMA nodes and the given devices from the sysfs at `sysfs_root`, for job start.
    ///
    /// Names, caches and GPU links are not read. A device that cannot be found is left out with one
    /// of the [`warnings`](Topology::warnings), and its paths are unknown. Only `correction`, which is
    /// applied as by [`Topology::correct_with`], can cause an error.
    pub fn for_devices(
        sysfs_root: impl AsRef<Path>,
        pci_bus_ids: &[&str],
        correction: Option<&Path>,
    ) -> Result<Self, Error> {
        let mut wanted: Vec<BusId> = Vec::new();
        let mut notes = Vec::new();
        for text in pci_bus_ids {
            match text.parse() {
                Ok(id) => wanted.push(id),
                Err(error) => notes.push(format!("{error}, so its distance is unknown")),
            }
        }
        wanted.sort_unstable();
        wanted.dedup();
        let root = sysfs_root.as_ref();
        let mut topology = sysfs::read_devices(&Folder(root), &wanted);
        if let Some(file) = correction {
            topology.correct(file, &wanted, |id| sysfs::has_device(&Folder(root), id))?;
        }
        let missing = wanted
            .iter()
            .filter(|id| !topology.devices.contains_key(id));
        notes.extend(missing.map(|id| {
            format!(
                "{id} is not in {}, so its distance is unknown",
                root.display()
            )
        }));
        topology.notes.append(&mut notes);
        Ok(topology)
    }

    /// Reads the whole machine from the sysfs at `sysfs_root`, which is `/sys` for this one.
    pub fn scan(sysfs_root: impl AsRef<Path>) -> Self {
        let root = sysfs_root.as_ref();
        let mut topology = sysfs::read_all(&Folder(root));
        if topology == Self::default() {
            let note = format!(
                "{} shows no CPUs or devices, so every distance is unknown; mount sysfs there",
                root.display()
            );
            topology.notes.push(note);
        }
        topology
    }

    /// Reads hwloc XML, NCCL XML, the saved form, or a sysfs snapshot, going by content, not by name.
    ///
    /// A snapshot is a folder or, with the `archive` feature, a `.tar.bz2`. Files over 64 MiB, or
    /// nested more than 256 deep, are refused.
    pub fn load(file: impl AsRef<Path>) -> Result<Self, Error> {
        let file = file.as_ref();
        let unreadable = |cause| Error::Unreadable {
            file: file.to_owned(),
            cause,
        };
        let opened = File::open(file).map_err(unreadable)?;
        let metadata = opened.metadata().map_err(unreadable)?;
        let result = if metadata.is_dir() {
            sysfs::read_snapshot(&Folder(file))
        } else if metadata.len() > MAX_FILE_BYTES {
            Err(Fault::too_large())
        } else {
            // A pipe has no length to check beforehand.
            let mut bytes = Vec::new();
            opened
                .take(MAX_FILE_BYTES + 1)
                .read_to_end(&mut bytes)
                .map_err(unreadable)?;
            parse(&bytes)
        };
        result.map_err(|fault| fault.in_file(file))
    }

    /// Adds a device that a file lists. Firmware and merged dumps can give two the same address.
    fn add_listed(&mut self, device: Device) -> Result<(), String> {
        self.check_room()?;
        let Some(earlier) = self.devices.remove(&device.bus_id) else {
            self.insert(device);
            return Ok(());
        };
        let rank = |it: &Device| (it.kind == DeviceKind::Gpu, it.kind.is_nic());
        let (kept, other) = match rank(&device) > rank(&earlier) {
            true => (device, earlier),
            false => (earlier, device),
        };
        let id = kept.bus_id;
        let is_another_nic =
            other.kind.is_nic() && (other.kind, &other.names) != (kept.kind, &kept.names);
        self.insert(kept);
        if is_another_nic {
            self.notes.push(format!(
                "{id} is listed twice, so one NIC there is shown with no PCI address"
            ));
            self.insert_loose(other.kind, other.names, other.numa_node);
        } else if other.kind != DeviceKind::Other {
            self.notes
                .push(format!("{id} is listed twice, and counts as one device"));
        }
        Ok(())
    }

    /// Adds a NIC that a file lists outside the PCI tree.
    fn add_listed_loose(
        &mut self,
        is_fabric: bool,
        names: Vec<String>,
        numa_node: Option<u32>,
    ) -> Result<(), String> {
        self.check_room()?;
        let kind = if is_fabric {
            DeviceKind::FabricNic
        } else {
            DeviceKind::Nic
        };
        self.insert_loose(kind, names, numa_node);
        Ok(())
    }

    fn check_room(&self) -> Result<(), String> {
        match self.devices.len() + self.notes.len() < MAX_DEVICES {
            true => Ok(()),
            false => Err(format!(
                "more than {MAX_DEVICES} devices, the limit for a topology file"
            )),
        }
    }

    /// Adds a NUMA node that a file lists.
    fn add_listed_node(&mut self, node: crate::NumaNode) -> Result<(), String> {
        if self.numa_nodes.len() == MAX_NUMA_NODES {
            return Err(format!(
                "more than {MAX_NUMA_NODES} NUMA nodes, the limit for a topology file"
            ));
        }
        match self.numa_nodes.insert(node.id, node) {
            Some(earlier) => Err(format!(
                "NUMA node {} is listed twice; merge the two",
                earlier.id
            )),
            None => Ok(()),
        }
    }
}

fn parse(bytes: &[u8]) -> Result<Topology, Fault> {
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(Fault::too_large());
    }
    match bytes {
        #[cfg(feature = "archive")]
        [b'B', b'Z', b'h', ..] => return sysfs::read_snapshot(&archive::Archive::unpack(bytes)?),
        #[cfg(not(feature = "archive"))]
        [b'B', b'Z', b'h', ..] => {
            return Err(Fault::whole(
                "is a packed snapshot; convert it with `polyrail topo --from FILE --save NEW`",
            ));
        }
        [0x1f, 0x8b, ..] | [0xfd, b'7', b'z', ..] | [b'P', b'K', ..] => {
            return Err(Fault::whole(
                "is compressed in a way that is not read here; unpack it first",
            ));
        }
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            return Err(Fault::whole("is UTF-16; save it as UTF-8"));
        }
        _ => {}
    }
    let text = String::from_utf8_lossy(bytes);
    let text = text.trim_start_matches('\u{feff}');
    match text.trim_start().chars().next() {
        Some('{') => saved::parse(text),
        Some('<') => {
            let document = xml::Document::parse(text)?;
            let root = document.root();
            match root.tag() {
                "topology" => hwloc::parse(root),
                "system" => nccl::parse(root),
                other => Err(root.fault(format!(
                    "expected <topology> (hwloc) or <system> (NCCL), not <{other}>"
                ))),
            }
        }
        Some(_) => {
            let line = xml::line_at(text, text.len() - text.trim_start().len());
            Err(Fault::at(line, format!("not the start of {KINDS}")))
        }
        None => Err(Fault::whole(format!("is empty; expected {KINDS}"))),
    }
}
