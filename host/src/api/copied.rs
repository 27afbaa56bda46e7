//! The room for one short active message, which so skips the engine's queues.
//!
//! While the program has that message, the others go by those queues, so that whatever more it keeps
//! counts against the budget.

use crate::raw::{EndpointId, Offered, copy};

/// The longest message with its header, and the alignment of its data.
const LONGEST: usize = 8 << 10;
const ALIGNMENT: usize = 64;

#[derive(Default)]
pub(super) struct Copied {
    /// From `start` on: the data, and after that the header.
    room: Vec<u8>,
    start: usize,
    lengths: (usize, usize),
    pub id: u32,
    pub reply: Option<EndpointId>,
    is_in_use: bool,
    /// Some handler wants more alignment.
    is_unfit: bool,
}

impl Copied {
    /// A handler wants its data so aligned.
    pub fn prepare_for(&mut self, alignment: usize) {
        self.is_unfit |= alignment > ALIGNMENT;
        if self.room.is_empty() {
            self.room = vec![0; LONGEST + ALIGNMENT];
            self.start = self.room.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        }
    }

    #[inline(always)]
    pub fn has_room(&self, message: &Offered) -> bool {
        !(self.is_in_use | self.is_unfit) && message.header.len() + message.data.len() <= LONGEST
    }

    /// Takes a message for which it [has room](Self::has_room), and that has a handler.
    #[inline(always)]
    pub fn fill(&mut self, message: Offered) {
        let (data, rest) = self.room[self.start..].split_at_mut(message.data.len());
        copy::slice(data, message.data);
        if !message.header.is_empty() {
            copy::slice(&mut rest[..message.header.len()], message.header);
        }
        self.lengths = (message.data.len(), message.header.len());
        (self.id, self.reply, self.is_in_use) = (message.id, message.reply, true);
    }

    /// The data and the header. They stay in place and unchanged until the [`release`](Self::release).
    #[inline(always)]
    pub fn parts(&self) -> (&[u8], &[u8]) {
        let (data, rest) = self.room[self.start..].split_at(self.lengths.0);
        (data, &rest[..self.lengths.1])
    }

    #[inline(always)]
    pub fn release(&mut self) {
        self.is_in_use = false;
    }
}
