//! What the rows of a sheet hold. Changing a row's meaning needs a new [`FORMAT`]; adding a kind,
//! or a figure at a row's end, does not.

#![forbid(unsafe_code)]

/// The sheet's first word.
pub(super) const FORMAT: u64 = u64::from_le_bytes(*b"PRstat\x00\x01");

/// The kinds of row, each with its parent, values and text.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Of any row: a piece of its text, after the piece's length.
    Text = 1,
    /// [`MemoryUse`]. The text is Polyrail's version.
    Context,
    /// The text is its name, state, file and reason, each ended by a zero.
    Module,
    /// Its id, when it last looked, whether it then slept, and [`WorkerLoad`].
    Worker,
    /// Of a worker: the [`Traffic`] of its ended lanes, and [`IS_ENCRYPTED`]. The text is
    /// `transport/device`.
    Interface,
    /// Of a worker: the peer's id, an index into [`PEER_STATES`], and [`PeerLoad`].
    Peer,
    /// Of an interface: its peer's row, an index into [`ROLES`], and [`Traffic`]. The text is the
    /// peer's device.
    Lane,
    /// Of a worker: the peer's id, the time and the number of endpoints. The text is the cause.
    Failure,
    /// Of an interface: a plugin's counter, and whether it only grows. The text is its name, a zero
    /// and its help.
    Counter,
}

/// The place of the value that says whether an interface encrypts.
pub(super) const IS_ENCRYPTED: usize = size_of::<Traffic>() / 8;
pub(crate) const PEER_STATES: [&str; 4] = ["unused", "connecting", "connected", "failing"];
pub(crate) const ROLES: [&str; 4] = ["handshake", "messages", "bulk", "inbound"];

/// One number, with its meaning.
#[derive(Clone, Copy, Debug)]
pub struct Figure {
    /// Its field's name.
    pub name: &'static str,
    /// One sentence.
    pub help: &'static str,
    /// Whether it only ever grows.
    pub is_counter: bool,
    /// The number.
    pub value: u64,
}

/// A set of numbers that can list itself.
pub trait Figures {
    /// Each number, in the order of the fields.
    fn figures(&self) -> Vec<Figure>;
}

const COUNTER: bool = true;
const GAUGE: bool = false;

macro_rules! figures {
    ($(#[doc = $doc:literal] $name:ident { $(#[doc = $help:literal] $field:ident: $kind:ident,)* })*) => {$(
        #[doc = $doc]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[repr(C)]
        pub struct $name {
            $(#[doc = $help] pub $field: u64,)*
        }

        impl $name {
            pub(crate) fn from_words(words: impl IntoIterator<Item = u64>) -> Self {
                let mut words = words.into_iter();
                Self { $($field: words.next().unwrap_or(0),)* }
            }

            pub(crate) fn words(&self) -> [u64; size_of::<Self>() / 8] {
                [$(self.$field),*]
            }
        }

        impl Figures for $name {
            fn figures(&self) -> Vec<Figure> {
                vec![$(Figure {
                    name: stringify!($field),
                    help: $help.trim(),
                    is_counter: $kind,
                    value: self.$field,
                }),*]
            }
        }
    )*};
}

figures! {
    /// What a lane or an interface has carried.
    Traffic {
        /// Frames sent, those of the protocols included.
        sent_frames: COUNTER,
        /// Bytes of payload sent in frames.
        sent_bytes: COUNTER,
        /// Frames received, those of the protocols included.
        received_frames: COUNTER,
        /// Bytes of payload received in frames.
        received_bytes: COUNTER,
        /// Bytes that the device was asked to write to the peer's memory.
        put_bytes: COUNTER,
        /// Bytes that the device was asked to read from the peer's memory.
        get_bytes: COUNTER,
    }

    /// What a worker holds and has seen.
    WorkerLoad {
        /// Bytes put and got by plain instructions, which no lane carries.
        direct_bytes: COUNTER,
        /// Receives that wait for a message.
        posted_receives: GAUGE,
        /// Tagged messages that wait for a receive.
        unexpected_messages: GAUGE,
        /// Memory held for data that the program has not taken, overhead included.
        unexpected_bytes: GAUGE,
        /// Operations that have started and not ended.
        pending_operations: GAUGE,
        /// Memory in the pool of buffers, in use or not.
        pool_bytes: GAUGE,
        /// Connections that have not yet proved that they know the worker.
        strangers: GAUGE,
        /// Connections dropped before they proved that they know the worker.
        strangers_dropped: COUNTER,
        /// Active messages dropped because their id had no handler.
        unhandled_messages: COUNTER,
        /// Peers lost other than by an orderly close.
        failed_peers: COUNTER,
    }

    /// What waits for one peer.
    PeerLoad {
        /// Open endpoints to the peer.
        endpoints: GAUGE,
        /// Operations that wait for a lane, for room on it or for credit.
        queued_operations: GAUGE,
    }

    /// The memory that a context has opened to peers.
    MemoryUse {
        /// Regions allocated or registered for peers to access.
        regions: GAUGE,
        /// The bytes of those regions.
        region_bytes: GAUGE,
    }
}

impl Traffic {
    /// All the bytes that it moved, either way.
    pub fn bytes(&self) -> u64 {
        let parts = [self.received_bytes, self.put_bytes, self.get_bytes];
        parts.into_iter().fold(self.sent_bytes, u64::wrapping_add)
    }
}

impl std::ops::Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let pairs = self.words().into_iter().zip(other.words());
        Self::from_words(pairs.map(|(a, b)| a.wrapping_add(b)))
    }
}
