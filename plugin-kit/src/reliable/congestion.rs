//! How many packets a link may have on their way.
//!
//! A receiver's buffers are shared by all who send to it, and a datagram that finds none is dropped.
//! So each sender starts small, takes more while nothing is lost, and halves its share on a loss.
#![forbid(unsafe_code)]

use super::link::WINDOW;

/// How many messages a new link may send before it hears of any.
pub const FIRST_WINDOW: usize = 8;

pub struct Congestion {
    window: u8,
    /// Below this the window grows by each message that is acknowledged, and above it by one for
    /// each window's worth, which `earned` counts.
    threshold: u8,
    earned: u8,
    /// Messages before this were sent before the last cut, so their loss is no news.
    cut_at: u64,
}

impl Default for Congestion {
    fn default() -> Self {
        Self {
            window: FIRST_WINDOW as u8,
            threshold: WINDOW as u8,
            earned: 0,
            cut_at: 0,
        }
    }
}

impl Congestion {
    #[inline]
    pub fn window(&self) -> usize {
        self.window.into()
    }

    /// `count` messages have arrived, of `in_flight`. A window that is not used proves nothing.
    #[inline]
    pub fn on_acknowledged(&mut self, count: u64, in_flight: usize) {
        if 2 * in_flight < self.window() {
            return;
        }
        if self.window < self.threshold {
            self.window = self.threshold.min(self.window + count as u8);
            return;
        }
        self.earned += count as u8;
        if self.earned >= self.window {
            (self.window, self.earned) = ((self.window + 1).min(WINDOW as u8), 0);
        }
    }

    /// The message `number` was lost, and `next` is the first that has not been sent.
    pub fn on_loss(&mut self, number: u64, next: u64) {
        if number >= self.cut_at {
            self.window = (self.window / 2).max(1);
            (self.threshold, self.earned, self.cut_at) = (self.window, 0, next);
        }
    }

    /// Even a question about the messages has gone unanswered.
    pub fn on_silence(&mut self) {
        self.window = 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_doubles_then_halves_once_for_a_burst_of_losses_then_creeps() {
        let mut congestion = Congestion::default();
        congestion.on_acknowledged(1, 1);
        assert_eq!(congestion.window(), FIRST_WINDOW);
        for window in [8, 16, 32, 64, 64] {
            assert_eq!(congestion.window(), window);
            congestion.on_acknowledged(window as u64, window);
        }
        (100..110).for_each(|number| congestion.on_loss(number, 164));
        assert_eq!(congestion.window(), 32);
        congestion.on_acknowledged(32, 32);
        assert_eq!(congestion.window(), 33);
        congestion.on_loss(164, 200);
        assert_eq!(congestion.window(), 16);
    }
}
