//! Keeps buffers registered with devices between transfers.
//!
//! This crate is a part of `polyrail`, and its API may change in any release.
//!
//! A registration pins pages, not addresses, so it goes stale when its addresses get other pages.
//! The kernel reports that through userfaultfd; nothing in the process is patched.
//!
//! This crate is a part of `polyrail`, and its API may change in any release.

mod cache;
mod fork;
mod journal;
mod mappings;
mod table;
mod userfault;
mod watcher;

pub use cache::{Cache, Limits, Wanted};

/// A range of addresses.
pub type Span = std::ops::Range<usize>;
