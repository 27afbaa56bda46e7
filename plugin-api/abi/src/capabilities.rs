//! How a device works, where that decides how the host uses it.

use crate::{Table, TableId, TransportState};
use abi_stable::StableAbi;

/// How a device works, as bits. A network adapter has none of them. Unknown bits are ignored.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities(pub u64);

impl Capabilities {
    /// Registering pins nothing and is cheap, and deregistering stops a peer's access at once. The
    /// host registers for each transfer, and caches nothing.
    pub const FREE_REGISTRATION: Capabilities = Capabilities(1);
    /// The path cannot fail while the peer lives. The host adds no rails to it, and keeps no copies
    /// for failover.
    pub const NEVER_CUT: Capabilities = Capabilities(2);
    /// A message is not copied to a registered buffer first, although the transport registers
    /// memory. The host adds no such copy to its costs.
    pub const NO_BOUNCE: Capabilities = Capabilities(4);
    /// The caller's CPU does a get, at a fixed cost above a message's. Short gets go by message.
    pub const CPU_GET: Capabilities = Capabilities(8);
    /// The sender's CPU copies a payload in and the receiver's copies it out. The host cuts a long
    /// one up, so that both copy at once.
    pub const CPU_COPY: Capabilities = Capabilities(16);
    /// It cannot register an accelerator's memory, so the host does not try.
    pub const HOST_MEMORY_ONLY: Capabilities = Capabilities(32);
    /// It is on no bus, so its costs do not depend on its distance from CPUs or accelerators.
    pub const NO_BUS: Capabilities = Capabilities(64);
    /// The same as `CPU_GET` for a put, and neither needs a local key. The host uses them where a
    /// peer is slow to answer messages, and a message again if one fails.
    pub const CPU_PUT: Capabilities = Capabilities(128);
    /// Its keys also serve the devices of the same name and capability in the module's other
    /// transports. The host registers lasting memory once for them all.
    pub const COMMON_KEYS: Capabilities = Capabilities(0x1_0000);
}

/// States each device's capabilities. Without it, an `INTRA_NODE` device has all but `CPU_GET`,
/// `CPU_PUT` and `COMMON_KEYS`, and any other has none.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct CapabilitiesTable {
    /// The capabilities of a usable device, which never change.
    pub describe: unsafe extern "C" fn(transport: *mut TransportState, device: u32) -> Capabilities,
}

impl Table for CapabilitiesTable {
    const ID: TableId = TableId::CAPABILITIES;
}
