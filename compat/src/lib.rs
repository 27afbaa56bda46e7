//! `libucp.so.0`: UCX's C interface over [`polyrail::raw`].
//!
//! What `ucp.h` asks of its callers is carried by the argument types of `pointer`, which only C can
//! make, so most entry points are safe code. Each runs behind `barrier`. The comment on each is its
//! row in `docs/ucx.md`.
//!
//! Imports run one way: from the entry points and `progress`, through `worker`, `request` and
//! `datatype`, to `abi`, `pointer` and `status`.

mod abi;
mod active;
mod atomic;
mod attempt;
mod barrier;
mod call;
mod config;
mod context;
mod datatype;
mod device;
mod endpoint;
mod exported;
mod hint;
mod listener;
mod mapping;
mod memory;
mod one_sided;
mod operation;
mod pointer;
mod print;
mod progress;
mod request;
mod status;
mod stream;
mod tag;
#[path = "../ucs/src/messages.rs"]
mod ucs_messages;
mod wakeup;
mod worker;
