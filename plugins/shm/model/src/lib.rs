//! Runs the transport's own `ring` and `watch.rs` under loom, over a tiny model of a segment.
#![cfg(test)]

mod direction;
mod models;
#[allow(dead_code, reason = "the rest serves the transport's housekeeping")]
#[path = "../../src/ring/mod.rs"]
mod ring;
#[allow(dead_code, reason = "the rest serves the transport's housekeeping")]
#[path = "../../src/watch.rs"]
mod watch;

/// `membarrier`'s contract, that a light and a heavy barrier order as two full fences do.
mod barrier {
    pub use loom::sync::atomic::{AtomicU64, fence};
    use std::sync::atomic::Ordering::SeqCst;

    pub fn light() {
        fence(SeqCst);
    }

    pub fn heavy() -> std::io::Result<()> {
        fence(SeqCst);
        Ok(())
    }
}
