//! Messages that are held until the program takes them.

use crate::flow::cost;
use crate::hint::{require, unlikely, usually};
use crate::ids::{MessageId, OpId, PeerId};
use crate::iface::LONGEST_SHORT;
use crate::memory::{Block, Headroom, Pool, Span};
use crate::wire::{Class, NO_REPLY};
use crate::{Error, Result};
use polyrail_plugin_api::copy;
use slotmap::Key;
use std::ops::{Index, IndexMut, Range};

/// What a message says about itself.
#[derive(Clone, Copy)]
pub(super) struct Heading {
    pub peer: PeerId,
    pub class: Class,
    /// The tag or the active-message id.
    pub key: u64,
    pub channel: u64,
    /// The payload's length.
    pub length: usize,
    /// A tagged message's place in the order of arrival.
    pub sequence: u64,
    pub source: Source,
    pub header_length: u16,
}

/// Where a message's payload is, and which of the sender's operations waits to hear of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    Inline,
    /// Inline, from a send that ends when it has matched.
    Synchronous(u64),
    /// At the sender. So many bytes of an offer follow the user header.
    Sender(u64, u16),
}

impl Source {
    #[inline(always)]
    pub fn sender_op(self) -> Option<u64> {
        match self {
            Self::Inline => None,
            Self::Synchronous(op) | Self::Sender(op, _) => Some(op),
        }
    }

    #[inline(always)]
    pub fn waits(self) -> bool {
        matches!(self, Self::Sender(..))
    }
}

impl Heading {
    /// The bytes that travel with it.
    #[inline(always)]
    pub fn inline_length(&self) -> usize {
        usize::from(self.header_length).saturating_add(match self.source {
            Source::Sender(_, offer_length) => offer_length.into(),
            _ => self.length,
        })
    }
}

/// Who will take a held message.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Claimant {
    /// The first receive that matches it in the unexpected queue.
    Matching,
    /// The program has been given its id.
    Program,
    /// A receive that matched it before it was whole.
    Receive(OpId),
    /// Nobody wants it, but its bytes are still arriving.
    Nobody,
}

pub(super) struct Message {
    pub heading: Heading,
    pub claimant: Claimant,
    /// Whether all its inline bytes are here, or never will be.
    pub is_whole: bool,
    /// A probe has shown it, so the program counts on receiving it.
    pub is_promised: bool,
    /// Why it cannot be received whole.
    pub error: Option<Error>,
    /// What it counts for in the budget.
    pub cost: u64,
    /// Null while the record is vacant.
    id: MessageId,
    next_vacant: u64,
    /// The longest block that it keeps while it is vacant.
    kept_capacity: usize,
    bytes: Block,
    /// Where the inline bytes are, after the padding that aligns the payload.
    inline: Range<usize>,
}

impl Message {
    #[inline(always)]
    fn occupy(
        &mut self,
        id: MessageId,
        heading: Heading,
        claimant: Claimant,
        inline: Range<usize>,
    ) {
        (self.id, self.heading, self.claimant, self.inline) = (id, heading, claimant, inline);
        (self.is_whole, self.is_promised, self.cost) = (false, false, 0);
    }

    #[inline(always)]
    pub fn inline_mut(&mut self) -> &mut [u8] {
        &mut self.bytes.whole_mut()[self.inline.clone()]
    }

    /// Takes all its inline bytes at once.
    #[inline(always)]
    pub fn complete(&mut self, bytes: &[u8]) {
        copy::slice(self.inline_mut(), bytes);
        self.is_whole = true;
    }

    /// What follows the user header: the offer if the payload waits, or else the payload.
    #[inline(always)]
    pub fn body(&self) -> &[u8] {
        let start = self.inline.start + usize::from(self.heading.header_length);
        &self.bytes.whole()[start..self.inline.end]
    }

    /// Moves a whole message, unless what follows its user header is aligned already.
    #[inline(always)]
    pub fn align(&mut self, pool: &mut Pool, alignment: usize) -> Result<()> {
        if self.body().as_ptr().addr() & (alignment - 1) != 0 {
            let mut bytes = pool.take(self.inline.len() + alignment)?;
            let start = padding(&bytes, self.heading, alignment);
            let inline = start..start + self.inline.len();
            copy::slice(&mut bytes[inline.clone()], self.inline_mut());
            pool.give(std::mem::replace(&mut self.bytes, bytes));
            self.inline = inline;
        }
        Ok(())
    }

    /// Whether one copy into so much room is all that it takes to receive it.
    #[inline(always)]
    pub fn is_copied_by(&self, room: usize) -> bool {
        self.is_whole
            && self.heading.source == Source::Inline
            && self.error.is_none()
            && self.heading.channel == NO_REPLY
            && self.heading.length <= room
    }

    /// The place of some inline bytes, which stays the same while the message is held.
    pub fn span(&mut self, offset: usize, length: usize) -> Span {
        Span::new(self.inline_mut()[offset..][..length].as_mut_ptr(), length)
    }

    /// Gives a vacant record's block to the pool, unless it may keep it.
    #[inline(always)]
    pub fn shed(&mut self, pool: &mut Pool) {
        #[cold]
        #[inline(never)]
        fn give(pool: &mut Pool, bytes: &mut Block) {
            pool.give(std::mem::take(bytes));
        }
        if self.bytes.capacity() > self.kept_capacity {
            give(pool, &mut self.bytes);
        }
    }

    /// Leaves the bytes to a broken plugin for good.
    pub fn leak(&mut self) {
        std::mem::forget(std::mem::take(&mut self.bytes));
        (self.inline, self.heading.header_length) = (0..0, 0);
    }
}

/// The bytes to leave free at the start of a block, so that what follows the user header is aligned.
#[inline(always)]
fn padding(bytes: &Block, heading: Heading, alignment: usize) -> usize {
    let body = bytes.whole().as_ptr().addr() + usize::from(heading.header_length);
    body.wrapping_neg() & (alignment - 1)
}

/// The longest block that a record keeps while it is vacant, which spares two visits to the pool.
/// Only a flood uses the later records, so they keep less: under 2 MiB for all together.
fn kept_capacity(index: usize) -> usize {
    ((256 << 10) / (index + 1)).min(LONGEST_SHORT)
}

pub(super) struct Messages {
    all: Vec<Message>,
    /// The id that a vacant record will have next: its index, below a count that stays odd.
    first_vacant: u64,
    headroom: Headroom,
}

impl Default for Messages {
    fn default() -> Self {
        Self {
            all: Vec::new(),
            first_vacant: u64::MAX,
            headroom: Headroom::default(),
        }
    }
}

impl Messages {
    /// Makes room for `stored` inline bytes, of which those after the user header are aligned.
    #[inline(always)]
    pub fn insert(
        &mut self,
        pool: &mut Pool,
        heading: Heading,
        (stored, alignment): (usize, usize),
    ) -> Result<(MessageId, &mut Message)> {
        // An active message always gets a byte after its data, so that the data's address can name it.
        let (length, claimant) = match heading.class {
            Class::Tagged => (stored, Claimant::Matching),
            Class::Active => (stored.saturating_add(alignment), Claimant::Program),
        };
        let vacant = self.all.get(self.first_vacant as u32 as usize);
        if vacant.is_none_or(|it| it.bytes.capacity() < length) {
            unlikely();
            self.furnish(pool, length)?;
        }
        let id = MessageId::from_bits(self.first_vacant);
        let message = &mut self.all[self.first_vacant as u32 as usize];
        self.first_vacant = message.next_vacant;
        let start = padding(&message.bytes, heading, alignment);
        message.occupy(id, heading, claimant, start..start + stored);
        Ok((id, message))
    }

    /// The same for a whole tagged message that counts against the budget, unless that would
    /// allocate. The caller fills the room.
    #[inline(always)]
    pub fn try_insert_whole(&mut self, heading: Heading) -> Option<(MessageId, &mut [u8])> {
        let (id, length) = (MessageId::from_bits(self.first_vacant), heading.length);
        let message = usually!(self.all.get_mut(self.first_vacant as u32 as usize));
        require!(length <= message.bytes.capacity());
        self.first_vacant = message.next_vacant;
        message.occupy(id, heading, Claimant::Matching, 0..length);
        (message.is_whole, message.cost) = (true, cost(length));
        Some((id, &mut message.bytes.whole_mut()[..length]))
    }

    /// Sees to it that the next vacant record has a block of this length.
    #[inline(never)]
    fn furnish(&mut self, pool: &mut Pool, length: usize) -> Result<()> {
        if self.first_vacant == u64::MAX {
            self.headroom.admit(self.all.len())?;
            self.first_vacant = 1 << 32 | self.all.len() as u64;
            self.all.push(Message {
                heading: super::tag::heading(PeerId::null(), 0, 0),
                claimant: Claimant::Nobody,
                is_whole: false,
                is_promised: false,
                error: None,
                cost: 0,
                id: MessageId::null(),
                next_vacant: u64::MAX,
                kept_capacity: kept_capacity(self.all.len()),
                bytes: Block::default(),
                inline: 0..0,
            });
        }
        let (block, message) = (
            pool.take(length)?,
            &mut self.all[self.first_vacant as u32 as usize],
        );
        pool.give(std::mem::replace(&mut message.bytes, block));
        Ok(())
    }

    #[inline(always)]
    pub fn get(&self, id: MessageId) -> Option<&Message> {
        self.all
            .get(id.to_bits() as u32 as usize)
            .filter(|it| it.id == id)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, id: MessageId) -> Option<&mut Message> {
        self.all
            .get_mut(id.to_bits() as u32 as usize)
            .filter(|it| it.id == id)
    }

    /// No more of any message will come.
    pub fn cut_off_all(&mut self, error: &Error) {
        for message in self.all.iter_mut().filter(|it| !it.id.is_null()) {
            if !message.is_whole {
                message.leak();
            }
            if !std::mem::replace(&mut message.is_whole, true) || message.heading.source.waits() {
                message.error = Some(error.clone());
            }
        }
    }

    /// Makes a message's record vacant if it is `wanted`. The caller clears its error and has it
    /// [`shed`](Message::shed) its bytes.
    #[inline(always)]
    pub fn remove_if(
        &mut self,
        id: MessageId,
        wanted: impl FnOnce(&Message) -> bool,
    ) -> Option<&mut Message> {
        let (bits, index) = (id.to_bits(), id.to_bits() as u32 as usize);
        let message = usually!(self.all.get_mut(index));
        require!(message.id == id && wanted(message));
        message.id = MessageId::null();
        message.next_vacant = std::mem::replace(&mut self.first_vacant, bits.wrapping_add(2 << 32));
        Some(message)
    }
}

impl Index<MessageId> for Messages {
    type Output = Message;

    #[inline(always)]
    fn index(&self, id: MessageId) -> &Message {
        self.get(id).expect("a message that is in use is held")
    }
}

impl IndexMut<MessageId> for Messages {
    #[inline(always)]
    fn index_mut(&mut self, id: MessageId) -> &mut Message {
        self.get_mut(id).expect("a message that is in use is held")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_active_messages_data_is_aligned_whatever_its_header() {
        let (mut messages, mut pool) = (Messages::default(), Pool::default());
        for (header_length, alignment) in [(0, 1), (3, 16), (100, 4096)] {
            let heading = Heading {
                peer: PeerId::default(),
                class: Class::Active,
                key: 0,
                channel: 0,
                length: 10,
                sequence: 0,
                source: Source::Inline,
                header_length,
            };
            let layout = (heading.inline_length(), alignment);
            let (_, message) = messages.insert(&mut pool, heading, layout).unwrap();
            assert_eq!(
                (
                    message.body().as_ptr().addr() % alignment,
                    message.body().len()
                ),
                (0, 10)
            );
        }
    }
}
