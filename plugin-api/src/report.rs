//! A plugin's own counters in `polyrail stat`, and its own checks in `polyrail doctor`.

use crate::abi::{Bytes, CounterInfo, CounterKind};
use crate::{Interface, Result, Settings};

pub use crate::abi::{MAX_COUNTERS, Severity};

/// Declares a counter. Its name has lower-case letters, digits and underscores.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Counter(CounterInfo);

impl Counter {
    /// One that only grows, as a count of retransmissions does.
    pub const fn total(name: &'static str, help: &'static str) -> Self {
        Self::new(name, CounterKind::TOTAL, help)
    }

    /// One that goes up and down, as the depth of a queue does.
    pub const fn level(name: &'static str, help: &'static str) -> Self {
        Self::new(name, CounterKind::LEVEL, help)
    }

    const fn new(name: &'static str, kind: CounterKind, help: &'static str) -> Self {
        let (name, help) = (Bytes::of(name.as_bytes()), Bytes::of(help.as_bytes()));
        Self(CounterInfo { name, kind, help })
    }
}

/// Switched on by [`Offer::counters`](crate::Offer::counters).
pub trait Counters: Interface {
    /// At most [`MAX_COUNTERS`].
    const COUNTERS: &'static [Counter];

    /// The value of the counter at `index`. It is called several times a millisecond.
    fn counter(&self, index: usize) -> u64;
}

/// Switched on by [`Module::checks`](crate::Module::checks).
pub trait Checks: 'static {
    /// Looks at the machine and changes nothing. Each finding is one line, which names the fix if
    /// there is one. It is called whether or not the module's transports could start.
    fn check(settings: &Settings) -> Result<Vec<(Severity, String)>>;
}
