//! The writes that a link leaves in doubt when the host gives it up for another rail.
//!
//! A receipt is the number of packets that the peer's queue pair accepted, counted from the first
//! of the oldest unfinished request.

use super::engine::{Engine, LinkId};
use super::link::Link;
use super::mending::PACKET_MASK;
use super::request::{Bytes, Kind};
use crate::verbs::{Domain, RemoteOp};
use polyrail_plugin_api::optional::{Doubt, NOT_SENT, Question};
use polyrail_plugin_api::{Error, Result};

/// The packets that a disconnection adds: a marker and the goodbye.
const LAST_PACKETS: u32 = 2;

pub type Doubts = (Question, Vec<Doubt>);

fn pack(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

impl Link {
    pub fn doubts(&self) -> Doubts {
        // One that is up may still post what waits in its queue.
        let sent = match self.is_up() {
            true => self.queue.len(),
            false => self.under_way().max(self.cut_short),
        };
        let (mut doubts, mut packets) = (Vec::new(), 0);
        for (place, request) in self.queue.iter().enumerate() {
            if let Kind::Access(RemoteOp::Write, remote) = request.kind {
                let landed = u64::from(request.landed);
                doubts.push(Doubt {
                    local: match request.bytes {
                        Bytes::Lent(piece) => (piece.addr - landed) as usize,
                        _ => 0,
                    },
                    remote_address: remote.address - landed,
                    landed: landed as usize,
                    start: if place < sent { packets } else { NOT_SENT },
                    unit: 1 << self.far.mtu_shift,
                });
            }
            packets += u64::from(request.packets(self.far.mtu_shift));
        }
        let (number, nonce) = self.far.pair;
        let most = packets.min(PACKET_MASK.into()) as u32 + LAST_PACKETS;
        let words = [pack(number, nonce), pack(self.packet, most)];
        (Question { words }, doubts)
    }
}

impl Engine {
    /// Call it just before [`disconnect`](Self::disconnect).
    pub fn doubts(&self, id: LinkId) -> Doubts {
        let link = &self.links[id.0];
        (link.last_doubts.as_deref().cloned()).unwrap_or_else(|| link.doubts())
    }
}

/// Answers a peer's question about one of a domain's queue pairs.
pub fn receipt(domain: &Domain, question: Question) -> Result<u64> {
    let [name, (first, most)] = question.words.map(|it| ((it >> 32) as u32, it as u32));
    let accepted = (domain.receipts.seal(name)).map(|next| next.wrapping_sub(first) & PACKET_MASK);
    (accepted.filter(|&it| it <= most).map(u64::from))
        .ok_or_else(|| Error::unavailable("the device does not tell which packets it had"))
}
