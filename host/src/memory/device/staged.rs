//! A buffer in GPU memory, and the copies under way to or from it.

use super::copier::Fate;
use super::staging::Staging;
use super::{Copier, Vendor};
use crate::memory::Span;
use crate::{Error, Result};
use polyrail_loader::abi::{DeviceCopy, Direction, Extent, MemoryKind, Token};
use std::cell::RefCell;
use std::fmt::Debug;
use std::{ops::Range, sync::Arc};

/// A contiguous part of the buffer, in one allocation. A gather list may have some in host memory.
#[derive(Debug)]
pub(super) struct Run {
    /// Its offset in the buffer.
    pub start: usize,
    pub span: Span,
    pub extent: Extent,
}

impl Run {
    /// Whether all of it is in its allocation, and that is of this kind.
    pub fn is_within(&self, kind: MemoryKind) -> bool {
        let skip = self.span.data.addr().wrapping_sub(self.extent.base);
        self.extent.kind == kind && skip.saturating_add(self.span.length) <= self.extent.length
    }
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
    pub(super) runs: Vec<Run>,
    flights: RefCell<Flights>,
    pub(super) staging: RefCell<Staging>,
}

impl Staged {
    pub(super) fn new(vendor: &Arc<Vendor>, copier: Arc<Copier>, runs: Vec<Run>) -> Self {
        let mut extents = runs.iter().map(|run| run.extent);
        Self {
            vendor: vendor.clone(),
            copier,
            extent: (extents.find(|it| it.kind != MemoryKind::HOST)).unwrap_or(Extent::HOST),
            length: runs.last().map_or(0, |run| run.start + run.span.length),
            runs,
            flights: RefCell::default(),
            staging: RefCell::default(),
        }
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

    /// Copies the buffer's first bytes to host memory, once those on their way in have landed.
    #[cold]
    pub fn read(&self, target: &mut [u8]) {
        self.flush();
        self.wait_until_at_most(0);
        // SAFETY: the target has the range's length, and lasts through the wait.
        unsafe {
            self.start(
                0..target.len(),
                Other::ToHost(target.as_mut_ptr() as usize),
                None,
            )
        };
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

    /// Waits until the copies of no more than this many pieces are running.
    pub(super) fn wait_until_at_most(&self, pieces: usize) {
        let count = || {
            let running = &self.flights.borrow().running;
            running.chunk_by(|a, b| a.offset == b.offset).count()
        };
        while self.is_copying() && count() > pieces {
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
