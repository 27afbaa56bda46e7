//! A worker's address.

use super::PROTOCOL_VERSION;
use super::codec::{Field, Sink, record};
use super::sealed::Seal;
use crate::Result;
use polyrail_loader::abi::DeviceFlags;
use std::{fmt, sync::Arc};

const SEAL: Seal = Seal {
    magic: *b"PRa",
    noun: "worker address",
};

/// Who a worker is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Identity {
    pub worker: u64,
    /// What a connection must present.
    pub secret: u128,
    /// The same for all workers under one running kernel.
    pub host: u64,
}

record!(Identity {
    worker,
    secret,
    host
});

/// One interface of a worker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct AddressEntry {
    /// The index of the device in its context, by which keys name it.
    pub resource: u16,
    pub transport: String,
    pub device: String,
    pub flags: u32,
    pub latency_ns: u64,
    pub bandwidth: u64,
    /// Equal for devices that share a PCIe link, or 0; and what that link carries.
    pub slot: u16,
    pub slot_bandwidth: u64,
    pub address: Vec<u8>,
}

record!(AddressEntry {
    resource,
    transport,
    device,
    flags,
    latency_ns,
    bandwidth,
    slot,
    slot_bandwidth,
    address
});

impl AddressEntry {
    pub fn has(&self, flag: DeviceFlags) -> bool {
        DeviceFlags(self.flags).contains(flag)
    }
}

#[derive(PartialEq, Eq)]
struct Contents {
    identity: Identity,
    entries: Vec<AddressEntry>,
    version: Version,
}

record!(Contents {
    identity,
    entries,
    version
});

/// The protocol that a worker speaks. An address that ends before this field is of version 1.
#[derive(PartialEq, Eq)]
struct Version(u16);

impl Field for Version {
    fn write(&self, output: &mut impl Sink) {
        self.0.write(output);
    }

    fn read(input: &mut &[u8]) -> Option<Self> {
        Some(Self(if input.is_empty() {
            1
        } else {
            u16::read(input)?
        }))
    }
}

/// What a peer needs to reach a worker. It holds a secret, so give it only to trusted peers.
///
/// ```
/// # let worker = polyrail::Worker::new(&polyrail::Context::new()?)?;
/// let text = worker.address().to_string();
/// let endpoint = worker.connect(&text.parse()?)?;
/// # Ok::<(), polyrail::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Address(Arc<(Contents, Vec<u8>)>);

impl Address {
    pub(crate) fn new(identity: Identity, entries: Vec<AddressEntry>) -> Self {
        Self::of(Contents {
            identity,
            entries,
            version: Version(PROTOCOL_VERSION),
        })
    }

    fn of(contents: Contents) -> Self {
        let bytes = SEAL.wrap(&contents);
        Self(Arc::new((contents, bytes)))
    }

    /// Reads an address from the start of `bytes`.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (contents, whole) = SEAL.unwrap(bytes)?;
        Ok(Self(Arc::new((contents, whole.to_vec()))))
    }

    /// The length of the address that starts with these bytes.
    pub fn length_from_prefix(prefix: &[u8; super::SEAL_LENGTH]) -> Result<usize> {
        SEAL.length(prefix)
    }

    /// The bytes to give to a peer.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0.1
    }

    /// The worker's random, public id.
    pub fn worker_id(&self) -> u64 {
        self.identity().worker
    }

    /// A shorter form for other machines, without the parts that only work on this one.
    pub fn network_only(&self) -> Self {
        let entries = self
            .entries()
            .iter()
            .filter(|entry| !entry.has(DeviceFlags::INTRA_NODE));
        Self::of(Contents {
            identity: *self.identity(),
            entries: entries.cloned().collect(),
            version: Version(self.protocol_version()),
        })
    }

    pub(crate) fn protocol_version(&self) -> u16 {
        self.0.0.version.0
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.0.0.identity
    }

    pub(crate) fn entries(&self) -> &[AddressEntry] {
        &self.0.0.entries
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Address({:016x}", self.worker_id())?;
        for entry in self.entries() {
            write!(formatter, " {}/{}", entry.transport, entry.device)?;
        }
        formatter.write_str(")")
    }
}
