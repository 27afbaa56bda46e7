//! The calls in which vendors differ.

use polyrail_plugin_api::device_memory::{Accelerator, DeviceCopy, Extent, MemoryKind, PeerLink};
use polyrail_plugin_api::{Error, Result, Setting, Settings};
use std::{ffi::c_char, ops::Range, os::fd::OwnedFd};

/// The length of a vendor's handle for memory shared between processes.
pub const IPC_HANDLE: usize = 64;

/// Where calls run: a GPU, and the application's context on it if the vendor has such a thing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Owner {
    /// The GPU.
    pub device: u32,
    /// The driver's handle for the context, or 0 for calls that need none.
    pub context: usize,
    /// The address and identity of an allocation that lasts exactly as long as the context.
    pub witness: (usize, u64),
}

impl Owner {
    /// A GPU, and no context.
    pub fn of_device(device: u32) -> Self {
        Self {
            device,
            ..Self::default()
        }
    }
}

/// How an allocation reaches another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// By the runtime's handle.
    Plain,
    /// By the handle of the layer beneath the runtime, which allocated it.
    Foreign,
    /// By a [`Shareable`] of its physical memory.
    Virtual,
    /// By a handle within a pool, which goes as a [`Shareable`].
    Pooled,
}

/// What names an allocation to another process.
pub struct Export {
    /// Its form.
    pub form: Form,
    /// The vendor's handle, where the form has one.
    pub bytes: [u8; IPC_HANDLE],
    /// For pooled memory: the pool, and the identity of the physical memory, or 0 if it is unknown.
    pub pool: (usize, u64),
}

/// A physical allocation or a pool, as another process imports it.
pub enum Shareable {
    /// By a descriptor.
    File(OwnedFd),
    /// By a handle that the vendor's own service resolves.
    Fabric([u8; IPC_HANDLE]),
}

/// Something of another process's, to be imported.
pub enum Source {
    /// An allocation in the form [`Form::Plain`].
    Plain([u8; IPC_HANDLE]),
    /// One in the form [`Form::Foreign`].
    Foreign([u8; IPC_HANDLE]),
    /// One in the form [`Form::Virtual`].
    Virtual(Shareable),
    /// A pool. Importing it gives the driver's handle in place of an address.
    Pool(Shareable),
    /// An allocation in the imported pool with this handle.
    Pooled(usize, [u8; IPC_HANDLE]),
}

/// Gives back a range that the driver gave. The caller promises that nothing uses it any more.
pub type Undo<D> = unsafe fn(&D, Range<usize>) -> Result<()>;

/// A vendor's library. Errors carry the vendor's message.
///
/// The methods from [`allocate`](Self::allocate) on are called only [`within`](Self::within) the
/// owner of whatever they are given.
pub trait Driver: Send + Sync + Sized + 'static {
    /// Work that runs in order.
    type Stream: Copy + Send;
    /// A point in a stream.
    type Event: Copy + Send;

    /// The settings that only this vendor has.
    const SETTINGS: &[Setting] = &[];

    /// Starts the library without making a context.
    fn start(settings: &Settings) -> Result<Self>;

    /// The GPUs.
    fn devices(&self) -> Result<Vec<Accelerator>>;

    /// How one GPU reaches another.
    fn link(&self, device: u32, peer: u32) -> Result<PeerLink>;

    /// The device or managed allocation that holds `address`, if any. Of virtual memory, it is the
    /// one mapping. It makes no context for host memory.
    fn locate(&self, address: usize) -> Result<Option<Extent>>;

    /// As `locate`, and sees to it that the application's "synchronous" copies, which may return
    /// early, are over before a transfer touches the memory.
    fn admit(&self, address: usize) -> Result<Option<Extent>>;

    /// Whether an allocation is still in place. It neither waits nor needs a context.
    fn is_live(&self, extent: &Extent) -> bool;

    /// Opens virtual memory, or the pool of pooled memory, for another process. It needs no context.
    fn shareable(&self, _extent: &Extent) -> Result<Shareable> {
        Err(Error::failed("this driver has no shareable handles"))
    }

    /// The driver's complaint about an address that `locate` did not find.
    fn complaint(&self, address: usize) -> Option<Error>;

    /// Where to work on an allocation.
    fn owner_of(&self, extent: &Extent) -> Result<Owner>;

    /// The calling thread's GPU, or else the first. It makes no context.
    fn current_device(&self) -> Result<u32>;

    /// Where the calling thread would allocate on a GPU.
    fn owner_on(&self, device: u32) -> Result<Owner>;

    /// Runs `call` with `owner` current and without harm to a graph that is being captured, then
    /// restores the thread. Fails if the owner is gone.
    fn within<R>(&self, owner: Owner, call: impl FnOnce() -> Result<R>) -> Result<R>;

    /// Allocates device or managed memory.
    fn allocate(&self, kind: MemoryKind, length: usize) -> Result<usize>;

    /// Frees memory.
    ///
    /// # Safety
    /// The range came from `allocate`, and nothing uses it any more.
    unsafe fn free(&self, range: Range<usize>) -> Result<()>;

    /// Pins host pages for every GPU.
    ///
    /// # Safety
    /// They stay mapped until `unpin`.
    unsafe fn pin(&self, pages: Range<usize>) -> Result<()>;

    /// Undoes `pin`.
    ///
    /// # Safety
    /// No copy uses the pages any more.
    unsafe fn unpin(&self, pages: Range<usize>) -> Result<()>;

    /// Names an allocation to other processes, or says why it cannot be shared.
    fn export(&self, extent: &Extent) -> Result<Export>;

    /// Maps `length` bytes of another process's for the GPU `device`, and says how to undo that.
    /// It fails with `ADDRESS_IN_USE` if the mapping of some freed allocation is in the way.
    fn import(&self, device: u32, source: Source, length: usize) -> Result<(usize, Undo<Self>)>;

    /// A dma-buf of device memory, and where the range starts in it.
    fn dmabuf(&self, range: Range<usize>) -> Result<(OwnedFd, u64)>;

    /// A stream that never waits for the application's own.
    fn create_stream(&self) -> Result<Self::Stream>;

    /// An event without timing.
    fn create_event(&self) -> Result<Self::Event>;

    /// Adds a copy to a stream.
    ///
    /// # Safety
    /// Both ranges stay valid until it has run.
    unsafe fn copy(&self, stream: Self::Stream, copy: &DeviceCopy) -> Result<()>;

    /// Adds several copies to a stream in one call, if the driver has such a call, and says whether
    /// it added them all.
    ///
    /// # Safety
    /// As for `copy`, even of those that were added before a failure.
    unsafe fn copy_batch(&self, _stream: Self::Stream, _copies: &[DeviceCopy]) -> bool {
        false
    }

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

/// The whole pages that hold a range.
pub fn pages(range: &Range<usize>) -> Range<usize> {
    let page = rustix::param::page_size();
    range.start / page * page..range.end.next_multiple_of(page)
}

/// Reads the C string that `fill` writes into a buffer of the given length.
pub fn text(fill: impl FnOnce(*mut c_char, i32) -> Result<()>) -> Result<String> {
    let mut buffer = [0u8; 256];
    fill(buffer.as_mut_ptr().cast(), buffer.len() as i32)?;
    let line = buffer.split(|&byte| byte == 0).next().unwrap_or_default();
    Ok(String::from_utf8_lossy(line).into_owned())
}
