//! What `polyrail stat` shows. For Polyrail's own tools and tests; it may change.
//!
//! Each context keeps its figures in a `memfd`, which a reader finds through `/proc/PID/fd`. So
//! reading needs nothing from the process, the kernel decides who may do it, and nothing outlives it.

mod counters;
mod figures;
mod meters;
mod read;
mod sheet;

pub use figures::{Figure, Figures, MemoryUse, PeerLoad, Traffic, WorkerLoad};
pub(crate) use meters::{ContextMeter, LaneMeter, LaneRole, PeerMeter, PeerState, WorkerMeter};
pub use read::{
    ContextStat, Counter, Failure, Interface, LaneStat, Module, PeerStat, Snapshot, WorkerStat,
};

use std::time::{SystemTime, UNIX_EPOCH};

/// The wall clock in milliseconds, which unlike the others is the same in every time namespace.
fn now() -> u64 {
    let since = SystemTime::now().duration_since(UNIX_EPOCH);
    since.unwrap_or_default().as_millis() as u64
}
