//! What the tests across processes share. Every failure here is a panic.

mod host;
mod prefix;
mod run;

pub use host::Host;
pub use prefix::{Prefix, built, in_repository};
pub use run::{Ended, Limited, eventually};
