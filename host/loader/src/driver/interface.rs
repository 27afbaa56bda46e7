//! An open interface.

use super::events::callbacks;
use super::{Device, Error, Handler, Result, ShortCalls, Transport, checked, failure, required};
use crate::abi::{
    Atomic, Bytes, ConnectionId, ErrorText, InterfaceState, ListenerId, MAX_ADDRESS, Message,
    Position, ProgressFlags, Reach, SocketAddress, Status, Token, Transfer, TransportTable,
};
use std::{net::SocketAddr, os::fd::BorrowedFd, sync::Arc};

/// What became of a send, put, get or atomic.
///
/// After an error nothing is held, unless its [`status`](Error::status) is `PANICKED`. The plugin may
/// then have kept the token, which never comes back, and a device may still use the memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posted {
    /// It is complete.
    Done,
    /// Its token will come back.
    Pending,
    /// Nothing was taken.
    WouldBlock,
}

/// One worker's use of one device. End it with [`close`](Self::close); dropping it leaks it.
#[derive(Debug)]
pub struct Interface {
    pub(super) state: *mut InterfaceState,
    base: &'static TransportTable,
    pub(super) error: Box<ErrorText>,
    /// Never dropped before `close`, since the plugin's state may refer to the transport.
    pub(super) transport: std::mem::ManuallyDrop<Arc<Transport>>,
}

// SAFETY: the ABI allows calls on an interface from any thread, one at a time.
unsafe impl Send for Interface {}

impl Interface {
    /// Opens an interface on one of the transport's devices.
    pub fn open(transport: &Arc<Transport>, device: &Device) -> Result<Self> {
        let (base, mut state) = (transport.base, std::ptr::null_mut());
        // SAFETY: the transport is live and the pointers outlive the call.
        checked(|error| unsafe {
            (base.open)(transport.state, device.index, &raw mut state, error)
        })?;
        Ok(Self {
            state,
            base,
            error: Box::default(),
            transport: std::mem::ManuallyDrop::new(transport.clone()),
        })
    }

    /// What a peer needs to connect.
    pub fn address(&self) -> Result<&[u8]> {
        // SAFETY: the state is live, and the address lives until `close`.
        let address = unsafe { (self.base.address)(self.state).as_slice() };
        if address.len() > MAX_ADDRESS {
            return Err(Error::invalid(format!(
                "its address has {} bytes; the most is {MAX_ADDRESS}",
                address.len()
            )));
        }
        Ok(address)
    }

    /// Its cheaper way for short messages, if it has one.
    pub fn short_calls(&self) -> Option<ShortCalls> {
        Some(ShortCalls::new(self.state, self.transport.short?))
    }

    /// Judges a peer's address.
    pub fn reach(&mut self, address: &[u8]) -> Result<Reach> {
        let mut reach = Reach::ROUTED;
        // SAFETY: the state is live and the pointers outlive the call.
        checked(|error| unsafe {
            (self.base.reach)(self.state, Bytes::of(address), &raw mut reach, error)
        })?;
        Ok(reach)
    }

    /// Starts a connection under an id that is not in use.
    pub fn connect(&mut self, connection: ConnectionId, address: &[u8]) -> Result<()> {
        // SAFETY: the state is live and the pointers outlive the call.
        checked(|error| unsafe {
            (self.base.connect)(self.state, connection, Bytes::of(address), error)
        })
    }

    /// Ends a connection; its tokens come back to `handler`.
    pub fn disconnect(&mut self, connection: ConnectionId, handler: &mut impl Handler) {
        // SAFETY: the state is live and the handler stays borrowed.
        unsafe { (self.base.disconnect)(self.state, connection, &callbacks(handler)) }
    }

    /// Closes the interface; its tokens come back to `handler`. This waits for live peers to have
    /// the complete sends, so first disconnect the connections of all the worker's interfaces.
    /// Otherwise two workers that close theirs in different orders can wait for each other.
    pub fn close(self, handler: &mut impl Handler) {
        // SAFETY: the state is live and, as `self` is consumed, never used again.
        unsafe { (self.base.close)(self.state, &callbacks(handler)) };
        drop(std::mem::ManuallyDrop::into_inner(self.transport));
    }

    /// Sends a message.
    ///
    /// # Safety
    /// Its pointers must be valid, and after [`Posted::Pending`] the payload must stay so until the
    /// token comes back.
    #[inline(always)]
    pub unsafe fn send(&mut self, connection: ConnectionId, message: &Message) -> Result<Posted> {
        // SAFETY: the state is live, and the caller's promise.
        let status =
            unsafe { (self.base.send)(self.state, connection, message, &raw mut *self.error) };
        self.posted(status)
    }

    /// Does a bounded amount of work, and says whether anything moved.
    #[inline(always)]
    pub fn progress(&mut self, handler: &mut impl Handler, housekeeping: bool) -> Result<bool> {
        let flags = if housekeeping {
            ProgressFlags::HOUSEKEEPING
        } else {
            ProgressFlags(0)
        };
        // SAFETY: the state is live and the handler stays borrowed.
        let status = unsafe {
            (self.base.progress)(self.state, &callbacks(handler), flags, &raw mut *self.error)
        };
        Ok(self.posted(status)? != Posted::WouldBlock)
    }

    /// How far a connection's messages have come, until it is disconnected. `None` if the transport
    /// lacks the table, so that a complete send counts as delivered.
    ///
    /// An interface that has panicked confirms nothing: `delivered` is then 0, and `sent` is not.
    pub fn delivery(&mut self, connection: ConnectionId) -> Option<Position> {
        let table = self.transport.delivery?;
        // SAFETY: the state is live.
        Some(unsafe { (table.position)(self.state, connection) })
    }

    /// Takes back the memory of a pending send or a placement. After `true` the plugin never touches
    /// it again, and the token still comes back as usual. After `false` nothing has changed.
    ///
    /// A placement goes on at the same offsets from `target`, or drops the rest if that is null.
    ///
    /// # Safety
    /// `target` must be null for a send. Otherwise it must be null, or writable for the placement's
    /// length until the token comes back or is recalled again.
    pub unsafe fn recall(
        &mut self,
        connection: ConnectionId,
        token: Token,
        target: *mut u8,
    ) -> bool {
        self.transport.recall.is_some_and(|table| {
            // SAFETY: the state is live, and the caller's promise.
            unsafe { (table.recall)(self.state, connection, token, target) == Status::OK }
        })
    }

    /// Writes a peer's memory.
    ///
    /// # Safety
    /// The transfer's pointers must be valid, and its local memory must stay so until it completes.
    pub unsafe fn put(&mut self, connection: ConnectionId, transfer: &Transfer) -> Result<Posted> {
        let table = required(self.transport.one_sided, "put")?;
        // SAFETY: the state is live, and the caller's promise.
        let status = unsafe { (table.put)(self.state, connection, transfer, &raw mut *self.error) };
        self.posted(status)
    }

    /// Reads a peer's memory.
    ///
    /// # Safety
    /// As for [`put`](Self::put).
    pub unsafe fn get(&mut self, connection: ConnectionId, transfer: &Transfer) -> Result<Posted> {
        let table = required(self.transport.one_sided, "get")?;
        // SAFETY: the state is live, and the caller's promise.
        let status = unsafe { (table.get)(self.state, connection, transfer, &raw mut *self.error) };
        self.posted(status)
    }

    /// Starts an atomic on a peer's memory.
    ///
    /// # Safety
    /// The atomic's key must be readable.
    pub unsafe fn atomic(&mut self, connection: ConnectionId, atomic: &Atomic) -> Result<Posted> {
        let table = required(self.transport.atomic, "atomics")?;
        // SAFETY: the state is live, and the caller's promise.
        let status =
            unsafe { (table.atomic)(self.state, connection, atomic, &raw mut *self.error) };
        self.posted(status)
    }

    /// The descriptor to sleep on, if the transport has one.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the state is live.
        let descriptor = unsafe { (self.transport.wakeup?.descriptor)(self.state) };
        // SAFETY: the interface keeps its descriptor open until `close`.
        (descriptor >= 0).then(|| unsafe { BorrowedFd::borrow_raw(descriptor) })
    }

    /// Makes the descriptor of a connection's other end readable, and says whether it has a way to.
    pub fn knock(&mut self, connection: ConnectionId) -> bool {
        // SAFETY: the state is live.
        let knock =
            |table: &crate::abi::KnockTable| unsafe { (table.knock)(self.state, connection) };
        self.transport.knock.map(knock).is_some()
    }

    /// Says that nobody relies on the last [`arm`](Self::arm) any longer.
    pub fn disarm(&mut self) {
        if let Some(table) = self.transport.knock {
            // SAFETY: the state is live.
            unsafe { (table.disarm)(self.state) };
        }
    }

    /// Prepares to sleep; `false` if there is work now.
    pub fn arm(&mut self) -> Result<bool> {
        let table = required(self.transport.wakeup, "wake-up descriptor")?;
        // SAFETY: the state is live and the pointer outlives the call.
        let status = unsafe { (table.arm)(self.state, &raw mut *self.error) };
        Ok(self.posted(status)? != Posted::WouldBlock)
    }

    /// Listens on a socket address, and gives it back with the port that was bound.
    pub fn listen(&mut self, listener: ListenerId, address: SocketAddr) -> Result<SocketAddr> {
        let table = required(self.transport.manager, "connection manager")?;
        let mut bound = SocketAddress::from(address);
        // SAFETY: the state is live and the pointers outlive the call.
        checked(|error| unsafe { (table.listen)(self.state, listener, &raw mut bound, error) })?;
        Ok(bound.to_std().unwrap_or(address))
    }

    /// Stops a listener.
    pub fn stop_listening(&mut self, listener: ListenerId) {
        if let Some(table) = self.transport.manager {
            // SAFETY: the state is live.
            unsafe { (table.stop_listening)(self.state, listener) }
        }
    }

    /// Starts a connection to a socket address.
    pub fn dial(
        &mut self,
        connection: ConnectionId,
        remote: SocketAddr,
        local: Option<SocketAddr>,
    ) -> Result<()> {
        let table = required(self.transport.manager, "connection manager")?;
        let local = local.map(SocketAddress::from).unwrap_or_default();
        // SAFETY: the state is live and the pointers outlive the call.
        checked(|error| unsafe {
            (table.dial)(self.state, connection, &remote.into(), &local, error)
        })
    }

    /// The local and remote ends of a connection made by socket address.
    pub fn ends(&mut self, connection: ConnectionId) -> Result<(SocketAddr, SocketAddr)> {
        let table = required(self.transport.manager, "connection manager")?;
        let (mut local, mut remote) = <(SocketAddress, SocketAddress)>::default();
        // SAFETY: the state is live and the pointers outlive the call.
        checked(|error| unsafe {
            (table.ends)(
                self.state,
                connection,
                &raw mut local,
                &raw mut remote,
                error,
            )
        })?;
        local
            .to_std()
            .zip(remote.to_std())
            .ok_or_else(|| Error::invalid("the plugin gave no socket addresses"))
    }

    #[inline(always)]
    pub(super) fn posted(&mut self, status: Status) -> Result<Posted> {
        match status {
            Status::OK => Ok(Posted::Done),
            Status::WOULD_BLOCK => Ok(Posted::WouldBlock),
            Status::PENDING => Ok(Posted::Pending),
            _ => Err(failure(status, &mut self.error)),
        }
    }
}
