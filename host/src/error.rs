//! The one error type of the public API.

use polyrail_loader::{abi::Status, driver};
use std::fmt;
use std::sync::{Arc, LazyLock};

/// The result of a Polyrail call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for programs. [`Error`]'s text says it for people, and has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is wrong, or a required module is missing.
    Config,
    /// An argument is wrong.
    InvalidArgument,
    /// An address or remote key is damaged, or is not Polyrail's.
    Malformed,
    /// No transport leads to the peer.
    Unreachable,
    /// The server turned the connection down, or a handler an active message.
    Rejected,
    /// The peer died, or the connection to it broke.
    PeerFailed,
    /// The peer, the endpoint or the worker was closed in order.
    Closed,
    /// The request was cancelled.
    Cancelled,
    /// The message was longer than the buffer, which holds its start.
    Truncated,
    /// The access is outside its region, misaligned or forbidden, or the region was released.
    AccessDenied,
    /// The socket address is taken.
    AddressInUse,
    /// Memory, descriptors or another limited resource ran out.
    Exhausted,
    /// The loaded modules cannot do this.
    Unsupported,
    /// A plugin, a device or the system failed.
    System,
    /// The time that the program allowed has passed.
    TimedOut,
}

/// A failure, with one line that names its cause. It converts to an `io::Error` of the nearest kind,
/// which keeps it as its inner error.
///
/// ```
/// let error = polyrail::Address::from_bytes(b"nonsense").unwrap_err();
/// assert_eq!(error.kind(), polyrail::ErrorKind::Malformed);
/// assert_eq!(std::io::Error::from(error).kind(), std::io::ErrorKind::InvalidData);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Arc<(ErrorKind, String, Option<i32>)>);

/// Made in advance, since there may be no memory for it later.
static OUT_OF_MEMORY: LazyLock<Error> =
    LazyLock::new(|| Error::new(ErrorKind::Exhausted, "the process is out of memory"));

impl Error {
    /// An error of this kind and text, for a layer on top of [`raw`](crate::raw).
    #[cold]
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new((kind, message.to_string(), None)))
    }

    #[cold]
    pub(crate) fn out_of_memory() -> Self {
        OUT_OF_MEMORY.clone()
    }

    pub(crate) fn refused(status: i32) -> Self {
        let text = format!("the peer's handler refused the message, with status {status}");
        Self(Arc::new((ErrorKind::Rejected, text, Some(status))))
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "the request was cancelled")
    }

    /// One of kind [`InvalidArgument`](ErrorKind::InvalidArgument).
    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// That of a message of `length` bytes, where there was `room` for fewer.
    pub fn truncated(length: usize, room: usize) -> Self {
        Self::new(
            ErrorKind::Truncated,
            format!("a message of {length} bytes does not fit a buffer of {room}"),
        )
    }

    /// One of the nearest kind to the system's, whose text starts with the `action` that failed.
    pub fn system(action: &str, error: impl Into<std::io::Error>) -> Self {
        Self::from_plugin(action, &driver::Error::from(error.into()))
    }

    pub(crate) fn from_plugin(action: impl fmt::Display, error: &driver::Error) -> Self {
        let kind = match error.status() {
            Status::UNAVAILABLE => ErrorKind::Unsupported,
            Status::UNREACHABLE => ErrorKind::Unreachable,
            Status::INVALID => ErrorKind::InvalidArgument,
            Status::EXHAUSTED => ErrorKind::Exhausted,
            Status::ADDRESS_IN_USE => ErrorKind::AddressInUse,
            Status::DENIED => ErrorKind::AccessDenied,
            _ => ErrorKind::System,
        };
        Self::new(kind, format!("{action}: {error}"))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    /// The status with which the peer's handler refused an active message, if that is the cause.
    pub fn refusal(&self) -> Option<i32> {
        self.0.2
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.1)
    }
}

impl std::error::Error for Error {}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        use std::io::ErrorKind as Io;
        let kind = match error.kind() {
            ErrorKind::Config | ErrorKind::InvalidArgument => Io::InvalidInput,
            ErrorKind::Malformed | ErrorKind::Truncated => Io::InvalidData,
            // A plugin tells a closed port from a lost route only in words.
            ErrorKind::Unreachable if error.0.1.contains("refused") => Io::ConnectionRefused,
            ErrorKind::Unreachable => Io::HostUnreachable,
            ErrorKind::Rejected => Io::ConnectionRefused,
            ErrorKind::PeerFailed => Io::ConnectionReset,
            ErrorKind::Closed => Io::BrokenPipe,
            // Not `Interrupted`, which callers retry.
            ErrorKind::Cancelled => Io::ConnectionAborted,
            ErrorKind::AccessDenied => Io::PermissionDenied,
            ErrorKind::AddressInUse => Io::AddrInUse,
            ErrorKind::Exhausted => Io::OutOfMemory,
            ErrorKind::Unsupported => Io::Unsupported,
            ErrorKind::TimedOut => Io::TimedOut,
            ErrorKind::System => Io::Other,
        };
        Self::new(kind, error)
    }
}

impl From<polyrail_config::ConfigError> for Error {
    fn from(error: polyrail_config::ConfigError) -> Self {
        Self::new(ErrorKind::Config, error)
    }
}
