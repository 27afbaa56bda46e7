//! What two ends tell each other to join a pair of RC queue pairs.

use super::Past;
use crate::port::{Address, Port};
use crate::verbs::{Beacon, QueuePair, Remote, nonce};
use ibverbs_sys::{ibv_access_flags as Flags, ibv_qp_attr_mask as Mask, ibv_qp_state::*, *};
use polyrail_plugin_api::{Error, Result};

/// The most reads and atomics in flight on one connection.
const READS: i32 = 16;
/// A send to a full receive queue is tried again after 0.16 ms, by when that has usually grown.
pub const RECEIVER_BUSY_WAIT: u8 = 8;
/// One below the most that verbs allow, which Soft-RoCE takes for no limit.
pub const RETRIES: u8 = 6;
/// For a full receive queue, this means no limit.
pub const BUSY_RETRIES: u8 = 7;

/// What one side needs to know of the other's queue pair.
#[derive(Clone, Copy)]
pub struct Card {
    /// Its pair is the RC one, and its nonce is the protection domain's identity.
    pub(super) address: Address,
    pub(super) first_packet: u32,
    /// How many reads and atomics it serves at once.
    reads: u8,
    pub(super) beacon: Remote,
    pub past: Past,
}

impl Card {
    pub fn new(port: &Port, pair: &QueuePair, beacon: &Beacon) -> Result<Self> {
        Ok(Self {
            address: Address {
                place: port.place,
                pair: pair.number,
                nonce: port.domain.identity,
            },
            // So that a late packet for an earlier queue pair of this number is out of sequence.
            first_packet: nonce()? as u32 & 0xff_ffff,
            reads: port.domain.limits.max_qp_rd_atom.min(READS) as u8,
            beacon: beacon.place(),
            past: Past::default(),
        })
    }

    /// The bytes in a packet between the two.
    pub(super) fn mtu_with(&self, peer: &Card) -> usize {
        (self.address.place.mtu_bytes()).min(peer.address.place.mtu_bytes())
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let [a, b, c, _] = self.first_packet.to_le_bytes();
        [
            &[a, b, c, self.reads][..],
            &self.beacon.address.to_le_bytes(),
            &self.beacon.key.to_le_bytes(),
            &self.past.messages.to_le_bytes(),
            &self.past.next_packet.unwrap_or(u32::MAX).to_le_bytes(),
            &self.address.to_bytes(),
        ]
        .concat()
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        Self::read(bytes).ok_or_else(|| Error::invalid("the peer's handshake is malformed"))
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        let (&[a, b, c, reads], rest) = bytes.split_first_chunk()?;
        let (&address, rest) = rest.split_first_chunk()?;
        let (&key, rest) = rest.split_first_chunk()?;
        let (&messages, rest) = rest.split_first_chunk()?;
        let (&next_packet, rest) = rest.split_first_chunk()?;
        Some(Self {
            address: Address::parse(rest).ok()?,
            first_packet: u32::from_le_bytes([a, b, c, 0]),
            reads,
            beacon: Remote {
                address: u64::from_le_bytes(address),
                key: u32::from_le_bytes(key),
            },
            past: Past {
                messages: u64::from_le_bytes(messages),
                next_packet: Some(u32::from_le_bytes(next_packet)).filter(|&it| it != u32::MAX),
            },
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
        pair.enrol(self.first_packet);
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
