//! The tables between the Polyrail host and its plugins.
//!
//! A plugin exports one [`Entry`] function, `polyrail_plugin_<name>_v1`, which hands out tables by
//! [`TableId`]. A released table never changes: the ABI grows by new ids, in both directions.
//! Plugins written in Rust use `polyrail-plugin-api` instead of this crate.
//!
//! # Rules for every call
//!
//! - A pointer argument is valid only during the call, unless its field says otherwise.
//! - A call that returns a negative [`Status`] first writes one line to its [`ErrorText`].
//! - Calls on a [`TransportState`] may come from any threads at once. Calls on an
//!   [`InterfaceState`] come one at a time, though not always from the same thread.
//! - No function pointer in a table may be null.

mod buffered;
mod capabilities;
mod delivery;
mod device_memory;
mod device_pools;
mod encryption;
mod events;
mod flags;
mod flows;
mod knock;
mod manager;
mod memory;
mod module;
mod note;
mod one_sided;
mod primitives;
mod recall;
mod receipts;
mod report;
mod short;
mod stalls;
mod table;
mod transport;
mod wakeup;

pub use buffered::*;
pub use capabilities::*;
pub use delivery::*;
pub use device_memory::*;
pub use device_pools::*;
pub use encryption::*;
pub use events::*;
pub use flows::*;
pub use knock::*;
pub use manager::*;
pub use memory::*;
pub use module::*;
pub use note::*;
pub use one_sided::*;
pub use primitives::*;
pub use recall::*;
pub use receipts::*;
pub use report::*;
pub use short::*;
pub use stalls::*;
pub use table::*;
pub use transport::*;
pub use wakeup::*;
