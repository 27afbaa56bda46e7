//! The devices, what they can do, and the registration of memory with them.

use crate::credentials::{self, Credential};
use crate::interface::GniInterface;
use crate::options::Options;
use crate::ugni::{self, Domain, Nic, Pinned, sys::Library};
use crate::wire::Key;
use polyrail_plugin_api::optional::*;
use polyrail_plugin_api::{ConnectionId, Costs, Device, Error, Result, Sent, Settings, Transport};
use std::sync::Arc;

/// The block transfer engine counts bytes in 32 bits.
const LONGEST_TRANSFER: usize = 1 << 30;

/// What sets Gemini and Aries apart. The figures are estimates.
struct Generation {
    name: &'static str,
    latency_ns: u64,
    message_bandwidth: u64,
    bte_bandwidth: u64,
    has_short_atomics: bool,
}

const GEMINI: Generation = Generation {
    name: "gemini",
    latency_ns: 1500,
    message_bandwidth: 2_000_000_000,
    bte_bandwidth: 5_000_000_000,
    has_short_atomics: false,
};

const ARIES: Generation = Generation {
    name: "aries",
    latency_ns: 1200,
    message_bandwidth: 4_000_000_000,
    bte_bandwidth: 9_000_000_000,
    has_short_atomics: true,
};

/// A device that the job may use. Memory registered in this domain serves all its interfaces,
/// since a handle is good wherever the protection tag is the same.
struct Attached {
    nic: Nic,
    memory: Arc<Domain>,
}

pub struct Gni {
    options: Options,
    generation: &'static Generation,
    devices: Vec<(u32, Result<Attached>)>,
}

fn attach(library: &'static Library, device: u32, credentials: &[Credential]) -> Result<Attached> {
    let fits = |it: &&Credential| it.device.is_none_or(|only| only == device);
    let &Credential { cookie, tag, .. } = credentials
        .iter()
        .find(fits)
        .ok_or_else(|| Error::unavailable("PMI_GNI_DEV_ID does not list it"))?;
    let attach = || {
        let tag = tag.map_or_else(|| library.tag(device, cookie), Ok)?;
        let nic = Nic {
            library,
            device,
            cookie,
            tag,
        };
        Domain::attach(nic).map(|memory| Attached { nic, memory })
    };
    attach().map_err(|error| {
        Error::unavailable(format!("cannot attach with the job's credentials: {error}"))
    })
}

impl Gni {
    fn attached(&self, device: usize) -> Result<&Attached> {
        self.devices[device].1.as_ref().map_err(Error::clone)
    }
}

impl Transport for Gni {
    type Interface = GniInterface;

    fn start(settings: &Settings) -> Result<Self> {
        let (options, library) = (Options::read(settings)?, ugni::library()?);
        let (is_aries, ids) = library.devices().map_err(|error| {
            Error::unavailable(format!(
                "this machine has no Gemini or Aries device ({error})"
            ))
        })?;
        let variable = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
        let credentials = credentials::read(variable)?;
        Ok(Self {
            options,
            generation: if is_aries { &ARIES } else { &GEMINI },
            devices: Vec::from_iter(
                ids.into_iter()
                    .map(|id| (id, attach(library, id, &credentials))),
            ),
        })
    }

    fn devices(&self) -> Vec<Device> {
        let costs = Costs {
            latency_ns: self.generation.latency_ns,
            overhead_ns: 300,
            bandwidth: self.generation.message_bandwidth,
            poll_ns: 40,
            peer_latency_ps: 0,
        };
        let describe = |(id, attached): &(u32, Result<Attached>)| {
            let name = format!("{}{id}", self.generation.name);
            match attached {
                Ok(_) => Device::new(name, self.options.max_payload.into(), costs),
                Err(error) => Device::unusable(name, error.message()),
            }
        };
        self.devices.iter().map(describe).collect()
    }

    fn open(&self, device: usize) -> Result<GniInterface> {
        GniInterface::open(self.attached(device)?.nic, self.options)
    }
}

pub struct Registered {
    key: Key,
    _pinned: Pinned,
}

impl Registration for Registered {
    fn local_key(&self) -> Vec<u8> {
        self.key.to_bytes()
    }

    fn remote_key(&self) -> Vec<u8> {
        self.key.to_bytes()
    }
}

impl Registrar for Gni {
    type Registration = Registered;

    fn register(&self, device: usize, region: &Region) -> Result<Registered> {
        if region.kind != MemoryKind::HOST {
            return Err(Error::invalid("gni registers only the host's memory"));
        }
        let (access, length) = (region.access, region.length as u64);
        let writes = [
            Access::LOCAL_WRITE,
            Access::REMOTE_WRITE,
            Access::REMOTE_ATOMIC,
        ];
        let writable = writes.into_iter().any(|write| access.contains(write));
        let domain = &self.attached(device)?.memory;
        let pinned = Pinned::new(domain, (region.address as u64, length), writable, None)?;
        Ok(Registered {
            key: Key {
                start: pinned.start,
                length,
                access,
            },
            _pinned: pinned,
        })
    }
}

impl OneSided for Gni {
    fn one_sided_info(&self, _: usize) -> OneSidedInfo {
        OneSidedInfo {
            max_put: LONGEST_TRANSFER,
            max_get: LONGEST_TRANSFER,
            latency_ns: self.generation.latency_ns + 400,
            bandwidth: self.generation.bte_bandwidth,
            flags: OneSidedFlags::default(),
        }
    }

    fn put(
        interface: &mut GniInterface,
        connection: ConnectionId,
        transfer: Transfer<'_>,
    ) -> Result<Sent> {
        interface.put(connection, transfer)
    }

    fn get(
        interface: &mut GniInterface,
        connection: ConnectionId,
        transfer: Transfer<'_>,
    ) -> Result<Sent> {
        interface.get(connection, transfer)
    }
}

impl Atomics for Gni {
    fn atomic_info(&self, _: usize) -> AtomicInfo {
        let all = AtomicOps::ADD
            | AtomicOps::AND
            | AtomicOps::OR
            | AtomicOps::XOR
            | AtomicOps::SWAP
            | AtomicOps::COMPARE_SWAP;
        AtomicInfo {
            ops32: if self.generation.has_short_atomics {
                all
            } else {
                AtomicOps::default()
            },
            ops64: all,
            coherent: 0,
        }
    }

    fn atomic(
        interface: &mut GniInterface,
        connection: ConnectionId,
        atomic: Atomic<'_>,
    ) -> Result<Sent> {
        interface.atomic(connection, atomic)
    }
}
