//! Choosing lanes and protocols. Everything here is a pure function of its inputs.

#![forbid(unsafe_code)]

mod protocols;
mod report;
mod select;
mod tuning;

pub(crate) use protocols::{MAX_EAGER, Protocols};
pub use report::{Lane, Lanes, Protocol, ProtocolRange, Rejection, Role};
pub(crate) use select::{Candidate, Local, Selection, select};
pub(crate) use tuning::Tuning;
