//! How an interface tells the host what happened.

use crate::{Bytes, ConnectionId, ListenerId, Status, Token};
use abi_stable::StableAbi;

/// The host's state behind [`Events`]. Opaque to the plugin.
#[repr(C)]
#[derive(StableAbi)]
pub struct EventsState {
    _opaque: [u8; 0],
}

/// The host's advice after a message.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow(pub u32);

impl Flow {
    /// Deliver more.
    pub const MORE: Flow = Flow(0);
    /// Later messages would cost a copy now, so best leave them for the next `progress`.
    pub const ENOUGH: Flow = Flow(1);
}

/// Where a payload goes. The memory stays valid until the token is handed back.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct Placement {
    /// Takes the first `length` bytes of the payload.
    pub data: *mut u8,
    /// At most the payload's length. The plugin drops the rest.
    pub length: usize,
    /// To hand back once the whole payload has passed, before the connection's next message.
    pub token: Token,
}

/// Callbacks that are valid only during the call that received them, on its thread.
/// They make no call on an interface, but may deregister, release or detach memory, or use device memory.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct Events {
    /// The first argument of each callback.
    pub state: *mut EventsState,
    /// A peer connected. Returns the connection's id, or [`ConnectionId::REFUSED`].
    pub accepted:
        unsafe extern "C" fn(state: *mut EventsState, listener: ListenerId) -> ConnectionId,
    /// A whole message arrived.
    pub message: unsafe extern "C" fn(
        state: *mut EventsState,
        connection: ConnectionId,
        header: Bytes,
        payload: Bytes,
    ) -> Flow,
    /// In place of `message`: a header arrived, and the host says where its payload goes.
    pub place: unsafe extern "C" fn(
        state: *mut EventsState,
        connection: ConnectionId,
        header: Bytes,
        payload_length: usize,
    ) -> Placement,
    /// Hands a token back, exactly once. `value` is an atomic's result; `reason` explains a failure.
    pub completed: unsafe extern "C" fn(
        state: *mut EventsState,
        token: Token,
        status: Status,
        value: u64,
        reason: Bytes,
    ),
    /// The connection ended. Reported once, after every message that arrived on it. The host then
    /// calls `disconnect`.
    pub lost:
        unsafe extern "C" fn(state: *mut EventsState, connection: ConnectionId, reason: Bytes),
}
