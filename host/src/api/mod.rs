//! The safe API: it owns buffers for the engine, runs handlers, and waits.

mod buffers;
mod by_id;
mod calls;
mod connecting;
mod copied;
mod core;
mod drive;
mod endpoint;
mod fairness;
mod handlers;
mod inbox;
mod listener;
mod message;
mod mode;
mod pieces;
mod request;
mod slots;
mod start;
mod stream;
mod text;
mod waiting;
mod watcher;
mod worker;

pub use buffers::{Pack, Packed, Plain, Sink, Source, Unpack, Window};
pub use endpoint::Endpoint;
pub use inbox::Inbox;
pub use listener::{ClientOptions, Listener};
pub use message::{ActiveMessage, Message};
pub use mode::{Holds, Local, Mode, Shared};
pub use pieces::{PackPieces, Streamed, UnpackPieces};
pub use request::{Done, Failed, Received, Request};
pub use stream::{ByteReader, ByteStream, ByteWriter};
pub use text::PackedKey;
pub use worker::Worker;
