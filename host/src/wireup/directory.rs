//! Finding the peer that a worker's id or a session names.

use crate::ids::{EndpointId, PeerId};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub(crate) struct Directory {
    by_worker: FxHashMap<u64, PeerId>,
    /// The sessions that this worker asked a server for, which dials back with the same number.
    by_session: FxHashMap<u64, PeerId>,
    /// How many endpoints the program has made to workers that have no peer now. Streams pair by
    /// that count, so it must outlast a release.
    endpoints_made: FxHashMap<u64, u64>,
    /// Endpoints that hold the last stream bytes of a worker that has gone, until the program asks.
    bequests: FxHashMap<(u64, u64), EndpointId>,
    last_epoch: u32,
}

impl Directory {
    pub fn by_worker(&self, worker: u64) -> Option<PeerId> {
        self.by_worker.get(&worker).copied()
    }

    pub fn by_session(&self, session: u64) -> Option<PeerId> {
        self.by_session.get(&session).copied()
    }

    /// Makes `peer` the one for a worker, and gives its next channel.
    pub fn add_worker(&mut self, worker: u64, peer: PeerId) -> u64 {
        self.by_worker.insert(worker, peer);
        self.endpoints_made.remove(&worker).unwrap_or(0)
    }

    pub fn add_session(&mut self, session: u64, peer: PeerId) {
        self.by_session.insert(session, peer);
    }

    /// Forgets a peer, unless another has taken its place. Its next life starts at `next_channel`.
    pub fn remove(&mut self, peer: PeerId, worker: u64, session: u64, next_channel: u64) {
        if self.by_session(session) == Some(peer) {
            self.by_session.remove(&session);
        } else if self.by_worker(worker) == Some(peer) {
            self.by_worker.remove(&worker);
            if next_channel > 0 {
                self.endpoints_made.insert(worker, next_channel);
            }
        }
    }

    /// Keeps an endpoint for the program's `nth` next connect to a worker.
    pub fn bequeath(&mut self, worker: u64, nth: u64, endpoint: EndpointId) -> Option<EndpointId> {
        self.bequests.insert((worker, nth), endpoint)
    }

    /// Removes all that is kept for a worker, in order.
    pub fn take_bequests(&mut self, worker: u64) -> Vec<(u64, EndpointId)> {
        let found = self.bequests.extract_if(|key, _| key.0 == worker);
        let mut found = Vec::from_iter(found.map(|(key, endpoint)| (key.1, endpoint)));
        found.sort_unstable();
        found
    }

    /// The endpoint that the program's connect to a worker pairs with, if one was kept.
    pub fn claim_bequest(&mut self, worker: u64) -> Option<EndpointId> {
        let mut claimed = None;
        for (nth, endpoint) in self.take_bequests(worker) {
            match nth.checked_sub(1) {
                Some(nth) => _ = self.bequeath(worker, nth, endpoint),
                None => claimed = Some(endpoint),
            }
        }
        claimed
    }

    /// Never 0, which stands for an unknown epoch.
    pub fn next_epoch(&mut self) -> u32 {
        self.last_epoch = self.last_epoch.wrapping_add(1).max(1);
        self.last_epoch
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use slotmap::SlotMap;

    #[test]
    fn an_old_peer_does_not_take_its_successor_with_it() {
        let (mut directory, mut ids) = (Directory::default(), SlotMap::with_key());
        let [old, new] = [(); 2].map(|()| ids.insert(()));
        directory.add_worker(5, old);
        directory.add_worker(5, new);
        directory.remove(old, 5, 0, 9);
        assert_eq!(directory.by_worker(5), Some(new));
        directory.remove(new, 5, 0, 3);
        assert_eq!(directory.by_worker(5), None);
        assert_eq!(directory.add_worker(5, old), 3);
    }

    #[test]
    fn a_bequest_waits_for_the_connect_that_it_pairs_with() {
        let (mut directory, endpoint) = (Directory::default(), EndpointId::from_bits(1));
        directory.bequeath(5, 1, endpoint);
        let claims = [6, 5, 5, 5].map(|worker| directory.claim_bequest(worker));
        assert_eq!(claims, [None, None, Some(endpoint), None]);
    }
}
