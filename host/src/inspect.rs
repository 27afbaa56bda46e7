//! What Polyrail's own tools need beyond the public API. It may change in any release.

pub use crate::discovery::add_gpu_links;
use crate::lanes::{self, Accelerator, Gpu, Inquiry, Local, Site, Tuning};
use crate::wire::Identity;
use crate::{Address, Config, Lanes, Rejection};
use polyrail_loader::Skipped;
use polyrail_loader::abi::Reach;
use polyrail_loader::driver::Device;
use polyrail_topology::{BusId, CpuSet, Topology};

/// A process on a machine that need not be this one.
pub struct Scenario {
    /// The machine.
    pub topology: Topology,
    /// Its network devices, each after its transport's name.
    pub devices: Vec<(String, Device)>,
    /// The devices that it does not use.
    pub skipped: Vec<Skipped>,
    /// The GPUs that the process sees.
    pub gpus: Vec<BusId>,
    /// The CPUs that it is bound to.
    pub cpus: CpuSet,
    /// Its number on the machine.
    pub local_rank: usize,
}

impl Scenario {
    /// The lanes that it would choose to its twin on another such machine, for host memory or for
    /// that of the GPU with this index. Every device is taken to reach all of its transport.
    pub fn lanes(self, config: &Config, gpu: Option<usize>) -> Lanes {
        let tuning = &Tuning::from(config);
        let gpu = gpu.filter(|&gpu| gpu < self.gpus.len()).map(Gpu);
        let gpus = (0..).zip(self.gpus).map(|(device, id)| Accelerator {
            module: 0,
            device,
            bus_id: Some(id),
        });
        let site = Site {
            topology: self.topology,
            gpus: gpus.collect(),
            local_rank: self.local_rank,
        };
        let locals = (0..u16::MAX).zip(&self.devices);
        let locals = locals.map(|(index, (transport, device))| {
            Local::new(index, transport, device, device.one_sided.max_get > 0)
        });
        let (opened, unopened) = site.open_best(locals.collect(), || self.cpus, tuning, |_| Ok(()));
        let locals = &Vec::from_iter(opened.into_iter().map(|((), local)| local));
        let nobody = Identity {
            worker: 0,
            secret: 0,
            host: 0,
        };
        let entries = locals.iter().map(|local| local.entry(Vec::new()));
        let peer = &Address::new(nobody, entries.collect());
        let inquiry = Inquiry {
            selection: &lanes::select(locals, peer, false, tuning, |_, _| Ok(Reach::DIRECT)),
            failures: &[],
            locals,
            peer,
            tuning,
        };
        let mut report = inquiry.explain(&[], gpu);
        report.rejected.extend(unopened);
        (report.rejected).extend(self.skipped.iter().map(Rejection::of_skipped));
        report
    }
}

/// Warns of what was wrong with the sources of `config`, for a program that may never start a context.
pub fn report_faults(config: &Config) {
    for fault in config.faults() {
        polyrail_loader::start_log(config);
        crate::notice::warn_once(fault, fault);
    }
}
