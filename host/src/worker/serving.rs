//! The background thread's progress, while the program is elsewhere.

use super::Worker;
use std::time::{Duration, Instant};

/// How long it waits for more after something has moved.
const LINGER: Duration = Duration::from_micros(30);
/// After it has waited in vain, it does not wait on so many visits.
const HASTY_VISITS: u8 = 15;
/// How soon it comes back to a worker that it has left unarmed.
const SECOND_LOOK: Duration = Duration::from_millis(3);
/// The same after messages that needed no answer. Armed again at once, it would be woken for each
/// of a burst, and take its sender's core each time.
const AFTER_DRAINING: Duration = Duration::from_micros(200);

/// How long the background thread may leave a worker alone, unless an interface wakes it.
pub(crate) enum Rest {
    None,
    Until(Option<Duration>),
    /// It is stopping or has failed, so nothing should wake the thread for it.
    ForGood,
}

/// Whether to wait for a peer's next request after answering one. With no core to spare, the kernel
/// runs the thread on that peer's core, and the request cannot come until the thread sleeps.
#[derive(Default)]
pub(super) struct Lingering {
    hasty_visits: u8,
}

impl Lingering {
    fn is_on(&self) -> bool {
        self.hasty_visits == 0
    }

    /// After a visit that answered a peer. It `has_paid` if more came after a poll had found nothing.
    fn note_visit(&mut self, has_paid: bool) {
        self.hasty_visits = match self.hasty_visits {
            _ if has_paid => 0,
            0 => HASTY_VISITS,
            left => left - 1,
        };
    }
}

impl Worker {
    /// Moves what it can while it `may_stay`. Says whether anybody may have been waiting for that.
    ///
    /// Unless it `is_wanted`, it leaves the interfaces unarmed at first. A program that is soon back
    /// would gain nothing, and its peers would pay a system call for a message.
    pub fn serve(&mut self, is_wanted: bool, may_stay: impl Fn() -> bool) -> (bool, Rest) {
        let (mut moved_at, mut is_thorough, mut has_sent) = (None, true, false);
        let (mut has_waited, mut has_paid) = (false, false);
        let rest = loop {
            if self.require_running().is_err() {
                break Rest::ForGood;
            }
            let moved = if is_thorough {
                self.poll_and_keep_up()
            } else {
                self.poll_primary() | self.poll_hot()
            };
            let sent = self.rx.has_work() && self.work();
            has_sent |= sent;
            has_paid |= has_waited && (moved | sent);
            has_waited |= moved_at.is_some() && !(moved | sent);
            if moved | sent {
                moved_at = Some(Instant::now());
            }
            let may_linger = self.lingering.is_on() || self.rx.waits().is_some() || !has_sent;
            is_thorough = (has_waited && !has_paid && !may_linger)
                || moved_at.is_none_or(|at| at.elapsed() > LINGER);
            if is_thorough && self.on_stall(LINGER) {
                moved_at = Some(Instant::now());
            } else if is_thorough && !is_wanted && !has_sent {
                break Rest::Until(Some(SECOND_LOOK));
            } else if is_thorough && !has_sent && moved_at.is_some() && !self.rx.has_work() {
                break Rest::Until(Some(AFTER_DRAINING));
            } else if is_thorough && !sent && self.arm_plugins() {
                break Rest::Until(self.next_alarm());
            }
            if !may_stay() {
                break Rest::None;
            }
        };
        if has_sent {
            self.lingering.note_visit(has_paid);
        }
        if moved_at.is_some() || !self.rx.events.is_empty() {
            self.has_news = true;
            self.wake_program();
        }
        // Merely to empty a ring helps nobody, and its sender would pay for each wake-up.
        let has_other_traffic = moved_at.is_some() && self.ifaces.schedule.hot(0).is_some();
        (has_sent || has_other_traffic, rest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lingering_that_was_in_vain_is_tried_again_now_and_then() {
        let mut lingering = Lingering::default();
        let mut visit = |has_paid| {
            let is_on = lingering.is_on();
            lingering.note_visit(is_on && has_paid);
            is_on
        };
        assert_eq!((0..64).filter(|_| visit(false)).count(), 4);
        assert!((0..64).all(|_| visit(true)));
    }
}
