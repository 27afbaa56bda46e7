//! RC queue pairs that share buffers and completion queues.
//!
//! The [`Engine`] carries traffic and ends connections. Its user brings each queue pair up, and
//! brings up another when one has given up during an outage.

mod card;
mod doubts;
mod ending;
mod engine;
mod keys;
mod link;
mod mending;
mod one_sided;
mod outbox;
mod request;

pub use card::{BUSY_RETRIES, Card, RECEIVER_BUSY_WAIT, RETRIES};
pub use doubts::{Doubts, receipt};
pub use engine::{Engine, LinkId, Notice, Role};
pub use keys::Registered;
pub use link::Owner;
pub use mending::Past;

use polyrail_plugin_api::MAX_HEADER;

/// The longest payload. Peers must agree on it, so it is not a setting.
pub const MAX_PAYLOAD: usize = 8192;
const BUFFER: usize = MAX_HEADER + MAX_PAYLOAD;
/// How many buffers an engine starts with.
const FIRST_RECEIVES: usize = 32;
const FIRST_SENDS: usize = 8;

/// The memory that an engine pins at first.
pub const PINNED_BYTES: usize = (FIRST_RECEIVES + FIRST_SENDS) * BUFFER;
