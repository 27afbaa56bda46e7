//! The GPU memory that stays registered with NICs between transfers.
//!
//! A registration keeps freed memory from returning to its GPU, and no driver reports a free. So
//! while there is any, a thread asks the module which allocations are gone.

use super::lock;
use crate::Error;
use polyrail_loader::abi::Extent;
use polyrail_loader::driver::{DeviceMemory, Registration};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

const SWEEP_PERIOD: Duration = Duration::from_millis(200);
/// Beyond this many allocations, what no transfer is using is let go.
const MOST_KEPT: usize = 1 << 15;
/// Asking is slow, so a refusal is kept too, but a NIC that was full may have room later.
const REFUSAL_LIFE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub(super) enum Found {
    Registration(Arc<Registration>),
    Refusal(Error),
    /// The device refused these allocations as a whole.
    OnlyInParts,
}

#[derive(Debug)]
struct Entry {
    resource: u16,
    /// Every allocation that it covers, by address. It serves a buffer only if that still lies in
    /// the same ones.
    extents: Vec<Extent>,
    range: Range<usize>,
    found: Found,
    made: Instant,
}

#[derive(Debug)]
pub(super) struct Registered {
    module: Arc<DeviceMemory>,
    /// By base address, each allocation and the entries that cover it.
    allocations: FxHashMap<usize, (Extent, Vec<Arc<Entry>>)>,
    /// For the thread, which must not keep the module from stopping.
    this: Weak<Mutex<Self>>,
    /// Held by the thread while it holds the table.
    sweeping: Arc<Mutex<()>>,
    is_swept: bool,
}

/// Dropping it ends the registrations, and waits until the thread has left the module.
#[derive(Debug)]
pub(super) struct Table {
    shared: Option<Arc<Mutex<Registered>>>,
    process: u32,
}

impl Table {
    pub fn new(module: &Arc<DeviceMemory>) -> Self {
        let shared = Arc::new_cyclic(|this| {
            Mutex::new(Registered {
                module: module.clone(),
                allocations: FxHashMap::default(),
                this: this.clone(),
                sweeping: Arc::default(),
                is_swept: false,
            })
        });
        Self {
            shared: Some(shared),
            process: std::process::id(),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Registered> {
        lock(self.shared.as_ref().expect("only dropping takes it"))
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            // A child shares the device's descriptor, so it would end its parent's registrations.
            return std::mem::forget(self.shared.take());
        }
        let sweeping = self.lock().sweeping.clone();
        let _alone = lock(&sweeping);
        self.shared = None;
    }
}

impl Registered {
    /// The best that is known of `bytes`, which lie in `extents`.
    pub fn find(&self, resource: u16, extents: &[Extent], bytes: &Range<usize>) -> Option<Found> {
        let covers = |entry: &&Arc<Entry>| {
            let skip = entry
                .extents
                .partition_point(|it| it.base < extents[0].base);
            entry.resource == resource
                && (entry.range.start <= bytes.start && bytes.end <= entry.range.end)
                && entry.extents[skip..].starts_with(extents)
        };
        let entries = self.allocations.get(&extents[0].base)?.1.iter();
        let best = entries
            .filter(covers)
            .min_by_key(|entry| match entry.found {
                Found::Registration(_) => 0,
                Found::Refusal(_) => 1,
                Found::OnlyInParts => 2,
            });
        best.map(|entry| entry.found.clone())
    }

    /// Forgets what was at these allocations' addresses before them.
    pub fn displace(&mut self, extents: &[Extent]) {
        let replaced =
            |new: &Extent| Some(self.allocations.get(&new.base)?.0).filter(|old| old != new);
        self.forget(&Vec::from_iter(extents.iter().filter_map(replaced)));
    }

    pub fn insert(
        &mut self,
        resource: u16,
        extents: &[Extent],
        range: &Range<usize>,
        found: Found,
    ) {
        if self.allocations.len() >= MOST_KEPT {
            self.clear_idle();
        }
        let entry = Arc::new(Entry {
            resource,
            extents: extents.to_vec(),
            range: range.clone(),
            found,
            made: Instant::now(),
        });
        for extent in extents {
            let slot = self.allocations.entry(extent.base);
            slot.or_insert((*extent, Vec::new())).1.push(entry.clone());
        }
        if !self.is_swept {
            let (this, sweeping) = (self.this.clone(), self.sweeping.clone());
            let builder = std::thread::Builder::new().name("polyrail-freed".into());
            let spawn = || builder.spawn(move || sweep(&this, &sweeping));
            self.is_swept = polyrail_regcache::without_signals(spawn).is_ok();
        }
    }

    /// Ends the registrations that no transfer is using, and says whether there were any.
    pub fn clear_idle(&mut self) -> bool {
        self.remove(
            |entry| matches!(&entry.found, Found::Registration(it) if Arc::strong_count(it) == 1),
        )
    }

    fn forget(&mut self, gone: &[Extent]) {
        let is_kept = |extent: &&Extent| {
            self.allocations
                .get(&extent.base)
                .is_some_and(|it| it.0 == **extent)
        };
        let mut bases = Vec::from_iter(gone.iter().filter(is_kept).map(|extent| extent.base));
        if !bases.is_empty() {
            bases.sort_unstable();
            let is_gone = |extent: &Extent| bases.binary_search(&extent.base).is_ok();
            self.remove(|entry| entry.extents.iter().any(is_gone));
        }
    }

    fn remove(&mut self, doomed: impl Fn(&Entry) -> bool) -> bool {
        let mut any = false;
        self.allocations.retain(|_, (_, entries)| {
            any |= entries.extract_if(.., |entry| doomed(entry)).count() > 0;
            !entries.is_empty()
        });
        any
    }
}

fn sweep(table: &Weak<Mutex<Registered>>, sweeping: &Mutex<()>) {
    loop {
        std::thread::sleep(SWEEP_PERIOD);
        let _alone = lock(sweeping);
        let Some(table) = table.upgrade() else { return };
        let (module, mut gone) = {
            let table = lock(&table);
            let extents = table.allocations.values().map(|it| it.0);
            (table.module.clone(), Vec::from_iter(extents))
        };
        gone.retain(|extent| !module.is_live(extent));
        let table = &mut *lock(&table);
        table.forget(&gone);
        table
            .remove(|it| matches!(it.found, Found::Refusal(_)) && it.made.elapsed() > REFUSAL_LIFE);
        if table.allocations.is_empty() {
            return table.is_swept = false;
        }
    }
}
