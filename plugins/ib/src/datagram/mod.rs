//! Reliable, ordered links over one UD queue pair.
//!
//! A [`Hub`] puts the plugin kit's protocol on a device, and shares it with a helper thread that
//! acknowledges and resends while the application is away.

mod helper;
mod hub;
mod nic;
mod paths;

pub use hub::{Heard, Hub, Links, Service, Sizes, keep};
pub use polyrail_plugin_kit::reliable::{
    CLOSED, Event, FIRST_WINDOW, HEADER, Name, WINDOW, is_aside,
};
