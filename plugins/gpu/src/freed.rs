//! Telling a freed device pointer from host memory.
//!
//! A driver says the same of both: that it does not know the address. The CPU would fault on the
//! first, so an unknown address where device memory once was is tried through the kernel.

use crate::lock;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const MOST_RANGES: usize = 4096;

/// Where device memory has been seen.
pub(crate) struct History {
    /// Bounds of all the ranges, which spare most host pointers the lock.
    lowest: AtomicUsize,
    highest: AtomicUsize,
    /// Ends by starts. The ranges are disjoint.
    ranges: Mutex<BTreeMap<usize, usize>>,
}

impl History {
    pub(crate) fn new() -> Self {
        Self {
            lowest: AtomicUsize::new(usize::MAX),
            highest: AtomicUsize::new(0),
            ranges: Mutex::default(),
        }
    }

    pub(crate) fn note(&self, mut range: Range<usize>) {
        let mut ranges = lock(&self.ranges);
        while let Some((&start, &end)) = ranges.range(..range.end).next_back()
            && end > range.start
        {
            if start <= range.start && range.end <= end {
                return;
            }
            ranges.remove(&start);
            range = start.min(range.start)..end.max(range.end);
        }
        if ranges.len() == MOST_RANGES {
            ranges.pop_last();
        }
        ranges.insert(range.start, range.end);
        self.lowest.fetch_min(range.start, Relaxed);
        self.highest.fetch_max(range.end, Relaxed);
    }

    /// Whether an address that the driver does not know is device memory that was freed.
    pub(crate) fn was_freed(&self, address: usize) -> bool {
        if !(self.lowest.load(Relaxed)..self.highest.load(Relaxed)).contains(&address) {
            return false;
        }
        let mut ranges = lock(&self.ranges);
        let Some((&start, &end)) = ranges.range(..=address).next_back() else {
            return false;
        };
        if address >= end {
            return false;
        }
        let freed = faults(address);
        if !freed {
            // The addresses are host memory's now.
            ranges.remove(&start);
        }
        freed
    }
}

/// Whether the CPU would fault on reading `address`.
pub(crate) fn faults(address: usize) -> bool {
    let mut byte = 0u8;
    let one_byte = |iov_base| libc::iovec {
        iov_base,
        iov_len: 1,
    };
    let (local, remote) = (one_byte((&raw mut byte).cast()), one_byte(address as _));
    // SAFETY: the kernel writes only `byte`, and checks the address that it reads.
    let read = unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) };
    read < 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
}
