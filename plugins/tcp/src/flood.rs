//! Batching for a program that waits for each small send before it makes the next.
//!
//! Its batches would hold one message each. So once such sends come in a flood, the socket is corked
//! and they are written at once: each is complete, since the kernel has it, and the kernel joins them
//! into few packets. That spares nearly all the cost of a write. The next progress call uncorks.

use std::time::{Duration, Instant};

/// The longest payload that gains from this.
pub const LONGEST: usize = 16 << 10;
/// So many lone batches, or corked sends, within a period are a flood.
const FLOOD: u8 = 8;
/// Also the longest that a flood's message waits for later ones.
pub const PERIOD: Duration = Duration::from_micros(200);

/// What to do with the socket before a send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Nothing,
    Cork,
    /// Let what has gathered go, and stay corked.
    Push,
    Uncork,
}

#[derive(Default)]
pub struct Flood {
    count: u8,
    since: Option<Instant>,
    is_corked: bool,
}

impl Flood {
    #[inline]
    pub fn is_corked(&self) -> bool {
        self.is_corked
    }

    /// Whether [`on_send`](Self::on_send) could have anything to do.
    #[inline]
    pub fn is_likely(&self) -> bool {
        self.is_corked || self.count >= FLOOD
    }

    /// A progress call found one small message to write.
    pub fn on_lone_batch(&mut self, now: impl FnOnce() -> Instant) {
        if self.count == 0 {
            self.since = Some(now());
        }
        self.count = self.count.saturating_add(1);
    }

    /// The program takes turns with its peer, or batches its sends itself.
    #[inline]
    pub fn on_other_traffic(&mut self) {
        self.count = 0;
    }

    /// `fits` if the message is small and may wait.
    pub fn on_send(&mut self, fits: bool, now: Instant) -> Step {
        let age = self.since.map_or(Duration::MAX, |since| now - since);
        if self.is_corked && fits && age < PERIOD {
            self.count = self.count.saturating_add(1);
            return Step::Nothing;
        } else if !self.is_corked && !fits {
            return Step::Nothing;
        }
        let goes_on = fits && self.count >= FLOOD && age < 2 * PERIOD;
        (self.count, self.since) = (0, Some(now));
        match (std::mem::replace(&mut self.is_corked, goes_on), goes_on) {
            (false, false) => Step::Nothing,
            (false, true) => Step::Cork,
            (true, true) => Step::Push,
            (true, false) => Step::Uncork,
        }
    }

    /// Says whether to uncork. A flood that this only interrupts corks again with its next send.
    #[inline]
    pub fn on_progress(&mut self) -> bool {
        std::mem::take(&mut self.is_corked)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After as many lone batches as make a flood, at this pace.
    fn after(pace: Duration) -> (Flood, Instant) {
        let (mut flood, mut now) = (Flood::default(), Instant::now());
        for _ in 0..FLOOD {
            assert!(!flood.is_likely());
            flood.on_lone_batch(|| now);
            now += pace;
        }
        (flood, now)
    }

    #[test]
    fn sends_with_work_or_answers_between_them_are_never_held() {
        let (mut flood, now) = after(PERIOD / 2);
        assert_eq!(flood.on_send(true, now), Step::Nothing);
        assert!(!flood.is_likely());
        let (mut flood, _) = after(Duration::ZERO);
        flood.on_other_traffic();
        assert!(!flood.is_likely());
    }

    #[test]
    fn a_flood_is_pushed_each_period_and_ends_when_it_slows_or_a_send_is_urgent() {
        for (fits, pause) in [(true, PERIOD), (false, Duration::ZERO)] {
            let (mut flood, now) = after(PERIOD / 40);
            assert_eq!(flood.on_send(true, now), Step::Cork);
            (0..FLOOD).for_each(|_| assert_eq!(flood.on_send(true, now), Step::Nothing));
            assert_eq!(flood.on_send(true, now + PERIOD), Step::Push);
            assert_eq!(flood.on_send(fits, now + PERIOD + pause), Step::Uncork);
            assert!(!flood.is_likely() && !flood.on_progress());
        }
    }
}
