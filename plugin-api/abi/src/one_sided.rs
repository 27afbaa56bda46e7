//! Put, get and atomics that need no call by the peer.

use crate::{
    Bytes, ConnectionId, ErrorText, InterfaceState, Status, Table, TableId, Token, TransportState,
};
use abi_stable::StableAbi;

/// Facts about a device's put and get, as bits. Unknown bits are ignored.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OneSidedFlags(pub u32);

impl OneSidedFlags {
    /// It can register an accelerator's memory by address.
    pub const DEVICE_MEMORY: OneSidedFlags = OneSidedFlags(1);
    /// It can register an accelerator's memory by dma-buf.
    pub const DMABUF: OneSidedFlags = OneSidedFlags(2);
}

/// The limits and costs of a device's put and get.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OneSidedInfo {
    /// The longest put, or 0 if there is none.
    pub max_put: usize,
    /// The longest get, or 0 if there is none.
    pub max_get: usize,
    /// The time of a small get, in nanoseconds.
    pub latency_ns: u64,
    /// Bytes each second.
    pub bandwidth: u64,
    /// Facts about them.
    pub flags: OneSidedFlags,
}

/// A put or get, at any alignment.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct Transfer {
    /// The local memory. After `PENDING` it stays valid until the token is handed back.
    pub local: *mut u8,
    /// The number of bytes, never 0.
    pub length: usize,
    /// The local memory's key.
    pub local_key: Bytes,
    /// The address in the peer's process.
    pub remote_address: u64,
    /// The peer's key, which is untrusted.
    pub remote_key: Bytes,
    /// To hand back, only if the call returns `PENDING`.
    pub token: Token,
}

/// Reads and writes a peer's memory. Each call returns `OK`, `PENDING`, `WOULD_BLOCK` or a failure,
/// and is not ordered with any other. `UNREACHABLE`, and any other failure that breaks the
/// connection, is followed by `lost`.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct OneSidedTable {
    /// Gives a device's limits and costs.
    pub describe: unsafe extern "C" fn(transport: *mut TransportState, device: u32) -> OneSidedInfo,
    /// Writes. Complete means that the bytes are in the peer's memory.
    pub put: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        connection: ConnectionId,
        transfer: *const Transfer,
        error: *mut ErrorText,
    ) -> Status,
    /// Reads.
    pub get: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        connection: ConnectionId,
        transfer: *const Transfer,
        error: *mut ErrorText,
    ) -> Status,
}

impl Table for OneSidedTable {
    const ID: TableId = TableId::ONE_SIDED;
}

/// An atomic operation, as one bit; or a set of them.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AtomicOps(pub u32);

impl AtomicOps {
    /// Wrapping addition.
    pub const ADD: AtomicOps = AtomicOps(1);
    /// Bitwise and.
    pub const AND: AtomicOps = AtomicOps(2);
    /// Bitwise or.
    pub const OR: AtomicOps = AtomicOps(4);
    /// Bitwise exclusive or.
    pub const XOR: AtomicOps = AtomicOps(8);
    /// Store the operand.
    pub const SWAP: AtomicOps = AtomicOps(16);
    /// Store the operand if the word equals `compare`.
    pub const COMPARE_SWAP: AtomicOps = AtomicOps(32);
}

/// The atomics that a device has.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AtomicInfo {
    /// Those on 32-bit words.
    pub ops32: AtomicOps,
    /// Those on 64-bit words.
    pub ops64: AtomicOps,
    /// Not 0 if they are also atomic with the CPU and with other devices.
    pub coherent: u32,
}

/// An atomic operation on an aligned word.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct Atomic {
    /// One operation.
    pub op: AtomicOps,
    /// The word's size: 4 or 8.
    pub width: u32,
    /// The value to combine or store.
    pub operand: u64,
    /// The expected value of a compare-swap.
    pub compare: u64,
    /// The address in the peer's process.
    pub remote_address: u64,
    /// The peer's key, which is untrusted.
    pub remote_key: Bytes,
    /// To hand back with the word's earlier value.
    pub token: Token,
}

/// Atomics done by the device.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct AtomicTable {
    /// Gives a device's atomics.
    pub describe: unsafe extern "C" fn(transport: *mut TransportState, device: u32) -> AtomicInfo,
    /// Starts an atomic: `PENDING`, `WOULD_BLOCK` or a failure.
    pub atomic: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        connection: ConnectionId,
        atomic: *const Atomic,
        error: *mut ErrorText,
    ) -> Status,
}

impl Table for AtomicTable {
    const ID: TableId = TableId::ATOMIC;
}
