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

/// How many buffers an inbox has.
#[derive(Clone, Copy)]
pub struct Growth {
    pub first: usize,
    pub most: usize,
    /// The fewest and the most that each peer adds. The latter is all that one can fill.
    pub per_peer: (usize, usize),
}

/// Starts with few buffers, and gains more with each peer and whenever they run low.
pub struct Inbox {
    pub completions: CompletionQueue,
    buffers: Buffers,
    growth: Growth,
    /// The buffers that the device does not have.
    spent: Vec<u32>,
    /// How many completions have been taken, and that count when there was last none waiting.
    pub taken: u64,
    emptied_at: u64,
    ran_low: bool,
}

impl Inbox {
    pub fn new(channel: &Arc<Channel>, growth: Growth, size: usize) -> Result<Self> {
        Ok(Self {
            completions: CompletionQueue::new(channel, growth.most)?,
            buffers: Buffers::new(&channel.domain, growth.first..=growth.most, size)?,
            growth,
            spent: (0..growth.first as u32).rev().collect(),
            taken: 0,
            emptied_at: 0,
            ran_low: false,
        })
    }

    /// The most completions that can be waiting.
    pub fn depth(&self) -> usize {
        self.buffers.count()
    }

    pub fn pinned_bytes(&self) -> usize {
        self.buffers.pinned_bytes()
    }

    /// The next completion, and its buffer, which stays as it is until the next refill.
    #[inline]
    pub fn next(&mut self) -> Option<(ibv_wc, u32)> {
        let Some(completion) = self.completions.take() else {
            self.emptied_at = self.taken;
            return None;
        };
        let index = completion.wr_id() as u32;
        self.spent.push(index);
        self.taken += 1;
        self.ran_low |= 2 * (self.taken - self.emptied_at) as usize >= self.depth();
        Some((completion, index))
    }

    #[inline]
    pub fn bytes(&mut self, index: u32, length: usize) -> &[u8] {
        self.buffers.bytes(index).get(..length).unwrap_or_default()
    }

    /// The next completion, and the bytes that came with it.
    #[inline]
    pub fn take(&mut self) -> Option<(ibv_wc, &[u8])> {
        let (completion, index) = self.next()?;
        Some((completion, self.bytes(index, completion.len())))
    }

    /// Gives the spent buffers back in whole batches, with more if so many peers need them.
    #[inline]
    pub fn refill(&mut self, queue: &impl ReceiveQueue, peers: usize) -> Result<()> {
        let share = match std::mem::take(&mut self.ran_low) {
            true => self.growth.per_peer.1,
            false => self.growth.per_peer.0,
        };
        if self.depth()
            < self
                .buffers
                .most()
                .min(self.growth.first / 2 + peers * share)
        {
            self.grow();
        }
        while self.spent.len() >= BATCH {
            self.post_batch(queue)?;
        }
        Ok(())
    }

    #[cold]
    fn grow(&mut self) {
        self.spent.extend(self.buffers.grow());
        self.emptied_at = self.taken;
    }

    /// Takes every buffer back from a queue that was reset, with whatever they had received.
    pub fn reclaim(&mut self) {
        while self.completions.take().is_some() {}
        self.spent = (0..self.depth() as u32).collect();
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
