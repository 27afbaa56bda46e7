//! The tokens that plugins hold, and the memory that each keeps lent.

use crate::ids::{ConnectionId, EndpointId, OpId};
use crate::memory::{Backing, Block};
use crate::wire::Header;
use polyrail_loader::abi::Token;
use slab::Slab;
use std::sync::Arc;

/// A send of one frame that would have ended in its call, had the plugin not kept it.
#[derive(Clone, Copy)]
pub(crate) struct Unrecorded {
    pub cookie: u64,
    pub endpoint: EndpointId,
    /// Which flushes wait for it.
    pub segment: u64,
}

/// What a token stands for.
pub(crate) enum Purpose {
    /// A frame that nothing waits for, with the payload if that is the engine's own.
    Frame(Block),
    /// With a copy of its user header.
    Unrecorded(Unrecorded, Block),
    /// A frame with bytes of an operation.
    Piece(OpId),
    /// The same, with bytes that the caller packed.
    Packed(OpId, Block),
    /// A device's put or get, at an address of the peer's.
    Transfer {
        op: OpId,
        address: u64,
        length: usize,
    },
    /// A device's atomic.
    Atomic(OpId),
    /// A device's flush of its puts.
    Landing,
    /// The next bytes of a message, arriving in a receive's buffer or else in a held message.
    Fragment {
        op: Option<OpId>,
        offset: usize,
        length: usize,
    },
    /// A `Data` frame, arriving in place.
    Data {
        op: OpId,
        offset: usize,
        length: usize,
    },
    /// A put, arriving in place. `answer` is the peer's operation.
    Put {
        backing: Arc<Backing>,
        answer: u64,
        length: usize,
    },
    /// A payload that has no place of its own, and is handled once it is whole.
    Bounce(Box<(Header, Block)>),
    /// A payload that is dropped.
    Discard,
}

impl Purpose {
    #[inline(always)]
    fn is_send(&self) -> bool {
        matches!(
            self,
            Self::Frame(_) | Self::Unrecorded(..) | Self::Piece(_) | Self::Packed(..)
        )
    }

    #[inline(always)]
    pub fn is_placement(&self) -> bool {
        !self.is_send()
            && !matches!(
                self,
                Self::Transfer { .. } | Self::Atomic(_) | Self::Landing
            )
    }

    /// The operation whose buffer the plugin may touch.
    #[inline(always)]
    pub fn op(&self) -> Option<OpId> {
        match *self {
            Self::Piece(op)
            | Self::Packed(op, _)
            | Self::Transfer { op, .. }
            | Self::Atomic(op)
            | Self::Data { op, .. } => Some(op),
            Self::Fragment { op, .. } => op,
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Counts {
    all: u32,
    sends: u32,
}

#[derive(Default)]
pub(crate) struct InFlight {
    /// `None` for a token that was written off. It stays, so that a late return means nothing.
    entries: Slab<Option<(ConnectionId, Purpose)>>,
    /// By connection.
    counts: Vec<Counts>,
}

impl InFlight {
    /// The token of the next entry.
    #[inline(always)]
    pub(super) fn next_token(&self) -> Token {
        Token(self.entries.vacant_key() as u64)
    }

    #[inline]
    pub fn record(&mut self, connection: ConnectionId, purpose: Purpose) -> Token {
        let index = connection.0 as usize;
        if self.counts.len() <= index {
            self.counts.resize(index + 1, Counts::default());
        }
        self.counts[index].all += 1;
        self.counts[index].sends += u32::from(purpose.is_send());
        Token(self.entries.insert(Some((connection, purpose))) as u64)
    }

    /// The connection of a token that is out.
    #[inline(always)]
    pub fn connection_of(&self, token: Token) -> Option<ConnectionId> {
        Some(self.entries.get(token.0 as usize)?.as_ref()?.0)
    }

    /// A plugin has handed a token back.
    #[inline(always)]
    pub fn take(&mut self, token: Token) -> Option<(ConnectionId, Purpose)> {
        let (connection, purpose) = self.entries.try_remove(token.0 as usize)??;
        let counts = &mut self.counts[connection.0 as usize];
        counts.all -= 1;
        counts.sends -= u32::from(purpose.is_send());
        Some((connection, purpose))
    }

    /// How many tokens a connection has out.
    pub fn count(&self, connection: ConnectionId) -> usize {
        (self.counts.get(connection.0 as usize)).map_or(0, |it| it.all as usize)
    }

    /// How many of those are frames to send.
    pub(super) fn sends(&self, connection: ConnectionId) -> u64 {
        (self.counts.get(connection.0 as usize)).map_or(0, |it| it.sends.into())
    }

    /// The tokens that are out and whose purpose is `wanted`.
    pub fn find(&self, wanted: impl Fn(&Purpose) -> bool) -> Vec<Token> {
        let entries = self.entries.iter();
        let found = entries.filter(|(_, entry)| entry.as_ref().is_some_and(|it| wanted(&it.1)));
        found.map(|(token, _)| Token(token as u64)).collect()
    }

    pub fn purpose(&self, token: Token) -> Option<&Purpose> {
        Some(&self.entries.get(token.0 as usize)?.as_ref()?.1)
    }

    /// Changes what a token stands for, once the plugin has let go of its memory. A send must stay
    /// a send, and a placement a placement.
    pub fn repurpose(&mut self, token: Token, purpose: Purpose) -> Option<Purpose> {
        let entry = self.entries.get_mut(token.0 as usize)?.as_mut()?;
        debug_assert_eq!(entry.1.is_send(), purpose.is_send());
        Some(std::mem::replace(&mut entry.1, purpose))
    }

    /// Gives up on the tokens of a disconnected connection. A device may still touch their memory.
    pub fn write_off(&mut self, connection: ConnectionId) -> Vec<Purpose> {
        if self.count(connection) == 0 {
            return Vec::new();
        }
        self.counts[connection.0 as usize] = Counts::default();
        let entries = self.entries.iter_mut();
        let kept = entries.filter_map(|(_, entry)| entry.take_if(|it| it.0 == connection));
        kept.map(|(_, purpose)| purpose).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: ConnectionId = ConnectionId(2);

    #[test]
    fn a_token_comes_back_once() {
        let mut in_flight = InFlight::default();
        let promised = in_flight.next_token();
        let token = in_flight.record(ID, Purpose::Frame(Block::default()));
        in_flight.record(ID, Purpose::Discard);
        assert_eq!(
            (token, in_flight.count(ID), in_flight.sends(ID)),
            (promised, 2, 1)
        );
        assert!(in_flight.take(token).is_some() && in_flight.take(token).is_none());
        assert_eq!((in_flight.count(ID), in_flight.sends(ID)), (1, 0));
    }

    #[test]
    fn a_token_that_was_written_off_is_not_given_to_another() {
        let mut in_flight = InFlight::default();
        let kept = in_flight.record(ID, Purpose::Discard);
        let other = in_flight.record(ConnectionId(0), Purpose::Discard);
        assert_eq!(in_flight.write_off(ID).len(), 1);
        assert_ne!(in_flight.record(ID, Purpose::Discard), kept);
        assert!(in_flight.take(kept).is_none() && in_flight.take(other).is_some());
        assert_eq!(in_flight.count(ID), 1);
    }
}
