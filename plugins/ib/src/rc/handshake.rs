//! Bringing up a pair of RC queue pairs.
//!
//! The connecting side opens a datagram link and sends its [`Card`]. The accepting side readies its
//! queue pair and answers with its own. The first then readies its own, says [`READY`] and closes
//! the link.

use crate::datagram::Sizes;
use crate::port::{Address, Port};
use crate::verbs::{QueuePair, nonce};
use ibverbs_sys::{ibv_access_flags as Flags, ibv_qp_attr_mask as Mask, ibv_qp_state::*, *};
use polyrail_plugin_api::{Error, Result};

pub const SIZES: Sizes = Sizes {
    packet: 88,
    receives: 256,
    sends: 128,
};
pub const READY: &[u8] = b"!";

/// The most reads and atomics in flight on one connection.
const READS: i32 = 16;
/// About a millisecond before a send to a full receive queue is tried again.
pub const RECEIVER_BUSY_WAIT: u8 = 13;
/// One below the most that verbs allow, which Soft-RoCE takes for no limit.
pub const RETRIES: u8 = 6;
/// For a full receive queue, this means no limit.
pub const BUSY_RETRIES: u8 = 7;

/// What one side needs to know of the other's queue pair.
#[derive(Clone, Copy)]
pub struct Card {
    /// Its pair is the RC one, and its nonce is the protection domain's identity.
    address: Address,
    first_packet: u32,
    /// How many reads and atomics it serves at once.
    reads: u8,
}

impl Card {
    pub fn new(port: &Port, pair: &QueuePair) -> Result<Self> {
        Ok(Self {
            address: Address {
                place: port.place,
                pair: pair.number,
                nonce: port.domain.identity,
            },
            // So that a late packet for an earlier queue pair of this number is out of sequence.
            first_packet: nonce()? as u32 & 0xff_ffff,
            reads: port.domain.limits.max_qp_rd_atom.min(READS) as u8,
        })
    }

    pub fn domain(&self) -> u64 {
        self.address.nonce
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let [a, b, c, _] = self.first_packet.to_le_bytes();
        [&[a, b, c, self.reads][..], &self.address.to_bytes()].concat()
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let Some((&[a, b, c, reads], address)) = bytes.split_first_chunk() else {
            return Err(Error::invalid("the peer's handshake is malformed"));
        };
        Ok(Self {
            address: Address::parse(address)?,
            first_packet: u32::from_le_bytes([a, b, c, 0]),
            reads,
        })
    }

    /// Makes `pair`, whose card this is, ready to talk to `peer`.
    pub fn join(&self, port: &Port, pair: &QueuePair, peer: &Card) -> Result<()> {
        let limits = &port.domain.limits;
        let mut access = Flags::IBV_ACCESS_REMOTE_READ | Flags::IBV_ACCESS_REMOTE_WRITE;
        if limits.atomic_cap != IBV_ATOMIC_NONE {
            access |= Flags::IBV_ACCESS_REMOTE_ATOMIC;
        }
        let state = |qp_state| ibv_qp_attr {
            qp_state,
            port_num: port.number,
            pkey_index: port.pkey_index,
            qp_access_flags: access.0,
            ah_attr: port.path(&peer.address.place),
            path_mtu: port.place.mtu.min(peer.address.place.mtu).into(),
            dest_qp_num: peer.address.pair,
            rq_psn: peer.first_packet,
            max_dest_rd_atomic: self.reads,
            min_rnr_timer: RECEIVER_BUSY_WAIT,
            sq_psn: self.first_packet,
            max_rd_atomic: limits.max_qp_init_rd_atom.min(peer.reads.into()) as u8,
            timeout: port.options.retry_exponent(),
            retry_cnt: RETRIES,
            rnr_retry: BUSY_RETRIES,
            ..Default::default()
        };
        let home = Mask::IBV_QP_PORT | Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_ACCESS_FLAGS;
        pair.modify(state(IBV_QPS_INIT), home)?;
        let path = Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN;
        let receiving =
            Mask::IBV_QP_RQ_PSN | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER;
        pair.modify(state(IBV_QPS_RTR), path | receiving)?;
        let retries = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        let sending = Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        pair.modify(state(IBV_QPS_RTS), retries | sending)
    }
}
