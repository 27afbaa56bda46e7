//! One of this worker's interfaces, and where it sits in the machine.

use super::Gpu;
use crate::wire::AddressEntry;
use polyrail_loader::abi::{Capabilities, DeviceFlags, OneSidedFlags};
use polyrail_loader::driver::Device;
use polyrail_topology::{Path, PathClass};

/// A PCIe link, whose bandwidth the devices at its end share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Slot {
    /// Names it within one worker; 0 if it is not known.
    pub id: u16,
    /// The bytes of payload that it carries each second.
    pub bandwidth: u64,
}

impl Slot {
    pub fn of(entry: &AddressEntry) -> Self {
        Self {
            id: entry.slot,
            bandwidth: entry.slot_bandwidth,
        }
    }
}

/// How a device stands to one GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GpuView {
    pub path: Path,
    /// The bytes each second that the device moves to or from the GPU's memory.
    pub bandwidth: u64,
    /// Whether the path is within `gpu.direct_within`.
    pub near: bool,
    /// If the device is in the GPU's share of its nearest ones, its place in that share.
    pub turn: Option<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct Local {
    /// The index of the device in the context.
    pub resource: u16,
    pub transport: String,
    /// Once it is placed, its costs include the path from the worker's CPUs.
    pub device: Device,
    pub needs_registration: bool,
    /// The class of that path; `None` for a device that is on no bus.
    pub distance: Option<PathClass>,
    pub slot: Slot,
    /// By [`Gpu`].
    pub gpus: Vec<GpuView>,
}

impl Local {
    /// A device whose place is not known.
    pub fn new(resource: u16, transport: &str, device: &Device, needs_registration: bool) -> Self {
        let on_bus = !device.capabilities.contains(Capabilities::NO_BUS);
        Self {
            resource,
            transport: transport.to_owned(),
            device: device.clone(),
            needs_registration,
            distance: on_bus.then_some(PathClass::Unknown),
            slot: Slot::default(),
            gpus: Vec::new(),
        }
    }

    pub fn has(&self, flag: DeviceFlags) -> bool {
        self.device.flags.contains(flag)
    }

    pub fn can(&self, capability: Capabilities) -> bool {
        self.device.capabilities.contains(capability)
    }

    pub fn name(&self) -> String {
        format!("{}/{}", self.transport, self.device.name)
    }

    /// Whether it is near enough to a GPU to move that GPU's memory with no copy through the host's.
    pub fn is_near(&self, gpu: Gpu) -> bool {
        self.gpus.get(gpu.0).is_some_and(|view| view.near)
    }

    pub fn takes_gpu_memory(&self) -> bool {
        let flags = self.device.one_sided.flags;
        flags.contains(OneSidedFlags::DEVICE_MEMORY) || flags.contains(OneSidedFlags::DMABUF)
    }

    /// How it stands to a GPU whose memory it can move, or why it cannot.
    pub fn check_gpu(&self, gpu: Gpu) -> Result<GpuView, String> {
        match self.gpus.get(gpu.0).filter(|_| self.takes_gpu_memory()) {
            None => Err("it cannot reach a GPU's memory".to_owned()),
            Some(view) if self.is_near(gpu) => Ok(*view),
            Some(view) => Err(format!(
                "its path to the GPU is {}, beyond `gpu.direct_within`",
                view.path.class
            )),
        }
    }

    /// How a worker's address shows it, given what its plugin needs to connect.
    pub fn entry(&self, address: Vec<u8>) -> AddressEntry {
        AddressEntry {
            resource: self.resource,
            transport: self.transport.clone(),
            device: self.device.name.clone(),
            flags: self.device.flags.0,
            latency_ns: self.device.costs.latency_ns,
            bandwidth: self.device.costs.bandwidth,
            slot: self.slot.id,
            slot_bandwidth: self.slot.bandwidth,
            address,
        }
    }
}
