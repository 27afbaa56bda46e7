//! RC queue pairs that share a receive queue, buffers and completion queues.
//!
//! The [`Engine`] carries traffic and ends connections. Its user brings each queue pair up.

mod delivery;
mod engine;
mod keys;
mod link;
mod one_sided;
mod outbox;

pub use engine::{Engine, LinkId};
pub use keys::Registered;

use polyrail_plugin_api::MAX_HEADER;

/// The longest payload. Peers must agree on it, so it is not a setting.
pub const MAX_PAYLOAD: usize = 8192;
const BUFFER: usize = MAX_HEADER + MAX_PAYLOAD;

/// The memory that an engine with this many receive buffers pins.
pub fn pinned_bytes(receive_buffers: usize) -> usize {
    (receive_buffers + receive_buffers / 2) * BUFFER
}
