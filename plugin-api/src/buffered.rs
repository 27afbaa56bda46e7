//! Puts and gets on memory that is not registered, and stalled connections.

use crate::call::Deferral;
use crate::optional::{OneSided, Transfer};
use crate::{Completion, ConnectionId, Interface, Result, Sent, abi};

/// Puts and gets through the transport's own buffers, for local memory that is not registered.
/// Either may decline with [`Error::unavailable`](crate::Error::unavailable), and the host then uses
/// messages.
///
/// A put has *landed* when every reader of the peer's memory would see it. The puts and gets of one
/// connection, buffered or not, take effect after its earlier buffered puts and its complete ones.
pub trait Buffered: OneSided {
    /// A device's limits.
    fn buffered_info(&self, device: usize) -> abi::BufferedInfo;

    /// Copies `bytes`, which then land at `address` with no further call, unless the connection is
    /// lost or disconnected first. The peer's `key` is untrusted.
    fn put_buffered(
        interface: &mut Self::Interface,
        connection: ConnectionId,
        bytes: &[u8],
        address: u64,
        key: &[u8],
    ) -> Result<Sent>;

    /// Reads into host memory that has no key.
    fn get_buffered(
        interface: &mut Self::Interface,
        connection: ConnectionId,
        transfer: Transfer<'_>,
    ) -> Result<Sent>;

    /// Completes once the connection's earlier buffered puts and its complete ones have landed.
    fn flush(
        interface: &mut Self::Interface,
        connection: ConnectionId,
        flush: Flush<'_>,
    ) -> Result<Sent>;
}

/// A wait for puts to land. It is complete on return unless [`defer`](Self::defer) was called.
pub struct Flush<'a> {
    pub(crate) token: abi::Token,
    pub(crate) deferral: &'a Deferral<'a>,
}

impl Flush<'_> {
    /// Leaves the flush incomplete.
    pub fn defer(self) -> Completion {
        self.deferral.take(self.token)
    }
}

/// Lets a transport wait out a long outage without holding up a peer that has another rail.
pub trait Stalls: Interface {
    /// Shows `each` the connections whose path seems to be down. It is called several times a
    /// millisecond. A new stall must wake a sleeping worker.
    fn stalled(&mut self, each: impl FnMut(ConnectionId));

    /// Comes just before the `disconnect` of a connection whose messages the host sends again by
    /// another rail. Those that have not arrived may be dropped, and `close` must not wait for them.
    /// The host tells the peer of the loss itself.
    fn give_up(&mut self, connection: ConnectionId);
}
