//! The layer of raw pointers and plain ids, for C libraries and runtimes that manage their own
//! requests. [`Worker`](crate::Worker) is built on it.
//!
//! The only `unsafe` step is making a [`Buffer`]: the caller then promises that its memory stays
//! valid until the operation ends, which is in the call ([`Started::Ended`]), with its
//! [`Event::Completed`], or when the engine stops.

#[doc(hidden)]
pub use crate::engine::{Addressee, Found};
pub use crate::engine::{Engine, Held, ListenerId, Probed};
pub use crate::memory::Buffer;
pub use crate::protocol::{Completion, EndpointId, Event, MessageId, Operation, Outcome, Started};
