//! Host buffers that a GPU copies with at full speed. Pinning is slow, so they are kept.

use super::lock;
use crate::memory::Pages;
use polyrail_loader::abi::Extent;
use polyrail_loader::driver::{DeviceLease, DeviceMemory};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

pub(super) const SMALLEST: usize = 4 << 10;
/// The bytes pinned at a time: one huge page.
const SLAB: usize = 2 << 20;

#[derive(Debug)]
pub(super) struct Pool {
    module: Arc<DeviceMemory>,
    shelves: Mutex<Shelves>,
}

#[derive(Debug, Default)]
struct Shelves {
    /// The addresses of idle chunks, by size.
    free: BTreeMap<usize, Vec<usize>>,
    /// Each is unpinned, then unmapped.
    slabs: Vec<(DeviceLease, Pages)>,
    /// The bytes that may still be pinned.
    room: usize,
}

/// Host bytes that stay at one address.
#[derive(Debug)]
pub(super) struct Chunk {
    pub address: usize,
    pub size: usize,
    /// The pool that it returns to, or its own allocation.
    home: Result<Arc<Pool>, Vec<u8>>,
}

impl Chunk {
    /// For when the pool is spent: slower, but no transfer ever waits for another's buffers.
    pub fn unpinned(size: usize) -> Self {
        // A panic fails the worker with an error, where a failed allocation would end the process.
        let mut bytes =
            bytemuck::allocation::try_zeroed_vec(size).expect("memory to stage a GPU's bytes in");
        Self {
            address: bytes.as_mut_ptr() as usize,
            size,
            home: Err(bytes),
        }
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if let Ok(pool) = &self.home {
            let free = &mut lock(&pool.shelves).free;
            free.entry(self.size).or_default().push(self.address);
        }
    }
}

impl Pool {
    pub fn new(module: &Arc<DeviceMemory>, limit: usize) -> Arc<Self> {
        Arc::new(Self {
            module: module.clone(),
            shelves: Mutex::new(Shelves {
                room: limit,
                ..Shelves::default()
            }),
        })
    }

    /// A chunk of at least `length` bytes, for copies with the GPU of `beside`.
    pub fn take(self: &Arc<Self>, length: usize, beside: &Extent) -> Option<Chunk> {
        let size = length.max(SMALLEST).next_power_of_two();
        let mut shelves = lock(&self.shelves);
        if shelves.free.get(&size).is_none_or(Vec::is_empty) {
            self.grow(&mut shelves, size, beside);
        }
        let mut fitting = shelves.free.range_mut(size..);
        fitting.find_map(|(&size, free)| {
            Some(Chunk {
                address: free.pop()?,
                size,
                home: Ok(self.clone()),
            })
        })
    }

    fn grow(&self, shelves: &mut Shelves, size: usize, beside: &Extent) {
        let length = size.max(SLAB);
        let Some(room) = shelves.room.checked_sub(length) else {
            return;
        };
        // SAFETY: with no address, nothing is replaced.
        let Ok(pages) = (unsafe { Pages::new(None, length) }) else {
            return;
        };
        let range = pages.address..pages.address + length;
        // SAFETY: the slab keeps the pages until after its lease.
        match unsafe { self.module.pin(beside, range.clone()) } {
            Ok(lease) => {
                let free = shelves.free.entry(size).or_default();
                free.extend(range.step_by(size));
                shelves.slabs.push((lease, pages));
                shelves.room = room;
            }
            Err(error) => {
                polyrail_log::info!("GPU copies will use memory that is not pinned: {error}")
            }
        }
    }
}
