//! Traits of a module that reaches an accelerator's memory.
//!
//! Add them to a module with [`Module::device_memory`](crate::Module::device_memory).

use crate::{Result, Settings, abi};
use std::{ops::Range, os::fd::OwnedFd};

pub use abi::{
    CURRENT_ACCELERATOR, DeviceCopy, Direction, Extent, MAX_HANDLE, MemoryKind, PeerLink, Token,
};

/// One accelerator.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Accelerator {
    /// The product's name.
    pub name: String,
    /// The PCI bus id, such as `0000:3b:00.0`, or empty.
    pub pci_bus_id: String,
}

impl Accelerator {
    /// Describes an accelerator.
    pub fn new(name: impl Into<String>, pci_bus_id: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            pci_bus_id: pci_bus_id.into(),
        }
    }
}

/// Memory that was allocated, pinned or imported. Dropping it undoes that.
///
/// The host reads and writes where a lease says, so safe code cannot make one:
///
/// ```compile_fail,E0200
/// struct Anywhere;
/// impl polyrail_plugin_api::device_memory::Lease for Anywhere {
///     fn range(&self) -> std::ops::Range<usize> {
///         8..16
///     }
/// }
/// ```
///
/// # Safety
/// `range` must always give the same addresses, and they must stay valid until this is dropped.
pub unsafe trait Lease: Send + 'static {
    /// Its addresses.
    fn range(&self) -> Range<usize>;
}

/// One vendor's accelerators. Each context starts its own, and shares it between threads.
///
/// No method may change the calling thread's driver context. Only [`allocate`](Self::allocate),
/// and methods that are given an [`Extent`], may create one.
///
/// # Safety
/// The host acts on these answers unchecked:
/// - `classify` must not call memory the host's, or managed, unless the CPU can use it.
/// - A lease from `allocate` must cover the length asked, in memory that nothing else uses.
/// - A queue must give each token of its own copies once, when that copy has ended, and no other.
pub unsafe trait DeviceMemory: Send + Sync + Sized + 'static {
    /// One worker's copies.
    type Queue: CopyQueue;

    /// Starts the driver, or fails with [`Error::unavailable`](crate::Error::unavailable).
    fn start(settings: &Settings) -> Result<Self>;

    /// Lists the accelerators. Called once; other calls name one by its index here.
    fn devices(&self) -> Vec<Accelerator>;

    /// How `device` reaches another accelerator.
    fn link(&self, device: u32, peer: u32) -> PeerLink;

    /// Finds the allocation that holds any address. One that the driver does not know is
    /// [`Extent::HOST`], unless `expected` says otherwise or it is known to have been freed.
    fn classify(&self, address: usize, expected: MemoryKind) -> Result<Extent>;

    /// Allocates `length` bytes, never 0, of device or managed memory. `device` may be
    /// [`CURRENT_ACCELERATOR`].
    fn allocate(&self, kind: MemoryKind, device: u32, length: usize) -> Result<Box<dyn Lease>>;

    /// Pins whole pages of host memory for copies with the accelerator of `beside`.
    ///
    /// # Safety
    /// The pages must stay mapped until the lease is dropped.
    unsafe fn pin(&self, beside: &Extent, pages: Range<usize>) -> Result<Box<dyn Lease>>;

    /// Names an allocation to local processes, in at most [`MAX_HANDLE`] bytes.
    fn export(&self, extent: &Extent) -> Result<Vec<u8>>;

    /// Maps an allocation of any local process, this one included, for copies with `beside`.
    /// The handle is untrusted. Each transfer calls this, so cache the mappings.
    fn import(&self, beside: &Extent, handle: &[u8]) -> Result<Box<dyn Lease>>;

    /// A dma-buf for a NIC to register, and where the allocation starts in it.
    fn open_dmabuf(&self, extent: &Extent) -> Result<(OwnedFd, u64)>;

    /// Opens a queue of copies.
    fn open_queue(&self) -> Result<Self::Queue>;
}

/// Memory that is very large, or that is mapped piece by piece. Each piece is then an allocation.
///
/// Add it with [`Module::device_pools`](crate::Module::device_pools).
pub trait DevicePools: DeviceMemory {
    /// Whether an allocation that `classify` gave is still in place. A thread of the host asks
    /// several times a second, so this must neither wait for the accelerator nor make a context.
    fn is_live(&self, extent: &Extent) -> bool;

    /// A dma-buf of bytes that start in `first` and may go on through the allocations that follow
    /// it, and where they start in the dma-buf.
    fn open_dmabuf_range(&self, first: &Extent, range: Range<usize>) -> Result<(OwnedFd, u64)>;
}

/// Copies that run while the worker goes on. Dropping it waits until none touches memory.
pub trait CopyQueue: Send + 'static {
    /// Starts a copy. After a failure nothing may touch its memory.
    ///
    /// # Safety
    /// Both ranges must stay valid until [`poll`](Self::poll) gives the token, or this is dropped.
    unsafe fn copy(&mut self, copy: &DeviceCopy) -> Result<()>;

    /// One copy that has ended, if any has.
    fn poll(&mut self) -> Option<(Token, Result<()>)>;
}
