//! Finds, checks and drives Polyrail's plugins.
//!
//! This crate is a part of `polyrail`, and its API may change in any release.

pub mod driver;
mod dylib;
mod elf;
pub mod encryption;
mod filter;
mod modules;
mod report;
mod search;
mod settings;
mod shortfall;
mod start;

pub use dylib::open;
pub use filter::{Filter, device_names};
pub use modules::{LoadError, Modules, start_log};
pub use polyrail_abi as abi;
pub use report::{ModuleReport, Refusal, Skipped, State};
pub use search::{installed, own_directory};
pub use settings::plugin_settings;
pub use start::Resource;
