//! The calls in which vendors differ.

use polyrail_plugin_api::device_memory::{Accelerator, DeviceCopy, Extent, MemoryKind, PeerLink};
use polyrail_plugin_api::{Error, Result};
use std::{ffi::c_char, ops::Range, os::fd::OwnedFd};

/// The length of a vendor's handle for memory shared between processes.
pub const IPC_HANDLE: usize = 64;

/// Where calls run: a GPU, and the application's context on it if the vendor has such a thing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Owner {
    /// The GPU.
    pub device: u32,
    /// The driver's handle for the context.
    pub context: usize,
    /// Tells the context from an earlier one with the same handle.
    pub generation: u64,
}

/// A vendor's library. Errors carry the vendor's message.
///
/// The methods from [`allocate`](Self::allocate) on are called only [`within`](Self::within) the
/// owner of whatever they are given.
pub trait Driver: Send + Sync + Sized + 'static {
    /// Work that runs in order.
    type Stream: Copy + Send;
    /// A point in a stream.
    type Event: Copy + Send;

    /// Starts the library without making a context.
    fn start() -> Result<Self>;

    /// The GPUs.
    fn devices(&self) -> Result<Vec<Accelerator>>;

    /// How one GPU reaches another.
    fn link(&self, device: u32, peer: u32) -> Result<PeerLink>;

    /// The device or managed allocation that holds `address`, if any. It makes no context.
    fn locate(&self, address: usize) -> Result<Option<Extent>>;

    /// The driver's complaint about an address that `locate` did not find.
    fn complaint(&self, address: usize) -> Option<Error>;

    /// Where to work on an allocation.
    fn owner_of(&self, extent: &Extent) -> Result<Owner>;

    /// The calling thread's GPU, or else the first. It makes no context.
    fn current_device(&self) -> Result<u32>;

    /// Where the calling thread would allocate on a GPU.
    fn owner_on(&self, device: u32) -> Result<Owner>;

    /// Runs `call` with `owner` current, then restores the thread. Fails if the owner is gone.
    fn within<R>(&self, owner: Owner, call: impl FnOnce() -> Result<R>) -> Result<R>;

    /// Allocates device or managed memory.
    fn allocate(&self, kind: MemoryKind, length: usize) -> Result<usize>;

    /// Frees memory.
    ///
    /// # Safety
    /// `address` came from `allocate`, and nothing uses it any more.
    unsafe fn free(&self, address: usize) -> Result<()>;

    /// Pins host pages for every GPU.
    ///
    /// # Safety
    /// They stay mapped until `unpin`.
    unsafe fn pin(&self, pages: Range<usize>) -> Result<()>;

    /// Undoes `pin`.
    ///
    /// # Safety
    /// No copy uses the pages any more.
    unsafe fn unpin(&self, address: usize) -> Result<()>;

    /// The vendor's handle for the allocation that starts at `base`.
    fn export(&self, base: usize) -> Result<[u8; IPC_HANDLE]>;

    /// Maps another process's allocation.
    fn import(&self, handle: [u8; IPC_HANDLE]) -> Result<usize>;

    /// Undoes `import`.
    ///
    /// # Safety
    /// No copy uses the mapping any more.
    unsafe fn unmap(&self, address: usize) -> Result<()>;

    /// A dma-buf of whole pages of device memory.
    fn dmabuf(&self, pages: Range<usize>) -> Result<OwnedFd>;

    /// A stream that never waits for the application's own.
    fn create_stream(&self) -> Result<Self::Stream>;

    /// An event without timing.
    fn create_event(&self) -> Result<Self::Event>;

    /// Adds a copy to a stream.
    ///
    /// # Safety
    /// Both ranges stay valid until it has run.
    unsafe fn copy(&self, stream: Self::Stream, copy: &DeviceCopy) -> Result<()>;

    /// Moves an event to the end of a stream.
    fn record(&self, stream: Self::Stream, event: Self::Event) -> Result<()>;

    /// Whether everything before an event has run.
    fn has_passed(&self, event: Self::Event) -> Result<bool>;

    /// Waits until a stream is empty.
    fn synchronize(&self, stream: Self::Stream) -> Result<()>;

    /// Destroys a stream and its events.
    ///
    /// # Safety
    /// None of them is used again.
    unsafe fn destroy(&self, stream: Self::Stream, events: &[Self::Event]) -> Result<()>;
}

/// Reads the C string that `fill` writes into a buffer of the given length.
pub fn text(fill: impl FnOnce(*mut c_char, i32) -> Result<()>) -> Result<String> {
    let mut buffer = [0u8; 256];
    fill(buffer.as_mut_ptr().cast(), buffer.len() as i32)?;
    let line = buffer.split(|&byte| byte == 0).next().unwrap_or_default();
    Ok(String::from_utf8_lossy(line).into_owned())
}
