//! Turning a Rust handler into the callbacks that a plugin calls.

use super::{Error, Result};
use crate::abi::{
    Bytes, ConnectionId, Events, EventsState, Flow, ListenerId, Placement, Status, Token,
};

/// Hears what an interface reports. A panic in a method ends the process, as it cannot cross the ABI.
///
/// # Safety
/// The memory of a [`Placement`] must stay valid until its token comes back.
pub unsafe trait Handler {
    /// A peer connected. Gives the connection's id, or `None` to refuse it.
    fn accepted(&mut self, listener: ListenerId) -> Option<ConnectionId>;
    /// A whole message arrived.
    fn message(&mut self, connection: ConnectionId, header: &[u8], payload: &[u8]) -> Flow;
    /// A header arrived; says where its payload goes.
    fn place(&mut self, connection: ConnectionId, header: &[u8], payload_len: usize) -> Placement;
    /// A token came back, with an atomic's result or the failure.
    fn completed(&mut self, token: Token, result: Result<u64>);
    /// A connection ended.
    fn lost(&mut self, connection: ConnectionId, reason: String);
}

/// Callbacks into `handler`, valid while it stays borrowed.
#[inline(always)]
pub(super) fn callbacks<H: Handler>(handler: &mut H) -> Events {
    Events {
        state: std::ptr::from_mut(handler).cast(),
        accepted: accepted::<H>,
        message: message::<H>,
        place: place::<H>,
        completed: completed::<H>,
        lost: lost::<H>,
    }
}

unsafe extern "C" fn accepted<H: Handler>(
    state: *mut EventsState,
    listener: ListenerId,
) -> ConnectionId {
    // SAFETY: `state` is the handler that `callbacks` borrowed for this call.
    unsafe { &mut *state.cast::<H>() }
        .accepted(listener)
        .unwrap_or(ConnectionId::REFUSED)
}

unsafe extern "C" fn message<H: Handler>(
    state: *mut EventsState,
    connection: ConnectionId,
    header: Bytes,
    payload: Bytes,
) -> Flow {
    // SAFETY: `state` is the borrowed handler, and the bytes are valid during the call.
    unsafe { (*state.cast::<H>()).message(connection, header.as_slice(), payload.as_slice()) }
}

unsafe extern "C" fn place<H: Handler>(
    state: *mut EventsState,
    connection: ConnectionId,
    header: Bytes,
    payload_length: usize,
) -> Placement {
    // SAFETY: `state` is the borrowed handler, and the header is valid during the call.
    unsafe { (*state.cast::<H>()).place(connection, header.as_slice(), payload_length) }
}

unsafe extern "C" fn completed<H: Handler>(
    state: *mut EventsState,
    token: Token,
    status: Status,
    value: u64,
    reason: Bytes,
) {
    // SAFETY: `state` is the borrowed handler, and the reason is valid during the call.
    unsafe {
        let result = if status.0 < 0 {
            Err(Error::new(status, reason.to_text()))
        } else {
            Ok(value)
        };
        (*state.cast::<H>()).completed(token, result);
    }
}

unsafe extern "C" fn lost<H: Handler>(
    state: *mut EventsState,
    connection: ConnectionId,
    reason: Bytes,
) {
    // SAFETY: `state` is the borrowed handler, and the reason is valid during the call.
    unsafe { (*state.cast::<H>()).lost(connection, reason.to_text()) }
}
