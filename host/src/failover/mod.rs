//! Knowing what has arrived, and sending the rest again when a rail is lost.
//!
//! Both ends count a connection's frames, so no header carries a sequence number. A peer with
//! several rails keeps each frame in a [`RetransmitQueue`] until it is acknowledged. When a
//! connection is lost, each end tells the other on a surviving one how many frames it got, and the
//! other sends the rest there. Nothing here does I/O or reads a clock.

#![forbid(unsafe_code)]

mod ledger;
mod rate;
mod recovery;
mod retransmit;

pub(crate) use ledger::Ledger;
pub(crate) use rate::Rate;
pub(crate) use recovery::{Recovery, Report, Resumption, Severed};
pub(crate) use retransmit::{Entry, Payload, RetransmitQueue};
