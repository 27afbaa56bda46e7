//! Everything that one process writes for another to read. All numbers are little-endian.

#![forbid(unsafe_code)]

mod address;
mod codec;
mod frame;
mod key;
mod offer;
mod sealed;
mod share;

pub use address::Address;
pub(crate) use address::{AddressEntry, Identity};
pub(crate) use frame::{Class, Control, Frame, Header, Kind, Refusal, Weight};
pub(crate) use frame::{MAX_FRAGMENT, NO_REPLY, PACKED_LIMIT, PROTOCOL_VERSION};
pub(crate) use key::{AtomicDomain, DeviceKey, KeyContents};
pub(crate) use offer::Offer;
pub(crate) use sealed::SEAL_LENGTH;
pub(crate) use share::{Share, SharedPiece};
