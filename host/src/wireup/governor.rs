//! How many flows a peer's bulk data should have.
//!
//! Nothing says whether a network limits each flow or all of them together, so it is tried. While
//! the path holds the traffic back, a round multiplies the flows until a step adds no bandwidth, and
//! takes that step back. Rounds that change nothing come ever more seldom. The seldom ones begin by
//! halving the flows, so that those which no longer pay are found out.

use std::time::{Duration, Instant};

/// The time between two samples.
pub(crate) const SAMPLE_PERIOD: Duration = Duration::from_millis(1);
/// The pause after a round: the shortest, the shortest after which flows are halved, and the longest.
const PAUSES: [Duration; 3] = [
    Duration::from_millis(25),
    Duration::from_secs(4),
    Duration::from_secs(30),
];
/// The longest pause for a lone flow that the path does not hold back. Looking costs it nothing.
const GLANCE: Duration = Duration::from_millis(100);
/// How long new flows may take to open.
const OPENING: Duration = Duration::from_millis(500);
/// The least time over which a rate is measured: in the first round, which is in a hurry, and later.
const WINDOWS: (Duration, Duration) = (Duration::from_millis(3), Duration::from_millis(20));
/// With fewer bytes than this, a window is up to four times as long, as packets come in bursts.
const WINDOW_BYTES: u64 = 384 << 10;
/// The round trips that a new flow takes to reach its speed, and the least that a window spans.
const ROUND_TRIPS: u32 = 8;
/// What a step must add.
const GAIN: f64 = 0.15;

/// A peer's flows at one moment. Its lanes count as one flow.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sample {
    pub flows: usize,
    /// Whether more are opening, and whether some that were given up still send.
    pub is_opening: bool,
    pub is_draining: bool,
    /// The sum of the transport's counts.
    pub delivered: u64,
    pub round_trip: Duration,
    /// Whether any has bytes to deliver, and whether the path holds any back.
    pub is_busy: bool,
    pub is_held_back: bool,
}

/// Adds up the time in which there was something to deliver.
#[derive(Default)]
struct Window {
    last: Option<(Instant, Sample)>,
    /// What has passed of the time that the flows get to settle.
    settled: Duration,
    time: Duration,
    bytes: u64,
    held_back: Duration,
}

impl Window {
    /// Gives the bytes each second, and whether the path was mostly the limit, once it is full.
    fn add(&mut self, sample: Sample, least: Duration, now: Instant) -> Option<(f64, bool)> {
        let (then, before) = self.last.replace((now, sample))?;
        let bytes = sample.delivered.checked_sub(before.delivered);
        let Some(bytes) = bytes.filter(|_| sample.flows == before.flows && !sample.is_draining)
        else {
            *self = Self::default();
            return None;
        };
        let (time, settling) = (now - then, sample.round_trip * ROUND_TRIPS);
        if !(before.is_busy && sample.is_busy) {
            return None;
        } else if self.settled < settling && time < 4 * least {
            self.settled += time;
            return None;
        }
        (self.time, self.bytes) = (self.time + time, self.bytes + bytes);
        self.held_back += time * u32::from(sample.is_held_back);
        let least = least.max(settling) * if self.bytes < WINDOW_BYTES { 4 } else { 1 };
        let rate = self.bytes as f64 / self.time.as_secs_f64();
        (self.time >= least).then_some((rate, 2 * self.held_back >= self.time))
    }
}

#[derive(Clone, Copy)]
enum Stage {
    Resting(Instant),
    /// It measures the flows that there are.
    Measuring,
    /// It measures more, against the rate that `fewer` had.
    Trying {
        fewer: usize,
        rate: f64,
        since: Instant,
    },
}

pub(crate) struct Governor {
    wanted: usize,
    stage: Stage,
    window: Window,
    /// The flows that the last round ended with, and the pause after it.
    kept: usize,
    pause: Duration,
    has_tried: bool,
}

impl Governor {
    pub fn new() -> Self {
        Self {
            wanted: 1,
            stage: Stage::Measuring,
            window: Window::default(),
            kept: 1,
            pause: Duration::ZERO,
            has_tried: false,
        }
    }

    /// Flows beyond this are to be given up.
    pub fn wanted(&self) -> usize {
        self.wanted
    }

    /// Whether it wants samples, given how many flows there are and may be.
    pub fn is_measuring(&mut self, (flows, most): (usize, usize), now: Instant) -> bool {
        self.wanted = self.wanted.min(most);
        match self.stage {
            // One that is lost is worth a round at once.
            Stage::Resting(until) if now < until && flows >= self.wanted => return false,
            Stage::Resting(until) => {
                let is_review = now >= until && self.pause >= PAUSES[1];
                self.wanted = self.wanted.min(flows).div_ceil(1 + usize::from(is_review));
                self.enter(Stage::Measuring);
            }
            _ => {}
        }
        true
    }

    /// Gives how many more flows to open now.
    pub fn on_sample(&mut self, sample: Sample, most: usize, now: Instant) -> usize {
        if let Stage::Trying { fewer, since, .. } = self.stage
            && sample.flows < self.wanted
        {
            if sample.is_opening && now - since < OPENING {
                return 0;
            }
            self.wanted = sample.flows;
            if sample.flows <= fewer {
                self.has_tried = true;
                return self.rest(now);
            }
        }
        let least = if self.has_tried { WINDOWS.1 } else { WINDOWS.0 };
        let Some((rate, is_held_back)) = self.window.add(sample, least, now) else {
            return 0;
        };
        match self.stage {
            Stage::Trying {
                fewer,
                rate: before,
                ..
            } => {
                // A step that the limit cut short cannot add as much.
                let gain = GAIN.min((self.wanted as f64 / fewer as f64 - 1.0) / 2.0);
                if rate <= before * (1.0 + gain) {
                    (self.wanted, self.has_tried) = (fewer.min(most), true);
                    return self.rest(now);
                }
            }
            _ if is_held_back => {}
            _ => {
                self.rest(now);
                if self.wanted == 1 {
                    self.pause = self.pause.min(GLANCE);
                    self.stage = Stage::Resting(now + self.pause);
                }
                return 0;
            }
        }
        if sample.flows >= most {
            self.has_tried = true;
            return self.rest(now);
        }
        let fewer = sample.flows;
        self.wanted = most.min(fewer * if self.has_tried { 2 } else { 4 });
        self.enter(Stage::Trying {
            fewer,
            rate,
            since: now,
        });
        self.wanted - fewer
    }

    fn enter(&mut self, stage: Stage) {
        (self.stage, self.window) = (stage, Window::default());
    }

    fn rest(&mut self, now: Instant) -> usize {
        let is_news = std::mem::replace(&mut self.kept, self.wanted) != self.wanted;
        self.pause = (self.pause * if is_news { 0 } else { 4 }).clamp(PAUSES[0], PAUSES[2]);
        self.enter(Stage::Resting(now + self.pause));
        0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A sender with endless data, whose flows open within one sample.
    struct Sender {
        governor: Governor,
        sample: Sample,
        now: Instant,
        opened: usize,
        can_open: usize,
    }

    impl Sender {
        fn new(is_held_back: bool) -> Self {
            let sample = Sample {
                flows: 1,
                is_busy: true,
                is_held_back,
                round_trip: Duration::from_micros(100),
                ..Sample::default()
            };
            let (governor, now) = (Governor::new(), Instant::now());
            Self {
                governor,
                sample,
                now,
                opened: 0,
                can_open: 32,
            }
        }

        /// Sends over a link that has room for so many flows. Gives the part of it that was used.
        fn run(&mut self, milliseconds: u64, room: usize) -> f64 {
            const FLOW: u64 = 600_000;
            let (governor, sample) = (&mut self.governor, &mut self.sample);
            let before = sample.delivered;
            for _ in 0..milliseconds {
                self.now += SAMPLE_PERIOD;
                sample.delivered += FLOW * sample.flows.min(room) as u64;
                if governor.is_measuring((sample.flows, 32), self.now) {
                    sample.flows = sample.flows.min(governor.wanted());
                    let more = governor.on_sample(*sample, 32, self.now);
                    self.opened += more;
                    sample.flows = (sample.flows + more).min(self.can_open);
                }
                sample.flows = sample.flows.min(governor.wanted());
            }
            (sample.delivered - before) as f64 / (FLOW * room as u64 * milliseconds) as f64
        }
    }

    #[test]
    fn it_fills_a_link_soon_with_few_flows_to_spare() {
        for room in [2, 3, 8, 16, 20, 32] {
            let mut sender = Sender::new(true);
            assert!(sender.run(300, room) > 0.95, "{room}");
            assert!(sender.run(120_000, room) > 0.99, "{room}");
            assert!((room..2 * room).contains(&sender.governor.kept), "{room}");
        }
    }

    #[test]
    fn it_opens_none_for_a_slow_reader_and_few_on_a_full_link() {
        let mut sender = Sender::new(false);
        sender.run(60_000, 1);
        assert_eq!(sender.opened, 0);
        let mut sender = Sender::new(true);
        sender.run(60_000, 1);
        assert!(sender.governor.kept == 1 && (1..12).contains(&sender.opened));
    }

    #[test]
    fn it_follows_a_link_that_changes_and_replaces_a_lost_flow() {
        let mut sender = Sender::new(true);
        sender.run(60_000, 16);
        sender.sample.flows -= 6;
        sender.run(200, 16);
        assert!(sender.sample.flows >= 16);
        sender.run(120_000, 1);
        assert_eq!(sender.governor.kept, 1);
        sender.run(31_000, 8);
        assert!(sender.run(1000, 8) > 0.95);
    }

    #[test]
    fn it_makes_do_with_the_flows_that_open() {
        for can_open in [1, 3, 6] {
            let mut sender = Sender {
                can_open,
                ..Sender::new(true)
            };
            sender.run(3000, 16);
            assert_eq!(sender.governor.kept, can_open);
        }
    }
}
