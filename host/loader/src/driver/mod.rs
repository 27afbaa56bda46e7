//! The host's side of the plugin ABI: checked tables behind Rust types.

mod buffered;
mod device_memory;
mod events;
mod interface;
mod memory;
mod network;
mod plugin;
mod receipts;
mod report;
mod short;
mod table;
mod transport;

pub use device_memory::{CopyQueue, DeviceLease, DeviceMemory};
pub use events::Handler;
pub use interface::{Interface, Posted};
pub use memory::{Allocation, Attachment, Registration};
pub use network::Identity;
pub use plugin::{Plugin, SettingInfo};
pub use polyrail_plugin_api::{Error, Result, TrustedEntry};
pub use report::CounterInfo;
pub use short::{Arrival, NoRun, Run, RunLength, ShortCalls};
pub use transport::{Device, Transport, UnusableDevice};

use crate::abi::{ErrorText, Status};

/// Runs a call that either works or explains itself.
fn checked(call: impl FnOnce(*mut ErrorText) -> Status) -> Result<()> {
    let mut error = ErrorText::default();
    let status = call(&raw mut error);
    if status.0 < 0 {
        Err(failure(status, &mut error))
    } else {
        Ok(())
    }
}

#[cold]
fn failure(status: Status, error: &mut ErrorText) -> Error {
    match error.take() {
        text if text.is_empty() => Error::new(
            status,
            format!("the plugin gave status {} and no reason", status.0),
        ),
        text => Error::new(status, text.replace('\n', " ")),
    }
}

fn required<T>(table: Option<&'static T>, ability: &str) -> Result<&'static T> {
    table.ok_or_else(|| Error::unavailable(format!("the transport has no {ability}")))
}
