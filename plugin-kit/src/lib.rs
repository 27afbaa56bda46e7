//! What many Polyrail plugins need, beside `polyrail-plugin-api`.
//!
//! | To | Use |
//! |---|---|
//! | Wait on several descriptors, and give the host one to sleep on | [`Poller`] |
//! | Wake a sleeper now, or after a time | [`Bell`], [`Alarm`] |
//! | Keep a forked child from harming its parent, or hiding its death | [`Descriptor`], [`Process`] |
//! | Make a secret, or a name that no other process has | [`nonce`] |
//! | Start a thread that takes none of the program's signals | [`without_signals`] |
//! | Make connections reliable over datagrams | [`reliable`] |
//!
//! The kit is linked into each plugin and is no part of the ABI, so plugins built with different
//! versions of it share a process.
//!
//! ```
//! use polyrail_plugin_kit::{Alarm, Interest, Poller};
//! use std::time::Duration;
//!
//! const RETRY: u64 = 7;
//! let (poller, alarm) = (Poller::new()?, Alarm::new()?);
//! poller.watch(&alarm, RETRY, Interest::IN)?;
//! alarm.set(Duration::from_millis(1))?;
//!
//! // A plugin gives `poller` to the host as its wake-up descriptor, and the host does the waiting.
//! while poller.ready()?.all(|event| event.key != RETRY) {
//!     poller.wait(None);
//! }
//! # Ok::<(), polyrail_plugin_api::Error>(())
//! ```

mod fork;
mod poller;
mod random;
pub mod reliable;
mod signals;
mod wake;

pub use fork::{Descriptor, Process};
pub use poller::{Event, Interest, Poller, Ready};
pub use random::nonce;
pub use signals::without_signals;
pub use wake::{Alarm, Bell};
