//! Receiving: buffers that are posted, filled, read and posted again.

use super::{BATCH, Buffers, Channel, CompletionQueue, Domain, Raw, checked};
use ibverbs_sys::*;
use polyrail_plugin_api::{Context, Result};
use std::{ffi::c_int, ptr::null_mut, sync::Arc};

/// Takes receive buffers.
pub trait ReceiveQueue {
    /// # Safety
    /// `chain` must be a valid list, whose memory the device may write.
    unsafe fn post_receives(&self, chain: *mut ibv_recv_wr) -> c_int;
}

/// A receive queue that many queue pairs draw on.
pub struct SharedQueue {
    pub(super) raw: Raw<ibv_srq>,
    _domain: Arc<Domain>,
}

impl SharedQueue {
    pub fn new(domain: &Arc<Domain>, depth: usize) -> Result<Arc<Self>> {
        let mut wanted = ibv_srq_init_attr::default();
        (wanted.attr.max_wr, wanted.attr.max_sge) = (depth as u32, 1);
        // SAFETY: the domain is live and `wanted` outlives the call.
        let raw = Raw::new(unsafe { ibv_create_srq(domain.protection.get(), &raw mut wanted) });
        Ok(Arc::new(Self {
            raw: raw.context("cannot make a shared receive queue")?,
            _domain: domain.clone(),
        }))
    }
}

impl ReceiveQueue for SharedQueue {
    unsafe fn post_receives(&self, chain: *mut ibv_recv_wr) -> c_int {
        // SAFETY: the queue and its context are live, and the caller's promise.
        unsafe {
            let post = (*(*self.raw.get()).context).ops.post_srq_recv;
            post.expect("the provider made this queue")(self.raw.get(), chain, &mut null_mut())
        }
    }
}

impl Drop for SharedQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold it, so they are gone.
        unsafe { ibv_destroy_srq(self.raw.get()) };
    }
}

pub struct Inbox {
    pub completions: CompletionQueue,
    buffers: Buffers,
    /// The buffers that the device does not have.
    spent: Vec<u32>,
    /// How many completions have been taken.
    pub taken: u64,
}

impl Inbox {
    pub fn new(channel: &Arc<Channel>, count: usize, size: usize) -> Result<Self> {
        Ok(Self {
            completions: CompletionQueue::new(channel, count)?,
            buffers: Buffers::new(&channel.domain, count, size)?,
            spent: (0..count as u32).rev().collect(),
            taken: 0,
        })
    }

    /// The most completions that can be waiting.
    pub fn depth(&self) -> usize {
        self.buffers.count
    }

    /// The next completion, and the bytes that came with it.
    #[inline]
    pub fn take(&mut self) -> Option<(ibv_wc, &[u8])> {
        let completion = self.completions.take()?;
        let index = completion.wr_id() as u32;
        self.spent.push(index);
        self.taken += 1;
        let bytes = self.buffers.bytes(index).get(..completion.len());
        Some((completion, bytes.unwrap_or_default()))
    }

    /// Gives the spent buffers back, in whole batches.
    #[inline]
    pub fn refill(&mut self, queue: &impl ReceiveQueue) -> Result<()> {
        while self.spent.len() >= BATCH {
            self.post_batch(queue)?;
        }
        Ok(())
    }

    fn post_batch(&mut self, queue: &impl ReceiveQueue) -> Result<()> {
        let mut pieces = [ibv_sge::default(); BATCH];
        let mut requests = [ibv_recv_wr::default(); BATCH];
        let mut chain = null_mut();
        let batch = self.spent.drain(self.spent.len() - BATCH..);
        for ((index, piece), request) in batch.zip(&mut pieces).zip(&mut requests) {
            *piece = self.buffers.piece(index, usize::MAX);
            *request = ibv_recv_wr {
                wr_id: index.into(),
                next: chain,
                sg_list: piece,
                num_sge: 1,
            };
            chain = request;
        }
        // SAFETY: the chain lives through the call, and its buffers are not read until they complete.
        checked(unsafe { queue.post_receives(chain) }).context("cannot post receive buffers")
    }
}
