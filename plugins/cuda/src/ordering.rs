//! Keeping transfers behind the application's synchronous copies.
//!
//! `cudaMemcpy` to a GPU may return before its bytes have arrived, and a NIC or a stream of ours
//! would then overtake it. A flag on the allocation stops that. Virtual and pooled memory take no
//! such flag, so for them each operation waits for the null stream. A whole context can have the flag
//! too, but setting it waits for every kernel and spoils any capture, so that is left to the application.

use crate::context::within;
use crate::library::{call, check, functions};
use cudarc::driver::sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
use polyrail_gpu::Owner;
use polyrail_plugin_api::Result;

/// `CU_CTX_SYNC_MEMOPS` of CUDA 12.1.
const SYNC_MEMOPS: u32 = 0x80;
const NULL_STREAM: usize = 0;

/// Sets an allocation's flag, which also waits for the copies already made.
pub(crate) fn flag_allocation(owner: Owner, address: usize) -> Result<()> {
    let name = CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
    // SAFETY: the value has its attribute's type.
    within(owner, || unsafe {
        call!(cuPointerSetAttribute(&1, name, address))
    })
}

/// Waits for the copies that may have returned early in a context.
pub(crate) fn await_copies(owner: Owner) -> Result<()> {
    // SAFETY: the pointers outlive the calls, which concern the current context.
    within(owner, || unsafe {
        let (flags, mut status): (u32, _) = (call!(cuCtxGetFlags(_))?, 0);
        // While a blocking stream is being captured, any use of the null one would spoil that.
        if flags & SYNC_MEMOPS != 0
            || (functions().cuStreamIsCapturing)(NULL_STREAM, &raw mut status) != 0
        {
            return Ok(());
        }
        let waited = (functions().cuStreamSynchronize)(NULL_STREAM);
        check("waiting for the application's copies", waited)
    })
}
