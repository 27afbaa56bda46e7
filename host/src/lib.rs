//! Tagged messages, active messages, remote memory access, atomics and streams over whatever
//! transports the machine has.

mod api;
mod context;
mod device;
mod discovery;
mod engine;
mod error;
#[doc(hidden)]
pub mod inspect;
mod lanes;
mod memory;
mod protocol;
pub mod raw;
#[doc(hidden)]
pub mod stat;
mod wire;

pub use api::{
    ActiveMessage, ClientOptions, Done, Endpoint, Failed, Holds, Listener, Local, Message, Mode,
    Pack, Packed, Received, Request, Shared, Sink, Source, Unpack, Window, Worker,
};
pub use context::Context;
#[doc(hidden)]
pub use context::builtins;
pub use engine::{ActiveOptions, Signal};
pub use error::{Error, ErrorKind, Result};
pub use lanes::{Lane, Lanes, Protocol, ProtocolRange, Rejection, Role};
pub use memory::{Atomic, AtomicOp, Memory, MemoryType, Permissions, RemoteKey};
pub use polyrail_config::Config;
pub use protocol::{ConnectionRequest, Counters, MAX_ACTIVE_HEADER, StreamChunk};
pub use wire::Address;
