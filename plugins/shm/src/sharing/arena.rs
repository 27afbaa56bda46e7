//! The file that a process's regions are parts of.
#![forbid(unsafe_code)]

use super::key::{FILE_NAME, Place};
use crate::mapping::{file_size_limit, page_size_of, sealed_file};
use polyrail_plugin_api::{Context, Error, Result, Status};
use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Only the pages in use cost anything, so the file is long enough to last. A new one follows it if not.
const LENGTH: usize = if usize::BITS < 64 {
    1 << 30
} else {
    1 << (usize::BITS - 14)
};
/// A transparent huge page needs an aligned offset.
pub const HUGE_PAGE: usize = 2 << 20;

pub struct Arena {
    /// Kept open, since peers find it by its number.
    pub file: OwnedFd,
    pub page: usize,
    pid: u32,
    inode: u64,
    length: usize,
    taken: AtomicUsize,
}

impl Arena {
    /// A new arena, and the place in it of a first slab with `length` bytes of data.
    pub fn starting_with(length: usize) -> Result<(Arc<Self>, Place)> {
        let needed = length + rustix::param::page_size();
        let total = LENGTH.min(file_size_limit()).max(needed);
        Self::create(total, MemfdFlags::empty(), length)
    }

    /// The same for one slab in reserved huge pages, unless there are none or they would be wasteful.
    pub fn of_huge_pages(length: usize) -> Option<(Arc<Self>, Place)> {
        let probe = fs::memfd_create(FILE_NAME, MemfdFlags::HUGETLB | MemfdFlags::CLOEXEC).ok()?;
        let page = page_size_of(probe).ok().filter(|page| length / page >= 8)?;
        let length = length.next_multiple_of(page);
        Self::create(length + page, MemfdFlags::HUGETLB, length).ok()
    }

    fn create(length: usize, flags: MemfdFlags, first: usize) -> Result<(Arc<Self>, Place)> {
        let file = sealed_file(FILE_NAME, length, flags)?;
        // Files start open to all; the mode is what an attacher's open is checked against.
        fs::fchmod(&file, Mode::RUSR | Mode::WUSR).context("cannot protect shared memory")?;
        let status = fs::fstat(&file).context("cannot examine shared memory")?;
        let arena = Arc::new(Self {
            page: page_size_of(&file)?,
            file,
            pid: std::process::id(),
            inode: status.st_ino,
            length,
            taken: AtomicUsize::new(0),
        });
        let too_long = || Error::new(Status::EXHAUSTED, format!("cannot allocate {first} bytes"));
        let place = arena.take(first).ok_or_else(too_long)?;
        Ok((arena, place))
    }

    /// Whether this is a forked child, which shares the file and must leave it to its parent.
    pub fn is_inherited(&self) -> bool {
        self.pid != std::process::id()
    }

    /// Sets aside `length` bytes and a page for their table, unless the file is used up.
    pub fn take(&self, length: usize) -> Option<Place> {
        let alignment = if length < HUGE_PAGE { 1 } else { HUGE_PAGE };
        let start = |taken: usize| taken.next_multiple_of(alignment);
        let end = |taken| Some(start(taken) + length + self.page).filter(|&it| it <= self.length);
        Some(Place {
            pid: self.pid,
            descriptor: self.file.as_raw_fd() as u32,
            inode: self.inode,
            offset: start(self.taken.fetch_update(Relaxed, Relaxed, end).ok()?),
            length,
        })
    }

    /// Gives pages back to the kernel, in every process that maps them, even one that has locked them.
    pub fn free(&self, offset: usize, length: usize) {
        // A late touch of a freed huge page could raise SIGBUS. Those go with their own file.
        if self.page != rustix::param::page_size() {
            return;
        }
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // After a refusal they go with the file.
        let _ = rustix::io::retry_on_intr(|| {
            fs::fallocate(&self.file, punch, offset as u64, length as u64)
        });
    }
}
