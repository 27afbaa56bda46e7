//! Choosing lanes between two machines that need not exist.

use std::path::Path;

use anyhow::{Result, ensure};
use polyrail::inspect::{self, Counterpart, Scenario};
use polyrail::{Config, Lanes};
use polyrail_config::GPU_MODULES;
use polyrail_loader::abi::{Costs, DeviceFlags, OneSidedFlags};
use polyrail_loader::driver::Device;
use polyrail_loader::{Filter, Skipped, encryption};
use polyrail_topology::{CpuSet, Fabric};

use super::Args;

/// A topology file says where a NIC is but not how fast, so its PCIe link is taken as its limit.
const PORT_BANDWIDTH: u64 = 100_000_000_000;

pub fn lanes(args: &Args) -> Result<Lanes> {
    let (config, mut scenario) = match &args.from {
        Some(file) => described(file)?,
        None => this_machine()?,
    };
    let count = scenario.gpus.len();
    for gpu in args.gpu.into_iter().chain(args.peer_gpu) {
        ensure!(
            gpu < count,
            "there is no GPU {gpu}: the machine has {count}"
        );
    }
    let counterpart = args.peer_gpu.map(|gpu| Counterpart {
        gpu,
        cpus: near_gpu(&scenario, gpu).unwrap_or_else(|| scenario.cpus.clone()),
        local_rank: gpu,
    });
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
    Ok(match counterpart {
        None => scenario.lanes(&config, args.gpu),
        other => scenario.lanes_to(&config, args.gpu, other),
    })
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
    ensure!(
        !topology.preferred_nics().is_empty(),
        "{} has no NIC, so nothing would lead to another machine; use a file that lists I/O devices",
        file.display()
    );
    let mut plan = Plan {
        config: &config,
        installed: polyrail_loader::installed(&config, &polyrail::builtins()),
        devices: Vec::new(),
        skipped: Vec::new(),
    };
    let (fabric, plain): (Vec<_>, Vec<_>) = (topology.devices())
        .filter(|device| device.kind.is_nic())
        .partition(|nic| nic.fabric().is_some());
    fabric.into_iter().for_each(|nic| plan.add(nic));
    if plan.devices.iter().all(|device| is_socket(&device.0)) {
        plain.into_iter().for_each(|nic| plan.add(nic));
    }
    let Plan {
        devices, skipped, ..
    } = plan;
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

/// A module, and its transport.
type Driver = (&'static str, &'static str);

const TCP: Driver = ("tcp", "tcp");
const TLS: Driver = ("tls", "tls");
const OFI: Driver = ("ofi", "ofi");

fn is_socket(transport: &str) -> bool {
    [TCP.1, TLS.1].contains(&transport)
}

/// The devices that this installation would have on another machine.
struct Plan<'a> {
    config: &'a Config,
    installed: Vec<String>,
    devices: Vec<(String, Device)>,
    skipped: Vec<Skipped>,
}

impl Plan<'_> {
    /// Gives a NIC to the best driver that is installed and allowed.
    fn add(&mut self, nic: &polyrail_topology::Device) {
        let drivers: &[Driver] = match nic.fabric() {
            Some(Fabric::Verbs) => &[("ib", "rc"), OFI, TCP, TLS],
            Some(Fabric::Slingshot) => &[OFI, TCP, TLS],
            // EFA has no network interface.
            Some(_) => &[OFI],
            None => &[TCP, TLS],
        };
        let is_installed = |module: &&str| self.installed.iter().any(|it| it == module);
        let reaches_gpus = GPU_MODULES.iter().any(is_installed);
        for &(module, transport) in drivers {
            let mut device = imagine(nic, !is_socket(transport), reaches_gpus);
            device.is_encrypted = transport == TLS.1;
            if device.is_encrypted && encryption::why_idle(self.config, module, transport).is_some()
            {
                continue;
            }
            let absent = || format!("the module {module} is not installed, or is not allowed");
            let objection = (!is_installed(&module)).then(absent);
            let objection = objection
                .or_else(|| encryption::in_clear(self.config).filter(|_| !device.is_encrypted))
                .or_else(|| Filter::transports(self.config).objection(&[transport]))
                .or_else(|| {
                    Filter::devices(self.config)
                        .objection(&[&device.name, &format!("{}:1", device.name)])
                });
            let transport = transport.to_owned();
            match objection {
                None => return self.devices.push((transport, device)),
                Some(reason) => self.skipped.push(Skipped {
                    transport,
                    device: device.name,
                    reason,
                }),
            }
        }
    }
}

/// A NIC with the usual costs of RDMA, or of TCP.
fn imagine(nic: &polyrail_topology::Device, is_rdma: bool, reaches_gpus: bool) -> Device {
    // A NIC's RDMA name comes before its network interface's.
    let (name, latency_ns, overhead_ns, max_payload) = match is_rdma {
        true => (nic.names.first(), 1_000, 100, 8 << 10),
        false => (
            nic.names
                .get(usize::from(nic.fabric().is_some()))
                .or(nic.names.first()),
            10_000,
            2_000,
            1 << 20,
        ),
    };
    let mut device = Device {
        name: name.cloned().unwrap_or_else(|| nic.bus_id.to_string()),
        pci_bus_id: Some(nic.bus_id.to_string()),
        max_payload,
        costs: Costs {
            latency_ns,
            overhead_ns,
            bandwidth: PORT_BANDWIDTH,
            ..Costs::default()
        },
        ..Device::default()
    };
    if is_rdma {
        let one_sided = &mut device.one_sided;
        (one_sided.max_put, one_sided.max_get) = (1 << 30, 1 << 30);
        (one_sided.latency_ns, one_sided.bandwidth) = (2 * latency_ns, PORT_BANDWIDTH);
        if reaches_gpus {
            one_sided.flags = OneSidedFlags::DEVICE_MEMORY;
        }
    }
    device
}
