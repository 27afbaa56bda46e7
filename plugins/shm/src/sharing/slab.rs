//! A mapped part of an arena: the pages of one or more regions, then one page with their table.
//!
//! The table's first word is not 0 while the owner has the slab. A word for each page of data follows,
//! which holds the mark of the key of the live region that starts there, or else 0.

use super::arena::{Arena, HUGE_PAGE};
use super::key::{Key, Place, stale_key};
use crate::mapping::{Mapping, page_size_of, sealed_length};
use polyrail_plugin_api::Result;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

const IN_USE: usize = 0;

pub struct Slab {
    pub place: Place,
    data: Mapping,
    table: Mapping,
    /// Only the owner has it.
    arena: Option<Arc<Arena>>,
}

/// The place in the table of the region at `start`, unless no region can start there.
fn word_index(start: usize, page: usize) -> Option<usize> {
    Some(1 + start / page).filter(|&index| start.is_multiple_of(page) && index < page / 8)
}

impl Slab {
    /// # Safety
    /// Nothing may be using the memory at `address`.
    pub unsafe fn create(
        arena: Arc<Arena>,
        place: Place,
        address: Option<NonNull<u8>>,
    ) -> Result<Self> {
        // SAFETY: the caller's promise, and the arena set this place aside.
        let mut slab = unsafe { Self::map(&arena.file, arena.page, place, address) }?;
        slab.table.word(IN_USE).store(1, Ordering::Release);
        slab.arena = Some(arena);
        Ok(slab)
    }

    /// Maps a peer's slab, if the key names a live region in it.
    pub fn open(key: &Key) -> Result<Self> {
        let (place, file) = (key.slab, key.slab.open()?);
        let page = page_size_of(&file)?;
        let table = place.offset.saturating_add(place.length);
        let inside = sealed_length(&file).is_some_and(|end| table.saturating_add(page) <= end);
        let index = word_index(key.start, page).filter(|_| inside);
        let offset = table + 8 * index.ok_or_else(stale_key)?;
        // Through a mapping, even a read would give a stale key's table a page again.
        let mut word = [0; 8];
        let read = rustix::io::pread(&file, &mut word, offset as u64);
        if read != Ok(8) || u64::from_ne_bytes(word) != key.mark() {
            return Err(stale_key());
        }
        // SAFETY: the file cannot shrink and holds the place, and no address is named.
        unsafe { Self::map(&file, page, place, None) }
    }

    /// # Safety
    /// The file must hold the place for good, and nothing may be using the memory at `address`.
    unsafe fn map(
        file: &OwnedFd,
        page: usize,
        place: Place,
        address: Option<NonNull<u8>>,
    ) -> Result<Self> {
        // SAFETY: the caller's promise. The data is second so that it lands just below the table,
        // where the kernel joins the two.
        let (table, data) = unsafe {
            (
                Mapping::part(file, place.offset + place.length, page, None)?,
                Mapping::part(file, place.offset, place.length, address)?,
            )
        };
        if place.length >= HUGE_PAGE {
            data.prefer_huge_pages();
        }
        Ok(Self {
            place,
            data,
            table,
            arena: None,
        })
    }

    /// The arena, unless the slab is a peer's or, after a fork, the parent's.
    fn own_arena(&self) -> Option<&Arena> {
        self.arena.as_deref().filter(|arena| !arena.is_inherited())
    }

    pub fn is_ours(&self) -> bool {
        self.own_arena().is_some()
    }

    pub fn bytes(&self, start: usize, length: usize) -> NonNull<[u8]> {
        assert!(start <= self.data.len() && length <= self.data.len() - start);
        // SAFETY: the offset is inside the mapping.
        NonNull::slice_from_raw_parts(unsafe { self.data.start().add(start) }, length)
    }

    /// The word of the region at `start`.
    pub fn region_word(&self, start: usize) -> &AtomicU64 {
        let index = word_index(start, self.table.len());
        self.table.word(index.expect("a region starts there"))
    }

    /// Whether the key names a live region here.
    pub fn holds(&self, key: &Key) -> bool {
        word_index(key.start, self.table.len())
            .is_some_and(|index| self.table.word(index).load(Ordering::Acquire) == key.mark())
    }

    /// Tells the peers that a region is gone, and only then frees its pages.
    pub fn release(&self, start: usize, length: usize) {
        if let Some(arena) = self.own_arena() {
            self.region_word(start).store(0, Ordering::SeqCst);
            arena.free(self.place.offset + start, length);
        }
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        if let Some(arena) = self.own_arena() {
            arena.free(self.place.offset, self.place.length + self.table.len());
        } else if self.table.word(IN_USE).load(Ordering::Acquire) == 0 {
            // What this process touched after the owner's release got pages that nobody else would free.
            self.data.discard(0, self.data.len());
            self.table.discard(0, self.table.len());
        }
    }
}
