//! Laying a file's description over a machine that hides its real shape.

use std::path::Path;

use crate::{BusId, DeviceKind, Error, NumaNode, Topology};

impl Topology {
    /// Places this machine's devices where `file` says they are.
    ///
    /// `file` is anything that [`Topology::load`] reads. Devices that it does not list keep their
    /// place, and those that only it lists are ignored.
    pub fn correct_with(&mut self, file: impl AsRef<Path>) -> Result<(), Error> {
        self.correct(file.as_ref(), &[], |_| false)
    }

    /// As [`Topology::correct_with`], also taking from the file any of `wanted` that is missing here.
    /// `exists` tells of the machine's devices that were not read.
    pub(crate) fn correct(
        &mut self,
        file: &Path,
        wanted: &[BusId],
        exists: impl Fn(BusId) -> bool,
    ) -> Result<(), Error> {
        let mut truth = Self::load(file)?;
        // The same stand-in names different NICs on each side.
        truth.devices.retain(|id, _| !id.is_stand_in());
        let is_here =
            |id: &BusId| self.devices.contains_key(id) || wanted.contains(id) || exists(*id);
        if !truth.devices.is_empty() && !truth.devices.keys().any(is_here) {
            // It describes another machine, so its NUMA nodes are not to be trusted either.
            let note = format!(
                "{} lists none of the devices here, so it is not used",
                file.display()
            );
            self.notes.push(note);
            return Ok(());
        }
        for node in truth.numa_nodes.into_values() {
            self.correct_node(node);
        }
        for (id, mut device) in truth.devices {
            if let Some(seen) = self.devices.remove(&id) {
                if let Some((hop, seen)) = device.route.last_mut().zip(seen.route.last()) {
                    hop.bandwidth = hop.bandwidth.or(seen.bandwidth);
                }
                if seen.kind != DeviceKind::Other {
                    device.kind = seen.kind;
                }
                if !seen.names.is_empty() {
                    device.names = seen.names;
                }
                device.numa_node = device.numa_node.or(seen.numa_node);
            } else if !wanted.contains(&id) {
                continue;
            }
            self.insert(device);
        }
        for (ends @ (gpu, peer), link) in truth.gpu_links {
            if peer
                .iter()
                .chain([&gpu])
                .all(|id| self.devices.contains_key(id))
            {
                self.gpu_links.insert(ends, link);
            }
        }
        Ok(())
    }

    fn correct_node(&mut self, truth: NumaNode) {
        for other in self.numa_nodes.values_mut() {
            if other.id != truth.id {
                other.cpus = other.cpus.without(&truth.cpus);
            }
        }
        let blank = NumaNode {
            id: truth.id,
            ..NumaNode::default()
        };
        let node = self.numa_nodes.entry(truth.id).or_insert(blank);
        node.distances.extend(truth.distances);
        if !truth.cpus.is_empty() {
            if !node.cpus.is_subset(&truth.cpus) {
                // The machine's node was really several, so it says nothing of where a device is.
                for device in self.devices.values_mut() {
                    device.numa_node.take_if(|id| *id == truth.id);
                }
            }
            node.cpus = truth.cpus;
        }
    }
}
