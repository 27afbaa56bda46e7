//! An interface's buffered puts and gets, and its stalled connections.

use super::{Interface, Posted, Result, required};
use crate::abi::{ConnectionId, Token, Transfer};

impl Interface {
    /// Writes a peer's memory from host memory that has no key. It is complete once it is copied.
    ///
    /// # Safety
    /// The transfer's pointers must be valid during the call.
    #[inline]
    pub unsafe fn put_buffered(&mut self, id: ConnectionId, transfer: &Transfer) -> Result<Posted> {
        let table = required(self.transport.buffered, "buffered put")?;
        // SAFETY: the state is live, and the caller's promise.
        let status = unsafe { (table.put)(self.state, id, transfer, &raw mut *self.error) };
        self.posted(status)
    }

    /// Reads a peer's memory into host memory that has no key.
    ///
    /// # Safety
    /// As for [`get`](Self::get).
    pub unsafe fn get_buffered(&mut self, id: ConnectionId, transfer: &Transfer) -> Result<Posted> {
        let table = required(self.transport.buffered, "buffered get")?;
        // SAFETY: the state is live, and the caller's promise.
        let status = unsafe { (table.get)(self.state, id, transfer, &raw mut *self.error) };
        self.posted(status)
    }

    /// Completes once a connection's buffered puts and its complete ones have landed.
    pub fn flush(&mut self, id: ConnectionId, token: Token) -> Result<Posted> {
        let table = required(self.transport.buffered, "flush")?;
        // SAFETY: the state is live and the pointer outlives the call.
        let status = unsafe { (table.flush)(self.state, id, token, &raw mut *self.error) };
        self.posted(status)
    }

    /// The connections whose path seems to be down. The plugin chooses the ids, so check them.
    #[inline]
    pub fn stalled(&mut self) -> Vec<ConnectionId> {
        let mut ids = Vec::new();
        if let Some(table) = self.transport.stalls {
            // SAFETY: the state is live, and the array has the room that is stated.
            let list =
                |ids: &mut [_]| unsafe { (table.list)(self.state, ids.as_mut_ptr(), ids.len()) };
            ids.resize(list(&mut []), ConnectionId::REFUSED);
            if !ids.is_empty() {
                let count = list(&mut ids);
                ids.truncate(count);
            }
        }
        ids
    }

    /// Says that nothing need be delivered any more on a connection that is about to be disconnected.
    pub fn give_up(&mut self, id: ConnectionId) {
        if let Some(table) = self.transport.stalls {
            // SAFETY: the state is live.
            unsafe { (table.give_up)(self.state, id) };
        }
    }
}
