//! Registering memory with a device, and sharing memory between processes.

use crate::{Bytes, ErrorText, Status, Table, TableId, TransportState};
use abi_stable::StableAbi;

/// The longest key.
pub const MAX_KEY: usize = 64;

/// Bytes that only the plugin understands.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct Key {
    /// How many of `bytes` are in use.
    pub length: u32,
    /// The key.
    pub bytes: [u8; MAX_KEY],
}

impl Key {
    /// A key of no bytes.
    pub const EMPTY: Key = Key {
        length: 0,
        bytes: [0; MAX_KEY],
    };

    /// Copies `bytes`, unless they are longer than [`MAX_KEY`].
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let mut key = Self {
            length: bytes.len() as u32,
            ..Self::EMPTY
        };
        key.bytes.get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(key)
    }

    /// The bytes in use.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..MAX_KEY.min(self.length as usize)]
    }
}

/// Where memory lives.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryKind(pub u32);

impl MemoryKind {
    /// Ordinary memory.
    pub const HOST: MemoryKind = MemoryKind(0);
    /// An accelerator's memory, which the CPU may not touch.
    pub const DEVICE: MemoryKind = MemoryKind(1);
    /// Memory that migrates between the CPU and an accelerator.
    pub const MANAGED: MemoryKind = MemoryKind(2);
}

/// What a registration allows, as bits. The local device may always read.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access(pub u32);

impl Access {
    /// The local device may write, as a get does.
    pub const LOCAL_WRITE: Access = Access(1);
    /// Peers may get.
    pub const REMOTE_READ: Access = Access(2);
    /// Peers may put.
    pub const REMOTE_WRITE: Access = Access(4);
    /// Peers may use the device's atomics.
    pub const REMOTE_ATOMIC: Access = Access(8);
}

/// Memory to register.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct Region {
    /// Its first byte.
    pub address: usize,
    /// Its length, never 0.
    pub length: usize,
    /// What to allow.
    pub access: Access,
    /// Where it lives.
    pub kind: MemoryKind,
    /// A borrowed dma-buf descriptor for device memory, or -1.
    pub dmabuf: i32,
    /// Where the region starts in the dma-buf.
    pub dmabuf_offset: u64,
}

/// A plugin's state for a registration, allocation or attachment. Opaque to the host.
#[repr(C)]
#[derive(StableAbi)]
pub struct MemoryState {
    _opaque: [u8; 0],
}

/// Registered memory.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct Registration {
    /// For `deregister`.
    pub state: *mut MemoryState,
    /// Given back with each local put or get on this memory.
    pub local_key: Key,
    /// Given to peers, who pass it with each access.
    pub remote_key: Key,
}

/// Registers memory for one-sided access. Without this table, one-sided calls get empty keys.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct RegistrationTable {
    /// Registers a region for every interface on one device.
    pub register_memory: unsafe extern "C" fn(
        transport: *mut TransportState,
        device: u32,
        region: *const Region,
        registration: *mut Registration,
        error: *mut ErrorText,
    ) -> Status,
    /// Ends a registration. Once it returns, no peer can touch the memory.
    pub deregister_memory:
        unsafe extern "C" fn(transport: *mut TransportState, state: *mut MemoryState),
}

impl Table for RegistrationTable {
    const ID: TableId = TableId::REGISTRATION;
}

/// Zeroed, page-aligned memory that other processes on this machine can map.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct Allocation {
    /// For `release`.
    pub state: *mut MemoryState,
    /// Its first byte.
    pub data: *mut u8,
    /// For a peer's `attach`.
    pub key: Key,
}

/// A peer's allocation, mapped here. Its pointers are valid until `detach`, even after release.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct Attachment {
    /// For `detach`.
    pub state: *mut MemoryState,
    /// Its first byte.
    pub data: *mut u8,
    /// At least the length that was allocated.
    pub length: usize,
    /// An aligned word that is not 0 until the owner releases the memory.
    pub alive: *const u64,
}

/// Shares memory, so that a local peer's put, get and atomics are plain instructions.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct SharingTable {
    /// Allocates `length` bytes, never 0. An `address` other than 0 is page-aligned, and the
    /// allocation replaces whatever is mapped there.
    pub allocate: unsafe extern "C" fn(
        transport: *mut TransportState,
        address: usize,
        length: usize,
        allocation: *mut Allocation,
        error: *mut ErrorText,
    ) -> Status,
    /// Unmaps an allocation and tells the peers that attached it.
    pub release: unsafe extern "C" fn(transport: *mut TransportState, state: *mut MemoryState),
    /// Maps a peer's allocation without its help. The key is untrusted. On failure the host reaches
    /// the memory by messages.
    pub attach: unsafe extern "C" fn(
        transport: *mut TransportState,
        key: Bytes,
        attachment: *mut Attachment,
        error: *mut ErrorText,
    ) -> Status,
    /// Unmaps an attachment.
    pub detach: unsafe extern "C" fn(transport: *mut TransportState, state: *mut MemoryState),
}

impl Table for SharingTable {
    const ID: TableId = TableId::SHARING;
}
