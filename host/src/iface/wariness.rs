//! Deciding when a thread must nap, because its yields go to a thread that never yields back.
//!
//! A fellow rank that computes for a while makes a yield just as dear. But that costs nothing, and
//! naps would slow the exchange that follows. Such a rank is told apart by the cheap yields between.

use super::presence::until_multiple;
use std::time::{Duration, Instant, UNIX_EPOCH};

const DEAR: Duration = Duration::from_millis(1);
/// A cheap yield to another thread earns 1, up to the most. Any other yield costs so much.
const MOST_TRUST: u32 = 512;
const TRUST_LOST: u32 = 4;
/// The longest that naps stand in for yields after a dear one. That may have been a passing burst of other
/// work, so the first spell is short, and each that is soon followed by another dear yield grows.
const SPELLS: (Duration, Duration) = (Duration::from_millis(4), Duration::from_millis(256));
const SOON: Duration = Duration::from_millis(20);
/// How long it spins after a nap in which nothing came, since the program may be computing between
/// its calls. It doubles with each such nap.
const SPINS: (Duration, Duration) = (Duration::from_micros(400), Duration::from_micros(3200));

#[derive(Clone, Copy)]
pub(super) struct Wariness {
    trust: u32,
    /// The length and the end of the last spell of naps.
    spell: Option<(Duration, Instant)>,
    spin: Duration,
}

impl Wariness {
    pub const NONE: Self = Self {
        trust: 0,
        spell: None,
        spin: Duration::ZERO,
    };

    pub fn is_wary(&self, now: impl FnOnce() -> Instant) -> bool {
        self.spell.is_some_and(|(_, end)| now() < end)
    }

    /// After a yield, which `was_taken` if another thread ran.
    pub fn note_yield(&mut self, took: Duration, was_taken: bool, now: Instant) {
        if took > DEAR && self.trust < TRUST_LOST {
            let last = self.spell.filter(|&(_, end)| now - took < end + SOON);
            let length = last.map_or(SPELLS.0, |(length, _)| SPELLS.1.min(4 * length));
            self.spin = last.map_or(Duration::ZERO, |_| self.spin);
            // Spells end by the clock, so that the processes of one core try yields again together. Otherwise
            // the spins of those that still nap would make the others' yields dear, and keep all wary for good.
            let clock = UNIX_EPOCH.elapsed().unwrap_or_default();
            self.spell = Some((length, now + until_multiple(clock, length)));
        }
        self.trust = match was_taken && took <= DEAR {
            true => MOST_TRUST.min(self.trust + 1),
            false => self.trust.saturating_sub(TRUST_LOST),
        };
    }

    /// After a nap. Gives the time until which the thread should spin.
    pub fn note_nap(&mut self, has_work: bool, now: Instant) -> Option<Instant> {
        self.spin = match has_work {
            true => Duration::ZERO,
            false => (2 * self.spin).clamp(SPINS.0, SPINS.1),
        };
        self.spell.map(|(_, end)| end.min(now + self.spin))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn naps_stand_in_for_longer_only_while_yields_stay_dear() {
        let (mut wariness, mut now) = (Wariness::NONE, Instant::now());
        let spells = [0, 0, 1, 0, 0, 100].map(|cheap_for| {
            now += Duration::from_millis(cheap_for) + 2 * DEAR;
            wariness.note_yield(2 * DEAR, true, now);
            let (length, end) = wariness.spell.unwrap();
            assert!(wariness.is_wary(|| now) && end <= now + length);
            now = end;
            length.as_millis()
        });
        assert_eq!(spells, [4, 16, 64, 256, 256, 4]);
    }

    #[test]
    fn only_cheap_yields_that_were_taken_excuse_dear_ones() {
        for (cheap, was_taken, excused) in [
            (3, true, 0),
            (40, true, 10),
            (9999, true, 128),
            (40, false, 0),
        ] {
            let (mut wariness, now) = (Wariness::NONE, Instant::now());
            (0..cheap).for_each(|_| wariness.note_yield(DEAR / 100, was_taken, now));
            let dear = (0..).take_while(|_| {
                wariness.note_yield(2 * DEAR, true, now);
                !wariness.is_wary(|| now)
            });
            assert_eq!(dear.count(), excused);
        }
    }

    #[test]
    fn spells_of_any_start_and_length_have_an_end_in_common() {
        for (start, length) in [(513, 256), (700, 256), (705, 64), (766, 4)] {
            let [start, length] = [start, length].map(Duration::from_millis);
            assert_eq!(start + until_multiple(start, length), 3 * SPELLS.1);
        }
    }

    #[test]
    fn spins_grow_while_nothing_comes_but_end_with_the_spell() {
        let (now, long) = (Instant::now(), Duration::from_millis(3));
        let mut wariness = Wariness {
            spell: Some((SPELLS.0, now + long)),
            ..Wariness::NONE
        };
        let spins = [false, false, false, false, true, false]
            .map(|has_work| (wariness.note_nap(has_work, now).unwrap() - now).as_micros());
        assert_eq!(spins, [400, 800, 1600, 3000, 0, 400]);
    }
}
