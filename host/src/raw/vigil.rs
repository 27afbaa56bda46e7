//! Polling a little longer before a sleep.
//!
//! A sleep and its wake-up take tens of microseconds, and an answer often comes sooner. A program
//! whose answers do not should not pay for that, so each vigil in vain makes the next ones rarer.

use std::time::{Duration, Instant};

/// Enough for a peer that was asleep to answer. It can then keep a vigil too.
const LENGTH: Duration = Duration::from_micros(60);
const MOST_SKIPPED: u8 = 63;

#[derive(Default)]
pub(super) struct Vigil {
    since: Option<Instant>,
    /// How many sleeps go without one after the last that was in vain, and how many of them are left.
    penalty: u8,
    skips: u8,
}

impl Vigil {
    /// Whether to poll once more.
    pub fn goes_on(&mut self, now: Instant) -> bool {
        if self.skips > 0 {
            self.skips -= 1;
            return false;
        }
        let is_over = now - *self.since.get_or_insert(now) >= LENGTH;
        if is_over {
            self.penalty = MOST_SKIPPED.min(2 * self.penalty + 1);
            (self.since, self.skips) = (None, self.penalty);
        }
        !is_over
    }

    pub fn note_success(&mut self) {
        *self = Self::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vigils_in_vain_become_rare_and_one_success_brings_them_back() {
        let (mut vigil, start) = (Vigil::default(), Instant::now());
        let is_kept = |vigil: &mut Vigil| vigil.goes_on(start) && !vigil.goes_on(start + LENGTH);
        let kept = Vec::from_iter((0..200).filter(|_| is_kept(&mut vigil)));
        assert_eq!(kept, [0, 2, 6, 14, 30, 62, 126, 190]);
        vigil.note_success();
        assert!(is_kept(&mut vigil));
    }
}
