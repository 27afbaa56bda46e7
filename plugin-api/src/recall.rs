//! Giving lent memory back before its operation ends.

use crate::abi::Token;
use crate::{Call, Completion, Held, Placement};

/// The host's search for one operation, whose memory it wants back.
///
/// Show it what the connection holds, in any order. It ignores all but the operation that it seeks,
/// and turns that one away from the host's memory, so the plugin carries on as before.
#[derive(Debug)]
pub struct Search<'a> {
    call: Call<'a>,
    token: Token,
    target: *mut u8,
    recalled: bool,
}

impl<'a> Search<'a> {
    /// # Safety
    /// If `token` is a placement's, `target` must be null, or be lent in its place and as long.
    pub(crate) unsafe fn new(call: Call<'a>, token: Token, target: *mut u8) -> Self {
        Self {
            call,
            token,
            target,
            recalled: false,
        }
    }

    /// Whether the host has its memory back, so that there is no need to show more.
    pub fn is_over(&self) -> bool {
        self.recalled
    }

    /// Shows a send whose payload no device or thread is reading. If it is the one, its
    /// [`parts`](Held::parts) are from now on copies, of the same lengths.
    pub fn held(&mut self, held: &mut Held) {
        if self.seeks(held.completion()) {
            self.recalled = held.own_payload(self.call);
        }
    }

    /// Shows a placement that no device or thread is writing. If it is the one, its
    /// [`buffer`](Placement::buffer) is from now on another of the same length, or is empty.
    pub fn placement(&mut self, placement: &mut Placement) {
        if self.seeks(placement.completion()) {
            // SAFETY: the promise made to `new`.
            unsafe { placement.redirect(self.target) };
            self.recalled = true;
        }
    }

    /// Shows an operation that no longer needs the host's memory, such as a deferred send. A put or
    /// get that a device has is not one.
    pub fn deferred(&mut self, completion: &Completion) {
        self.recalled |= self.seeks(completion);
    }

    fn seeks(&self, operation: &Completion) -> bool {
        // The token of a past connection may by now name another buffer.
        operation.token == self.token && self.call.awaits(operation)
    }
}
