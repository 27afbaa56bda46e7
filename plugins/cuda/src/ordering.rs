//! Making the application's synchronous copies truly so.
//!
//! `cudaMemcpy` to a GPU may return before its bytes have arrived, and a NIC or a stream of ours
//! would then overtake it. A flag on the allocation stops that. Virtual and pooled memory take no
//! such flag, so for them it goes on the context.

use crate::context::within;
use crate::library::{call, check, functions};
use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
use polyrail_gpu::Owner;
use polyrail_plugin_api::Result;
use std::collections::HashSet;
use std::sync::{Mutex, PoisonError};

/// `CU_CTX_SYNC_MEMOPS` of CUDA 12.1.
const SYNC_MEMOPS: u32 = 0x80;
const LEGACY_STREAM: usize = 0;

/// Sets an allocation's flag, which also waits for the copies already made.
pub(crate) fn flag_allocation(owner: Owner, address: usize) -> Result<()> {
    let name = CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
    // SAFETY: the value has its attribute's type.
    within(owner, || unsafe {
        call!(cuPointerSetAttribute(&1, name, address))
    })
}

/// The contexts that have had no copy return early since they were last waited for.
#[derive(Default)]
pub(crate) struct Flagged(Mutex<HashSet<Owner>>);

impl Flagged {
    /// Sets a context's flag, and waits for the copies made without it.
    pub(crate) fn settle(&self, owner: Owner) -> Result<()> {
        let mut flagged = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the pointers outlive the calls, which concern the current context.
        within(owner, || unsafe {
            let flags: u32 = call!(cuCtxGetFlags(_))?;
            if flags & SYNC_MEMOPS != 0 && flagged.contains(&owner) {
                return Ok(());
            }
            flagged.remove(&owner);
            // Without the flag, as on CUDA 12.0, each transfer waits.
            let set = functions().cuCtxSetFlags;
            let is_set = set.is_some_and(|set| set(flags | SYNC_MEMOPS) == 0);
            // While a blocking stream is being captured, any use of the legacy one would spoil that.
            let mut status = 0;
            if (functions().cuStreamIsCapturing)(LEGACY_STREAM, &raw mut status) == 0 {
                let waited = (functions().cuStreamSynchronize)(LEGACY_STREAM);
                check("waiting for the application's copies", waited)?;
                flagged.extend(is_set.then_some(owner));
            }
            Ok(())
        })
    }
}
