//! The saved form: JSON that states its version.
//!
//! Later releases must open every earlier version, and readers skip fields that they do not know.
//! So the version rises only when an older reader would get a wrong answer.

use serde::{Deserialize, Serialize};

use super::{Fault, MAX_DEPTH};
use crate::{Cache, Device, GpuLink, NumaNode, Topology};

const VERSION: u32 = 1;

#[derive(Deserialize)]
struct Header {
    polyrail_topology: Option<u32>,
}

#[derive(Serialize, Deserialize)]
struct Version1 {
    polyrail_topology: u32,
    numa_nodes: Vec<NumaNode>,
    #[serde(default)]
    caches: Vec<Cache>,
    devices: Vec<Device>,
    #[serde(default)]
    gpu_links: Vec<GpuLink>,
}

impl Topology {
    /// The text of a file that [`Topology::load`] reads back, in this release and every later one.
    pub fn to_saved(&self) -> String {
        let saved = Version1 {
            polyrail_topology: VERSION,
            numa_nodes: self.numa_nodes().cloned().collect(),
            caches: self.caches.clone(),
            devices: self.devices().cloned().collect(),
            gpu_links: self.gpu_links().copied().collect(),
        };
        serde_json::to_string_pretty(&saved).expect("plain data with integer keys is valid JSON")
            + "\n"
    }
}

fn from_json<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, Fault> {
    serde_json::from_str(text).map_err(|error| {
        let position = format!(" at line {} column {}", error.line(), error.column());
        Fault::at(error.line(), error.to_string().replace(&position, ""))
    })
}

/// The JSON parser skips unknown fields at any depth, so the limit is checked here.
fn check_depth(text: &str) -> Result<(), Fault> {
    let (mut depth, mut in_string, mut escaped) = (0usize, false, false);
    for (offset, byte) in text.bytes().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = in_string,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b'[' | b'{' if depth == MAX_DEPTH => return Err(Fault::too_deep(text, offset)),
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    Ok(())
}

pub(super) fn parse(text: &str) -> Result<Topology, Fault> {
    check_depth(text)?;
    let saved: Version1 = match from_json::<Header>(text)?.polyrail_topology {
        Some(VERSION) => from_json(text)?,
        Some(other) => {
            return Err(Fault::whole(format!(
                "is saved in version {other}, and this release reads version {VERSION}; use a newer Polyrail"
            )));
        }
        None => {
            return Err(Fault::whole(
                "is JSON but not a saved topology; make one with `polyrail topo --save FILE`, not --json",
            ));
        }
    };
    let mut topology = Topology {
        caches: saved.caches,
        ..Topology::default()
    };
    for node in saved.numa_nodes {
        topology.add_listed_node(node).map_err(Fault::whole)?;
    }
    for device in saved.devices {
        if device.route.len() > MAX_DEPTH
            || device.route.last().map(|hop| hop.to) != Some(device.bus_id)
        {
            return Err(Fault::whole(format!(
                "the route of {} must end at that device, within {MAX_DEPTH} hops",
                device.bus_id
            )));
        }
        topology.add_listed(device).map_err(Fault::whole)?;
    }
    for link in saved.gpu_links {
        topology.add_gpu_link(link.kind, link.gpu, link.peer, link.bandwidth);
    }
    Ok(topology)
}
