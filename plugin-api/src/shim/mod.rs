//! The `extern "C"` functions that turn the safe traits into tables, and stop panics at the border.
//!
//! Every function here relies on the host to keep the ABI's rules: each state pointer came from
//! the same transport's shims and is still live, and each other pointer is valid during the call.

pub(crate) mod buffered;
pub(crate) mod device_memory;
pub(crate) mod device_pools;
pub(crate) mod interface;
pub(crate) mod memory;
pub(crate) mod network;
pub(crate) mod one_sided;
pub(crate) mod receipts;
pub(crate) mod report;
pub(crate) mod short;
pub(crate) mod transport;

use crate::abi::{self, ErrorText, LogTable, Startup, TableId};
use crate::{Error, Result, Settings, Status};
use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs plugin code, turning a panic into an error.
#[inline(always)]
pub(crate) fn catch<R>(call: impl FnOnce() -> Result<R>) -> Result<R> {
    catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|payload| Err(panicked(payload)))
}

#[cold]
fn panicked(payload: Box<dyn Any + Send>) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text
        .or(payload.downcast_ref::<&str>().copied())
        .unwrap_or("no message");
    let error = Error::new(Status::PANICKED, format!("the plugin panicked: {text}"));
    // Dropping the payload runs plugin code, which could panic again.
    std::mem::forget(payload);
    error
}

/// Turns a result into a status, with the text of a failure in `error`.
///
/// # Safety
/// `error` must be writable.
#[inline(always)]
pub(crate) unsafe fn report(result: Result<Status>, error: *mut ErrorText) -> Status {
    result.unwrap_or_else(|failure| {
        // SAFETY: the caller's promise.
        unsafe { (*error).set(failure.message()) };
        failure.status()
    })
}

/// Drops a boxed state, ignoring a panic.
///
/// # Safety
/// `state` must come from `Box::<T>::into_raw` and never be used again.
pub(crate) unsafe fn free<T>(state: *mut T) {
    // SAFETY: the caller's promise.
    let state = unsafe { Box::from_raw(state) };
    let _ = catch(|| {
        drop(state);
        Ok(())
    });
}

/// Takes the host's log table and reads the settings.
///
/// # Safety
/// `startup` must be what the host passed to a start call that is still running.
pub(crate) unsafe fn greet(startup: *const Startup) -> Settings {
    // SAFETY: the caller's promise covers the struct and all it points at; a host table has the
    // type of its id and lives as long as the process.
    unsafe {
        let startup = &*startup;
        let log = (startup.host_table)(TableId::LOG);
        if let Some(table) = log.table.cast::<LogTable>().as_ref() {
            crate::log::HOST_LOG.get_or_init(|| table);
        }
        let values = abi::array(startup.settings, startup.setting_count);
        Settings(
            values
                .iter()
                .map(|setting| (setting.name.to_text(), setting.value.to_text()))
                .collect(),
        )
    }
}
