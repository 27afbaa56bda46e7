//! Finds, checks and drives Polyrail's plugins.
//!
//! This crate is a part of `polyrail`, and its API may change in any release.

pub mod driver;

pub use polyrail_abi as abi;
