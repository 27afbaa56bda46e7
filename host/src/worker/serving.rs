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
    /// Whether the last visit that moved anything answered a peer. What comes next is then likely to
    /// be the start of another request, such as a put before its flush.
    is_conversing: bool,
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

/// What one visit has seen so far.
#[derive(Default)]
struct Visit {
    moved_at: Option<Instant>,
    has_sent: bool,
    wait: Wait,
}

/// How far a visit has come in waiting for more, after something has moved.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Wait {
    #[default]
    NotYet,
    Begun,
    Paid,
}

impl Visit {
    fn note_poll(&mut self, moved: bool, sent: bool) {
        self.has_sent |= sent;
        self.wait = match (self.wait, moved | sent) {
            (Wait::NotYet, false) if self.moved_at.is_some() => Wait::Begun,
            (Wait::Begun, true) => Wait::Paid,
            (wait, _) => wait,
        };
        if moved | sent {
            self.moved_at = Some(Instant::now());
        }
    }

    fn is_over(&self, may_linger: bool) -> bool {
        (self.wait == Wait::Begun && !may_linger)
            || self.moved_at.is_none_or(|at| at.elapsed() > LINGER)
    }
}

impl Worker {
    /// Moves what it can while it `may_stay`. Says whether anybody may have been waiting for that.
    ///
    /// Unless it `is_wanted`, it leaves the interfaces unarmed at first. A program that is soon back
    /// would gain nothing, and its peers would pay a system call for a message.
    pub fn serve(&mut self, is_wanted: bool, may_stay: impl Fn() -> bool) -> (bool, Rest) {
        let (mut visit, mut is_thorough) = (Visit::default(), true);
        let rest = loop {
            if self.require_running().is_err() {
                break Rest::ForGood;
            }
            let moved = match is_thorough {
                true => self.poll_and_keep_up(),
                false => self.poll_primary() | self.poll_hot(),
            };
            let sent = self.rx.has_work() && self.work();
            visit.note_poll(moved, sent);
            let is_answering = visit.has_sent || self.lingering.is_conversing;
            is_thorough =
                visit.is_over(self.lingering.is_on() || self.rx.waits().is_some() || !is_answering);
            if is_thorough {
                if self.on_stall(LINGER) {
                    visit.moved_at = Some(Instant::now());
                } else if let Some(rest) = self.try_leave(&visit, is_wanted, sent) {
                    break rest;
                }
            }
            if !may_stay() {
                break Rest::None;
            }
        };
        if visit.has_sent {
            self.lingering.note_visit(visit.wait == Wait::Paid);
        }
        let has_moved = visit.moved_at.is_some();
        if has_moved {
            self.lingering.is_conversing = visit.has_sent;
        }
        if has_moved || !self.rx.events.is_empty() {
            self.has_news = true;
            self.wake_program();
        }
        // Merely to empty a ring helps nobody, and its sender would pay for each wake-up.
        let has_other_traffic = has_moved && self.ifaces.schedule.hot(0).is_some();
        (visit.has_sent || has_other_traffic, rest)
    }

    /// The program is back after a visit. Interfaces that stayed armed would have each peer's next
    /// message wake the thread, which may then take that peer's core.
    pub fn take_back(&mut self) {
        self.ifaces.schedule.hurry();
        if !self.is_relied_on() && !self.wakeup.may_sleep {
            self.ifaces.disarm();
        }
    }

    /// `None` if there is more to do now.
    fn try_leave(&mut self, visit: &Visit, is_wanted: bool, is_sending: bool) -> Option<Rest> {
        let has_only_drained = visit.moved_at.is_some() && !self.rx.has_work();
        Some(Rest::Until(match visit.has_sent {
            false if !is_wanted => Some(SECOND_LOOK),
            false if has_only_drained && !self.lingering.is_conversing => Some(AFTER_DRAINING),
            _ if !is_sending && self.arm_plugins() => self.next_alarm(),
            _ => return None,
        }))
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
