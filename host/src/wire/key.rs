//! The packed form of a remote key.

use super::Share;
use super::codec::{Field, Sink, record};
use super::sealed::Seal;
use crate::Result;

const SEAL: Seal = Seal {
    magic: *b"PRk",
    noun: "remote key",
};

/// A plugin's key for one of the owner's devices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DeviceKey {
    pub resource: u16,
    pub key: Vec<u8>,
}

record!(DeviceKey { resource, key });

impl DeviceKey {
    pub fn find(keys: &[DeviceKey], resource: u16) -> Option<&[u8]> {
        keys.iter()
            .find(|entry| entry.resource == resource)
            .map(|entry| &entry.key[..])
    }
}

/// What performs a region's atomics. The owner fixes it, so that all peers agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AtomicDomain {
    Cpu,
    /// The CPU, or this device, which is atomic with it.
    Coherent(u16),
    /// Only this device.
    Device(u16),
}

impl Field for AtomicDomain {
    fn write(&self, output: &mut impl Sink) {
        let (kind, resource): (u8, u16) = match *self {
            Self::Cpu => (0, 0),
            Self::Coherent(resource) => (1, resource),
            Self::Device(resource) => (2, resource),
        };
        kind.write(output);
        resource.write(output);
    }

    fn read(input: &mut &[u8]) -> Option<Self> {
        match (u8::read(input)?, u16::read(input)?) {
            (0, _) => Some(Self::Cpu),
            (1, resource) => Some(Self::Coherent(resource)),
            (2, resource) => Some(Self::Device(resource)),
            _ => None,
        }
    }
}

/// What a remote key says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct KeyContents {
    /// Random, so it cannot be guessed, and never used again.
    pub region: u64,
    pub host: u64,
    pub address: u64,
    pub length: u64,
    pub readable: bool,
    pub writable: bool,
    pub atomics: AtomicDomain,
    /// The transport that can map the memory, or empty.
    pub sharing_transport: String,
    pub sharing_key: Vec<u8>,
    pub devices: Vec<DeviceKey>,
    /// Set if the memory is a GPU's.
    pub gpu: Option<Share>,
}

record!(KeyContents {
    region,
    host,
    address,
    length,
    readable,
    writable,
    atomics,
    sharing_transport,
    sharing_key,
    devices,
    gpu
});

impl KeyContents {
    pub fn pack(&self) -> Vec<u8> {
        SEAL.wrap(self)
    }

    pub fn unpack(bytes: &[u8]) -> Result<Self> {
        Ok(SEAL.unwrap(bytes)?.0)
    }

    pub fn length_from_prefix(prefix: &[u8]) -> Result<usize> {
        SEAL.length(prefix)
    }
}
