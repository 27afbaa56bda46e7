//! Users' memory: buffers of operations, regions that peers may access, and keys to theirs.
//!
//! Protocols touch user data only through this module, which holds their raw pointers.

mod buffer;
mod census;
pub(crate) mod device;
mod handle;
mod headroom;
mod lease;
mod pages;
mod pool;
mod ranges;
mod region;
mod remote;
mod shared;
mod word;

pub use buffer::{Buffer, MemoryType};
pub(crate) use buffer::{Parts, Place, Span, resize};
pub use handle::{Memory, Permissions};
pub(crate) use headroom::{Headroom, can_hold};
pub(crate) use lease::Lease;
pub(crate) use pages::Pages;
pub(crate) use pool::{Block, Pool};
pub use ranges::Reservation;
pub(crate) use region::{Backing, Region, Regions, Use, gpu_failed};
pub use remote::RemoteKey;
pub use word::{Atomic, AtomicOp};
