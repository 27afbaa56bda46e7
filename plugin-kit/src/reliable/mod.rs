//! Reliable, ordered connections over datagrams that may be lost, repeated or reordered.
//!
//! A [`Protocol`] does no I/O and reads no clock. The plugin gives it a [`Wire`] to send on, passes it
//! each datagram that arrives, and calls [`tick`](Protocol::tick) every few milliseconds and
//! [`sweep`](Protocol::sweep) every second or so. A plugin that reports a send complete once it is
//! taken must make those calls from a thread of its own while the program is away.
//!
//! ```
//! use polyrail_plugin_api::{Result, Sent};
//! use polyrail_plugin_kit::reliable::{Protocol, Wire};
//!
//! /// Leads to one peer. Its address is only its nonce.
//! struct Cable(u64, Vec<Vec<u8>>);
//!
//! impl Wire for Cable {
//!     type Route = ();
//!     type Packet = Vec<u8>;
//!     const TIMEOUT_SETTING: &str = "cable.timeout";
//!
//!     fn address(&self) -> Vec<u8> {
//!         vec![self.0 as u8]
//!     }
//!     fn route(&mut self, address: &[u8]) -> Result<((), u64)> {
//!         Ok(((), address.first().map_or(0, |&nonce| nonce.into())))
//!     }
//!     fn compose(&mut self, _: bool, length: usize, write: impl FnOnce(&mut [u8])) -> Option<Vec<u8>> {
//!         let mut packet = vec![0; length];
//!         write(&mut packet);
//!         Some(packet)
//!     }
//!     fn transmit(&mut self, _: &(), packet: &mut Vec<u8>) {
//!         self.1.push(packet.clone());
//!     }
//!     fn recycle(&mut self, _: Vec<u8>) {}
//! }
//!
//! let [mut near, mut far] = [2, 4].map(|nonce| Protocol::new(Cable(nonce, Vec::new()), nonce, 15));
//! let link = near.open(&far.wire.address())?;
//! far.receive(&near.wire.1.remove(0), true);
//! far.deliver(&mut |_, _opened| polyrail_plugin_api::Flow::MORE);
//! near.receive(&far.wire.1.remove(0), true);
//!
//! assert_eq!(near.send(link, b"head", 4, |room| room.copy_from_slice(b"body"))?, Sent::Taken);
//! let datagram = near.wire.1.remove(0);
//! let (_, header, payload) = far.receive(&datagram, true).unwrap();
//! assert_eq!([header, payload], [b"head", b"body"]);
//! # Ok::<(), polyrail_plugin_api::Error>(())
//! ```

mod congestion;
mod link;
mod packet;
mod protocol;
#[cfg(test)]
mod simulation;

pub use congestion::FIRST_WINDOW;
pub use link::WINDOW;
pub use packet::HEADER;
pub use protocol::{CLOSED, Event, Name, Protocol, Wire, is_aside, opened_by_peer};
