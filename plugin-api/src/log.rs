//! Logging through the host.

use crate::abi::{Bytes, LogLevel, LogTable};
use std::{fmt::Display, sync::OnceLock};

pub(crate) static HOST_LOG: OnceLock<&'static LogTable> = OnceLock::new();

/// Writes one line to the host's log. Too slow for a path that each message takes.
pub fn log(level: LogLevel, line: impl Display) {
    if let Some(table) = HOST_LOG.get() {
        // SAFETY: the host's tables last for the process, and the line outlives the call.
        unsafe { (table.log)(level, Bytes::of(line.to_string().as_bytes())) }
    }
}
