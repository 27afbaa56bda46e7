//! What a worker does when its operations wait and nothing arrives, since a peer may be computing.

use super::Worker;
use crate::ids::PeerId;
use crate::proto::{rma::unaided, rndv::adaptive};
use std::time::{Duration, Instant};

/// A sender that is present takes less than this over one piece of a stream.
const OVERTAKE_AFTER: Duration = Duration::from_micros(10);
/// A peer that is present answers sooner than this.
const KNOCK_AFTER: Duration = Duration::from_micros(25);
/// A knock costs each side a system call, so a peer that is only slow must not get many.
const KNOCK_GAP: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Knocks {
    /// When the worker last knocked, and which operation was the newest then.
    last: Option<(Instant, u64)>,
    /// Which operation was the newest when the last wait began.
    timed: u64,
    peers: Vec<PeerId>,
}

impl Worker {
    /// Nothing has moved for so long. Says whether something has now.
    pub(super) fn on_stall(&mut self, idle: Duration) -> bool {
        if idle < OVERTAKE_AFTER || self.rx.waits().is_none() {
            return false;
        }
        self.begin_wait(idle);
        let moved = adaptive::overtake(&mut self.tx());
        if !moved && idle >= KNOCK_AFTER {
            self.knock();
        }
        moved
    }

    /// Has the answers timed for which the worker has been waiting for so long.
    pub(super) fn begin_wait(&mut self, idle: Duration) {
        let Some(newest) = self.rx.waits().filter(|&it| it != self.knocks.timed) else {
            return;
        };
        self.knocks.timed = newest;
        self.knocks.peers.extend(self.rx.awaited_peers());
        let since = Instant::now() - idle;
        for peer in self.knocks.peers.drain(..) {
            unaided::note_wait(&mut self.rx, peer, since);
        }
    }

    /// Has the background threads of the peers that operations wait for look in.
    pub(super) fn knock(&mut self) {
        let Some(newest) = self.rx.waits() else {
            return;
        };
        let has_news = |known| known != newest || !self.rx.peers.busy().is_empty();
        if (self.knocks.last)
            .is_some_and(|(at, known)| !has_news(known) || at.elapsed() < KNOCK_GAP)
        {
            return;
        }
        self.knocks.last = Some((Instant::now(), newest));
        let peers = &mut self.knocks.peers;
        peers.extend(self.rx.awaited_peers());
        peers.sort_unstable();
        peers.dedup();
        for peer in peers.drain(..) {
            if let Some(lane) = self.rx.peers.get(peer).and_then(|it| it.route.lane()) {
                self.ifaces.knock(self.rx.connections[lane].iface(), lane);
            }
        }
    }
}
