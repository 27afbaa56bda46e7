//! What the tests across processes share. Every failure here is a panic.

#[cfg(feature = "certificates")]
mod authority;
mod caps;
mod host;
mod prefix;
mod run;
mod sources;

#[cfg(feature = "certificates")]
pub use authority::Authority;
pub use caps::Caps;
pub use host::Host;
pub use prefix::{Prefix, built, in_repository};
pub use run::{Ended, Limited, eventually};
pub use sources::{cached, mpi4py_tests};
