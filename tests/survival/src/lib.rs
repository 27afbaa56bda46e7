//! The bodies of the fuzz targets. The tests run them too, on seeded input and on past finds.
//!
//! Each takes any bytes, and panics if Polyrail does or leaves a request without an end.

mod input;
mod sealed;
mod session;
mod wires;

pub use sealed::{address, key, reseal};
pub use session::{Tally, frames, handshake};
