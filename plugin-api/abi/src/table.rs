//! How either side asks the other for a table.

use abi_stable::StableAbi;

/// The function a plugin exports as `polyrail_plugin_<name>_v1`.
///
/// `transport` indexes [`ModuleTable::transports`](crate::ModuleTable) and is 0 for tables of the
/// whole module. A table that the plugin lacks, or an id that it does not know, gives a null
/// [`TableRef::table`]. Tables live as long as the process.
pub type Entry = unsafe extern "C" fn(id: TableId, transport: u32) -> TableRef;

/// Names a table. Ids from `0x8000_0000` are free for private use.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableId(pub u32);

impl TableId {
    /// [`ModuleTable`](crate::ModuleTable); required.
    pub const MODULE: TableId = TableId(1);
    /// [`TransportTable`](crate::TransportTable); required of each transport.
    pub const TRANSPORT: TableId = TableId(2);
    /// [`WakeupTable`](crate::WakeupTable).
    pub const WAKEUP: TableId = TableId(3);
    /// [`ManagerTable`](crate::ManagerTable).
    pub const MANAGER: TableId = TableId(4);
    /// [`OneSidedTable`](crate::OneSidedTable).
    pub const ONE_SIDED: TableId = TableId(5);
    /// [`AtomicTable`](crate::AtomicTable).
    pub const ATOMIC: TableId = TableId(6);
    /// [`RegistrationTable`](crate::RegistrationTable).
    pub const REGISTRATION: TableId = TableId(7);
    /// [`SharingTable`](crate::SharingTable).
    pub const SHARING: TableId = TableId(8);
    /// [`DeviceMemoryTable`](crate::DeviceMemoryTable); of the whole module.
    pub const DEVICE_MEMORY: TableId = TableId(9);
    /// [`ShortTable`](crate::ShortTable).
    pub const SHORT: TableId = TableId(10);
    /// [`KnockTable`](crate::KnockTable).
    pub const KNOCK: TableId = TableId(11);
    /// [`DeliveryTable`](crate::DeliveryTable).
    pub const DELIVERY: TableId = TableId(20);
    /// [`RecallTable`](crate::RecallTable).
    pub const RECALL: TableId = TableId(21);
    /// [`CapabilitiesTable`](crate::CapabilitiesTable).
    pub const CAPABILITIES: TableId = TableId(22);
    /// [`DevicePoolsTable`](crate::DevicePoolsTable); of the whole module.
    pub const DEVICE_POOLS: TableId = TableId(40);
    /// [`CountersTable`](crate::CountersTable).
    pub const COUNTERS: TableId = TableId(30);
    /// [`ChecksTable`](crate::ChecksTable); of the whole module.
    pub const CHECKS: TableId = TableId(31);
    /// [`FlowsTable`](crate::FlowsTable).
    pub const FLOWS: TableId = TableId(60);
    /// [`EncryptionTable`](crate::EncryptionTable).
    pub const ENCRYPTION: TableId = TableId(61);
    /// [`BufferedTable`](crate::BufferedTable).
    pub const BUFFERED: TableId = TableId(70);
    /// [`StallsTable`](crate::StallsTable).
    pub const STALLS: TableId = TableId(71);
    /// [`ReceiptsTable`](crate::ReceiptsTable).
    pub const RECEIPTS: TableId = TableId(72);
    /// [`LogTable`](crate::LogTable); offered by the host.
    pub const LOG: TableId = TableId(0x1001);
}

/// Says what [`TableRef::layout`] points at.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayoutFormat(pub u32);

impl LayoutFormat {
    /// Nothing. This and any unknown format are checked by id and size only.
    pub const NONE: LayoutFormat = LayoutFormat(0);
    /// A `TypeLayout` of `abi_stable` 0.11.
    pub const ABI_STABLE_0_11: LayoutFormat = LayoutFormat(1);
}

/// A table, with what is needed to check it.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct TableRef {
    /// The table, or null.
    pub table: *const u8,
    /// Its size in bytes.
    pub size: usize,
    /// The format of `layout`.
    pub layout_format: LayoutFormat,
    /// A description of the table's type, or null.
    pub layout: *const u8,
}

impl TableRef {
    /// No such table.
    pub const ABSENT: TableRef = TableRef {
        table: std::ptr::null(),
        size: 0,
        layout_format: LayoutFormat::NONE,
        layout: std::ptr::null(),
    };

    /// Refers to `table` and describes its layout.
    pub fn of<T: StableAbi>(table: &'static T) -> Self {
        Self {
            table: std::ptr::from_ref(table).cast(),
            size: size_of::<T>(),
            layout_format: LayoutFormat::ABI_STABLE_0_11,
            layout: std::ptr::from_ref(T::LAYOUT).cast(),
        }
    }
}

/// Ties a table's type to its id.
pub trait Table: StableAbi + 'static {
    /// The id to ask for.
    const ID: TableId;
}
