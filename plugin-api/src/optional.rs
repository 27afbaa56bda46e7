//! Traits that make a transport faster. Each is switched on by a method of [`Offer`](crate::Offer).

use crate::abi;
use crate::call::Deferral;
use crate::{Call, Completion, ConnectionId, Interface, ListenerId, Result, Sent, Transport};
use std::{net::SocketAddr, os::fd::BorrowedFd, ptr::NonNull, sync::atomic::AtomicU64};

pub use crate::buffered::{Buffered, Flush, Stalls};
pub use crate::network::{Encryption, FlowState, Flows, Pressure};
pub use crate::recall::Search;
pub use crate::receipts::Receipts;
pub use abi::{
    Access, AtomicInfo, AtomicOps, BufferedInfo, Doubt, MAX_KEY, MemoryKind, NOT_SENT,
    OneSidedFlags, OneSidedInfo, Position, Question, Region, SHORT_HEADER,
};

/// Lets a worker sleep until the interface has work.
pub trait Wakeup: Interface {
    /// A descriptor for `epoll`, the same for the interface's life.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Returns `false` if progress has work now. After `true`, the descriptor must be readable as
    /// soon as it has: a message, connection, loss or completion, or room for a blocked send.
    fn arm(&mut self) -> Result<bool>;
}

/// Gets the attention of a peer whose program is not polling. A transport needs it only if its
/// messages leave the peer's descriptor alone while that is not armed.
pub trait Knock: Wakeup {
    /// Makes the descriptor of the connection's other end readable, if the connection is up.
    fn knock(&mut self, connection: ConnectionId);

    /// Nobody relies on the last [`arm`](Wakeup::arm) any longer, so peers may stop paying for wake-ups.
    fn disarm(&mut self) {}
}

/// Lets a flush or a close wait until the peer's side has what was sent. A transport needs it
/// unless a complete send already survives this process's exit and a cut link.
pub trait Delivery: Interface {
    /// How far a connection's messages have come, even if it is lost. It never overstates or waits,
    /// but may ask the peer's side for confirmation, which must need no call by the peer's program.
    ///
    /// After an error the host takes nothing as delivered.
    fn delivery(&mut self, connection: ConnectionId) -> Result<Position>;
}

/// Lets the host take back the memory of a pending send or a placement, for a cancel or a forced
/// close. The operation goes on, and completes as usual.
pub trait Recall: Interface {
    /// Shows `search` every send and placement that the connection holds, except a send that a
    /// device is reading.
    fn recall(&mut self, connection: ConnectionId, search: &mut Search<'_>);
}

/// Moves the commonest messages in fewer steps. It pays where a message costs tens of nanoseconds.
///
/// They are ordinary messages: they keep their order among the others, and the peer may get them
/// either way. A fault is left for [`Interface::send`] or [`Interface::progress`] to report.
pub trait Short: Interface {
    /// Completes a send that is within the device's limit and may not be batched, behind all earlier
    /// ones. After `false`, which takes nothing, the host calls [`Interface::send`].
    fn send_short(
        &mut self,
        connection: ConnectionId,
        header: [u8; SHORT_HEADER],
        payload: &[u8],
    ) -> bool;

    /// Stands in for a progress call without housekeeping, and may come at any time.
    fn take_short(&mut self) -> Next<impl Iterator<Item = Arrived<'_>>>;

    /// The commonest case of [`send_short`](Self::send_short), which is called if this gives `None`.
    /// Where this makes no call and cannot panic, it need not save registers.
    #[inline(always)]
    fn try_send_short(
        &mut self,
        _connection: ConnectionId,
        _header: [u8; SHORT_HEADER],
        _payload: &[u8],
    ) -> Option<bool> {
        None
    }

    /// The same for [`take_short`](Self::take_short), where that would find nothing or give one
    /// message. If the host `wants_more`, it should leave a run of several to that.
    #[inline(always)]
    fn try_take_short(&mut self, _wants_more: bool) -> Option<Option<(ConnectionId, Arrived<'_>)>> {
        None
    }
}

/// The header and payload of a short message.
pub type Arrived<'a> = ([u8; SHORT_HEADER], &'a [u8]);

/// What [`Short::take_short`] found.
#[non_exhaustive]
pub enum Next<I: Iterator> {
    /// A progress call without housekeeping would do nothing.
    Nothing,
    /// A connection's next message, and those after it. Of these, only the ones that the iterator
    /// has given count as delivered.
    Messages(ConnectionId, I::Item, I),
    /// Asks for [`Interface::progress`], as any other message, a batched send or a completion
    /// needs. It is always allowed, and a stream of messages must not put it off for long.
    Other,
}

/// Makes ordinary connections from socket addresses, whichever device the interface is on.
pub trait Manager: Interface {
    /// Listens, and gives the address with the port that it bound. Report arrivals with
    /// [`Events::accepted_on`](crate::Events::accepted_on).
    fn listen(&mut self, listener: ListenerId, address: SocketAddr) -> Result<SocketAddr>;

    /// Stops listening. Connections already reported stay open.
    fn stop_listening(&mut self, listener: ListenerId);

    /// As [`Interface::connect`].
    fn dial(
        &mut self,
        connection: ConnectionId,
        remote: SocketAddr,
        local: Option<SocketAddr>,
    ) -> Result<()>;

    /// The local and remote ends of a connection made this way, once it has carried a message.
    fn ends(&mut self, connection: ConnectionId) -> Result<(SocketAddr, SocketAddr)>;
}

/// Reads and writes a peer's memory, at any alignment and in any order.
pub trait OneSided: Transport {
    /// A device's limits and costs.
    fn one_sided_info(&self, device: usize) -> OneSidedInfo;

    /// Writes. Complete means that the bytes are in the peer's memory.
    fn put(
        interface: &mut Self::Interface,
        connection: ConnectionId,
        transfer: Transfer<'_>,
    ) -> Result<Sent>;

    /// Reads.
    fn get(
        interface: &mut Self::Interface,
        connection: ConnectionId,
        transfer: Transfer<'_>,
    ) -> Result<Sent>;
}

/// A put or get. It is complete on return unless [`defer`](Self::defer) was called.
pub struct Transfer<'a> {
    /// The local memory, valid until the transfer is complete. It may be an accelerator's.
    pub local: *mut u8,
    /// The number of bytes, never 0.
    pub length: usize,
    /// The local memory's key.
    pub local_key: &'a [u8],
    /// The address in the peer's process.
    pub remote_address: u64,
    /// The peer's key, which is untrusted.
    pub remote_key: &'a [u8],
    pub(crate) token: abi::Token,
    pub(crate) deferral: &'a Deferral<'a>,
}

impl<'a> Transfer<'a> {
    /// What [`Held::parts`](crate::Held::parts) asks for, so that earlier messages can leave first.
    pub fn call(&self) -> Call<'a> {
        self.deferral.call
    }

    /// Leaves the transfer incomplete.
    pub fn defer(self) -> Completion {
        self.deferral.take(self.token)
    }
}

/// Atomics done by the device.
pub trait Atomics: Transport {
    /// A device's atomics.
    fn atomic_info(&self, device: usize) -> AtomicInfo;

    /// Starts an atomic, which must be deferred if it is taken.
    fn atomic(
        interface: &mut Self::Interface,
        connection: ConnectionId,
        atomic: Atomic<'_>,
    ) -> Result<Sent>;
}

/// An atomic operation on an aligned word.
pub struct Atomic<'a> {
    /// One operation.
    pub op: AtomicOps,
    /// The word's size: 4 or 8.
    pub width: usize,
    /// The value to combine or store.
    pub operand: u64,
    /// The expected value of a compare-swap.
    pub compare: u64,
    /// The address in the peer's process.
    pub remote_address: u64,
    /// The peer's key, which is untrusted.
    pub remote_key: &'a [u8],
    pub(crate) token: abi::Token,
    pub(crate) deferral: &'a Deferral<'a>,
}

impl<'a> Atomic<'a> {
    /// What [`Held::parts`](crate::Held::parts) asks for, so that earlier messages can leave first.
    pub fn call(&self) -> Call<'a> {
        self.deferral.call
    }

    /// The completion, for [`Events::complete_with`](crate::Events::complete_with).
    pub fn defer(self) -> Completion {
        self.deferral.take(self.token)
    }
}

/// Registers memory for one-sided access.
pub trait Registrar: Transport {
    /// Registered memory. Once it is dropped, no peer may touch the memory.
    type Registration: Registration;

    /// Registers a region for every interface on one device.
    fn register(&self, device: usize, region: &Region) -> Result<Self::Registration>;
}

/// The keys of registered memory, each at most [`MAX_KEY`] bytes.
pub trait Registration: Send + 'static {
    /// Given back with each local put or get on this memory.
    fn local_key(&self) -> Vec<u8>;

    /// Given to peers, who pass it with each access.
    fn remote_key(&self) -> Vec<u8>;
}

/// Shares memory between the processes of one machine.
pub trait Sharing: Transport {
    /// Dropping it unmaps the memory and tells the peers that attached it.
    type Allocation: Allocation;
    /// Dropping it unmaps the memory.
    type Attachment: Attachment;

    /// Allocates `length` bytes, never 0.
    ///
    /// # Safety
    /// The allocation replaces whatever is mapped at `address`, which nothing may be using.
    unsafe fn allocate(
        &self,
        address: Option<NonNull<u8>>,
        length: usize,
    ) -> Result<Self::Allocation>;

    /// Maps a peer's allocation without its help. The key is untrusted.
    fn attach(&self, key: &[u8]) -> Result<Self::Attachment>;
}

/// Memory that peers can map.
///
/// # Safety
/// `data` must be zeroed, page-aligned and writable for the length asked, until this is dropped.
pub unsafe trait Allocation: Send + 'static {
    /// The first byte.
    fn data(&self) -> NonNull<u8>;

    /// For a peer's [`Sharing::attach`]: at most [`MAX_KEY`] bytes.
    fn key(&self) -> Vec<u8>;
}

/// A peer's allocation, mapped here.
///
/// # Safety
/// `data` must stay writable, and `alive` in place, until this is dropped, whatever the owner does.
pub unsafe trait Attachment: Send + 'static {
    /// The mapping.
    fn data(&self) -> NonNull<[u8]>;

    /// A word that is not 0 until the owner releases the memory.
    fn alive(&self) -> &AtomicU64;
}
