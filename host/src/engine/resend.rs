//! Sending on a link that keeps a journal, and sending again what a lost link did not deliver.

use super::Engine;
use crate::memory::Parts;
use crate::protocol::{Entry, Kept, LinkId, OpId, Purpose};
use crate::wire::Frame;
use polyrail_loader::abi::Bytes;
use polyrail_loader::driver::Posted;

impl Engine {
    /// As [`transmit`](Self::transmit). With `piece`, the parts are that operation's next bytes,
    /// which stay in place until they are confirmed; any others are copied.
    #[inline(never)]
    pub(super) fn transmit_kept(
        &mut self,
        link: LinkId,
        frame: Frame,
        parts: &Parts,
        may_batch: bool,
        piece: Option<OpId>,
    ) -> Posted {
        if frame.is_handshake() {
            return self.hand_over(link, frame, false, parts, may_batch);
        }
        let ready = self.resend(link);
        let Some(journal) = self.state.links[link].journal.as_ref().filter(|_| ready) else {
            return Posted::WouldBlock;
        };
        // Answers never wait for room, since the room may wait for them.
        if journal.is_full() && (parts.len() > 0 || matches!(frame, Frame::Atomic { .. })) {
            return Posted::WouldBlock;
        }
        let confirm = piece.is_some() || journal.is_due(parts.len());
        let posted = self.hand_over(link, frame, confirm, parts, may_batch);
        if posted == Posted::WouldBlock {
            return posted;
        }
        let payload = match piece {
            Some(op) => {
                self.state.ops[op].loans += 1;
                Kept::Piece {
                    op,
                    offset: self.state.ops[op].issued,
                    length: parts.len(),
                }
            }
            None => {
                let mut bytes = self.state.pool.take(parts.len());
                parts.copy_to(&mut bytes);
                Kept::Copy(bytes)
            }
        };
        if let Some(journal) = &mut self.state.links[link].journal {
            journal.record(Entry { frame, payload }, confirm);
        }
        posted
    }

    /// Sends the frames that a link took over from a lost one, and says whether all have left.
    pub(super) fn resend(&mut self, link: LinkId) -> bool {
        while let Some(journal) = &self.state.links[link].journal
            && let Some(Entry { frame, payload }) = journal.next_unsent()
        {
            let (frame, mut parts) = (*frame, Parts::new());
            // A confirmation can free the entry while the plugin still holds the send.
            let purpose = match *payload {
                Kept::Copy(ref bytes) => {
                    let bytes = bytes.to_vec();
                    parts.push(Bytes::of(&bytes));
                    Purpose::Control(bytes)
                }
                Kept::Piece { op, offset, length } => {
                    self.state.ops[op].buffer.lend(offset, length, &mut parts);
                    Purpose::Piece(op)
                }
            };
            let confirm = journal.unsent() == 1 || matches!(purpose, Purpose::Piece(_));
            match self.hand_over(link, frame, confirm, &parts, false) {
                Posted::WouldBlock => return false,
                Posted::Pending => drop(self.state.lend(link, purpose)),
                Posted::Done => {}
            }
            if let Some(journal) = &mut self.state.links[link].journal {
                journal.mark_sent();
            }
        }
        true
    }
}
