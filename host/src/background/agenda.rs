//! When the thread is to look at each seat.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

/// The time of a look.
#[derive(Clone, Copy)]
pub(super) struct Due {
    pub at: Instant,
    /// How far a program that polls may put it off.
    pub latest: Instant,
}

impl Due {
    pub fn exactly(at: Instant) -> Self {
        Self { at, latest: at }
    }
}

/// The next look of each seat that has one, by the seat's number.
#[derive(Default)]
pub(super) struct Agenda {
    looks: BTreeMap<u64, Due>,
    by_time: BTreeSet<(Instant, u64)>,
}

impl Agenda {
    /// Replaces a seat's look.
    pub fn set(&mut self, number: u64, due: Option<Due>) {
        if let Some(earlier) = self.looks.remove(&number) {
            self.by_time.remove(&(earlier.at, number));
        }
        if let Some(due) = due {
            self.looks.insert(number, due);
            self.by_time.insert((due.at, number));
        }
    }

    /// Moves a seat's look to a later time, if it may be that late.
    pub fn put_off(&mut self, number: u64, at: Instant) {
        let due = self.looks.get(&number);
        if let Some(&due) = due.filter(|due| due.at < at && at <= due.latest) {
            self.set(number, Some(Due { at, ..due }));
        }
    }

    pub fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|it| it.0)
    }

    /// Takes a look whose time has come, and gives its seat.
    pub fn take_due(&mut self, now: Instant) -> Option<u64> {
        let &(_, number) = self.by_time.first().filter(|it| it.0 <= now)?;
        self.set(number, None);
        Some(number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn a_look_is_put_off_only_as_far_as_it_allows_and_never_past_another_seats() {
        let (mut agenda, start) = (Agenda::default(), Instant::now());
        let time = |seconds| start + Duration::from_secs(seconds);
        let (at, latest) = (time(2), time(6));
        agenda.set(1, Some(Due { at, latest }));
        for (wanted, next) in [(1, 2), (4, 4), (7, 4)] {
            agenda.put_off(1, time(wanted));
            assert_eq!(agenda.next(), Some(time(next)));
        }
        agenda.set(2, Some(Due::exactly(time(5))));
        (1..=3).for_each(|number| agenda.put_off(number, time(6)));
        assert_eq!(agenda.take_due(time(4)), None);
        let taken = std::iter::from_fn(|| agenda.take_due(time(9)));
        assert_eq!(Vec::from_iter(taken), [2, 1]);
    }
}
