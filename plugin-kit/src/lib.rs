//! What many Polyrail plugins need, beside `polyrail-plugin-api`.
//!
//! The kit is linked into each plugin and is no part of the ABI, so plugins built with different
//! versions of it share a process.

mod fork;

pub use fork::{Descriptor, Process};
