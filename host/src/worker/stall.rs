//! What a worker does when its operations wait and nothing arrives, since a peer may be computing.

use super::Worker;
use crate::ids::PeerId;
use crate::iface::is_crowded;
use crate::proto::{rma::unaided, rndv::adaptive};
use std::time::{Duration, Instant};

/// A sender that is present takes less than this over one piece of a stream.
const OVERTAKE_AFTER: Duration = Duration::from_micros(10);
/// A peer that is present answers sooner than this.
const KNOCK_AFTER: Duration = Duration::from_micros(25);
/// Where threads take turns on the cores, a wait must also be this old, since the peer's background
/// thread would be one more of them. Its age counts from the newest operation, whatever arrives.
const CROWDED_KNOCK_AFTER: Duration = Duration::from_micros(500);
/// A knock costs each side a system call, so a peer that is only slow must not get many. This is the
/// least gap between them on average.
const KNOCK_GAP: Duration = Duration::from_millis(1);
/// A lock, a put and an unlock may need one each.
const KNOCKS_AT_ONCE: u32 = 3;

#[derive(Default)]
pub(super) struct Knocks {
    limit: Limit,
    /// Which operation was the newest when the last wait began, and when that was.
    timed: Option<(u64, Instant)>,
    peers: Vec<PeerId>,
}

impl Knocks {
    fn began(&self, newest: u64) -> Option<Instant> {
        self.timed.filter(|it| it.0 == newest).map(|it| it.1)
    }

    /// Whether a wait has been too long for a peer that is present.
    fn is_overdue(&self, newest: u64, idle: Duration, is_crowded: bool) -> bool {
        let age = || self.began(newest).map_or(idle, |at| at.elapsed());
        idle >= KNOCK_AFTER && (!is_crowded || age() >= CROWDED_KNOCK_AFTER)
    }
}

#[derive(Default)]
struct Limit {
    /// When the gaps of all knocks so far end, and which operation was the newest at the last knock.
    last: Option<(Instant, u64)>,
    /// Whether those operations have had more than one.
    has_repeated: bool,
    /// When a knock that was refused may be made.
    owed: Option<Instant>,
}

impl Limit {
    /// Counts a knock if one may be made. The same operations get another only if frames are `stuck`.
    /// Only the first repeat is ever owed, so that a sleeper is not woken for each.
    fn take(&mut self, newest: u64, is_stuck: bool, now: Instant) -> bool {
        let (free_at, known) = self.last.unwrap_or((now, !newest));
        let is_repeat = known == newest;
        let wait = match is_repeat {
            true => is_stuck.then(|| free_at - now),
            false => Some((free_at - now).saturating_sub(KNOCK_GAP * (KNOCKS_AT_ONCE - 1))),
        };
        let is_due = wait == Some(Duration::ZERO);
        if is_due {
            self.last = Some((free_at.max(now) + KNOCK_GAP, newest));
            self.has_repeated = is_repeat;
        }
        let is_owed = !(is_due || (is_repeat && self.has_repeated));
        self.owed = wait.filter(|_| is_owed).map(|wait| now + wait);
        is_due
    }
}

impl Worker {
    /// Nothing has moved for so long. Says whether something has now.
    pub(super) fn on_stall(&mut self, idle: Duration) -> bool {
        let Some(newest) = self.rx.waits().filter(|_| idle >= OVERTAKE_AFTER) else {
            return false;
        };
        let moved = adaptive::overtake(&mut self.tx());
        let may_knock = !moved && self.knocks.is_overdue(newest, idle, is_crowded());
        self.note_wait(idle, may_knock);
        moved
    }

    /// Has the answers timed for which the worker has been waiting for so long. If it `may_knock`,
    /// it also has the background threads of those peers look in.
    pub(super) fn note_wait(&mut self, idle: Duration, may_knock: bool) {
        let (Some(newest), knocks) = (self.rx.waits(), &mut self.knocks) else {
            return;
        };
        let is_new = knocks.began(newest).is_none();
        if !is_new && !may_knock {
            return;
        }
        let (now, is_stuck) = (Instant::now(), !self.rx.peers.busy().is_empty());
        if is_new {
            knocks.timed = Some((newest, now - idle));
        }
        let is_knocking = may_knock && knocks.limit.take(newest, is_stuck, now);
        if is_new || is_knocking {
            knocks.peers.extend(self.rx.awaited_peers());
            knocks.peers.sort_unstable();
            knocks.peers.dedup();
        }
        for peer in knocks.peers.drain(..) {
            if is_new {
                unaided::note_wait(&mut self.rx, peer, now - idle);
            }
            let lane = self.rx.peers.get(peer).and_then(|it| it.route.lane());
            if let Some(lane) = lane.filter(|_| is_knocking) {
                self.ifaces.knock(self.rx.connections[lane].iface(), lane);
            }
        }
    }

    /// How long a sleeper may sleep before it makes a knock that it was refused, if any peer could
    /// hear that.
    pub(super) fn knock_alarm(&self) -> Option<Duration> {
        let owed = self.rx.waits().and(self.knocks.limit.owed)?;
        let peers = self.rx.awaited_peers();
        let mut lanes = peers.filter_map(|peer| self.rx.peers.get(peer)?.route.lane());
        let is_heard = lanes.any(|lane| self.ifaces.has_knock(self.rx.connections[lane].iface()));
        is_heard.then(|| (owed - Instant::now()).max(KNOCK_AFTER))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrivals_do_not_put_off_the_knock_of_a_crowded_worker() {
        let knocks = Knocks {
            timed: Some((1, Instant::now() - CROWDED_KNOCK_AFTER)),
            ..Knocks::default()
        };
        assert!(knocks.is_overdue(1, KNOCK_AFTER, true));
        assert!(!knocks.is_overdue(2, KNOCK_AFTER, true));
        assert!(knocks.is_overdue(2, KNOCK_AFTER, false));
    }

    #[test]
    fn a_few_operations_may_knock_at_once_but_not_many() {
        let (mut limit, start) = (Limit::default(), Instant::now());
        let at_once = (1..10).filter(|&newest| limit.take(newest, false, start));
        assert_eq!(Vec::from_iter(at_once), [1, 2, 3]);
        let later = start + 10 * KNOCK_GAP;
        assert!(!limit.take(3, false, later));
        assert!(limit.take(3, true, later) && !limit.take(3, true, later));
    }

    #[test]
    fn a_refused_knock_is_owed_but_a_stuck_sleeper_is_not_woken_for_ever() {
        for (newest, is_stuck, gaps) in [
            (3, true, vec![3]),
            (4, false, vec![1]),
            (4, true, vec![1, 4]),
        ] {
            let (mut limit, start) = (Limit::default(), Instant::now());
            assert!((1..4).all(|newest| limit.take(newest, false, start)));
            let (mut now, mut wakes) = (start, Vec::new());
            while !limit.take(newest, is_stuck, now)
                && let Some(owed) = limit.owed
            {
                now = owed;
                assert!(limit.take(newest, is_stuck, now) && wakes.len() < 5);
                wakes.push((now - start).as_millis());
            }
            assert_eq!(wakes, gaps);
        }
    }
}
