//! `libucp.so.0`: UCX's C interface over [`polyrail::raw`].
//!
//! What `ucp.h` asks of its callers is carried by the argument types of `pointer`, which only C can
//! make, so most entry points are safe code. Each runs behind `barrier`. The comment on each is its
//! row in `docs/ucx.md`.

mod abi;
mod active;
mod atomic;
mod attempt;
mod barrier;
mod config;
mod context;
mod datatype;
mod device;
mod endpoint;
mod exported;
mod listener;
mod memory;
mod one_sided;
mod operation;
mod pointer;
mod print;
mod request;

mod status;
mod stream;
mod tag;
#[path = "../ucs/src/messages.rs"]
mod ucs_messages;
mod wakeup;
mod worker;
