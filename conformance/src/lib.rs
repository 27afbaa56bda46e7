//! The test suite that every Polyrail transport passes.
//!
//! Each [`Case`] checks one rule of the plugin ABI between two started transports in this process.
//! A plugin's own tests run them all with one line:
//!
//! ```no_run
//! use polyrail_conformance::Suite;
//!
//! Suite::file("target/debug/libpolyrail_tcp.so").device("lo").assert();
//! ```
//!
//! `polyrail check` runs the same cases, each in a child process, so it also survives a plugin that
//! hangs or crashes.

mod case;
mod cases;
mod report;
mod rig;
mod suite;
mod target;

pub use case::{Case, Outcome};
pub use cases::{cases, device_memory_cases};
pub use report::{Finding, Report};
pub use suite::Suite;
pub use target::Target;
