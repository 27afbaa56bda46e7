//! What a link remembers of each work request, so that it can be posted again on another queue pair.

use crate::verbs::{Remote, RemoteOp};
use ibverbs_sys::ibv_sge;
use polyrail_plugin_api::Completion;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// With the length of its header.
    Message(u8),
    /// Frames with no message.
    Credits,
    Goodbye,
    /// An empty write, which the peer's device answers with no buffer and no help.
    Marker,
    Access(RemoteOp, Remote),
}

impl Kind {
    pub fn is_message(self) -> bool {
        matches!(self, Self::Message(_))
    }

    pub fn is_access(self) -> bool {
        matches!(self, Self::Access(..))
    }

    pub fn is_read(self) -> bool {
        matches!(self, Self::Access(RemoteOp::Read, _))
    }

    pub fn is_atomic(self) -> bool {
        matches!(
            self,
            Self::Access(RemoteOp::Add(_) | RemoteOp::CompareSwap { .. }, _)
        )
    }

    /// Whether it changes the peer's memory, and so must not be done twice.
    pub fn writes(self) -> bool {
        self.is_access() && !self.is_read()
    }
}

/// The local bytes of a work request.
#[derive(Clone, Copy)]
pub enum Bytes {
    None,
    /// One of the outbox's slots for bytes that go inline, and their length.
    Inline(u32, u32),
    /// The same for its registered buffers.
    Buffer(u32, u32),
    /// Registered memory that is not the outbox's.
    Lent(ibv_sge),
}

pub struct Request {
    pub kind: Kind,
    pub bytes: Bytes,
    pub completion: Option<Completion>,
    /// Where the host wants the bytes that a read brings into a buffer.
    pub target: Option<usize>,
    /// The host has given it up. It stays for the count of packets, and is never posted again.
    pub is_void: bool,
    /// The bytes that an earlier queue pair wrote, and that are no longer part of it.
    pub landed: u32,
}

impl Request {
    #[inline]
    pub fn new(kind: Kind, bytes: Bytes, completion: Option<Completion>) -> Self {
        Self {
            kind,
            bytes,
            completion,
            target: None,
            is_void: false,
            landed: 0,
        }
    }

    /// How many sequence numbers it takes on a path whose MTU is two to this power.
    #[inline]
    pub fn packets(&self, mtu_shift: u32) -> u32 {
        let length = match self.bytes {
            Bytes::None => 0,
            Bytes::Inline(_, length) | Bytes::Buffer(_, length) => length,
            Bytes::Lent(piece) => piece.length,
        };
        (length.saturating_sub(1) >> mtu_shift) + 1
    }
}
