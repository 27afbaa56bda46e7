//! Keeps buffers registered with devices between transfers.
//!
//! This crate is a part of `polyrail`, and its API may change in any release.
//!
//! A registration pins pages, not addresses, so it goes stale when its addresses get other pages.
//! The kernel reports that through userfaultfd; nothing in the process is patched.

mod cache;
mod fork;
mod gpus;
mod journal;
mod known;
mod mappings;
mod table;
mod userfault;
mod vouched;
mod watcher;

pub use cache::{Cache, Limits, Wanted};
pub use gpus::check_gpus;
pub use known::KnownPages;
pub use vouched::Keeper;
pub use watcher::without_signals;

/// A range of addresses.
pub type Span = std::ops::Range<usize>;
