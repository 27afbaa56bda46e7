//! A failure, as a status and one line of text.

use crate::Status;
use std::{fmt, io};

/// The result of a plugin call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its message should name the cause and, where there is one, the fix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Box<(Status, String)>);

impl Error {
    /// A failure with a given status. One that is not negative becomes [`Status::FAILED`].
    #[cold]
    pub fn new(status: Status, message: impl fmt::Display) -> Self {
        let status = if status.0 < 0 { status } else { Status::FAILED };
        Self(Box::new((status, message.to_string())))
    }

    /// A failure with no better status.
    pub fn failed(message: impl fmt::Display) -> Self {
        Self::new(Status::FAILED, message)
    }

    /// A library, driver or device is missing.
    pub fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(Status::UNAVAILABLE, message)
    }

    /// The peer cannot be reached.
    pub fn unreachable(message: impl fmt::Display) -> Self {
        Self::new(Status::UNREACHABLE, message)
    }

    /// An argument, address or key is malformed.
    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::new(Status::INVALID, message)
    }

    /// The interface no longer knows which memory its device is using. As after a panic, it gets no
    /// further call and is never dropped, and the host leaks the buffers that it holds.
    pub fn broken(message: impl fmt::Display) -> Self {
        Self::new(Status::PANICKED, message)
    }

    /// The operation's connection closed first.
    pub fn cancelled() -> Self {
        Self::new(Status::CANCELLED, "the connection was closed")
    }

    /// The kind of failure.
    pub fn status(&self) -> Status {
        self.0.0
    }

    /// The line of text.
    pub fn message(&self) -> &str {
        &self.0.1
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.message())
    }
}

impl std::error::Error for Error {}

/// `EMFILE`, which has this value on every Linux architecture and no `io::ErrorKind`.
const TOO_MANY_OPEN_FILES: i32 = 24;

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        if error.raw_os_error() == Some(TOO_MANY_OPEN_FILES) {
            return Self::new(Status::EXHAUSTED, format!("{error}; raise `ulimit -n`"));
        }
        let status = match error.kind() {
            AddrInUse => Status::ADDRESS_IN_USE,
            ConnectionRefused | HostUnreachable | NetworkUnreachable => Status::UNREACHABLE,
            InvalidInput | InvalidData | AddrNotAvailable => Status::INVALID,
            OutOfMemory => {
                let limits = "see `ulimit -v`, `ulimit -l` and vm.max_map_count";
                return Self::new(Status::EXHAUSTED, format!("{error}; {limits}"));
            }
            PermissionDenied => Status::DENIED,
            _ => Status::FAILED,
        };
        Self::new(status, error)
    }
}

/// Turns a system error into an [`Error`] that says what was being done.
pub trait Context<T> {
    /// Puts `action`, such as "cannot bind 10.0.0.1", before the system's message.
    fn context(self, action: impl fmt::Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl fmt::Display) -> Result<T> {
        self.map_err(|error| {
            let error = Error::from(error.into());
            Error::new(error.status(), format!("{action}: {error}"))
        })
    }
}
