//! Reliable, ordered links over one UD queue pair.
//!
//! [`protocol`] does no I/O and reads no clock. A [`Hub`] puts it on a device, and shares it with a
//! [`Helper`] thread that acknowledges and resends while the application is away.

mod helper;
mod hub;
mod link;
mod nic;
mod packet;
mod protocol;
#[cfg(test)]
mod simulation;

pub use helper::Helpers;
pub use hub::{Hub, Sizes};
pub use packet::HEADER;
pub use protocol::{Event, Name, opened_by_peer};
