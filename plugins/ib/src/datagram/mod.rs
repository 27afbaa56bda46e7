//! Reliable, ordered links over one UD queue pair.
//!
//! A [`Hub`] puts the plugin kit's protocol on a device, and shares it with a helper thread that
//! acknowledges and resends while the application is away.

mod helper;
mod hub;
mod nic;

pub use helper::Helpers;
pub use hub::{Hub, Sizes};
pub use polyrail_plugin_kit::reliable::{Event, HEADER, Name, opened_by_peer};
