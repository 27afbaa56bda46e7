//! Describing a module, and handing out its tables.

use crate::abi::{Bytes, ModuleTable, Table, TableId, TableRef};
use crate::device_memory::{DeviceMemory, DevicePools};
use crate::optional::{
    Atomics, Buffered, Delivery, Encryption, Flows, Manager, OneSided, Recall, Receipts, Registrar,
    Sharing, Short, Stalls, Wakeup,
};
use crate::report::{Checks, Counters};
use crate::{Setting, Transport, shim};
use std::{marker::PhantomData, sync::OnceLock};

/// A transport and the optional traits that it implements.
pub struct Offer<T> {
    name: &'static str,
    tables: Vec<(TableId, TableRef)>,
    transport: PhantomData<T>,
}

impl<T: Transport> Offer<T> {
    /// Offers `T` under the name that users and peers know it by.
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            tables: Vec::new(),
            transport: PhantomData,
        }
        .with(shim::transport::table::<T>())
    }

    /// Adds [`Wakeup`].
    pub fn wakeup(self) -> Self
    where
        T::Interface: Wakeup,
    {
        self.with(shim::interface::wakeup_table::<T::Interface>())
    }

    /// Adds [`Delivery`].
    pub fn delivery(self) -> Self
    where
        T::Interface: Delivery,
    {
        self.with(shim::interface::delivery_table::<T::Interface>())
    }

    /// Adds [`Flows`].
    pub fn flows(self) -> Self
    where
        T::Interface: Flows,
    {
        self.with(shim::network::flows_table::<T::Interface>())
    }

    /// Adds [`Encryption`].
    pub fn encryption(self) -> Self
    where
        T::Interface: Encryption,
    {
        self.with(shim::network::encryption_table::<T::Interface>())
    }

    /// Adds [`Knock`](crate::optional::Knock).
    pub fn knock(self) -> Self
    where
        T::Interface: crate::optional::Knock,
    {
        self.with(shim::interface::knock_table::<T::Interface>())
    }

    /// Adds [`Recall`].
    pub fn recall(self) -> Self
    where
        T::Interface: Recall,
    {
        self.with(shim::interface::recall_table::<T::Interface>())
    }

    /// States each device's [`capabilities`](crate::Device::capabilities). Otherwise the host takes
    /// a device that is `INTRA_NODE` for shared memory, and any other for a network adapter.
    pub fn capabilities(self) -> Self {
        self.with(shim::transport::capabilities_table::<T>())
    }

    /// Adds [`Counters`].
    pub fn counters(self) -> Self
    where
        T::Interface: Counters,
    {
        self.with(shim::report::counters_table::<T::Interface>())
    }

    /// Adds [`Short`].
    pub fn short(self) -> Self
    where
        T::Interface: Short,
    {
        self.with(shim::short::table::<T::Interface>())
    }

    /// Adds [`Manager`].
    pub fn manager(self) -> Self
    where
        T::Interface: Manager,
    {
        self.with(shim::interface::manager_table::<T::Interface>())
    }

    /// Adds [`OneSided`].
    pub fn one_sided(self) -> Self
    where
        T: OneSided,
    {
        self.with(shim::one_sided::table::<T>())
    }

    /// Adds [`Buffered`].
    pub fn buffered(self) -> Self
    where
        T: Buffered,
    {
        self.with(shim::buffered::table::<T>())
    }

    /// Adds [`Receipts`].
    pub fn receipts(self) -> Self
    where
        T: Receipts,
    {
        self.with(shim::receipts::table::<T>())
    }

    /// Adds [`Stalls`].
    pub fn stalls(self) -> Self
    where
        T::Interface: Stalls,
    {
        self.with(shim::buffered::stalls_table::<T::Interface>())
    }

    /// Adds [`Atomics`].
    pub fn atomics(self) -> Self
    where
        T: Atomics,
    {
        self.with(shim::one_sided::atomic_table::<T>())
    }

    /// Adds [`Registrar`].
    pub fn registration(self) -> Self
    where
        T: Registrar,
    {
        self.with(shim::memory::registration_table::<T>())
    }

    /// Adds [`Sharing`].
    pub fn sharing(self) -> Self
    where
        T: Sharing,
    {
        self.with(shim::memory::sharing_table::<T>())
    }

    fn with<U: Table>(mut self, table: U) -> Self {
        self.tables.push((U::ID, publish(table)));
        self
    }
}

/// Tables live as long as the process, and each is built once.
fn publish<U: Table>(table: U) -> TableRef {
    TableRef::of(Box::leak(Box::new(table)))
}

/// What one plugin file holds: settings and transports.
pub struct Module {
    name: &'static str,
    version: &'static str,
    settings: Vec<Setting>,
    transports: Vec<&'static str>,
    tables: Vec<(TableId, u32, TableRef)>,
}

impl Module {
    /// An empty module. `name` is the one in its file name and in [`export_plugin!`](crate::export_plugin).
    pub fn new(name: &'static str, version: &'static str) -> Self {
        Self {
            name,
            version,
            settings: Vec::new(),
            transports: Vec::new(),
            tables: Vec::new(),
        }
    }

    /// Declares settings, which all its transports receive.
    pub fn settings(mut self, settings: &[Setting]) -> Self {
        self.settings.extend(settings);
        self
    }

    /// Adds a transport.
    pub fn transport<T>(mut self, offer: Offer<T>) -> Self {
        let index = self.transports.len() as u32;
        self.transports.push(offer.name);
        self.tables.extend(
            offer
                .tables
                .into_iter()
                .map(|(id, table)| (id, index, table)),
        );
        self
    }

    /// Adds the memory of accelerators. Such a module needs no transport.
    pub fn device_memory<D: DeviceMemory>(mut self) -> Self {
        let table = publish(shim::device_memory::table::<D>());
        self.tables.push((TableId::DEVICE_MEMORY, 0, table));
        self
    }

    /// In place of [`device_memory`](Self::device_memory), for memory that has [`DevicePools`] too.
    pub fn device_pools<D: DevicePools>(mut self) -> Self {
        let table = publish(shim::device_pools::table::<D>());
        self.tables.push((TableId::DEVICE_POOLS, 0, table));
        self.device_memory::<D>()
    }

    /// Adds checks that `polyrail doctor` runs.
    pub fn checks<C: Checks>(mut self) -> Self {
        let table = publish(shim::report::checks_table::<C>());
        self.tables.push((TableId::CHECKS, 0, table));
        self
    }

    fn into_tables(mut self) -> Tables {
        let settings = Vec::from_iter(self.settings.iter().map(|setting| setting.to_abi())).leak();
        let names = Vec::from_iter(
            self.transports
                .iter()
                .map(|name| Bytes::of(name.as_bytes())),
        )
        .leak();
        let table = ModuleTable {
            name: Bytes::of(self.name.as_bytes()),
            version: Bytes::of(self.version.as_bytes()),
            settings: settings.as_ptr(),
            setting_count: settings.len(),
            transports: names.as_ptr(),
            transport_count: names.len(),
        };
        self.tables.push((TableId::MODULE, 0, publish(table)));
        Tables(self.tables)
    }
}

struct Tables(Vec<(TableId, u32, TableRef)>);

// SAFETY: the pointers lead only to leaked data that never changes.
unsafe impl Send for Tables {}
// SAFETY: as for `Send`.
unsafe impl Sync for Tables {}

/// The state behind an entry function.
#[doc(hidden)]
pub struct Exported {
    build: fn() -> Module,
    tables: OnceLock<Tables>,
}

impl Exported {
    pub const fn new(build: fn() -> Module) -> Self {
        Self {
            build,
            tables: OnceLock::new(),
        }
    }

    pub fn table(&self, id: TableId, transport: u32) -> TableRef {
        let Tables(tables) = self.tables.get_or_init(|| {
            shim::catch(|| Ok((self.build)().into_tables())).unwrap_or(Tables(Vec::new()))
        });
        let found = tables
            .iter()
            .find(|entry| (entry.0, entry.1) == (id, transport));
        found.map_or(TableRef::ABSENT, |entry| entry.2)
    }
}
