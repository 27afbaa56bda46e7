//! Telling the host what happened.

use crate::abi::{self, Bytes, Token};
use crate::{Call, ConnectionId, Error, Flow, ListenerId, Status};
use std::fmt::Display;

/// An operation that the host waits for. Give it to [`Events::complete`].
///
/// Dropping it is safe, but the host then leaks the operation's buffer. So it does if the plugin
/// keeps it past the end of `disconnect`, after which handing it back does nothing.
#[derive(Debug)]
#[must_use = "the host waits for every completion"]
pub struct Completion {
    pub(crate) token: Token,
    pub(crate) interface: u64,
    pub(crate) connection: ConnectionId,
    pub(crate) generation: u64,
}

/// Where an arriving payload goes. Give it to [`Events::complete`] once the whole payload has
/// passed, before the connection's next message.
#[derive(Debug)]
#[must_use = "the host waits for every placement"]
pub struct Placement {
    data: *mut u8,
    length: usize,
    completion: Completion,
}

// SAFETY: the placement is the only way to its bytes until it is completed.
unsafe impl Send for Placement {}

impl Placement {
    /// Room for the start of the payload. If it is shorter than the payload, drop the rest.
    ///
    /// A thread of the plugin's own cannot have it:
    ///
    /// ```compile_fail
    /// fn fill(mut placement: polyrail_plugin_api::Placement) {
    ///     std::thread::spawn(move || placement.buffer().fill(0));
    /// }
    /// ```
    ///
    /// # Panics
    /// If its connection has been disconnected, or `call` is on another interface.
    #[inline]
    pub fn buffer<'a>(&'a mut self, call: Call<'a>) -> &'a mut [u8] {
        call.check_lent(&self.completion);
        // SAFETY: the host cannot disconnect or close during the call, which the result cannot outlast.
        unsafe { self.buffer_unchecked() }
    }

    /// As [`buffer`](Self::buffer), for a device or a thread that writes between calls.
    ///
    /// # Safety
    /// Every use of the bytes must end before the connection's `disconnect` or the interface's
    /// `close` returns, and before any call on the interface panics or gives [`Error::broken`].
    /// It must also end before the placement is shown to a [`Search`](crate::optional::Search).
    #[inline]
    pub unsafe fn buffer_unchecked(&mut self) -> &mut [u8] {
        if self.length == 0 {
            return &mut [];
        }
        // SAFETY: the caller's promise; and the token has not come back, as that consumes `self`.
        unsafe { std::slice::from_raw_parts_mut(self.data, self.length) }
    }

    pub(crate) fn completion(&self) -> &Completion {
        &self.completion
    }

    /// Moves the buffer to `target`, or empties it if that is null.
    ///
    /// # Safety
    /// Unless it is null, `target` must be as long as the buffer, and lent on the same terms.
    pub(crate) unsafe fn redirect(&mut self, target: *mut u8) {
        self.data = target;
        if target.is_null() {
            self.length = 0;
        }
    }
}

impl From<Placement> for Completion {
    fn from(placement: Placement) -> Self {
        placement.completion
    }
}

/// The host's ear during a call.
pub struct Events<'a> {
    raw: &'a abi::Events,
    call: Call<'a>,
}

impl<'a> Events<'a> {
    /// # Safety
    /// `raw`'s callbacks must be callable with its state for `'a`.
    #[inline]
    pub(crate) unsafe fn new(raw: &'a abi::Events, call: Call<'a>) -> Self {
        Self { raw, call }
    }

    /// What [`Held::parts`](crate::Held::parts) and [`Placement::buffer`] ask for.
    #[inline]
    pub fn call(&self) -> Call<'a> {
        self.call
    }

    /// A peer connected to the interface's address. Gives the connection's id, or `None` to drop it.
    pub fn accepted(&mut self) -> Option<ConnectionId> {
        self.accepted_on(ListenerId::NONE)
    }

    /// As [`accepted`](Self::accepted), for a peer that came through a listener.
    pub fn accepted_on(&mut self, listener: ListenerId) -> Option<ConnectionId> {
        // SAFETY: the promise made to `new`.
        let id = unsafe { (self.raw.accepted)(self.raw.state, listener) };
        (id != ConnectionId::REFUSED).then_some(id)
    }

    /// A whole message arrived. The result is advice on whether to deliver more in this call.
    #[inline]
    pub fn message(&mut self, connection: ConnectionId, header: &[u8], payload: &[u8]) -> Flow {
        // SAFETY: the promise made to `new`; both slices outlive the call.
        unsafe {
            (self.raw.message)(
                self.raw.state,
                connection,
                Bytes::of(header),
                Bytes::of(payload),
            )
        }
    }

    /// In place of [`message`](Self::message): a header arrived, and its payload is still to come.
    pub fn place(
        &mut self,
        connection: ConnectionId,
        header: &[u8],
        payload_len: usize,
    ) -> Placement {
        // SAFETY: the promise made to `new`; the header outlives the call.
        let raw =
            unsafe { (self.raw.place)(self.raw.state, connection, Bytes::of(header), payload_len) };
        Placement {
            data: raw.data,
            length: raw.length,
            completion: self.call.completion(connection, raw.token),
        }
    }

    /// An operation of this interface succeeded.
    #[inline]
    pub fn complete(&mut self, operation: impl Into<Completion>) {
        self.complete_with(operation, 0);
    }

    /// An atomic of this interface succeeded, and its word held `value` before.
    #[inline]
    pub fn complete_with(&mut self, operation: impl Into<Completion>, value: u64) {
        self.hand_back(operation.into(), Status::OK, value, "");
    }

    /// An operation of this interface failed, and no device will touch its memory again.
    pub fn fail(&mut self, operation: impl Into<Completion>, error: &Error) {
        self.hand_back(operation.into(), error.status(), 0, error.message());
    }

    /// A connection ended. Report it once, after every message that arrived on it.
    pub fn lost(&mut self, connection: ConnectionId, reason: impl Display) {
        // SAFETY: the promise made to `new`; the text outlives the call.
        unsafe {
            (self.raw.lost)(
                self.raw.state,
                connection,
                Bytes::of(reason.to_string().as_bytes()),
            )
        }
    }

    #[inline]
    fn hand_back(&mut self, completion: Completion, status: Status, value: u64, reason: &str) {
        // The token of a past connection may by now name another buffer.
        if !self.call.awaits(&completion) {
            return;
        }
        let reason = Bytes::of(reason.as_bytes());
        // SAFETY: the promise made to `new`; the token is this interface's and comes back once.
        unsafe { (self.raw.completed)(self.raw.state, completion.token, status, value, reason) }
    }
}
