//! Sparing system calls for a program that polls between short pieces of its own work.
//!
//! Asking the kernel costs several times what the rest of a progress call does. So once nothing has
//! happened for a while, calls that closely follow each other ask only now and then. The gap is a
//! small share of the time waited so far, which bounds what it adds to that wait.

use std::time::{Duration, Instant};

/// The calls that always ask. A prompt answer comes within them, and they need no clock.
const EAGER_CALLS: u32 = 32;
/// The gap is the time waited divided by this, up to the longest.
const SHARE: u32 = 16;
const LONGEST_GAP: Duration = Duration::from_micros(4);

#[derive(Default)]
pub struct Lull {
    calls: u32,
    /// When the eager calls ended, and when to ask next.
    times: Option<(Instant, Instant)>,
}

impl Lull {
    /// Something was sent or has come.
    #[inline]
    pub fn end(&mut self) {
        *self = Self::default();
    }

    /// Whether the calls that always ask are over.
    #[inline]
    pub fn is_long(&self) -> bool {
        self.times.is_some()
    }

    /// Counts a call that has nothing else to do, and says whether it should ask the kernel.
    #[inline]
    pub fn should_ask(&mut self, now: impl FnOnce() -> Instant) -> bool {
        if self.calls < EAGER_CALLS {
            self.calls += 1;
            return true;
        }
        let now = now();
        let (since, next) = self.times.get_or_insert((now, now));
        let is_due = now >= *next;
        if is_due {
            *next = now + ((now - *since) / SHARE).min(LONGEST_GAP);
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of 10,000 calls at this pace, how many ask, and the longest time between two that do.
    fn poll(lull: &mut Lull, pace: Duration) -> (u32, Duration) {
        let start = Instant::now();
        let times = (0..10_000).map(|call| start + pace * call);
        let asked = Vec::from_iter(times.filter(|&now| lull.should_ask(|| now)));
        let gaps = asked.windows(2).map(|pair| pair[1] - pair[0]);
        (asked.len() as u32, gaps.max().unwrap())
    }

    #[test]
    fn only_calls_in_quick_succession_are_spared_and_never_for_long() {
        let mut lull = Lull::default();
        let (asked, gap) = poll(&mut lull, LONGEST_GAP / 40);
        assert!(asked < 400 && gap == LONGEST_GAP, "{asked} {gap:?}");
        lull.end();
        assert_eq!(poll(&mut lull, LONGEST_GAP), (10_000, LONGEST_GAP));
    }

    #[test]
    fn the_calls_after_traffic_all_ask() {
        let mut lull = Lull::default();
        poll(&mut lull, Duration::from_nanos(100));
        lull.end();
        assert!((0..EAGER_CALLS).all(|_| lull.should_ask(|| unreachable!())));
    }
}
