//! Finding out where a context's devices are, and which rank of its machine this process is.

use crate::select::{Accelerator, Site};
use crate::{Config, Error, ErrorKind, Result};
use polyrail_loader::Modules;
use polyrail_loader::abi::PeerLink;
use polyrail_topology::{BusId, GpuLinkKind, PathClass, Topology};
use std::path::Path;

/// Where launchers put a process's number on its machine. An inner launcher comes before the
/// scheduler that it may run under.
const RANK_VARIABLES: &[&str] = &[
    "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "FLUX_TASK_LOCAL_ID",
    "SLURM_LOCALID",
];
/// Drivers say that two GPUs are linked, but not how fast. This is one link of NVLink 2 to 4.
const GPU_LINK_BANDWIDTH: u64 = 25_000_000_000;

/// Looks up the modules' devices. If none has a PCI address and no file is named, it reads nothing.
pub(crate) fn discover(config: &Config, modules: &Modules) -> Result<Site> {
    let gpus = accelerators(modules);
    let nics = modules.resources().iter();
    let mut ids = Vec::from_iter(nics.filter_map(|nic| nic.device.pci_bus_id.clone()));
    ids.extend(gpus.iter().filter_map(|gpu| Some(gpu.bus_id?.to_string())));
    let file = Some(config.text("topology.file")).filter(|file| !file.is_empty());
    let mut topology = Topology::default();
    if !ids.is_empty() || file.is_some() {
        let ids = Vec::from_iter(ids.iter().map(String::as_str));
        topology = Topology::for_devices("/sys", &ids, file.map(Path::new)).map_err(|error| {
            let text = format!("in the setting topology.file: {error}");
            Error::new(ErrorKind::Config, text)
        })?;
        add_gpu_links(&mut topology, modules);
    }
    let local_rank = local_rank(config, |name| std::env::var(name).ok())?;
    Ok(Site {
        topology,
        gpus,
        // Processes that start together have neighbouring ids, which spreads them nearly as well.
        local_rank: local_rank.unwrap_or(std::process::id() as usize),
    })
}

fn accelerators(modules: &Modules) -> Vec<Accelerator> {
    let mut gpus = Vec::new();
    for (module, memory) in modules.device_memory().iter().enumerate() {
        gpus.extend(
            (0..)
                .zip(memory.devices())
                .map(|(device, gpu)| Accelerator {
                    module,
                    device,
                    bus_id: gpu.pci_bus_id.parse().ok(),
                }),
        );
    }
    gpus
}

/// Adds the links between GPUs that their drivers report and the topology lacks.
pub fn add_gpu_links(topology: &mut Topology, modules: &Modules) {
    let gpus = accelerators(modules);
    let placed = |gpu: &Accelerator| Some((gpu.module, gpu.device, gpu.bus_id?));
    let gpus: Vec<(usize, u32, BusId)> = gpus.iter().filter_map(placed).collect();
    for (index, &(module, device, a)) in gpus.iter().enumerate() {
        for &(_, peer, b) in gpus[..index].iter().filter(|other| other.0 == module) {
            if topology.path(&a.into(), &b.into()).class != PathClass::Nvl
                && modules.device_memory()[module].link(device, peer) == PeerLink::DEDICATED
            {
                topology.add_gpu_link(GpuLinkKind::Other, a, Some(b), GPU_LINK_BANDWIDTH);
            }
        }
    }
}

/// Whether a launcher started this process as one rank of a job.
pub(crate) fn is_launched() -> bool {
    (RANK_VARIABLES.iter()).any(|name| std::env::var_os(name).is_some())
}

/// The process's number on its machine, if a setting or a launcher gives it.
pub(crate) fn local_rank(
    config: &Config,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<usize>> {
    let setting = config.text("topology.local_rank").trim();
    if setting.is_empty() || setting.eq_ignore_ascii_case("auto") {
        let mut values = RANK_VARIABLES.iter().filter_map(|name| variable(name));
        return Ok(values.find_map(|value| value.trim().parse().ok()));
    }
    setting.parse().map(Some).map_err(|_| {
        let text =
            format!("topology.local_rank is {setting:?}; expected `auto` or a whole number from 0");
        Error::new(ErrorKind::Config, text)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(setting: &str, variables: &[(&str, &str)]) -> Result<Option<usize>> {
        let mut config = Config::defaults();
        config.set("topology.local_rank", setting).unwrap();
        local_rank(&config, |name| {
            let found = variables.iter().find(|variable| variable.0 == name);
            found.map(|variable| variable.1.to_owned())
        })
    }

    #[test]
    fn the_rank_comes_from_the_setting_or_the_innermost_launcher() {
        let nested = [("SLURM_LOCALID", "0"), ("OMPI_COMM_WORLD_LOCAL_RANK", "5")];
        assert_eq!(rank(" Auto", &nested), Ok(Some(5)));
        assert_eq!(rank("3 ", &nested), Ok(Some(3)));
        assert_eq!(rank("auto", &[("LOCAL_RANK", "-1")]), Ok(None));
        let error = rank("first", &[]).unwrap_err().to_string();
        assert!(error.contains("topology.local_rank"), "{error}");
    }
}
