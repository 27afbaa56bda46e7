//! The safe API: it owns buffers for the engine, runs handlers, and waits.

mod buffers;
mod core;
mod drive;
mod endpoint;
mod handlers;
mod listener;
mod message;
mod mode;
mod request;
mod waiting;
mod watcher;
mod worker;

pub use buffers::{Pack, Packed, Sink, Source, Unpack, Window};
pub use endpoint::Endpoint;
pub use listener::{ClientOptions, Listener};
pub use message::{ActiveMessage, Message};
pub use mode::{Holds, Local, Mode, Shared};
pub use request::{Done, Failed, Received, Request};
pub use worker::Worker;
