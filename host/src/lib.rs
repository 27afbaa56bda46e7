//! Tagged messages, active messages, remote memory access, atomics and streams over whatever
//! transports the machine has.
//!
//! A [`Context`] loads the settings and the transport modules. A [`Worker`] sends and receives for
//! one thread, and an [`Endpoint`] is its way to one peer. Each operation gives a [`Request`], which
//! owns its buffer until it ends; wait for it, or await it.
//!
//! ```
//! # fn main() -> polyrail::Result<()> {
//! let context = polyrail::Context::new()?;
//! let worker = polyrail::Worker::new(&context)?;
//! // A peer's address comes by any means, as bytes. Here the worker is its own peer.
//! let endpoint = worker.connect(worker.address())?;
//!
//! let receive = worker.receive(7, u64::MAX, vec![0; 5]);
//! endpoint.send(7, "hello").wait()?;
//! assert_eq!(receive.wait()?.buffer, b"hello");
//! # Ok(())
//! # }
//! ```
//!
//! | Feature | Default | Effect |
//! |---|---|---|
//! | `builtin` | on | Links shm and tcp in, so that a program works with no plugin files |
//! | `tokio` | off | Adds `Worker::on_tokio` and `drive_on_tokio`, makes a [`ByteStream`] `AsyncRead` and `AsyncWrite`, and turns `futures` on |
//! | `futures` | off | Makes a [`Listener`] and an [`Inbox`] `Stream`s |
//! | `bytes` | off | Makes `Bytes` and `BytesMut` buffers |
//! | `serde` | off | Serializes an [`Address`] and a [`PackedKey`] |

mod api;
mod background;
mod context;
mod discovery;
mod error;
mod event;
mod failover;
mod fallback;
mod flow;
mod hint;
mod ids;
mod iface;
#[doc(hidden)]
pub mod inspect;
mod matching;
mod memory;
mod notice;
mod proto;
mod queue;
pub mod raw;
mod select;
mod signal;
mod sockets;
#[doc(hidden)]
pub mod stat;
mod sync;
mod wire;
mod wireup;
mod worker;

pub use api::{
    ActiveMessage, ByteReader, ByteStream, ByteWriter, ClientOptions, Done, Endpoint, Failed,
    Holds, Inbox, Listener, Local, Message, Mode, Pack, PackPieces, Packed, PackedKey, Plain,
    Received, Request, Shared, Sink, Source, Streamed, Unpack, UnpackPieces, Window, Worker,
};
pub use context::Context;
#[doc(hidden)]
pub use context::builtins;
pub use error::{Error, ErrorKind, Result};
pub use memory::{Atomic, AtomicOp, Memory, MemoryType, Permissions, RemoteKey};
pub use polyrail_config::{Config, ConfigError};
pub use proto::{Counters, am::ActiveOptions, message::MAX_ACTIVE_HEADER, stream::StreamChunk};
pub use select::{Lane, Lanes, Protocol, ProtocolRange, Rejection, Role};
pub use signal::Signal;
pub use wire::Address;
pub use wireup::ConnectionRequest;
