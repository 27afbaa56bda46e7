//! Locks that cost the thread which nearly always takes them two plain stores and a load. The rare
//! other thread pays instead, by having the kernel run a fence on every core of the process.

mod barrier;
mod gate;
mod lock;

pub(crate) use barrier::is_available;
pub(crate) use gate::Gate;
pub use lock::{BiasGuard, Lock, LockGuard};
