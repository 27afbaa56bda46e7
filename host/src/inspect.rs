//! What Polyrail's own tools need beyond the public API. It may change in any release.

pub use crate::discovery::add_gpu_links;
use crate::select::{self, Accelerator, Choice, Gpu, Local, Site, Tuning};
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

/// The process at the other end, where it is not the twin of the one in the [`Scenario`].
pub struct Counterpart {
    /// The index of the GPU that its memory is on.
    pub gpu: usize,
    /// The CPUs that it is bound to.
    pub cpus: CpuSet,
    /// Its number on its machine.
    pub local_rank: usize,
}

impl Scenario {
    /// The lanes that it would choose to its twin on another such machine, for host memory or for
    /// that of the GPU with this index. Every device is taken to reach all of its transport.
    pub fn lanes(self, config: &Config, gpu: Option<usize>) -> Lanes {
        let twin = gpu.map(|gpu| Counterpart {
            gpu,
            cpus: self.cpus.clone(),
            local_rank: self.local_rank,
        });
        self.lanes_to(config, gpu, twin)
    }

    /// The same to a process whose memory is on a GPU.
    pub fn lanes_to(
        self,
        config: &Config,
        gpu: Option<usize>,
        other: Option<Counterpart>,
    ) -> Lanes {
        let tuning = &Tuning::from(config);
        let gpu = gpu.filter(|&gpu| gpu < self.gpus.len()).map(Gpu);
        let gpus = (0..).zip(self.gpus).map(|(device, id)| Accelerator {
            module: 0,
            device,
            bus_id: Some(id),
        });
        let mut site = Site {
            topology: self.topology,
            gpus: gpus.collect(),
            local_rank: self.local_rank,
        };
        let open = |site: &Site, cpus: &CpuSet| {
            let locals = (0..u16::MAX).zip(&self.devices);
            let locals = locals.map(|(index, (transport, device))| {
                Local::new(index, transport, device, device.one_sided.max_get > 0)
            });
            let (opened, unopened) =
                site.open_best(locals.collect(), || cpus.clone(), tuning, |_| Ok(()));
            (
                Vec::from_iter(opened.into_iter().map(|((), local)| local)),
                unopened,
            )
        };
        let (ref locals, unopened) = open(&site, &self.cpus);
        site.local_rank = other.as_ref().map_or(site.local_rank, |it| it.local_rank);
        let theirs = open(&site, other.as_ref().map_or(&self.cpus, |it| &it.cpus)).0;
        let far = other.map(|other| {
            let near = |local: &Local| {
                crate::memory::device::near(&theirs, &local.transport, Gpu(other.gpu), tuning)
            };
            Vec::from_iter(
                theirs
                    .iter()
                    .flat_map(near)
                    .map(|index| theirs[index].resource),
            )
        });
        let nobody = Identity {
            worker: 0,
            secret: 0,
            host: 0,
        };
        let entries = theirs.iter().map(|local| local.entry(Vec::new()));
        let peer = &Address::new(nobody, entries.collect());
        let choice = Choice {
            selection: &select::select(locals, peer, false, tuning, |_, _| Ok(Reach::DIRECT)),
            failures: &[],
            locals,
            peer,
            is_near: false,
            tuning,
        };
        let mut report = choice.explain_towards(&[], gpu, far.as_deref());
        report.rejected.extend(unopened);
        (report.rejected).extend(self.skipped.iter().map(Rejection::of_skipped));
        report
    }
}
