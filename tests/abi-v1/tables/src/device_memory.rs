//! An accelerator's memory: recognising it, copying it, and sharing it between processes.

use crate::{Bytes, ErrorText, MemoryKind, MemoryState, Startup, Status, Table, TableId, Token};
use abi_stable::StableAbi;

/// The longest handle of exported memory.
pub const MAX_HANDLE: usize = 160;

/// To `allocate`: the calling thread's current accelerator, or else the first.
pub const CURRENT_ACCELERATOR: u32 = 0xffff_ffff;

/// A plugin's state for its started accelerators. Opaque to the host.
/// Calls on it may come from any threads at once.
#[repr(C)]
#[derive(StableAbi)]
pub struct AcceleratorState {
    _opaque: [u8; 0],
}

/// A plugin's state for one worker's copies. Opaque to the host.
/// Calls on it come one at a time, though not always from the same thread.
#[repr(C)]
#[derive(StableAbi)]
pub struct QueueState {
    _opaque: [u8; 0],
}

/// Describes an accelerator. Its text lives until `stop`.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct AcceleratorInfo {
    /// The product's name.
    pub name: Bytes,
    /// The PCI bus id, such as `0000:3b:00.0`, or empty.
    pub pci_bus_id: Bytes,
}

/// How one accelerator reaches another's memory. Treat an unknown value as `PCI`.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerLink(pub u32);

impl PeerLink {
    /// Only through host memory.
    pub const NONE: PeerLink = PeerLink(0);
    /// Directly, over PCI.
    pub const PCI: PeerLink = PeerLink(1);
    /// Over a link of their own, such as NVLink or xGMI.
    pub const DEDICATED: PeerLink = PeerLink(2);
}

/// The whole allocation that holds an address. For host memory only `kind` has a meaning.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Where it lives.
    pub kind: MemoryKind,
    /// The accelerator that it belongs to.
    pub device: u32,
    /// Its first byte.
    pub base: usize,
    /// Its length.
    pub length: usize,
    /// Differs from that of every earlier allocation at the same address.
    pub identity: u64,
    /// The plugin's own word, such as the driver context that owns the memory.
    pub context: u64,
}

impl Extent {
    /// Memory that is no accelerator's.
    pub const HOST: Extent = Extent {
        kind: MemoryKind::HOST,
        device: 0,
        base: 0,
        length: 0,
        identity: 0,
        context: 0,
    };
}

/// Which ends of a copy are an accelerator's memory, managed or not.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Direction(pub u32);

impl Direction {
    /// The source.
    pub const TO_HOST: Direction = Direction(0);
    /// The destination.
    pub const FROM_HOST: Direction = Direction(1);
    /// Both.
    pub const ON_DEVICE: Direction = Direction(2);
}

/// A copy. Both ranges stay valid until its token is handed back, and do not overlap.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct DeviceCopy {
    /// Where the bytes go.
    pub destination: usize,
    /// Where they come from.
    pub source: usize,
    /// How many there are, never 0.
    pub length: usize,
    /// Which ends are an accelerator's.
    pub direction: Direction,
    /// The allocation of one such end. The other may be a mapping that was imported beside it.
    pub extent: Extent,
    /// For `poll` to hand back.
    pub token: Token,
}

/// Names an allocation to the other processes of this machine.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct DeviceHandle {
    /// How many of `bytes` are in use.
    pub length: u32,
    /// The handle.
    pub bytes: [u8; MAX_HANDLE],
}

/// A peer's whole allocation, mapped here for copies only.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct DeviceMapping {
    /// For `release`.
    pub state: *mut MemoryState,
    /// Its first byte.
    pub address: usize,
    /// Its length, which the plugin has checked with its driver.
    pub length: usize,
}

/// Reaches the memory of one vendor's accelerators. It belongs to the whole module.
///
/// No call changes the calling thread's driver context. Only `allocate`, and calls that are given
/// an accelerator's [`Extent`], may create one.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct DeviceMemoryTable {
    /// Starts the driver, or fails with `UNAVAILABLE` if it or every device is missing.
    pub start: unsafe extern "C" fn(
        startup: *const Startup,
        state: *mut *mut AcceleratorState,
        error: *mut ErrorText,
    ) -> Status,
    /// Frees the state, after everything made from it is gone.
    pub stop: unsafe extern "C" fn(state: *mut AcceleratorState),
    /// The number of accelerators, which never changes.
    pub device_count: unsafe extern "C" fn(state: *mut AcceleratorState) -> u32,
    /// Describes an accelerator.
    pub describe:
        unsafe extern "C" fn(state: *mut AcceleratorState, device: u32) -> AcceleratorInfo,
    /// How `device` reaches another accelerator, `peer`.
    pub link:
        unsafe extern "C" fn(state: *mut AcceleratorState, device: u32, peer: u32) -> PeerLink,
    /// Finds the allocation that holds any address. One that the driver does not know is host
    /// memory, unless `expected` says otherwise or the plugin knows it was freed: then this fails.
    pub classify: unsafe extern "C" fn(
        state: *mut AcceleratorState,
        address: usize,
        expected: MemoryKind,
        extent: *mut Extent,
        error: *mut ErrorText,
    ) -> Status,
    /// Allocates `length` bytes, never 0, of device or managed memory, with any content.
    pub allocate: unsafe extern "C" fn(
        state: *mut AcceleratorState,
        kind: MemoryKind,
        device: u32,
        length: usize,
        address: *mut usize,
        memory: *mut *mut MemoryState,
        error: *mut ErrorText,
    ) -> Status,
    /// Pins whole pages of host memory, so that copies with the accelerator of `beside` are fast
    /// and never block. The pages stay mapped until `release`.
    pub pin: unsafe extern "C" fn(
        state: *mut AcceleratorState,
        beside: *const Extent,
        address: usize,
        length: usize,
        memory: *mut *mut MemoryState,
        error: *mut ErrorText,
    ) -> Status,
    /// Names a live allocation. On failure the host moves its bytes through host memory.
    pub export_memory: unsafe extern "C" fn(
        state: *mut AcceleratorState,
        extent: *const Extent,
        handle: *mut DeviceHandle,
        error: *mut ErrorText,
    ) -> Status,
    /// Maps a live allocation of any local process, this one included, for copies with `beside`.
    /// The handle is untrusted. Each transfer calls this, so a plugin should cache its mappings.
    pub import_memory: unsafe extern "C" fn(
        state: *mut AcceleratorState,
        beside: *const Extent,
        handle: Bytes,
        mapping: *mut DeviceMapping,
        error: *mut ErrorText,
    ) -> Status,
    /// Ends what `allocate`, `pin` or `import_memory` began, once no copy uses it.
    pub release: unsafe extern "C" fn(state: *mut AcceleratorState, memory: *mut MemoryState),
    /// Opens a dma-buf of an allocation, for a NIC to register. The host closes the descriptor.
    /// `offset` is where the allocation starts in it.
    pub open_dmabuf: unsafe extern "C" fn(
        state: *mut AcceleratorState,
        extent: *const Extent,
        descriptor: *mut i32,
        offset: *mut u64,
        error: *mut ErrorText,
    ) -> Status,
    /// Opens a queue of copies. Each worker opens its own.
    pub open_queue: unsafe extern "C" fn(
        state: *mut AcceleratorState,
        queue: *mut *mut QueueState,
        error: *mut ErrorText,
    ) -> Status,
    /// Waits until no copy touches memory, and frees the queue. Its tokens are forgotten.
    pub close_queue: unsafe extern "C" fn(queue: *mut QueueState),
    /// Starts a copy and returns `PENDING`. Copies may run in any order. One with host memory that
    /// is not pinned may block. After a failure nothing touches the memory and no token comes back.
    pub copy: unsafe extern "C" fn(
        queue: *mut QueueState,
        copy: *const DeviceCopy,
        error: *mut ErrorText,
    ) -> Status,
    /// Hands back the token of one copy that has ended, with its outcome, or says `WOULD_BLOCK`.
    /// `PANICKED` names no token and ends the queue.
    pub poll: unsafe extern "C" fn(
        queue: *mut QueueState,
        token: *mut Token,
        error: *mut ErrorText,
    ) -> Status,
}

impl Table for DeviceMemoryTable {
    const ID: TableId = TableId::DEVICE_MEMORY;
}
