//! Real processes that die, stop, fork, run out of things and lose their links.
//!
//! The limits on time here allow for a very busy machine. With `--nocapture` the tests print what
//! they measured.

mod actor;
mod bad_bytes;
mod deaths;
mod limits;
mod machines;
mod strays;
