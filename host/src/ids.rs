//! The names by which the parts of a worker refer to each other's records.

use slotmap::{Key, KeyData};
use std::num::NonZeroU64;

/// A connection's index in its worker, which is also the id that its plugin knows.
pub(crate) use polyrail_loader::abi::ConnectionId;

slotmap::new_key_type! {
    /// Names a remote worker, or one session with it that was made by socket address.
    pub(crate) struct PeerId;
    /// Names an endpoint of one engine. It is harmless once the endpoint is closed.
    pub struct EndpointId;
    /// Names a message that an engine holds: an active message, or a tagged one taken by a probe.
    pub struct MessageId;
}

macro_rules! as_numbers {
    ($($id:ident),*) => {$(
        impl $id {
            /// The id as a number, which is never 0.
            #[inline]
            pub fn to_bits(self) -> u64 {
                self.data().as_ffi()
            }

            /// The id that [`to_bits`](Self::to_bits) came from.
            #[inline]
            pub fn from_bits(bits: u64) -> Self {
                KeyData::from_ffi(bits).into()
            }
        }
    )*};
}

as_numbers!(EndpointId, MessageId);

/// Names a listener of one engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListenerId(pub(crate) u32);

/// Names an operation that has a record: a serial number, above the record's index. So ids sort
/// in the order that operations began, and an old id never finds a newer record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct OpId(NonZeroU64);

impl OpId {
    const INDEX_BITS: u32 = 24;
    /// The most records that ids can name.
    pub const MOST: usize = (1 << Self::INDEX_BITS) - 1;

    #[inline(always)]
    pub fn new(serial: u64, index: usize) -> Self {
        Self(NonZeroU64::MIN.saturating_add(index as u64) | serial << Self::INDEX_BITS)
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        Self::index_in(self.0.get())
    }

    /// The 48 bits that frames carry, which are never all 0.
    #[inline(always)]
    pub fn to_wire(self) -> u64 {
        self.0.get() & ((1 << 48) - 1)
    }

    /// The index that a peer's copy of [`to_wire`](Self::to_wire) points at.
    #[inline(always)]
    pub fn index_in(wire: u64) -> usize {
        (wire as usize & Self::MOST).wrapping_sub(1)
    }
}
