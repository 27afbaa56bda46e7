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

/// A way is judged by its last transfers, so many at a time, less the slowest.
const ROUND: usize = 4;
/// The transfers after a change that do not count. They find the caches, and the peer's own
/// transfers, as the other way left them.
const WARM_UP: usize = 2;
/// The next trial of a slower way waits until it would cost about this share of the time.
const TRIAL_SHARE: f32 = 0.02;
/// The most transfers between two trials. It starts at the first and grows with each trial up to
/// the second, since the early ones can be spoilt by pages that are touched for the first time.
const LONGEST_RUNS: (usize, usize) = (8, 1024);
/// So many streams in a row that brought nothing show that their sender is elsewhere, and it then
/// gets at least so long a run of reads. One alone may only have waited for new pages.
const ABSENT: (u8, usize) = (2, 64);
/// A cost below this share of the lowest before means that the buffers or the cores have changed.
const CHANGED: f32 = 0.8;
/// A read also slows the sender's next write of its buffer. That shows in the time between two
/// transfers, unless that is over so many times their own. The handicap then stands in for it.
const LONGEST_CYCLE: f32 = 3.0;
const READ_HANDICAP: f32 = 1.3;

/// What a transfer took for each byte.
#[derive(Clone, Copy)]
pub(crate) struct Timing {
    /// From its start, and from the end of the one before.
    pub own: f32,
    pub cycle: f32,
    /// Whether it was a stream that stopped, so that the rest was read.
    pub was_overtaken: bool,
}

/// Judges the transfers of one peer that are of about one size.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Judge {
    way: Way,
    /// The transfers that have gone this way in a row, and what the last of them cost.
    run: usize,
    costs: [f32; ROUND],
    /// The cost of the other way when it was last in use.
    other: Option<f32>,
    longest_run: usize,
    /// The streams in a row that brought nothing.
    silences: u8,
    /// The lowest cost in this run, in the last one, and in the one before that, which went this way.
    lowest: [f32; 3],
}

impl Judge {
    pub fn new(guess: Way) -> Self {
        Self {
            way: guess,
            run: 0,
            costs: [0.0; ROUND],
            other: None,
            longest_run: LONGEST_RUNS.0,
            silences: 0,
            lowest: [f32::MAX, 0.0, 0.0],
        }
    }

    pub fn way(&self) -> Way {
        self.way
    }

    /// Notes whether a stream had brought anything when it ended or was overtaken.
    pub fn note_stream(&mut self, was_silent: bool) {
        self.silences = if was_silent { self.silences + 1 } else { 0 };
        if self.silences == ABSENT.0 {
            let longest_run = (4 * self.longest_run).clamp(ABSENT.1, LONGEST_RUNS.1);
            *self = Self {
                other: Some(f32::INFINITY),
                longest_run,
                ..Self::new(Way::Read)
            };
        }
    }

    pub fn record(&mut self, way: Way, timing: Timing) {
        if way != self.way {
            return;
        }
        let next = match way {
            Way::Read => Way::Stream,
            Way::Stream => Way::Read,
        };
        let is_read = way == Way::Read || timing.was_overtaken;
        let handicap = if is_read { READ_HANDICAP } else { 1.0 };
        self.costs[self.run % ROUND] = timing.cycle.min(LONGEST_CYCLE * handicap * timing.own);
        self.run += 1;
        if self.run <= WARM_UP || !(self.run - WARM_UP).is_multiple_of(ROUND) {
            return;
        }
        let cost = self.costs.iter().sum::<f32>() - self.costs.into_iter().fold(0.0, f32::max);
        let [lowest, others, earlier] = self.lowest;
        let earlier = if self.run > WARM_UP + ROUND {
            earlier
        } else {
            0.0
        };
        self.lowest[0] = lowest.min(cost);
        let is_due = |other: f32| {
            // The two changes of way cost about one transfer each.
            let loss = (WARM_UP + ROUND) as f32 * (other / cost - 1.0) + 2.0;
            let patience = self.longest_run.min((loss / TRIAL_SHARE) as usize);
            other < cost || cost < CHANGED * earlier || self.run >= patience
        };
        if self.other.is_none_or(is_due) {
            if self.run >= self.longest_run {
                self.longest_run = LONGEST_RUNS.1.min(4 * self.longest_run);
            }
            (self.way, self.run, self.other) = (next, 0, Some(cost));
            self.lowest = [f32::MAX, self.lowest[0], others];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn took(own: f32, cycle: f32) -> Timing {
        let was_overtaken = false;
        Timing {
            own,
            cycle,
            was_overtaken,
        }
    }

    fn back_to_back(time: f32) -> Timing {
        took(time, time)
    }

    /// The share of 5,000 transfers that are read, once as many have passed. The first after a change
    /// of way takes twice as long.
    fn share_read(judge: &mut Judge, timing: impl Fn(Way, usize) -> Timing) -> f32 {
        let mut last = judge.way();
        let ways = (0..10_000).map(|index| {
            let way = judge.way();
            let factor = 1.0 + f32::from(std::mem::replace(&mut last, way) != way);
            let mut timing = timing(way, index);
            timing.cycle += timing.own * (factor - 1.0);
            timing.own *= factor;
            judge.record(way, timing);
            way
        });
        let ways = Vec::from_iter(ways);
        ways[5000..].iter().filter(|&&it| it == Way::Read).count() as f32 / 5000.0
    }

    #[test]
    fn it_stays_close_to_the_faster_way_and_follows_a_change() {
        for guess in [Way::Read, Way::Stream] {
            let mut judge = Judge::new(guess);
            for (read, stream) in [(1.0, 5.0), (3.0, 1.0), (1.0, 1.5), (2.0, 1.0_f32)] {
                let time = |way| if way == Way::Read { read } else { stream };
                let share = share_read(&mut judge, |way, _| back_to_back(time(way)));
                let mean = share * read + (1.0 - share) * stream;
                assert!(mean < 1.04, "{mean} with {read} and {stream}");
            }
        }
    }

    #[test]
    fn a_read_that_slows_what_follows_it_loses() {
        let timing = |way, _| match way {
            Way::Read => took(1.0, 2.0),
            Way::Stream => took(1.4, 1.5),
        };
        assert!(share_read(&mut Judge::new(Way::Read), timing) < 0.05);
    }

    #[test]
    fn a_stream_that_ends_as_a_read_loses_to_a_read() {
        let timing = |way, _| match way {
            Way::Read => took(1.0, 100.0),
            Way::Stream => Timing {
                was_overtaken: true,
                ..took(1.2, 100.0)
            },
        };
        assert!(share_read(&mut Judge::new(Way::Stream), timing) > 0.9);
    }

    #[test]
    fn a_sender_that_is_elsewhere_is_seldom_asked_for_a_stream() {
        let mut judge = Judge::new(Way::Stream);
        let streams = (0..400).filter(|_| {
            let way = judge.way();
            judge.record(way, took(1.0, 100.0));
            if way == Way::Stream {
                judge.note_stream(true);
            }
            way == Way::Stream
        });
        assert_eq!(Vec::from_iter(streams), [0, 1, 68, 69]);
    }

    #[test]
    fn pauses_between_pairs_of_transfers_hide_nothing() {
        let timing = |way, index: usize| {
            let own = if way == Way::Read { 1.0 } else { 2.0 };
            let cycle = own + (index % 2 * 100) as f32;
            took(own, cycle)
        };
        assert!(share_read(&mut Judge::new(Way::Stream), timing) > 0.95);
    }

    /// After one trial of each way, in which a stream took so long and a read took 2.
    fn after_trials(stream: f32) -> Judge {
        let mut judge = Judge::new(Way::Read);
        for (way, time) in [(Way::Read, 2.0), (Way::Stream, stream)] {
            (0..WARM_UP + ROUND).for_each(|_| judge.record(way, back_to_back(time)));
        }
        judge
    }

    #[test]
    fn a_spoilt_first_trial_is_soon_repeated() {
        let mut judge = after_trials(50.0);
        assert_eq!(judge.way(), Way::Read);
        (0..LONGEST_RUNS.0 + ROUND).for_each(|_| judge.record(Way::Read, back_to_back(2.0)));
        assert_eq!(judge.way(), Way::Stream);
    }

    #[test]
    fn the_other_way_is_tried_soon_when_this_one_gets_much_faster() {
        let mut judge = Judge::new(Way::Stream);
        let timing = |way| back_to_back(if way == Way::Read { 5.0 } else { 1.0 });
        share_read(&mut judge, |way, _| timing(way));
        while (judge.way(), judge.run) != (Way::Stream, WARM_UP + ROUND) {
            judge.record(judge.way(), timing(judge.way()));
        }
        (0..ROUND).for_each(|_| judge.record(Way::Stream, back_to_back(0.7)));
        assert_eq!(judge.way(), Way::Read);
    }

    #[test]
    fn one_slow_transfer_changes_nothing() {
        let mut judge = after_trials(1.0);
        judge.longest_run = LONGEST_RUNS.1;
        for time in [1000.0, 1.0, 1.0, 1.0, 1.0] {
            judge.record(Way::Stream, back_to_back(time));
        }
        assert_eq!(judge.way(), Way::Stream);
    }
}
