//! Plain values that many tables use.

use abi_stable::StableAbi;

/// The outcome of a call. Negative values are failures; treat an unknown one as `FAILED`.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status(pub i32);

impl Status {
    /// Done.
    pub const OK: Status = Status(0);
    /// Accepted; its token comes back later through [`Events::completed`](crate::Events).
    pub const PENDING: Status = Status(1);
    /// Nothing happened; try again after progress.
    pub const WOULD_BLOCK: Status = Status(2);
    /// A failure with no better code.
    pub const FAILED: Status = Status(-1);
    /// A library, driver or device is missing.
    pub const UNAVAILABLE: Status = Status(-2);
    /// The peer cannot be reached.
    pub const UNREACHABLE: Status = Status(-3);
    /// The operation was abandoned because its connection or interface closed.
    pub const CANCELLED: Status = Status(-4);
    /// The plugin's state is broken. The host stops using the interface and leaks its buffers.
    pub const PANICKED: Status = Status(-5);
    /// An argument, address or key is malformed.
    pub const INVALID: Status = Status(-6);
    /// Memory, descriptors or another limited resource ran out.
    pub const EXHAUSTED: Status = Status(-7);
    /// The socket address is taken.
    pub const ADDRESS_IN_USE: Status = Status(-8);
    /// The system or the memory's owner forbids the access.
    pub const DENIED: Status = Status(-9);
}

/// Borrowed bytes, or UTF-8 text with no terminator. `data` may be null when `length` is 0.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct Bytes {
    /// The first byte.
    pub data: *const u8,
    /// The number of bytes.
    pub length: usize,
}

impl Bytes {
    /// Points at `slice`, without tracking its lifetime.
    #[inline]
    pub const fn of(slice: &[u8]) -> Self {
        Self {
            data: slice.as_ptr(),
            length: slice.len(),
        }
    }

    /// The bytes as a slice.
    ///
    /// # Safety
    /// They must stay readable and unchanged for `'a`.
    #[inline]
    pub unsafe fn as_slice<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise.
        unsafe { array(self.data, self.length) }
    }

    /// The bytes as owned text.
    ///
    /// # Safety
    /// They must be readable.
    pub unsafe fn to_text(self) -> String {
        // SAFETY: the caller's promise.
        String::from_utf8_lossy(unsafe { self.as_slice() }).into_owned()
    }
}

/// A C array as a slice. `first` may be null when `count` is 0.
///
/// # Safety
/// The elements must stay readable and unchanged for `'a`.
#[inline]
pub unsafe fn array<'a, T>(first: *const T, count: usize) -> &'a [T] {
    if first.is_null() {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(first, count) }
}

/// Room for one line that names the cause of a failure and, where there is one, its fix.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct ErrorText {
    /// UTF-8, ended by a zero byte.
    pub text: [u8; 512],
}

impl Default for ErrorText {
    fn default() -> Self {
        Self { text: [0; 512] }
    }
}

impl ErrorText {
    /// Stores as much of `message` as fits.
    pub fn set(&mut self, message: &str) {
        let length = message.len().min(self.text.len() - 1);
        self.text[..length].copy_from_slice(&message.as_bytes()[..length]);
        self.text[length] = 0;
    }

    /// Takes the stored line, leaving none.
    pub fn take(&mut self) -> String {
        let line = self
            .text
            .split(|&byte| byte == 0)
            .next()
            .unwrap_or_default();
        let line = String::from_utf8_lossy(line).into_owned();
        self.text[0] = 0;
        line
    }
}

/// The host's name for an operation that may finish after its call returns.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

/// The host's name for a connection. Ids are small and dense within an interface, so they can index
/// an array. One is used again only after `disconnect`.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConnectionId(pub u32);

impl ConnectionId {
    /// Returned by [`Events::accepted`](crate::Events) to refuse a connection.
    pub const REFUSED: ConnectionId = ConnectionId(u32::MAX);
}

/// The host's name for a listening socket address.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListenerId(pub u32);

impl ListenerId {
    /// The connection came to the interface's own address.
    pub const NONE: ListenerId = ListenerId(u32::MAX);
}

/// A plugin's state for one started transport. Opaque to the host.
#[repr(C)]
#[derive(StableAbi)]
pub struct TransportState {
    _opaque: [u8; 0],
}

/// A plugin's state for one open interface. Opaque to the host.
#[repr(C)]
#[derive(StableAbi)]
pub struct InterfaceState {
    _opaque: [u8; 0],
}
