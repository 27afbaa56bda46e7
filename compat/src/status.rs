//! `ucs_status_t`, and the log line that goes with a failure.

use crate::abi::constants::*;
use polyrail::{Error, ErrorKind};
use std::fmt::Display;

/// A status below zero, whose cause has been logged.
#[derive(Clone, Copy, Debug)]
pub struct Failure(pub Code);

pub type Result<T = (), E = Failure> = std::result::Result<T, E>;

/// Logs why a call fails, since a status alone cannot say.
#[cold]
pub fn fail(code: Code, cause: impl Display) -> Failure {
    polyrail_log::error!("{cause}");
    Failure(code)
}

#[cold]
pub fn invalid(cause: impl Display) -> Failure {
    fail(UCS_ERR_INVALID_PARAM, cause)
}

#[cold]
pub fn unsupported(what: &str) -> Failure {
    fail(
        UCS_ERR_UNSUPPORTED,
        format_args!("Polyrail does not support {what}"),
    )
}

pub fn code_of(error: &Error) -> Code {
    if let Some(status) = error.refusal() {
        return Code::try_from(status)
            .ok()
            .filter(|&it| it < 0)
            .unwrap_or(UCS_ERR_REJECTED);
    }
    match error.kind() {
        ErrorKind::Config | ErrorKind::InvalidArgument | ErrorKind::Malformed => {
            UCS_ERR_INVALID_PARAM
        }
        ErrorKind::Unreachable => UCS_ERR_UNREACHABLE,
        ErrorKind::Rejected => UCS_ERR_REJECTED,
        ErrorKind::PeerFailed | ErrorKind::Closed => UCS_ERR_CONNECTION_RESET,
        ErrorKind::Cancelled => UCS_ERR_CANCELED,
        ErrorKind::Truncated => UCS_ERR_MESSAGE_TRUNCATED,
        ErrorKind::AccessDenied => UCS_ERR_INVALID_ADDR,
        ErrorKind::AddressInUse => UCS_ERR_BUSY,
        ErrorKind::Exhausted => UCS_ERR_NO_MEMORY,
        ErrorKind::Unsupported => UCS_ERR_UNSUPPORTED,
        _ => UCS_ERR_IO_ERROR,
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        use ErrorKind::{Cancelled, Closed, PeerFailed, Rejected, Truncated};
        // Correct programs meet these, and the status says it all.
        if let Cancelled | Closed | PeerFailed | Rejected | Truncated = error.kind() {
            polyrail_log::debug!("{error}");
            return Self(code_of(&error));
        }
        fail(code_of(&error), error)
    }
}

impl From<polyrail_config::ConfigError> for Failure {
    fn from(error: polyrail_config::ConfigError) -> Self {
        invalid(error)
    }
}
