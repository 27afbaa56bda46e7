//! Telling when connections have nothing more to deliver.
//!
//! A plugin cannot be asked whether a connection is empty, or whether another waits to be accepted.
//! So the worker sweeps, polling every interface, and watches a count of what has come.

use std::time::{Duration, Instant};

/// A plugin may take one sweep to accept a connection, and another to read its first frame.
const SWEEPS: u32 = 3;
/// How long connections that stay open must be silent.
const LONG: Duration = Duration::from_millis(100);
/// After this, other peers' activity no longer counts as a reason to wait.
const BUSY_LIMIT: Duration = Duration::from_secs(1);

pub(crate) struct Silence {
    count: u64,
    since: Instant,
    sweeps: u32,
    undisturbed_sweeps: u32,
}

impl Silence {
    pub fn new(now: Instant) -> Self {
        Self {
            count: u64::MAX,
            since: now,
            sweeps: 0,
            undisturbed_sweeps: 0,
        }
    }

    /// Notes a sweep. It was `disturbed` if the plugins had other work, which may have come first.
    pub fn on_sweep(&mut self, count: u64, disturbed: bool, now: Instant) {
        if count != self.count {
            *self = Self {
                count,
                ..Self::new(now)
            };
        }
        self.sweeps = self.sweeps.saturating_add(1);
        self.undisturbed_sweeps = match disturbed {
            true => 0,
            false => self.undisturbed_sweeps.saturating_add(1),
        };
    }

    /// Whether all that had reached this machine has been read.
    pub fn is_drained(&self, now: Instant) -> bool {
        self.undisturbed_sweeps >= SWEEPS
            || (self.sweeps >= SWEEPS && now - self.since >= BUSY_LIMIT)
    }

    /// Whether what was still on its way has had time to come too.
    pub fn is_long(&self, now: Instant) -> bool {
        self.sweeps >= SWEEPS && now - self.since >= LONG
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_alone_proves_nothing() {
        let start = Instant::now();
        let (mut silence, late) = (Silence::new(start), start + 10 * BUSY_LIMIT);
        silence.on_sweep(5, false, start);
        assert!(!silence.is_drained(late) && !silence.is_long(late));
        (1..SWEEPS).for_each(|_| silence.on_sweep(5, false, start));
        assert!(silence.is_drained(start) && !silence.is_long(start) && silence.is_long(late));
        silence.on_sweep(6, false, late);
        assert!(!silence.is_drained(late) && !silence.is_long(late));
    }

    #[test]
    fn other_peers_delay_it_but_not_for_ever() {
        let start = Instant::now();
        let mut silence = Silence::new(start);
        (0..100).for_each(|_| silence.on_sweep(0, true, start));
        assert!(!silence.is_drained(start) && silence.is_drained(start + BUSY_LIMIT));
    }
}
