//! Write a Polyrail transport in safe Rust.
//!
//! Implement [`Transport`] and [`Interface`], describe them in a [`Module`], and name the function
//! that builds it in [`export_plugin!`]. The traits in [`optional`] make a transport faster; the
//! host emulates whichever are missing.
//!
//! A panic in plugin code fails that call or interface, never the process.

#[cfg(not(panic = "unwind"))]
compile_error!(
    "a Polyrail plugin needs panic = \"unwind\", so that a panic cannot end the process"
);

mod buffered;
mod call;
mod connections;
pub mod copy;
pub mod device_memory;
mod entry;
mod error;
mod events;
mod log;
mod message;
mod module;
mod network;
mod note;
pub mod optional;
mod pasted;
mod recall;
mod receipts;
pub mod report;
mod room;
mod settings;
mod shim;
mod transport;

pub use abi::{
    Capabilities, ConnectionId, Costs, DeviceFlags, Flow, ListenerId, LogLevel, MAX_ADDRESS,
    MAX_HEADER, MAX_PARTS, MIN_PAYLOAD, Reach, Status,
};
pub use call::Call;
pub use connections::Connections;
pub use entry::TrustedEntry;
pub use error::{Context, Error, Result};
pub use events::{Completion, Events, Placement};
pub use log::log;
pub use message::{Held, Message, Sent};
pub use module::{Module, Offer};
pub use polyrail_abi as abi;
pub use room::ensure_room;
pub use settings::{Setting, Settings};
pub use transport::{Device, Interface, Transport};

#[doc(hidden)]
pub use {module::Exported, note::Note, pasted::is_pasted_key};

/// Tells the compiler that a path is the rare one.
#[cold]
#[inline(always)]
fn unlikely() {}

/// Exports the module that `$module()` builds as `polyrail_plugin_<name>_v1`.
///
/// Use it once, in a `cdylib` crate whose library is named `polyrail_<name>`. With
/// `transports = ["a", "b"]` the file says which transports it has, so that a job which allows none
/// of them never loads it. A module with device memory lists its own name too.
#[macro_export]
macro_rules! export_plugin {
    ($name:literal, $module:path, transports = [$first:literal $(, $more:literal)* $(,)?]) => {
        $crate::export_plugin!($name, $module);
        const _: () = {
            const TEXT: &str = concat!($name, ":", $first $(, ",", $more)*);
            #[used]
            #[unsafe(link_section = ".note.polyrail")]
            static NOTE: $crate::Note<{ TEXT.len().next_multiple_of(4) }> = $crate::Note::new(TEXT);
        };
    };
    ($name:literal, $module:path) => {
        const _: () = {
            #[unsafe(export_name = concat!("polyrail_plugin_", $name, "_v1"))]
            extern "C" fn entry(id: $crate::abi::TableId, transport: u32) -> $crate::abi::TableRef {
                static EXPORTED: $crate::Exported = $crate::Exported::new($module);
                EXPORTED.table(id, transport)
            }
        };
    };
}

/// The [`TrustedEntry`] of the module that `$module()` builds, without exporting a symbol.
///
/// This is for linking a plugin into a program, as tests and built-ins do.
#[macro_export]
macro_rules! entry {
    ($module:path) => {{
        extern "C" fn polyrail_entry(
            id: $crate::abi::TableId,
            transport: u32,
        ) -> $crate::abi::TableRef {
            static EXPORTED: $crate::Exported = $crate::Exported::new($module);
            EXPORTED.table(id, transport)
        }
        // SAFETY: the tables are this crate's own shims around safe traits.
        unsafe { $crate::TrustedEntry::new(polyrail_entry) }
    }};
}
