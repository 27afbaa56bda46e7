//! Timing a round. Only a sample of its iterations read the cycle counter, which is not free.

use std::time::Instant;

/// The most iterations whose times are kept.
const SAMPLES: u64 = 16_384;

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn ticks(_: &Instant) -> u64 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn ticks(start: &Instant) -> u64 {
    start.elapsed().as_nanos() as u64
}

/// Times iterations spread evenly over a round.
pub struct Meter {
    start: Instant,
    first: u64,
    previous: u64,
    samples: Vec<u64>,
    /// The iterations until the next timed one has ended, and how many that is at first.
    left: u64,
    stride: u64,
}

/// What one round came to.
pub struct Timing {
    pub iterations: u64,
    pub seconds: f64,
    /// Times of single iterations, in seconds.
    pub samples: Vec<f64>,
}

impl Meter {
    pub fn start(iterations: u64) -> Self {
        // Odd, so that samples do not fall on one place in a window.
        let stride = iterations.div_ceil(SAMPLES) | 1;
        // Written once, or the pages would be mapped during the round.
        let mut samples = std::hint::black_box(vec![1; (iterations / stride) as usize]);
        samples.clear();
        let start = Instant::now();
        let first = ticks(&start);
        Self {
            start,
            first,
            previous: first,
            samples,
            left: stride,
            stride,
        }
    }

    /// Ends an iteration.
    #[inline(always)]
    pub fn lap(&mut self) {
        self.left -= 1;
        if self.left <= 1 {
            let now = ticks(&self.start);
            if self.left == 0 {
                self.samples.push(now.saturating_sub(self.previous));
                self.left = self.stride;
            }
            self.previous = now;
        }
    }

    pub fn finish(self, iterations: u64) -> Timing {
        let elapsed = ticks(&self.start).saturating_sub(self.first).max(1);
        let seconds = self.start.elapsed().as_secs_f64();
        let tick = seconds / elapsed as f64;
        let samples = self.samples.iter().map(|&ticks| ticks as f64 * tick);
        Timing {
            iterations,
            seconds,
            samples: samples.collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Meter, SAMPLES};

    #[test]
    fn a_round_of_any_length_gives_a_bounded_sample() {
        for iterations in [1, 2, SAMPLES, SAMPLES + 1, 20 * SAMPLES] {
            let mut meter = Meter::start(iterations);
            (0..iterations).for_each(|_| meter.lap());
            let kept = meter.finish(iterations).samples.len() as u64;
            assert!(
                (iterations.min(SAMPLES / 3)..=SAMPLES).contains(&kept),
                "{iterations}: {kept}"
            );
        }
    }
}
