//! The findings about this machine's hardware, kernel and limits.

use std::process::{Command, ExitCode};

use polyrail::Config;
use polyrail_loader::abi::DeviceFlags;
use polyrail_loader::{Modules, Resource, State};
use polyrail_topology::{DeviceKind, Topology};
use rustix::process::{self, getrlimit};

use super::{Findings, Level};
use crate::output;

/// Enough for the receive buffers of a few devices and a few large transfers.
const AMPLE_LOCKED_MEMORY: u64 = 1 << 30;
/// Enough for two descriptors to each peer of a large machine, and a thousand TCP peers.
const AMPLE_DESCRIPTORS: u64 = 4096;

pub fn pins_memory(modules: &Modules) -> bool {
    let pins = |it: &Resource| {
        it.transport.has_registration() && !it.device.flags.contains(DeviceFlags::INTRA_NODE)
    };
    modules.resources().iter().any(pins)
}

pub fn modules(findings: &mut Findings, modules: &Modules, topology: &Topology) {
    for report in modules.reports() {
        let (level, fix) = match report.state {
            State::Loaded => (Level::Ok, ""),
            State::Rejected => (Level::Slow, "; install the file again, or remove it"),
            _ => (Level::Note, ""),
        };
        let text = format!(
            "{} is {}: {}{fix}",
            report.name, report.state, report.reason
        );
        findings.add(level, "modules", text);
    }
    let has = |kind| topology.devices().any(|device| device.kind == kind);
    if has(DeviceKind::FabricNic) && !pins_memory(modules) {
        let text = "there is an RDMA NIC, but no module drives it; install or allow its module, such as ib";
        findings.add(Level::Slow, "modules", text);
    }
    if has(DeviceKind::Gpu) && modules.device_memory().is_empty() {
        let text =
            "there is a GPU, but no module reaches its memory; install or allow cuda or rocm";
        findings.add(Level::Slow, "modules", text);
    }
}

pub fn topology(findings: &mut Findings, topology: &Topology) {
    let (gpus, nics) = (topology.gpus().len(), topology.preferred_nics().len());
    let nodes = topology.numa_nodes().count();
    // With one NIC there is no choice to get wrong.
    let level = if nics > 1 { Level::Slow } else { Level::Note };
    let mut warnings = topology.warnings();
    if nodes == 0 && topology.devices().next().is_none() {
        warnings.push("nothing is known of it; mount /sys, or set topology.file".to_owned());
    }
    if warnings.is_empty() {
        let text = format!("NUMA nodes: {nodes}, NICs: {nics}, GPUs: {gpus}");
        findings.add(Level::Ok, "topology", text);
    }
    for warning in warnings {
        findings.add(level, "topology", warning);
    }
}

pub fn limits(findings: &mut Findings, modules: &Modules) {
    let locked = getrlimit(process::Resource::Memlock).current;
    match locked.filter(|&limit| limit < AMPLE_LOCKED_MEMORY) {
        Some(limit) => {
            let level = if pins_memory(modules) {
                Level::Slow
            } else {
                Level::Note
            };
            let text = format!(
                "only {} may be locked, too little for RDMA; set memlock to unlimited in \
                 /etc/security/limits.conf, or LimitMEMLOCK for the launcher's service",
                output::size(limit as usize)
            );
            findings.add(level, "memlock", text);
        }
        None => findings.add(Level::Ok, "memlock", "enough memory may be locked"),
    }
    let descriptors = getrlimit(process::Resource::Nofile).current;
    match descriptors.filter(|&limit| limit < AMPLE_DESCRIPTORS) {
        Some(limit) => {
            let text = format!(
                "{limit} descriptors allow about {} peers; raise `ulimit -n` for a larger job",
                limit / 4
            );
            let level = if limit < 1024 {
                Level::Slow
            } else {
                Level::Note
            };
            findings.add(level, "descriptors", text);
        }
        None => findings.add(Level::Ok, "descriptors", "enough may be open"),
    }
}

/// A child stands to its parent as one rank to another: Yama forbids both alike.
pub fn cross_memory(findings: &mut Findings, config: &Config) {
    if (config.entry("shm.cma")).is_none_or(|entry| entry.value.to_string() != "true") {
        return;
    }
    let byte = 0u8;
    let mut probe = Command::new("/proc/self/exe");
    probe.args([
        "doctor",
        &format!("--read-parent={}", (&raw const byte).expose_provenance()),
    ]);
    if probe.status().is_ok_and(|status| status.success()) {
        return findings.add(Level::Ok, "cma", "processes may read each other's memory");
    }
    let text = "processes may not read each other's memory, so a long get waits for its target; \
        set kernel.yama.ptrace_scope to 0, or let the container call process_vm_readv";
    findings.add(Level::Slow, "cma", text);
}

pub fn read_parent(address: usize) -> ExitCode {
    let mut byte = 0u8;
    let range = |address| libc::iovec {
        iov_base: std::ptr::with_exposed_provenance_mut(address),
        iov_len: 1,
    };
    let (local, remote) = (range((&raw mut byte).expose_provenance()), range(address));
    let parent = std::os::unix::process::parent_id() as libc::pid_t;
    // SAFETY: it writes one byte, which is this function's own.
    let read = unsafe { libc::process_vm_readv(parent, &local, 1, &remote, 1, 0) };
    u8::from(read != 1).into()
}
