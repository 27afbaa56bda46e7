//! Choosing lanes and protocols. Everything here is a pure function of its inputs.

#![forbid(unsafe_code)]

mod explain;
mod judge;
mod lane;
mod local;
mod protocols;
mod rails;
mod report;
mod site;
mod tuning;

pub(crate) use explain::Choice;
pub(crate) use judge::{Judge, Timing, Way};
pub(crate) use lane::{Candidate, Selection, ranking_time, select};
pub(crate) use local::Local;
pub(crate) use protocols::{MAX_EAGER, MemoryClass, Protocols};
pub use report::{Lane, Lanes, Protocol, ProtocolRange, Rejection, Role};
pub(crate) use site::{Accelerator, Gpu, Site};
pub(crate) use tuning::Tuning;
