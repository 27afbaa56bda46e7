//! Memory that peers map without the owner's help.
//!
//! A peer needs a descriptor in the owner's process to open, and a program may have far more regions
//! than descriptors. So regions are parts of one sparse file, the [`Arena`]. Mappings are limited
//! too, so small regions also share those, a [`Slab`] at a time.
//!
//! No part of the file is used twice. Release frees a region's pages, and a stale pointer then
//! reaches only zeros that belong to nobody.

mod arena;
mod key;
mod slab;

use crate::{Shm, address::random};
use arena::Arena;
use key::{Key, Place, stale_key};
use polyrail_plugin_api::optional::{Allocation, Attachment, Sharing};
use polyrail_plugin_api::{Error, Result, Status};
use rustix::param::page_size;
use slab::Slab;
use std::collections::HashMap;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, MutexGuard, PoisonError, Weak};

/// The size of a slab that regions share, with its table, and the longest region that goes there.
const SHARED_SLAB: usize = 2 << 20;
const SMALL: usize = 256 << 10;
/// Reserved huge pages are tried from this length, where one more for the table is little.
const HUGE_FROM: usize = 16 << 20;
/// A file keeps its reservation until it is closed, so each such region has one. This bounds their number.
const MAX_HUGE: usize = 32;

/// One context's regions and attachments. It keeps none of their files or mappings alive.
#[derive(Default)]
pub struct Regions {
    arena: Weak<Arena>,
    /// Where the next small region goes, and how much of that slab is taken.
    shared: (Weak<Slab>, usize),
    huge: Vec<Weak<Arena>>,
    attached: HashMap<Place, Weak<Slab>>,
}

impl Regions {
    /// # Safety
    /// Nothing may be using the memory at `address`.
    unsafe fn slab(&mut self, address: Option<NonNull<u8>>, length: usize) -> Result<Arc<Slab>> {
        let arena = self.arena.upgrade().filter(|arena| !arena.is_inherited());
        let (arena, place) = match arena.and_then(|it| Some((it.take(length)?, it))) {
            Some((place, arena)) => (arena, place),
            None => Arena::starting_with(length)?,
        };
        self.arena = Arc::downgrade(&arena);
        // SAFETY: the caller's promise.
        unsafe { Slab::create(arena, place, address) }.map(Arc::new)
    }

    fn huge_slab(&mut self, length: usize) -> Option<Arc<Slab>> {
        self.huge.retain(|arena| arena.strong_count() > 0);
        if self.huge.len() == MAX_HUGE {
            return None;
        }
        let (arena, place) = Arena::of_huge_pages(length)?;
        self.huge.push(Arc::downgrade(&arena));
        // SAFETY: no address is named. Mapping reserves the pages, so a shortage shows here.
        let slab = unsafe { Slab::create(arena, place, None) };
        slab.ok().map(Arc::new)
    }

    /// A slab with room for a small region, and the offset of that room.
    fn share_slab(&mut self, length: usize) -> Result<(Arc<Slab>, usize)> {
        let (current, start) = (self.shared.0.upgrade(), self.shared.1);
        let fits = |slab: &Arc<Slab>| slab.is_ours() && start + length <= slab.place.length;
        let (slab, start) = match current.filter(fits) {
            Some(slab) => (slab, start),
            // SAFETY: no address is named.
            None => (unsafe { self.slab(None, SHARED_SLAB - page_size()) }?, 0),
        };
        self.shared = (Arc::downgrade(&slab), start + length);
        Ok((slab, start))
    }

    fn peers_slab(&mut self, key: &Key) -> Result<Arc<Slab>> {
        if let Some(slab) = self.attached.get(&key.slab).and_then(Weak::upgrade) {
            return Ok(slab);
        }
        // Only when the map is full, so that the sweep is paid for by the entries since the last.
        if self.attached.len() == self.attached.capacity() {
            self.attached.retain(|_, slab| slab.strong_count() > 0);
            self.attached.try_reserve(self.attached.len() + 1)?;
        }
        let slab = Arc::new(Slab::open(key)?);
        self.attached.insert(key.slab, Arc::downgrade(&slab));
        Ok(slab)
    }
}

/// A region as either side has it mapped.
pub struct Mapped {
    slab: Arc<Slab>,
    key: Key,
}

// SAFETY: the slab maps a file that cannot shrink, and the key's range was checked against it.
unsafe impl Attachment for Mapped {
    fn data(&self) -> NonNull<[u8]> {
        self.slab.bytes(self.key.start, self.key.length)
    }

    fn alive(&self) -> &AtomicU64 {
        self.slab.region_word(self.key.start)
    }
}

/// A region as its owner has it.
pub struct Region(Mapped);

// SAFETY: the pages are a part of a sealed file that was never used, at least as long as asked.
unsafe impl Allocation for Region {
    fn data(&self) -> NonNull<u8> {
        self.0.data().cast()
    }

    fn key(&self) -> Vec<u8> {
        self.0.key.to_bytes()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let Mapped { slab, key } = &self.0;
        slab.release(key.start, key.length);
    }
}

impl Shm {
    fn regions(&self) -> MutexGuard<'_, Regions> {
        self.regions.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Sharing for Shm {
    type Allocation = Region;
    type Attachment = Mapped;

    unsafe fn allocate(&self, address: Option<NonNull<u8>>, asked: usize) -> Result<Region> {
        if asked > isize::MAX as usize / 2 {
            let text = format!("cannot allocate {asked} bytes");
            return Err(Error::new(Status::EXHAUSTED, text));
        }
        let (length, secret) = (asked.next_multiple_of(page_size()), random()? as u64);
        let mut regions = self.regions();
        // Rounding up to huge pages at a fixed address would replace more than was given up.
        let (slab, start) = if address.is_none() && length <= SMALL {
            regions.share_slab(length)?
        } else if address.is_none()
            && length >= HUGE_FROM
            && let Some(slab) = regions.huge_slab(length)
        {
            (slab, 0)
        } else {
            // SAFETY: the caller's promise.
            (unsafe { regions.slab(address, length) }?, 0)
        };
        let key = Key {
            slab: slab.place,
            start,
            length,
            secret,
        };
        slab.region_word(start).store(key.mark(), Ordering::Release);
        Ok(Region(Mapped { slab, key }))
    }

    fn attach(&self, key: &[u8]) -> Result<Mapped> {
        let key = Key::parse(key).ok_or_else(|| Error::invalid("the memory key is damaged"))?;
        let slab = self.regions().peers_slab(&key)?;
        if !slab.holds(&key) {
            return Err(stale_key());
        }
        Ok(Mapped { slab, key })
    }
}
