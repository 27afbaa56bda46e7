//! Choosing lanes between two machines that need not exist.

use std::path::Path;

use anyhow::{Result, ensure};
use polyrail::inspect::{self, Scenario};
use polyrail::{Config, Lanes};
use polyrail_loader::abi::{Costs, DeviceFlags, OneSidedFlags};
use polyrail_loader::driver::Device;
use polyrail_loader::{Filter, Skipped};
use polyrail_topology::{BusId, CpuSet, DeviceKind, Topology};

use super::Args;

/// A topology file says where a NIC is but not how fast, so its PCIe link is taken as its limit.
const PORT_BANDWIDTH: u64 = 100_000_000_000;

pub fn lanes(args: &Args) -> Result<Lanes> {
    let (config, mut scenario) = match &args.from {
        Some(file) => described(file)?,
        None => this_machine()?,
    };
    let count = scenario.gpus.len();
    if let Some(gpu) = args.gpu {
        ensure!(
            gpu < count,
            "there is no GPU {gpu}: the machine has {count}"
        );
    }
    scenario.local_rank = args.rank.or(args.gpu).unwrap_or(0);
    if let Some(cpus) = &args.cpus {
        scenario.cpus = cpus.clone();
    } else if let Some(cpus) = args
        .from
        .as_ref()
        .and_then(|_| near_gpu(&scenario, args.gpu?))
    {
        scenario.cpus = cpus;
    }
    Ok(scenario.lanes(&config, args.gpu))
}

/// Launchers bind a rank to the NUMA node of its GPU.
fn near_gpu(scenario: &Scenario, gpu: usize) -> Option<CpuSet> {
    let home = scenario.topology.device(scenario.gpus[gpu])?.numa_node?;
    let node = scenario
        .topology
        .numa_nodes()
        .find(|node| node.id == home)?;
    Some(node.cpus.clone()).filter(|cpus| !cpus.is_empty())
}

fn this_machine() -> Result<(Config, Scenario)> {
    let (config, modules) = crate::modules::survey()?;
    let mut topology = crate::topo::load(None, None)?;
    inspect::add_gpu_links(&mut topology, &modules);
    let resources = modules.resources().iter();
    let resources = resources.filter(|it| !it.device.flags.contains(DeviceFlags::MANAGER_ONLY));
    let gpus = modules.device_memory().iter().flat_map(|it| it.devices());
    let scenario = Scenario {
        topology,
        devices: Vec::from_iter(
            resources.map(|it| (it.transport.name().into(), it.device.clone())),
        ),
        skipped: modules.skipped().to_vec(),
        gpus: Vec::from_iter(gpus.filter_map(|gpu| gpu.pci_bus_id.parse().ok())),
        cpus: CpuSet::of_this_thread(),
        local_rank: 0,
    };
    Ok((config, scenario))
}

fn described(file: &Path) -> Result<(Config, Scenario)> {
    let (config, topology) = (Config::load()?, crate::topo::load(Some(file), None)?);
    let nics = topology.preferred_nics();
    ensure!(
        !nics.is_empty(),
        "{} has no NIC, so nothing would lead to another machine; use a file that lists I/O devices",
        file.display()
    );
    let (mut devices, mut skipped) = (Vec::new(), Vec::new());
    for (transport, device) in nics.into_iter().filter_map(|id| imagine(&topology, id)) {
        let objection = (Filter::transports(&config).objection(&[&transport]))
            .or_else(|| Filter::devices(&config).objection(&[&device.name]));
        match objection {
            None => devices.push((transport, device)),
            Some(reason) => skipped.push(Skipped {
                transport,
                device: device.name,
                reason,
            }),
        }
    }
    let scenario = Scenario {
        devices,
        skipped,
        gpus: topology.gpus(),
        cpus: topology
            .numa_nodes()
            .flat_map(|node| node.cpus.iter())
            .collect(),
        topology,
        local_rank: 0,
    };
    Ok((config, scenario))
}

/// A fabric NIC is taken for a verbs device that reaches GPU memory, and any other for TCP's.
fn imagine(topology: &Topology, id: BusId) -> Option<(String, Device)> {
    let nic = topology.device(id)?;
    let is_fabric = nic.kind == DeviceKind::FabricNic;
    let (transport, latency_ns, overhead_ns, max_payload) = match is_fabric {
        true => ("rc", 1_000, 100, 8 << 10),
        false => ("tcp", 10_000, 2_000, 1 << 20),
    };
    let mut device = Device {
        name: nic.names.first().cloned().unwrap_or_else(|| id.to_string()),
        pci_bus_id: Some(id.to_string()),
        max_payload,
        costs: Costs {
            latency_ns,
            overhead_ns,
            bandwidth: PORT_BANDWIDTH,
            ..Costs::default()
        },
        ..Device::default()
    };
    if is_fabric {
        let one_sided = &mut device.one_sided;
        (one_sided.max_put, one_sided.max_get) = (1 << 30, 1 << 30);
        (one_sided.latency_ns, one_sided.bandwidth) = (2 * latency_ns, PORT_BANDWIDTH);
        one_sided.flags = OneSidedFlags::DEVICE_MEMORY;
    }
    Some((transport.to_owned(), device))
}
