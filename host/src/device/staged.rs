//! A buffer in GPU memory, and the copies under way to or from it.

use super::copier::Fate;
use super::staging::Staging;
use super::{Copier, Mapped, Vendor};
use crate::memory::{Buffer, Span};
use crate::wire::Share;
use crate::{Error, Result};
use polyrail_loader::abi::{DeviceCopy, Direction, Extent, MemoryKind, Token};
use std::cell::RefCell;
use std::fmt::Debug;
use std::{ops::Range, sync::Arc};

/// A contiguous part of the buffer. A gather list may have some in host memory.
#[derive(Debug)]
pub(super) struct Run {
    start: usize,
    pub span: Span,
    pub extent: Extent,
}

/// What keeps the other end of a copy valid.
type Keeper = Option<Arc<dyn Debug + Send + Sync>>;

#[derive(Debug)]
struct Flight {
    token: Token,
    /// The start of the piece that it is part of, which is ready only as a whole.
    offset: usize,
    keeper: Keeper,
}

#[derive(Debug, Default)]
struct Flights {
    running: Vec<Flight>,
    error: Option<Error>,
    lost: bool,
}

/// The other end of a copy, and which way the bytes go.
#[derive(Clone, Copy)]
pub(super) enum Other {
    ToHost(usize),
    FromHost(usize),
    FromGpu(usize),
}

/// Dropping it waits for its copies.
#[derive(Debug)]
pub(crate) struct Staged {
    pub(super) vendor: Arc<Vendor>,
    copier: Arc<Copier>,
    /// The first allocation that it lies in.
    pub(super) extent: Extent,
    pub(super) length: usize,
    runs: Vec<Run>,
    flights: RefCell<Flights>,
    pub(super) staging: RefCell<Staging>,
}

impl Staged {
    /// `found` has the allocation of each piece that is a GPU's, after the piece's offset.
    pub(super) fn new(
        vendor: &Arc<Vendor>,
        copier: Arc<Copier>,
        extent: Extent,
        buffer: &Buffer,
        found: &[(usize, Extent)],
    ) -> Self {
        let run = |(start, span)| Run {
            start,
            span,
            extent: found
                .binary_search_by_key(&start, |entry| entry.0)
                .map_or(Extent::HOST, |index| found[index].1),
        };
        Self {
            vendor: vendor.clone(),
            copier,
            extent,
            length: buffer.len(),
            runs: buffer.spans().map(run).collect(),
            flights: RefCell::default(),
            staging: RefCell::default(),
        }
    }

    /// The buffer, if it is one run within one allocation of the GPU's own memory.
    pub(super) fn only_run(&self) -> Option<&Run> {
        let [run] = &self.runs[..] else {
            return None;
        };
        let room = run.extent.length - (run.span.data.addr() - run.extent.base);
        (run.extent.kind == MemoryKind::DEVICE && run.span.length <= room).then_some(run)
    }

    /// Whether a local peer might copy straight from it.
    pub fn is_shareable(&self) -> bool {
        self.only_run().is_some()
    }

    /// Whether `share` is memory that this buffer's module reaches on this machine.
    pub fn is_beside(&self, host: u64, share: &Share) -> bool {
        share.host == host && share.module == self.vendor.name
    }

    /// Lets a local peer copy straight from it.
    pub fn share(&self, host: u64) -> Option<Share> {
        let run = self.only_run()?;
        let share = self
            .vendor
            .share(host, &run.extent, run.span.data.addr(), true);
        (!share.handle.is_empty()).then_some(share)
    }

    /// Maps `length` bytes, `skip` bytes into what a peer shares, if the driver can.
    pub fn map(&self, host: u64, share: &Share, skip: u64, length: usize) -> Option<Mapped> {
        let usable = self.is_beside(host, share) && !share.handle.is_empty();
        usable.then(|| self.vendor.map(&self.extent, share, skip, length))?
    }

    /// Starts to fill the buffer from a peer's GPU memory.
    pub fn fill_from(&self, source: Mapped) {
        let (other, keeper) = (Other::FromGpu(source.address), Arc::new(source.lease));
        // SAFETY: the lease keeps the mapping, which `Vendor::map` checked for this length.
        unsafe { self.start(0..source.length, other, Some(keeper)) }
    }

    /// Fills the buffer from host memory, and waits.
    ///
    /// # Safety
    /// `source` must be readable for the buffer's length.
    #[cold]
    pub unsafe fn copy_from(&self, source: *const u8) {
        // SAFETY: the caller's promise, which lasts through the wait.
        unsafe { self.start(0..self.length, Other::FromHost(source as usize), None) };
        self.wait_until_at_most(0);
    }

    /// Copies the buffer to host memory, and waits.
    ///
    /// # Safety
    /// `target` must be writable for the buffer's length.
    #[cold]
    pub unsafe fn copy_to(&self, target: *mut u8) {
        // SAFETY: as in `copy_from`.
        unsafe { self.start(0..self.length, Other::ToHost(target as usize), None) };
        self.wait_until_at_most(0);
    }

    /// Starts the copies for the part of `range` that is in the buffer, unless one has failed.
    ///
    /// # Safety
    /// The other end must be valid for the range's length while `keeper` lives or, with none, until
    /// the copies have been waited for.
    pub(super) unsafe fn start(&self, range: Range<usize>, other: Other, keeper: Keeper) {
        let flights = &mut *self.flights.borrow_mut();
        let later = self.runs.partition_point(|run| run.start <= range.start);
        for run in &self.runs[later.saturating_sub(1)..] {
            let offset = range.start.max(run.start);
            let end = range.end.min(run.start + run.span.length);
            if offset >= end || flights.error.is_some() {
                break;
            }
            let here = run.span.data as usize + (offset - run.start);
            let (skip, length) = (offset - range.start, end - offset);
            let on_gpu = run.extent.kind != MemoryKind::HOST;
            let (destination, source, direction) = match other {
                Other::ToHost(there) => (there + skip, here, Direction::TO_HOST),
                Other::FromHost(there) => (here, there + skip, Direction::FROM_HOST),
                Other::FromGpu(there) if on_gpu => (here, there + skip, Direction::ON_DEVICE),
                Other::FromGpu(there) => (here, there + skip, Direction::TO_HOST),
            };
            if !on_gpu && !matches!(other, Other::FromGpu(_)) {
                // SAFETY: both ends are host memory, by the promises of the caller and the buffer.
                unsafe { std::ptr::copy(source as *const u8, destination as *mut u8, length) };
                continue;
            }
            let copy = DeviceCopy {
                destination,
                source,
                length,
                direction,
                extent: if on_gpu { run.extent } else { self.extent },
                token: Token(0),
            };
            // SAFETY: the flight holds the keeper, and this value outlives its flights.
            match unsafe { self.copier.start(copy) } {
                Ok(token) => flights.running.push(Flight {
                    token,
                    offset: range.start,
                    keeper: keeper.clone(),
                }),
                Err(cause) => flights.error = Some(self.vendor.error(&cause)),
            }
        }
    }

    /// Forgets the copies that the last poll saw end, and counts the others that start before `end`.
    pub(super) fn running_before(&self, end: usize) -> usize {
        let Flights {
            running,
            error,
            lost,
        } = &mut *self.flights.borrow_mut();
        running.retain_mut(|flight| {
            let cause = match self.copier.fate(flight.token) {
                Fate::Running => return true,
                Fate::Ended(Ok(())) => return false,
                Fate::Ended(Err(cause)) => cause,
                Fate::Lost(cause) => {
                    std::mem::forget(flight.keeper.take());
                    *lost = true;
                    cause
                }
            };
            error.get_or_insert_with(|| self.vendor.error(&cause));
            false
        });
        running.iter().filter(|flight| flight.offset < end).count()
    }

    /// Whether any copy was still running at the last poll.
    pub fn is_copying(&self) -> bool {
        self.running_before(usize::MAX) > 0
    }

    pub(super) fn wait_until_at_most(&self, copies: usize) {
        while self.running_before(usize::MAX) > copies {
            self.copier.poll();
        }
    }

    /// The first failure of a copy, if there was one.
    pub fn status(&self) -> Result<()> {
        self.flights.borrow().error.clone().map_or(Ok(()), Err)
    }

    /// Whether a broken plugin may still touch the buffer.
    pub fn is_lost(&self) -> bool {
        self.flights.borrow().lost
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        self.wait_until_at_most(0);
    }
}
