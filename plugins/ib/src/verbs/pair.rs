//! Queue pairs and address handles.

use super::completions::Queue;
use super::work::QUEUE_KEY;
use super::{CompletionQueue, Domain, Raw, ReceiveQueue, SharedQueue, checked};
use ibverbs_sys::{ibv_qp_attr_mask as Mask, ibv_qp_state::*, ibv_qp_type::*, *};
use polyrail_plugin_api::{Context, Result};
use std::sync::{Arc, OnceLock};
use std::{ffi::c_int, ptr::null_mut};

/// The limits on inline data that devices are known to have, longest first.
const INLINE_LIMITS: [u32; 9] = [512, 216, 128, 101, 96, 64, 48, 32, 0];

/// What a queue pair is made from.
pub struct Shape<'a> {
    /// RC, or else UD.
    pub reliable: bool,
    pub sends: &'a CompletionQueue,
    pub receives: &'a CompletionQueue,
    pub shared: Option<&'a Arc<SharedQueue>>,
    pub capacity: ibv_qp_cap,
}

type Post = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;

pub struct QueuePair {
    pub(super) raw: Raw<ibv_qp>,
    pub(super) post: Post,
    pub number: u32,
    /// The most bytes that a work request may carry inline.
    pub inline: usize,
    /// Set once it is [enrolled](Self::enrol).
    nonce: OnceLock<u32>,
    parts: ([Arc<Queue>; 2], Option<Arc<SharedQueue>>),
}

impl QueuePair {
    pub fn new(shape: Shape<'_>) -> Result<Self> {
        let queues = [shape.sends.shared.clone(), shape.receives.shared.clone()];
        let domain = &queues[0].channel.domain;
        let mut capacity = shape.capacity;
        // No query tells how much a device takes inline.
        let raw = loop {
            let mut wanted = ibv_qp_init_attr {
                send_cq: queues[0].raw.get(),
                recv_cq: queues[1].raw.get(),
                srq: shape.shared.map_or(null_mut(), |shared| shared.raw.get()),
                cap: capacity,
                qp_type: if shape.reliable {
                    IBV_QPT_RC
                } else {
                    IBV_QPT_UD
                },
                ..Default::default()
            };
            // SAFETY: everything that `wanted` names is live, and is held until `drop`.
            match Raw::new(unsafe { ibv_create_qp(domain.protection.get(), &raw mut wanted) }) {
                Err(_) if capacity.max_inline_data > 0 => {
                    let is_less = |limit: &u32| *limit < capacity.max_inline_data;
                    capacity.max_inline_data = INLINE_LIMITS.into_iter().find(is_less).unwrap_or(0);
                }
                made => {
                    break made.context(format!("cannot make a queue pair on {}", domain.name))?;
                }
            }
        };
        // SAFETY: the queue pair was just made, in a live context.
        let (number, post) =
            unsafe { ((*raw.get()).qp_num, (*domain.context.get()).ops.post_send) };
        Ok(Self {
            raw,
            post: post.expect("every provider sends"),
            number,
            inline: capacity.max_inline_data as usize,
            nonce: OnceLock::new(),
            parts: (queues, shape.shared.cloned()),
        })
    }

    /// Moves to `attributes.qp_state`, setting the attributes that `mask` names.
    pub fn modify(&self, mut attributes: ibv_qp_attr, mask: Mask) -> Result<()> {
        let mask = (mask | Mask::IBV_QP_STATE).0 as c_int;
        // SAFETY: the queue pair is live and `attributes` outlives the call.
        checked(unsafe { ibv_modify_qp(self.raw.get(), &raw mut attributes, mask) }).context(
            match attributes.qp_state {
                IBV_QPS_RTR => "cannot find a path to the peer (check the route and ib.gid_index)",
                _ => "cannot set up a queue pair",
            },
        )
    }

    /// Makes a UD queue pair ready to send and receive.
    pub fn start_datagrams(&self, port: u8, pkey_index: u16) -> Result<()> {
        let state = |qp_state| ibv_qp_attr {
            qp_state,
            port_num: port,
            pkey_index,
            qkey: QUEUE_KEY,
            ..Default::default()
        };
        let home = Mask::IBV_QP_PORT | Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_QKEY;
        self.modify(state(IBV_QPS_INIT), home)?;
        self.modify(state(IBV_QPS_RTR), Mask(0))?;
        self.modify(state(IBV_QPS_RTS), Mask::IBV_QP_SQ_PSN)
    }

    /// Returns to the state that it was made in, with its queues empty.
    pub fn reset(&self) -> Result<()> {
        let reset = ibv_qp_attr {
            qp_state: IBV_QPS_RESET,
            ..Default::default()
        };
        self.modify(reset, Mask(0))
    }

    /// The sequence number of the first packet that it has not accepted, if the device tells.
    pub fn next_packet(&self) -> Option<u32> {
        // SAFETY: the queue pair is live.
        unsafe { next_packet(&self.raw) }
    }

    /// Stops all traffic. What was outstanding completes with an error.
    pub fn halt(&self) {
        // SAFETY: the queue pair is live.
        unsafe { halt(&self.raw) }
    }

    /// Lets a peer that knows `nonce` have it halted and learn what it accepted, even once it is gone.
    pub fn enrol(&self, nonce: u32) {
        if self.nonce.set(nonce).is_ok() {
            // SAFETY: `drop` retires it.
            unsafe { (self.domain().receipts).enrol((self.number, nonce), Raw(self.raw.0)) };
        }
    }

    fn domain(&self) -> &Domain {
        &self.parts.0[0].channel.domain
    }
}

/// # Safety
/// `pair` must be live.
pub(super) unsafe fn next_packet(pair: &Raw<ibv_qp>) -> Option<u32> {
    let (mut found, mut made_with) = (ibv_qp_attr::default(), ibv_qp_init_attr::default());
    let mask = Mask::IBV_QP_RQ_PSN.0 as c_int;
    // SAFETY: the caller's promise, and both results outlive the call.
    let asked = unsafe { ibv_query_qp(pair.get(), &raw mut found, mask, &raw mut made_with) };
    checked(asked).ok().map(|()| found.rq_psn & 0xff_ffff)
}

/// It fails only if the device has, which stops the traffic too.
///
/// # Safety
/// `pair` must be live.
pub(super) unsafe fn halt(pair: &Raw<ibv_qp>) {
    let mut halted = ibv_qp_attr {
        qp_state: IBV_QPS_ERR,
        ..Default::default()
    };
    // SAFETY: the caller's promise, and the attributes outlive the call.
    unsafe { ibv_modify_qp(pair.get(), &raw mut halted, Mask::IBV_QP_STATE.0 as c_int) };
}

impl ReceiveQueue for QueuePair {
    unsafe fn post_receives(&self, chain: *mut ibv_recv_wr) -> c_int {
        // SAFETY: the queue pair and its context are live, and the caller's promise.
        unsafe {
            let post = (*(*self.raw.get()).context).ops.post_recv;
            post.expect("every provider receives")(self.raw.get(), chain, &mut null_mut())
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if let Some(&nonce) = self.nonce.get() {
            self.halt();
            (self.domain().receipts).retire((self.number, nonce), self.next_packet());
        }
        // SAFETY: the queue pair is live.
        unsafe { ibv_destroy_qp(self.raw.get()) };
    }
}

/// The path to a port, for datagrams.
pub struct AddressHandle {
    pub(super) raw: Raw<ibv_ah>,
    _domain: Arc<Domain>,
}

impl AddressHandle {
    pub fn new(domain: &Arc<Domain>, mut path: ibv_ah_attr) -> std::io::Result<Self> {
        Ok(Self {
            // SAFETY: the domain is live and `path` outlives the call.
            raw: Raw::new(unsafe { ibv_create_ah(domain.protection.get(), &raw mut path) })?,
            _domain: domain.clone(),
        })
    }
}

impl Drop for AddressHandle {
    fn drop(&mut self) {
        // SAFETY: the handle is live.
        unsafe { ibv_destroy_ah(self.raw.get()) };
    }
}
