//! The allocations that this process has named to others.
#![forbid(unsafe_code)]

use super::handle::Handle;
use crate::Export;
use polyrail_plugin_api::Result;
use polyrail_plugin_api::device_memory::Extent;
use polyrail_plugin_kit::nonce;
use std::collections::{HashMap, HashSet};

/// A pool keeps its ticket for this many ticks after the last of its exported allocations is freed.
const POOL_TICKS: u32 = 2;

#[derive(Default)]
pub(super) struct Exports {
    /// By base address. A refusal is kept too, since it will not change.
    entries: HashMap<usize, (Extent, Result<Handle>)>,
    /// The base address of each ticket.
    tickets: HashMap<u64, usize>,
    /// By the driver's handle.
    pools: HashMap<usize, Pool>,
}

struct Pool {
    ticket: u64,
    /// The allocation exported last, and the physical memory of all.
    last: Extent,
    blocks: HashSet<u64>,
    empty_ticks: u32,
}

impl Exports {
    pub fn find(&self, extent: &Extent) -> Option<Result<Handle>> {
        let (known, handle) = self.entries.get(&extent.base)?;
        (known == extent).then(|| handle.clone())
    }

    pub fn insert(&mut self, extent: Extent, handle: Result<Handle>) {
        self.remove(extent.base);
        if let Ok(handle) = &handle {
            self.tickets.insert(handle.ticket, extent.base);
        }
        self.entries.insert(extent.base, (extent, handle));
    }

    fn remove(&mut self, base: usize) {
        if let Some((_, Ok(handle))) = self.entries.remove(&base) {
            self.tickets.remove(&handle.ticket);
        }
    }

    /// The ticket of an allocation's pool.
    ///
    /// A new pool can get the handle of a destroyed one, and has no identity of its own. It is the
    /// old one if an earlier allocation still lives, or had the same physical memory.
    pub fn pool_ticket(
        &mut self,
        extent: &Extent,
        export: &Export,
        is_live: impl FnOnce(&Extent) -> bool,
    ) -> Result<u64> {
        let (handle, block) = export.pool;
        let known = self.pools.remove(&handle);
        let (ticket, mut blocks) =
            match known.filter(|pool| pool.blocks.contains(&block) || is_live(&pool.last)) {
                Some(pool) => (pool.ticket, pool.blocks),
                None => (nonce()?, HashSet::new()),
            };
        blocks.extend((block != 0).then_some(block));
        let pool = Pool {
            ticket,
            last: *extent,
            blocks,
            empty_ticks: 0,
        };
        self.pools.insert(handle, pool);
        Ok(ticket)
    }

    pub fn extent_of(&self, ticket: u64) -> Option<Extent> {
        Some(self.entries[self.tickets.get(&ticket)?].0)
    }

    /// Whether the ticket of an allocation or a pool still names it.
    pub fn honours(&self, ticket: u64) -> bool {
        self.tickets.contains_key(&ticket) || self.pools.values().any(|pool| pool.ticket == ticket)
    }

    pub fn extents(&self) -> Vec<Extent> {
        self.entries.values().map(|entry| entry.0).collect()
    }

    /// Forgets what was `freed`, and the pools that have long been empty.
    pub fn tick(&mut self, freed: &[Extent]) {
        for extent in freed {
            if self.find(extent).is_some() {
                self.remove(extent.base);
            }
        }
        let handles = self.entries.values().flat_map(|entry| &entry.1);
        let in_use = HashSet::<u64>::from_iter(handles.map(|handle| handle.pool));
        self.pools.retain(|_, pool| {
            pool.empty_ticks = match in_use.contains(&pool.ticket) {
                true => 0,
                false => pool.empty_ticks + 1,
            };
            pool.empty_ticks <= POOL_TICKS
        });
    }
}
