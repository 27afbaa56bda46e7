//! The table that every transport has: devices, connections and messages.

use crate::{
    Bytes, ConnectionId, ErrorText, Events, InterfaceState, Startup, Status, Table, TableId, Token,
    TransportState,
};
use abi_stable::StableAbi;

/// The longest header of a message.
pub const MAX_HEADER: usize = 64;
/// The most parts in a message's gather list.
pub const MAX_PARTS: usize = 4;
/// The longest address of an interface.
pub const MAX_ADDRESS: usize = 255;
/// The least that [`DeviceInfo::max_payload`] may be.
pub const MIN_PAYLOAD: usize = 512;

/// Facts about a device, as bits. Unknown bits are ignored.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DeviceFlags(pub u32);

impl DeviceFlags {
    /// It reaches only processes on this machine.
    pub const INTRA_NODE: DeviceFlags = DeviceFlags(1);
    /// A successful `connect` proves that the address's owner is at the other end, so the host
    /// sends at once instead of waiting for a reply.
    pub const CONNECT_PROVES: DeviceFlags = DeviceFlags(2);
    /// It serves only the connection manager, and is never part of a worker's address.
    pub const MANAGER_ONLY: DeviceFlags = DeviceFlags(4);
    /// It seldom leads to other machines, as with a container bridge, so it ranks last.
    pub const LAST_RESORT: DeviceFlags = DeviceFlags(8);
    /// It has a route to a network that other devices may not reach, and costs little to keep open.
    /// Unless the user limits the interfaces, the host opens it beyond the usual number.
    pub const OWN_NETWORK: DeviceFlags = DeviceFlags(0x1_0000);
    /// With `OWN_NETWORK`: a router lies behind it. The host keeps a place for one such device, and
    /// tries those first for a peer that is on none of the machine's own networks.
    pub const GATEWAY: DeviceFlags = DeviceFlags(0x2_0000);
}

/// What messages cost on a device. Estimates serve: they rank lanes and place thresholds.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Costs {
    /// The one-way time of a small message, in nanoseconds.
    pub latency_ns: u64,
    /// The sender's CPU time for each message, in nanoseconds.
    pub overhead_ns: u64,
    /// Bytes each second, for large messages.
    pub bandwidth: u64,
    /// The time of a `progress` call that finds nothing, in nanoseconds.
    pub poll_ns: u64,
    /// The latency added by each connected peer, in picoseconds.
    pub peer_latency_ps: u64,
}

/// Describes a device. Its text lives until the transport stops.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct DeviceInfo {
    /// The name that users know, such as `eth0` or `mlx5_0:1`.
    pub name: Bytes,
    /// The PCI bus id, such as `0000:3b:00.0`, or empty.
    pub pci_bus_id: Bytes,
    /// Facts about it.
    pub flags: DeviceFlags,
    /// The longest payload of a message, besides its header.
    pub max_payload: usize,
    /// What messages cost.
    pub costs: Costs,
}

/// How likely an address is to be reachable.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach(pub u32);

impl Reach {
    /// Perhaps, through a router.
    pub const ROUTED: Reach = Reach(1);
    /// It looks to be on the same link or fabric.
    pub const DIRECT: Reach = Reach(2);
}

/// Options of a send, as bits. Unknown bits are ignored.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendFlags(pub u32);

impl SendFlags {
    /// More may follow, so the message may wait, as `PENDING`, until the next `progress` or the
    /// next send on this connection without this flag.
    pub const MAY_BATCH: SendFlags = SendFlags(1);
}

/// A message to send.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct Message {
    /// From 1 to [`MAX_HEADER`] bytes, which arrive apart from the payload.
    pub header: Bytes,
    /// The payload's parts. After `PENDING` the bytes they point at, but not this array, stay valid
    /// until the token is handed back.
    pub parts: *const Bytes,
    /// At most [`MAX_PARTS`].
    pub part_count: usize,
    /// The sum of the parts' lengths.
    pub payload_length: usize,
    /// To hand back, only if the send returns `PENDING`.
    pub token: Token,
    /// Options.
    pub flags: SendFlags,
}

/// Options of a progress call, as bits. Unknown bits are ignored.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProgressFlags(pub u32);

impl ProgressFlags {
    /// Also do the checks too slow for every call: new connections, dead peers, timers. Set several
    /// times a millisecond while the worker spins, and on the first call after `arm`.
    pub const HOUSEKEEPING: ProgressFlags = ProgressFlags(1);
}

/// The least a transport offers. No call may wait for a peer, except `close`.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct TransportTable {
    /// Starts the transport and finds its devices. Each context starts its own.
    pub start: unsafe extern "C" fn(
        startup: *const Startup,
        transport: *mut *mut TransportState,
        error: *mut ErrorText,
    ) -> Status,
    /// Frees the transport, after everything made from it is gone.
    pub stop: unsafe extern "C" fn(transport: *mut TransportState),
    /// The number of devices, which never changes.
    pub device_count: unsafe extern "C" fn(transport: *mut TransportState) -> u32,
    /// Describes a device. An unusable one fills in its name and fails with the reason.
    pub describe: unsafe extern "C" fn(
        transport: *mut TransportState,
        device: u32,
        info: *mut DeviceInfo,
        error: *mut ErrorText,
    ) -> Status,
    /// Opens an interface, which from now on can be connected to. Each worker opens its own.
    pub open: unsafe extern "C" fn(
        transport: *mut TransportState,
        device: u32,
        interface: *mut *mut InterfaceState,
        error: *mut ErrorText,
    ) -> Status,
    /// Disconnects everything, hands back every token and frees the interface. It waits until the
    /// sends reported complete can arrive without this process, or their peer's machine is silent.
    pub close: unsafe extern "C" fn(interface: *mut InterfaceState, events: *const Events),
    /// What a peer needs to connect: at most [`MAX_ADDRESS`] bytes, valid until `close`.
    pub address: unsafe extern "C" fn(interface: *mut InterfaceState) -> Bytes,
    /// Judges a peer's address without any traffic; fails with the reason if it is out of reach.
    pub reach: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        address: Bytes,
        reach: *mut Reach,
        error: *mut ErrorText,
    ) -> Status,
    /// Starts a two-way connection. Sends may block until it is up; a later failure is a `lost`
    /// event. After a failure here the id is free again.
    pub connect: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        connection: ConnectionId,
        address: Bytes,
        error: *mut ErrorText,
    ) -> Status,
    /// Ends a connection, lost or not, handing back its tokens before it returns. Sends reported
    /// complete still arrive, and then the peer sees the connection lost.
    pub disconnect: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        connection: ConnectionId,
        events: *const Events,
    ),
    /// Sends reliably and in order. Complete, by `OK` or by its token, means that the message will
    /// reach a live peer with no further call. `WOULD_BLOCK` takes nothing. A failure means that
    /// the connection is broken, and a `lost` event follows.
    pub send: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        connection: ConnectionId,
        message: *const Message,
        error: *mut ErrorText,
    ) -> Status,
    /// Does a bounded amount of work: `OK` if anything moved, else `WOULD_BLOCK`. A failure ends
    /// the whole interface.
    pub progress: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        events: *const Events,
        flags: ProgressFlags,
        error: *mut ErrorText,
    ) -> Status,
}

impl Table for TransportTable {
    const ID: TableId = TableId::TRANSPORT;
}
