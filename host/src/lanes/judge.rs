//! Choosing between a read and a stream by timing both.
//!
//! On one machine, the receiver can copy a payload once through the kernel, or both ends can copy it
//! through shared memory. Which is faster depends on whether their cores share a cache, whether the
//! buffer was just written, and whether the sender has other work. No table knows that.

/// How a payload that waited for its receiver moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    Read,
    Stream,
}

/// The transfers of a trial. The first is not counted, since it finds the caches as the other way
/// left them.
const TRIAL: u32 = 3;
/// The next trial of a slower way waits until it would cost about this share of the time.
const TRIAL_SHARE: f32 = 0.02;
/// The most transfers between two trials.
const LONGEST_RUN: f32 = 1000.0;
/// A read also slows the sender's next write of its buffer, which the receiver cannot time.
const READ_HANDICAP: f32 = 1.1;

/// Judges the transfers of one peer that are of about one size.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Judge {
    way: Way,
    /// The transfers that have gone this way in a row.
    run: u32,
    /// The time of a byte by this way, and by the other when it was last tried.
    cost: f32,
    other: Option<f32>,
}

impl Judge {
    pub fn new(guess: Way) -> Self {
        Self {
            way: guess,
            run: 0,
            cost: 0.0,
            other: None,
        }
    }

    pub fn way(&self) -> Way {
        self.way
    }

    /// Takes the time for each byte of a transfer that has ended.
    pub fn record(&mut self, way: Way, time: f32) {
        if way != self.way {
            return;
        }
        let time = time * if way == Way::Read { READ_HANDICAP } else { 1.0 };
        self.run += 1;
        self.cost = match self.run {
            ..TRIAL => time,
            TRIAL => time.min(self.cost),
            // One interruption must not look like a change.
            _ => (3.0 * self.cost + time.min(2.0 * self.cost)) / 4.0,
        };
        let is_due = |other: f32| {
            // The two changes of way cost about one transfer each.
            let patience = (TRIAL as f32 * (other / self.cost - 1.0) + 2.0) / TRIAL_SHARE;
            other < self.cost || self.run as f32 >= patience.min(LONGEST_RUN)
        };
        if self.run >= TRIAL && self.other.is_none_or(is_due) {
            let next = if way == Way::Read {
                Way::Stream
            } else {
                Way::Read
            };
            *self = Self {
                other: Some(self.cost),
                ..Self::new(next)
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean time of 5,000 transfers. The first after a change of way takes twice as long.
    fn mean(judge: &mut Judge, read: f32, stream: f32) -> f32 {
        let mut last = judge.way();
        let times = (0..5000).map(|_| {
            let way = judge.way();
            let time = if way == Way::Read { read } else { stream };
            let time = time
                * if std::mem::replace(&mut last, way) == way {
                    1.0
                } else {
                    2.0
                };
            judge.record(way, time);
            time
        });
        times.sum::<f32>() / 5000.0
    }

    #[test]
    fn it_stays_close_to_the_faster_way_and_follows_a_change() {
        for guess in [Way::Read, Way::Stream] {
            let mut judge = Judge::new(guess);
            for (read, stream) in [(1.0, 5.0), (3.0, 1.0), (1.0, 1.5), (2.0, 1.0)] {
                mean(&mut judge, read, stream);
                let mean = mean(&mut judge, read, stream);
                assert!(mean < 1.06, "{mean} with {read} and {stream}");
            }
        }
    }

    #[test]
    fn one_slow_transfer_changes_nothing() {
        let mut judge = Judge::new(Way::Read);
        for (way, time) in [(Way::Read, 2.0), (Way::Stream, 1.0)] {
            (0..TRIAL).for_each(|_| judge.record(way, time));
        }
        judge.record(Way::Stream, 1000.0);
        assert_eq!(judge.way(), Way::Stream);
    }
}
