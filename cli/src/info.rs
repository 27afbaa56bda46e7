//! `polyrail info`: the devices in use, what each can do, and what it is expected to cost.

use std::process::ExitCode;

use anyhow::Result;
use polyrail_loader::abi::{AtomicOps, DeviceFlags, OneSidedFlags};
use polyrail_loader::{Modules, Resource};
use serde::Serialize;
use serde_json::json;

use crate::output::{self, Table};

/// Show the transports and devices in use, with their capabilities and costs
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Device<'a> {
    module: &'a str,
    transport: &'a str,
    device: &'a str,
    pci_bus_id: Option<&'a str>,
    capabilities: Vec<&'static str>,
    max_payload: usize,
    latency_ns: u64,
    overhead_ns: u64,
    poll_ns: u64,
    bytes_per_second: u64,
    one_sided: Option<OneSided>,
    atomics_32: Vec<&'static str>,
    atomics_64: Vec<&'static str>,
}

#[derive(Serialize)]
struct OneSided {
    max_put: usize,
    max_get: usize,
    latency_ns: u64,
    bytes_per_second: u64,
}

#[derive(Serialize)]
struct Accelerator<'a> {
    module: &'a str,
    index: usize,
    name: String,
    pci_bus_id: String,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (config, modules) = crate::modules::survey()?;
    let devices = Vec::from_iter(modules.resources().iter().map(describe));
    let accelerators = accelerators(&modules);
    if args.json {
        let version = env!("CARGO_PKG_VERSION");
        output::json(
            &json!({"version": version, "devices": devices, "accelerators": accelerators}),
        )?;
    } else {
        print(&devices, &accelerators)?;
    }
    modules.check_required(&config)?;
    Ok(ExitCode::SUCCESS)
}

fn present<const N: usize>(names: [(&'static str, bool); N]) -> Vec<&'static str> {
    let names = names.into_iter();
    names
        .filter_map(|(name, has)| has.then_some(name))
        .collect()
}

fn describe(resource: &Resource) -> Device<'_> {
    let (transport, device) = (&resource.transport, &resource.device);
    let (one_sided, atomics) = (device.one_sided, device.atomics);
    let operations = |ops: AtomicOps| {
        present([
            ("add", ops.contains(AtomicOps::ADD)),
            ("and", ops.contains(AtomicOps::AND)),
            ("or", ops.contains(AtomicOps::OR)),
            ("xor", ops.contains(AtomicOps::XOR)),
            ("swap", ops.contains(AtomicOps::SWAP)),
            ("compare-swap", ops.contains(AtomicOps::COMPARE_SWAP)),
        ])
    };
    let is = |flag| device.flags.contains(flag);
    let reaches = |flag| one_sided.flags.contains(flag);
    Device {
        module: &resource.module,
        transport: transport.name(),
        device: &device.name,
        pci_bus_id: device.pci_bus_id.as_deref(),
        capabilities: present([
            ("messages", !is(DeviceFlags::MANAGER_ONLY)),
            ("put", one_sided.max_put > 0),
            ("get", one_sided.max_get > 0),
            ("atomics", (atomics.ops32 | atomics.ops64).0 != 0),
            ("coherent-atomics", atomics.coherent != 0),
            ("mapping", transport.has_sharing()),
            (
                "gpu-memory",
                reaches(OneSidedFlags::DEVICE_MEMORY) || reaches(OneSidedFlags::DMABUF),
            ),
            ("short-messages", transport.has_short()),
            ("wakeup", transport.has_wakeup()),
            ("listen", transport.has_manager()),
            ("local-only", is(DeviceFlags::INTRA_NODE)),
            ("last-resort", is(DeviceFlags::LAST_RESORT)),
        ]),
        max_payload: device.max_payload,
        latency_ns: device.costs.latency_ns,
        overhead_ns: device.costs.overhead_ns,
        poll_ns: device.costs.poll_ns,
        bytes_per_second: device.costs.bandwidth,
        one_sided: (one_sided.max_put.max(one_sided.max_get) > 0).then_some(OneSided {
            max_put: one_sided.max_put,
            max_get: one_sided.max_get,
            latency_ns: one_sided.latency_ns,
            bytes_per_second: one_sided.bandwidth,
        }),
        atomics_32: operations(atomics.ops32),
        atomics_64: operations(atomics.ops64),
    }
}

fn accelerators(modules: &Modules) -> Vec<Accelerator<'_>> {
    let each = modules.device_memory().iter().flat_map(|memory| {
        let devices = memory.devices().into_iter().enumerate();
        devices.map(|(index, device)| Accelerator {
            module: memory.name(),
            index,
            name: device.name,
            pci_bus_id: device.pci_bus_id,
        })
    });
    each.collect()
}

fn print(devices: &[Device], accelerators: &[Accelerator]) -> Result<()> {
    let mut table = Table::new([
        "TRANSPORT",
        "DEVICE",
        "PCI",
        "LATENCY",
        "OVERHEAD",
        "BANDWIDTH",
        "FRAME",
        "CAPABILITIES",
    ]);
    for device in devices {
        table.row([
            device.transport,
            device.device,
            device.pci_bus_id.unwrap_or("-"),
            &format!("{} ns", device.latency_ns),
            &format!("{} ns", device.overhead_ns),
            &format!("{:.2} GB/s", device.bytes_per_second as f64 / 1e9),
            &output::size(device.max_payload).to_string(),
            &device.capabilities.join(" "),
        ]);
    }
    output::line(table)?;

    let mut table = Table::new(["MODULE", "INDEX", "PCI", "ACCELERATOR"]);
    for gpu in accelerators {
        table.row([
            gpu.module,
            &gpu.index.to_string(),
            &gpu.pci_bus_id,
            &gpu.name,
        ]);
    }
    if !accelerators.is_empty() {
        output::line(format_args!("\n{table}"))?;
    }
    output::line(
        "\nCosts are the plugins' estimates; `polyrail perf` measures.\n\
         `polyrail modules` says why anything is missing here.",
    )
}
