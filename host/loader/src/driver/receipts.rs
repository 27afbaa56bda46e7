//! The puts that a connection leaves in doubt, and the answers to peers' questions about theirs.

use super::{Interface, Result, Transport, checked, required};
use crate::abi::{ConnectionId, Doubt, Question, Status};

impl Interface {
    /// The puts of a connection that is about to be disconnected, and what to ask the peer about
    /// them. `None` if the plugin cannot tell.
    pub fn doubts(&mut self, id: ConnectionId) -> Option<(Question, Vec<Doubt>)> {
        let table = self.transport.receipts?;
        let (mut question, mut doubts) = (Question::default(), Vec::new());
        for _ in 0..2 {
            let (room, mut count) = (doubts.len(), 0);
            let (asked, places) = (&raw mut question, doubts.as_mut_ptr());
            // SAFETY: the state is live, and the array has the room that is stated.
            let status =
                unsafe { (table.doubts)(self.state, id, asked, places, room, &raw mut count) };
            if status != Status::OK {
                break;
            }
            doubts.resize(count, Doubt::default());
            if count <= room {
                return Some((question, doubts));
            }
        }
        None
    }
}

impl Transport {
    /// Whether it can tell which of a lost connection's puts have landed.
    pub fn has_receipts(&self) -> bool {
        self.receipts.is_some()
    }

    /// Answers a peer's question about its puts to a device, of which nothing more then lands.
    pub fn receipt(&self, device: u32, question: Question) -> Result<u64> {
        let (table, mut receipt) = (required(self.receipts, "receipts")?, 0);
        let (asked, answer) = (&raw const question, &raw mut receipt);
        // SAFETY: the state is live and the pointers outlive the call.
        checked(|error| unsafe { (table.receipt)(self.state, device, asked, answer, error) })?;
        Ok(receipt)
    }
}
