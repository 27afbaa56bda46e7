//! Joining the NIC near one GPU to the NIC near another.
//!
//! GPU memory is registered only with its near NICs, and a transfer needs a connection between two
//! devices that each hold a registration. Which two is known only when an offer or a key names the
//! peer's, so that is when the rail is opened. Until it is, the bytes go through host memory.

use super::Staged;
use crate::Context;
use crate::select::{Gpu, Local, Selection, Tuning};
use crate::wire::Address;
use polyrail_loader::abi::DeviceFlags;
use std::time::{Duration, Instant};

/// A rail that has not opened by now is worth a warning.
const PATIENCE: Duration = Duration::from_secs(5);
/// What a peer's requests can make this worker keep.
const MOST_KEPT: usize = 256;

/// An index into the worker's interfaces, and the resource at the peer.
pub(crate) type Pair = (usize, u16);

#[derive(Debug)]
struct Need {
    /// `None` where only the peer's memory is a GPU's.
    gpu: Option<Gpu>,
    /// The peer's resources that hold its registrations.
    far: Vec<u16>,
    since: Instant,
}

/// The rails that GPU transfers with one peer need.
#[derive(Debug, Default)]
pub(crate) struct Pairing {
    needs: Vec<Need>,
    /// What the peer has asked this worker to dial, or been asked to.
    agreed: Vec<Pair>,
    wanted: Vec<Pair>,
}

/// The interfaces that should move a GPU's memory, best first, of those of one transport.
pub(crate) fn near(locals: &[Local], transport: &str, gpu: Gpu, tuning: &Tuning) -> Vec<usize> {
    let view = |(index, local): (usize, &Local)| {
        let view = local
            .check_gpu(gpu)
            .ok()
            .filter(|_| local.transport == transport)?;
        Some((view.turn.is_none(), view.path.distance(), view.turn, index))
    };
    let mut near = Vec::from_iter(locals.iter().enumerate().filter_map(view));
    near.sort_unstable();
    // Another GPU's NICs serve only if this one has none.
    let own = near.iter().take_while(|it| it.0 == near[0].0);
    own.take(tuning.max_gpu_rails).map(|it| it.3).collect()
}

impl Pairing {
    /// Notes a transfer between this GPU, or host memory, and what the peer registered with `far`.
    /// Says whether that is new.
    pub fn note(&mut self, gpu: Option<Gpu>, far: &[u16]) -> bool {
        let is_new = self.find(gpu, far).is_none() && self.needs.len() < MOST_KEPT;
        if is_new {
            let (far, since) = (far.to_vec(), Instant::now());
            self.needs.push(Need { gpu, far, since });
        }
        is_new
    }

    fn find(&self, gpu: Option<Gpu>, far: &[u16]) -> Option<&Need> {
        self.needs.iter().find(|it| it.gpu == gpu && it.far == far)
    }

    /// Whether the rail for such a transfer should have opened by now.
    pub fn is_overdue(&self, gpu: Option<Gpu>, far: &[u16]) -> bool {
        self.find(gpu, far)
            .is_some_and(|it| it.since.elapsed() > PATIENCE)
    }

    /// Notes a rail that is dialled by whichever side has the other's address.
    pub fn agree(&mut self, pair: Pair) {
        if !self.agreed.contains(&pair) && self.agreed.len() < MOST_KEPT {
            self.agreed.push(pair);
        }
    }

    /// Whether a connection between these devices should be a rail, whatever the other rails are.
    pub fn wants(&self, pair: Pair) -> bool {
        self.wanted.contains(&pair) || self.agreed.contains(&pair)
    }

    /// The candidates to dial, of those that are `usable`. `lane` is the one that carries messages.
    pub fn candidates(
        &mut self,
        (selection, peer, lane): (&Selection, &Address, usize),
        locals: &[Local],
        tuning: &Tuning,
        usable: impl Fn(usize) -> bool,
    ) -> Vec<usize> {
        let pair = |index: usize| {
            let candidate = &selection.candidates[index];
            (candidate.local, peer.entries()[candidate.remote].resource)
        };
        let transport = &locals[selection.candidates[lane].local].transport;
        let usable = |index| usable(index) && locals[pair(index).0].transport == *transport;
        let all = || (0..selection.candidates.len()).filter(|&index| usable(index));
        let mut chosen = Vec::from_iter(all().filter(|&index| self.agreed.contains(&pair(index))));
        for Need { gpu, far, .. } in &self.needs {
            let leads_there = |index| usable(index) && far.contains(&pair(index).1);
            match *gpu {
                Some(gpu) => {
                    let verdicts = selection.gpu_rails(lane, gpu, locals, tuning, leads_there);
                    chosen.extend(verdicts.iter().filter(|it| it.1.is_ok()).map(|it| it.0));
                }
                None => chosen.extend(far.iter().filter_map(|&resource| {
                    let mut to_it = all().filter(|&index| pair(index).1 == resource);
                    to_it.next()
                })),
            }
        }
        self.wanted = chosen.iter().map(|&index| pair(index)).collect();
        chosen
    }
}

impl Staged {
    /// Warns that no NIC moves this buffer, if one was to be expected to. `lane` carries the
    /// peer's messages, and `is_overdue` is as its [`Pairing`] says.
    pub fn explain_staging(
        &self,
        context: &Context,
        locals: &[Local],
        lane: &Local,
        is_overdue: bool,
    ) {
        let is_rdma = lane.needs_registration && !lane.has(DeviceFlags::INTRA_NODE);
        let Some(gpu) = self
            .gpu(context)
            .filter(|_| is_rdma && self.direct_range().is_some())
        else {
            return;
        };
        let nics = || locals.iter().filter(|it| it.transport == lane.transport);
        if nics().all(|local| local.check_gpu(gpu).is_err()) {
            let nearest =
                nics().min_by_key(|it| it.gpus.get(gpu.0).map(|view| view.path.distance()));
            let nearest = nearest.unwrap_or(lane);
            if let Err(why) = nearest.check_gpu(gpu) {
                let cause = format!(
                    "{} is the nearest to GPU {}, and {why}",
                    nearest.name(),
                    gpu.0
                );
                self.vendor.warn_of_staging("no NIC can move it", cause);
            }
        } else if is_overdue {
            let cause =
                "`polyrail lanes --gpu N --peer-gpu M` shows the pair, which must reach each other";
            self.vendor
                .warn_of_staging("no rail joins the NICs near the two buffers", cause);
        }
    }
}
