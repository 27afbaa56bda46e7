//! Choosing the lanes that bulk data is striped over.

use super::local::Slot;
use super::{Candidate, Gpu, Local, Selection, Tuning};
use polyrail_loader::abi::Capabilities;
use std::cmp::Reverse;

/// A rail this many times slower than the fastest costs more in waiting than it carries.
const SLOWEST_RAIL: u64 = 16;
/// A port is no rail if its PCIe link has room for less than this part of its speed.
const LEAST_ROOM: u64 = 4;

/// Candidates by index: first those that are taken, in order, then why each other one is not.
pub(crate) type Verdicts = Vec<(usize, Result<(), String>)>;

/// The lanes taken so far, each with the bandwidth that it added.
pub(super) struct Bundle<'a> {
    locals: &'a [Local],
    taken: Vec<(Candidate, u64)>,
}

impl<'a> Bundle<'a> {
    pub fn new(locals: &'a [Local]) -> Self {
        let taken = Vec::new();
        Self { locals, taken }
    }

    /// What other lanes leave of the PCIe link at one end of a candidate, and the first of them.
    fn room(&self, slot: impl Fn(&Candidate) -> Slot, new: &Candidate) -> Option<(u64, &Local)> {
        let link = Some(slot(new)).filter(|link| link.id != 0)?;
        let sharers = || self.taken.iter().filter(|(old, _)| slot(old).id == link.id);
        let room = sharers().fold(link.bandwidth, |room, old| room.saturating_sub(old.1));
        Some((room, &self.locals[sharers().next()?.0.local]))
    }

    fn rooms(&self, new: &Candidate) -> [Option<(u64, &Local)>; 2] {
        [
            self.room(|candidate| self.locals[candidate.local].slot, new),
            self.room(|candidate| candidate.remote_slot, new),
        ]
    }

    fn gain(&self, new: &Candidate) -> u64 {
        let rooms = self.rooms(new).into_iter().flatten();
        rooms.fold(new.bandwidth, |gain, room| gain.min(room.0))
    }

    /// Takes a candidate, and gives the bandwidth that it adds.
    pub fn add(&mut self, new: &Candidate) -> u64 {
        let gain = self.gain(new);
        self.taken.push((*new, gain));
        gain
    }

    fn check(&self, new: &Candidate) -> Result<(), String> {
        let shares_device = |old: &Candidate| old.local == new.local || old.remote == new.remote;
        if self.taken.iter().any(|(old, _)| shares_device(old)) {
            return Err("one of its devices already carries a lane".to_owned());
        }
        for (room, whose) in self.rooms(new).into_iter().zip(["its", "the peer's"]) {
            if let Some((_, other)) = room.filter(|room| room.0 < new.bandwidth / LEAST_ROOM) {
                let name = &other.device.name;
                return Err(format!(
                    "the lane from {name} already fills {whose} PCIe link"
                ));
            }
        }
        let fastest = self.taken.iter().map(|old| old.1).max().unwrap_or(0);
        if self.gain(new) < fastest / SLOWEST_RAIL {
            return Err("it is too slow to add to the other lanes".to_owned());
        }
        Ok(())
    }

    /// Takes whichever of `open` adds the most, the earlier among equals, until there are `most`.
    fn fill(mut self, mut open: Vec<(usize, Candidate)>, most: usize, setting: &str) -> Verdicts {
        let mut verdicts = Verdicts::new();
        while self.taken.len() < most
            && let Some(place) = (0..open.len())
                .filter(|&place| self.check(&open[place].1).is_ok())
                .min_by_key(|&place| Reverse(self.gain(&open[place].1)))
        {
            let (index, candidate) = open.remove(place);
            self.add(&candidate);
            verdicts.push((index, Ok(())));
        }
        verdicts.extend(open.iter().map(|(index, candidate)| {
            let full = || Err(format!("`{setting}` is reached"));
            (*index, self.check(candidate).and_then(|()| full()))
        }));
        verdicts
    }
}

/// Whether a candidate leads where a lane that is known to work does.
fn check_network(
    locals: &[Local],
    lane: &Candidate,
    other: &Candidate,
) -> Result<(), &'static str> {
    let never_cut = |it: &Candidate| locals[it.local].can(Capabilities::NEVER_CUT);
    if never_cut(lane) || never_cut(other) {
        Err("rails do not help within one machine")
    } else if other.last_resort {
        Err("it seldom leads to other machines")
    } else if lane.direct && !other.direct {
        Err("its ends are on different networks")
    } else {
        Ok(())
    }
}

impl Selection {
    /// Judges each candidate but `lane` as an extra rail for bulk data in host memory.
    /// Others take the place of those that have `failed`.
    pub fn rails(
        &self,
        lane: usize,
        locals: &[Local],
        tuning: &Tuning,
        failed: impl Fn(usize) -> bool,
    ) -> Verdicts {
        let first = &self.candidates[lane];
        let (mut open, mut refused) = (Vec::new(), Verdicts::new());
        for (index, candidate) in self.candidates.iter().enumerate() {
            let mut verdict = check_network(locals, first, candidate);
            if locals[candidate.local].transport != locals[first.local].transport {
                verdict = verdict.and(Err("rails share one transport"));
            }
            match verdict {
                _ if index == lane || failed(index) => {}
                Ok(()) => open.push((index, *candidate)),
                Err(why) => refused.push((index, Err(why.to_owned()))),
            }
        }
        let mut bundle = Bundle::new(locals);
        bundle.add(first);
        [bundle.fill(open, tuning.max_rails, "rails.max"), refused].concat()
    }

    /// Judges each `usable` candidate as a lane whose device moves a GPU's memory itself.
    pub fn gpu_rails(
        &self,
        lane: usize,
        gpu: Gpu,
        locals: &[Local],
        tuning: &Tuning,
        usable: impl Fn(usize) -> bool,
    ) -> Verdicts {
        let (mut able, mut refused) = (Vec::new(), Verdicts::new());
        for index in (0..self.candidates.len()).filter(|&index| usable(index)) {
            let candidate = &self.candidates[index];
            let local = &locals[candidate.local];
            let verdict =
                check_network(locals, &self.candidates[lane], candidate).map_err(str::to_owned);
            match verdict.and_then(|()| local.check_gpu(gpu)) {
                Ok(view) => able.push((view, index)),
                Err(why) => refused.push((index, Err(why))),
            }
        }
        // Another GPU's NICs serve only if this one's own are closed or lead nowhere.
        let has_own = able.iter().any(|(view, _)| view.turn.is_some());
        able.sort_by_key(|(view, index)| (view.path.distance(), view.turn, *index));
        let mut open = Vec::new();
        for (view, index) in able {
            if has_own && view.turn.is_none() {
                let why = "it is left to other GPUs, as this one has its own".to_owned();
                refused.push((index, Err(why)));
            } else {
                open.push((index, self.for_gpu(index, gpu, locals)));
            }
        }
        let verdicts = Bundle::new(locals).fill(open, tuning.max_gpu_rails, "rails.gpu_max");
        [verdicts, refused].concat()
    }

    /// A candidate with the bandwidth that it has from a GPU rather than from the CPUs.
    pub(super) fn for_gpu(&self, index: usize, gpu: Gpu, locals: &[Local]) -> Candidate {
        let mut candidate = self.candidates[index];
        candidate.bandwidth = locals[candidate.local].gpus[gpu.0].bandwidth;
        candidate
    }
}
