//! How fast a rail really delivers. Sends cannot tell, since a socket buffers megabytes.

use std::time::{Duration, Instant};

/// The rate follows about this many of the latest bytes.
const SPAN: usize = 8 << 20;
/// A rail that is passed over this often forgets its rate, which one stall may have spoilt.
const MAX_PASSES: u32 = 64;

#[derive(Default)]
pub(crate) struct Rate {
    in_flight: usize,
    busy_since: Option<Instant>,
    delivered: usize,
    busy_for: Duration,
    passes: u32,
}

impl Rate {
    pub(super) fn on_sent(&mut self, length: usize, now: Instant) {
        if self.in_flight == 0 {
            self.busy_since = Some(now);
        }
        self.in_flight += length;
        self.passes = 0;
    }

    pub(super) fn on_acknowledged(&mut self, length: usize, now: Instant) {
        self.in_flight -= length;
        self.delivered += length;
        self.busy_for += now - self.busy_since.replace(now).unwrap_or(now);
        if self.delivered > SPAN {
            (self.delivered, self.busy_for) = (self.delivered / 2, self.busy_for / 2);
        }
    }

    /// The bytes of bulk data that are not yet acknowledged.
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Whether it has delivered enough to be trusted with so many bytes. A shaper lets a first burst
    /// through at any speed.
    pub fn has_earned(&self, bytes: usize) -> bool {
        bytes <= self.delivered || self.delivered >= SPAN / 2
    }

    /// Bytes each second, once any have been acknowledged.
    pub fn estimate(&self) -> Option<f64> {
        let seconds = self.busy_for.max(Duration::from_micros(1)).as_secs_f64();
        (self.delivered > 0).then(|| self.delivered as f64 / seconds)
    }

    /// Notes that a transfer ends without this rail.
    pub fn pass_over(&mut self) {
        self.passes += 1;
        if self.passes >= MAX_PASSES && self.in_flight == 0 {
            *self = Self::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_does_not_count_and_a_shunned_rail_starts_afresh() {
        let (mut rate, start) = (Rate::default(), Instant::now());
        for second in [0, 50] {
            rate.on_sent(1000, start + Duration::from_secs(second));
            rate.on_acknowledged(1000, start + Duration::from_secs(second + 1));
        }
        assert_eq!(rate.estimate(), Some(1000.0));
        (0..MAX_PASSES).for_each(|_| rate.pass_over());
        assert_eq!(rate.estimate(), None);
    }
}
