//! Copying straight from the GPU memory of another process on this machine.

use super::staged::Other;
use super::{Staged, Vendor};
use crate::wire::{Share, SharedPiece};
use polyrail_loader::abi::{MemoryKind, Status};
use polyrail_loader::driver::{self, DeviceLease};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::Arc;

/// Bytes in a local peer's GPU memory: each piece's addresses here, and what keeps them mapped.
pub(crate) struct Mapped(Vec<(Range<usize>, Arc<DeviceLease>)>);

impl Vendor {
    /// Says that memory is this module's, and no more.
    pub(super) fn mention(&self, host: u64) -> Share {
        Share {
            host,
            module: self.name.to_owned(),
            handles: Vec::new(),
            pieces: Vec::new(),
        }
    }

    fn report(&self, what: &'static str, cause: &driver::Error) {
        match cause.status() {
            // The module does not offer this, or a setting has turned it off.
            Status::UNAVAILABLE => polyrail_log::debug!("{what}: {cause}"),
            _ => self.warn_of_staging(what, cause),
        }
    }
}

impl Staged {
    /// Whether a local peer might copy straight from it.
    pub fn is_shareable(&self) -> bool {
        self.runs
            .iter()
            .all(|run| run.is_within(MemoryKind::DEVICE))
    }

    /// Whether `share` is memory that this buffer's module reaches on this machine.
    pub fn is_beside(&self, host: u64, share: &Share) -> bool {
        share.host == host && share.module == self.vendor.name
    }

    /// Tells a peer that the buffer is a GPU's, with no way to map it.
    pub fn mention(&self, host: u64) -> Share {
        self.vendor.mention(host)
    }

    /// Lets a local peer copy straight from it, if that can be said in about `room` bytes.
    pub fn share(&self, host: u64, room: usize) -> Option<Share> {
        if !self.is_shareable() {
            return None;
        }
        let (vendor, mut share) = (&self.vendor, self.mention(host));
        let (mut size, mut numbers) = (share.pack().len(), FxHashMap::default());
        for run in &self.runs {
            let next = share.handles.len() as u16;
            let allocation = *numbers.entry(run.extent.base).or_insert(next);
            if allocation == next {
                let refused =
                    |cause: &_| vendor.report("it cannot be shared with other processes", cause);
                let handle = vendor
                    .module
                    .export(&run.extent)
                    .inspect_err(refused)
                    .ok()?;
                size += Share::OVERHEADS.1 + handle.len();
                share.handles.push(handle);
            }
            let offset = (run.span.data.addr() - run.extent.base) as u64;
            let length = run.span.length as u64;
            match share.pieces.last_mut() {
                Some(last)
                    if (last.allocation, last.offset + last.length) == (allocation, offset) =>
                {
                    last.length += length
                }
                _ => {
                    size += Share::OVERHEADS.0;
                    share.pieces.push(SharedPiece {
                        allocation,
                        offset,
                        length,
                    });
                }
            }
            if size > room.min(Share::LONGEST) {
                let cause = format!(
                    "only the first {} fit in a frame; use several operations",
                    share.pieces.len() - 1
                );
                vendor.warn_of_staging("a buffer has too many pieces to list", cause);
                return None;
            }
        }
        Some(share)
    }

    /// Maps the first `length` bytes of what a peer shares, if the driver can.
    pub fn map(&self, host: u64, share: &Share, mut length: usize) -> Option<Mapped> {
        if !self.is_beside(host, share) {
            return None;
        }
        let (vendor, mut mapped) = (&self.vendor, Vec::new());
        let mut leases = vec![None::<Arc<DeviceLease>>; share.handles.len()];
        let mut pieces = share.pieces.iter();
        while length > 0 {
            let piece = pieces.next()?;
            let index = usize::from(piece.allocation);
            let lease = match leases.get_mut(index)? {
                Some(lease) => lease,
                unmapped => {
                    let refused =
                        |cause: &_| vendor.report("another process's cannot be mapped", cause);
                    let lease = vendor.module.import(&self.extent, &share.handles[index]);
                    unmapped.insert(Arc::new(lease.inspect_err(refused).ok()?))
                }
            };
            let offset = usize::try_from(piece.offset).ok()?;
            let wanted = length.min(usize::try_from(piece.length).ok()?);
            lease.length.checked_sub(offset)?.checked_sub(wanted)?;
            let start = lease.address + offset;
            mapped.push((start..start + wanted, lease.clone()));
            length -= wanted;
        }
        Some(Mapped(mapped))
    }

    /// Starts to fill the buffer from a peer's GPU memory.
    pub fn fill_from(&self, source: Mapped) {
        let mut offset = 0;
        for (piece, lease) in source.0 {
            let range = offset..offset + piece.len();
            offset = range.end;
            // SAFETY: the lease keeps the mapping, in which `map` found the piece to lie.
            unsafe { self.start(range, Other::FromGpu(piece.start), Some(lease)) }
        }
    }
}
