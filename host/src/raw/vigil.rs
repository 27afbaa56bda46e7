//! Polling a little longer before a sleep.
//!
//! A sleep and its wake-up take tens of microseconds, and an answer often comes sooner. A program
//! whose answers do not should not pay for that, so each vigil in vain makes the next ones rarer.

use std::time::Duration;

/// Enough for a peer that was asleep to answer. It can then keep a vigil too.
pub(super) const LENGTH: Duration = Duration::from_micros(60);
const MOST_SKIPPED: u8 = 63;

#[derive(Default)]
pub(super) struct Vigil {
    /// How many sleeps go without one after the last that was in vain, and how many of them are left.
    penalty: u8,
    skips: u8,
}

impl Vigil {
    /// Counts a sleep, and says whether a vigil should come before it.
    pub fn is_due(&mut self) -> bool {
        let is_due = self.skips == 0;
        self.skips = self.skips.saturating_sub(1);
        is_due
    }

    pub fn note_end(&mut self, has_paid: bool) {
        self.penalty = match has_paid {
            true => 0,
            false => MOST_SKIPPED.min(2 * self.penalty + 1),
        };
        self.skips = self.penalty;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vigils_in_vain_become_rare_and_one_success_brings_them_back() {
        let mut vigil = Vigil::default();
        let mut sleep = |has_paid| vigil.is_due().then(|| vigil.note_end(has_paid)).is_some();
        let kept = Vec::from_iter((0..254).filter(|_| sleep(false)));
        assert_eq!(kept, [0, 2, 6, 14, 30, 62, 126, 190]);
        assert!(sleep(true) && sleep(true));
    }
}
