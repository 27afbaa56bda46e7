//! A started transport and its devices.

use super::{Error, Plugin, Result, checked};
use crate::abi::{
    AtomicInfo, AtomicTable, Bytes, Capabilities, CapabilitiesTable, Costs, DeliveryTable,
    DeviceFlags, DeviceInfo, MIN_PAYLOAD, ManagerTable, OneSidedInfo, OneSidedTable, RecallTable,
    RegistrationTable, SharingTable, ShortTable, Startup, TransportState, TransportTable,
    WakeupTable,
};

/// A usable device.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    /// Its index within the transport.
    pub index: u32,
    /// The name that users know.
    pub name: String,
    /// Its PCI bus id, if it has one.
    pub pci_bus_id: Option<String>,
    /// Facts about it.
    pub flags: DeviceFlags,
    /// How it works.
    pub capabilities: Capabilities,
    /// Whether all that it carries is encrypted.
    pub is_encrypted: bool,
    /// The longest payload of a message.
    pub max_payload: usize,
    /// What messages cost.
    pub costs: Costs,
    /// Its put and get; all zero if it has none.
    pub one_sided: OneSidedInfo,
    /// Its put and get on memory that is not registered; all zero if it has none.
    pub buffered: crate::abi::BufferedInfo,
    /// Its atomics; all zero if it has none.
    pub atomics: AtomicInfo,
}

/// A device that the plugin lists but cannot use.
#[derive(Clone, Debug)]
pub struct UnusableDevice {
    /// The name that users know.
    pub name: String,
    /// The plugin's reason.
    pub reason: String,
}

/// A started transport. It stops when the last thing made from it is dropped.
#[derive(Debug)]
pub struct Transport {
    name: String,
    pub(super) state: *mut TransportState,
    pub(super) base: &'static TransportTable,
    capabilities: Option<&'static CapabilitiesTable>,
    pub(super) delivery: Option<&'static DeliveryTable>,
    pub(super) counters: Option<&'static crate::abi::CountersTable>,
    pub(super) flows: Option<&'static crate::abi::FlowsTable>,
    pub(super) encryption: Option<&'static crate::abi::EncryptionTable>,
    pub(super) recall: Option<&'static RecallTable>,
    pub(super) short: Option<&'static ShortTable>,
    pub(super) wakeup: Option<&'static WakeupTable>,
    pub(super) knock: Option<&'static crate::abi::KnockTable>,
    pub(super) manager: Option<&'static ManagerTable>,
    pub(super) one_sided: Option<&'static OneSidedTable>,
    pub(super) buffered: Option<&'static crate::abi::BufferedTable>,
    pub(super) stalls: Option<&'static crate::abi::StallsTable>,
    pub(super) receipts: Option<&'static crate::abi::ReceiptsTable>,
    pub(super) atomic: Option<&'static AtomicTable>,
    pub(super) registration: Option<&'static RegistrationTable>,
    pub(super) sharing: Option<&'static SharingTable>,
}

// SAFETY: the ABI allows calls on a transport from any threads at once.
unsafe impl Send for Transport {}
// SAFETY: as for `Send`.
unsafe impl Sync for Transport {}

impl Transport {
    pub(super) fn start(plugin: &Plugin, index: usize, startup: &Startup) -> Result<Self> {
        let name = plugin.transports[index].clone();
        let base: &TransportTable = plugin
            .table(index)?
            .ok_or_else(|| Error::invalid(format!("it gave no table for the transport {name}")))?;
        let knock = plugin.table(index)?;
        let (wakeup, manager) = (plugin.table(index)?, plugin.table(index)?);
        let (one_sided, atomic) = (plugin.table(index)?, plugin.table(index)?);
        let (registration, sharing) = (plugin.table(index)?, plugin.table(index)?);
        let short = plugin.table(index)?;
        let capabilities = plugin.table(index)?;
        let counters = plugin.table(index)?;
        let (delivery, recall) = (plugin.table(index)?, plugin.table(index)?);
        let (flows, encryption) = (plugin.table(index)?, plugin.table(index)?);
        let (buffered, stalls) = (plugin.table(index)?, plugin.table(index)?);
        let receipts = plugin.table(index)?;
        let mut state = std::ptr::null_mut();
        // SAFETY: the table was checked, and the pointers outlive the call.
        checked(|error| unsafe { (base.start)(startup, &raw mut state, error) })?;
        Ok(Self {
            name,
            state,
            base,
            capabilities,
            delivery,
            counters,
            flows,
            encryption,
            recall,
            short,
            wakeup,
            knock,
            manager,
            one_sided,
            buffered,
            stalls,
            receipts,
            atomic,
            registration,
            sharing,
        })
    }

    /// The name that users and peers know it by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it has a cheaper way for short messages.
    pub fn has_short(&self) -> bool {
        self.short.is_some()
    }

    /// Whether it tells how far its sends have come. If not, a complete send counts as delivered.
    pub fn has_delivery(&self) -> bool {
        self.delivery.is_some()
    }

    /// Whether it says which connections are stalled.
    pub fn has_stalls(&self) -> bool {
        self.stalls.is_some()
    }

    /// Whether it can call a peer's background thread.
    pub fn has_knock(&self) -> bool {
        self.knock.is_some()
    }

    /// Whether it gives lent memory back on request.
    pub fn has_recall(&self) -> bool {
        self.recall.is_some()
    }

    /// Whether it states its devices' capabilities. If not, they follow from the devices' flags.
    pub fn has_capabilities(&self) -> bool {
        self.capabilities.is_some()
    }

    /// Whether its interfaces can wake a sleeping worker.
    pub fn has_wakeup(&self) -> bool {
        self.wakeup.is_some()
    }

    /// Whether it listens and connects by socket address.
    pub fn has_manager(&self) -> bool {
        self.manager.is_some()
    }

    /// Whether its one-sided operations need registered memory.
    pub fn has_registration(&self) -> bool {
        self.registration.is_some()
    }

    /// Whether it allocates memory that local peers can map.
    pub fn has_sharing(&self) -> bool {
        self.sharing.is_some()
    }

    /// Every device that the plugin lists.
    pub fn devices(&self) -> Vec<Result<Device, UnusableDevice>> {
        // SAFETY: the state is live.
        let count = unsafe { (self.base.device_count)(self.state) };
        (0..count).map(|index| self.describe(index)).collect()
    }

    fn describe(&self, index: u32) -> Result<Device, UnusableDevice> {
        let mut info = DeviceInfo {
            name: Bytes::of(&[]),
            pci_bus_id: Bytes::of(&[]),
            flags: DeviceFlags::default(),
            max_payload: 0,
            costs: Costs::default(),
        };
        // SAFETY: the state is live, the index is in range, and the text lives until `stop`.
        unsafe {
            let described =
                checked(|error| (self.base.describe)(self.state, index, &raw mut info, error));
            let name = info.name.to_text();
            if let Err(error) = described {
                return Err(UnusableDevice {
                    name,
                    reason: error.to_string(),
                });
            }
            if info.max_payload < MIN_PAYLOAD {
                let reason = format!(
                    "its longest payload is {} bytes; the least is {MIN_PAYLOAD}",
                    info.max_payload
                );
                return Err(UnusableDevice { name, reason });
            }
            Ok(Device {
                index,
                name,
                pci_bus_id: Some(info.pci_bus_id.to_text()).filter(|id| !id.is_empty()),
                flags: info.flags,
                capabilities: match self.capabilities {
                    Some(table) => (table.describe)(self.state, index),
                    None => implied_capabilities(info.flags),
                },
                is_encrypted: self.is_encrypted(),
                max_payload: info.max_payload,
                costs: info.costs,
                one_sided: self
                    .one_sided
                    .map(|table| (table.describe)(self.state, index))
                    .unwrap_or_default(),
                buffered: self
                    .buffered
                    .map(|table| (table.describe)(self.state, index))
                    .unwrap_or_default(),
                atomics: self
                    .atomic
                    .map(|table| (table.describe)(self.state, index))
                    .unwrap_or_default(),
            })
        }
    }
}

/// A plugin that states no capabilities is taken for shared memory or else for a network adapter.
/// `CPU_GET` is never implied, since it promises that a get ends within its call.
fn implied_capabilities(flags: DeviceFlags) -> Capabilities {
    if !flags.contains(DeviceFlags::INTRA_NODE) {
        return Capabilities::default();
    }
    Capabilities::FREE_REGISTRATION
        | Capabilities::NEVER_CUT
        | Capabilities::NO_BOUNCE
        | Capabilities::CPU_COPY
        | Capabilities::HOST_MEMORY_ONLY
        | Capabilities::NO_BUS
}

impl Drop for Transport {
    fn drop(&mut self) {
        // SAFETY: everything made from the transport holds it, so all of that is gone.
        unsafe { (self.base.stop)(self.state) }
    }
}
