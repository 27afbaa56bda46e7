//! What a device's RC queue pairs have accepted, for peers that ask by another rail.
//!
//! A question names a queue pair and not a connection, since by then the connection may have a new
//! pair, or be gone.

use super::{Raw, pair};
use ibverbs_sys::ibv_qp;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// So many destroyed queue pairs are remembered. `ud` can go through some thousands a second.
const REMEMBERED: usize = 1 << 14;

/// A queue pair's number, and a nonce that tells it from others of that number.
pub type PairName = (u32, u32);

#[derive(Default)]
struct Pairs {
    live: FxHashMap<PairName, Raw<ibv_qp>>,
    ended: VecDeque<(PairName, Option<u32>)>,
}

#[derive(Default)]
pub struct Receipts(Mutex<Pairs>);

impl Receipts {
    fn lock(&self) -> MutexGuard<'_, Pairs> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// `pair` must stay live until [`retire`](Self::retire).
    pub(super) unsafe fn enrol(&self, name: PairName, pair: Raw<ibv_qp>) {
        self.lock().live.insert(name, pair);
    }

    pub(super) fn retire(&self, name: PairName, next_packet: Option<u32>) {
        let mut pairs = self.lock();
        pairs.live.remove(&name);
        if pairs.ended.len() == REMEMBERED {
            pairs.ended.pop_front();
        }
        pairs.ended.push_back((name, next_packet));
    }

    /// Halts a queue pair, and gives the sequence number of the first packet that it did not accept.
    pub fn seal(&self, name: PairName) -> Option<u32> {
        let pairs = self.lock();
        match pairs.live.get(&name) {
            // SAFETY: it is live, and the lock keeps it from being retired.
            Some(live) => unsafe {
                pair::halt(live);
                pair::next_packet(live)
            },
            None => pairs.ended.iter().rfind(|it| it.0 == name)?.1,
        }
    }
}
