//! The `rc` transport: a queue pair for each peer, with put, get and atomics.

pub mod handshake;
mod interface;

use crate::datagram::Helpers;
use crate::options::Options;
use crate::port::{Ports, has_peer_memory};
use crate::reliable::{self, MAX_PAYLOAD, Registered};
use crate::verbs::{MemoryRegion, check_memlock};
use ibverbs_sys::{IBV_ATOMIC_GLOB, IBV_ATOMIC_NONE};
use interface::RcInterface;
use polyrail_plugin_api::optional::*;
use polyrail_plugin_api::*;

/// The one-way time of a small message through one switch.
pub const LATENCY_NS: u64 = 900;
/// Each queue pair crowds the device's cache. At this rate `ud` is the better from 256 peers or so.
const PEER_LATENCY_PS: u64 = 1000;

pub struct Rc {
    ports: Ports,
    helpers: Helpers,
}

impl Transport for Rc {
    type Interface = RcInterface;

    fn start(settings: &Settings) -> Result<Self> {
        Ok(Self {
            ports: Ports::discover(Options::read(settings)?)?,
            helpers: Helpers::default(),
        })
    }

    fn devices(&self) -> Vec<Device> {
        self.ports.devices(|port| {
            if port.domain.limits.max_srq == 0 {
                return Err(Error::unavailable(
                    "it has no shared receive queues; use ud",
                ));
            }
            let buffers = reliable::pinned_bytes(port.options.receive_buffers);
            check_memlock(buffers + handshake::SIZES.pinned_bytes())?;
            let costs = Costs {
                latency_ns: LATENCY_NS,
                overhead_ns: 70,
                // Messages are copied on both sides; put and get are not.
                bandwidth: (port.bandwidth / 10 * 9).min(8_000_000_000),
                poll_ns: 20,
                peer_latency_ps: PEER_LATENCY_PS,
            };
            Ok((MAX_PAYLOAD, costs))
        })
    }

    fn open(&self, device: usize) -> Result<RcInterface> {
        RcInterface::new(self.ports.get(device)?, &self.helpers)
    }
}

impl OneSided for Rc {
    fn one_sided_info(&self, device: usize) -> OneSidedInfo {
        let Ok(port) = self.ports.get(device) else {
            return OneSidedInfo::default();
        };
        let flag = |offered: bool, flag| if offered { flag } else { OneSidedFlags(0) };
        OneSidedInfo {
            max_put: port.max_transfer,
            max_get: port.max_transfer,
            latency_ns: 2 * LATENCY_NS,
            bandwidth: port.bandwidth,
            flags: flag(has_peer_memory(), OneSidedFlags::DEVICE_MEMORY)
                | flag(
                    MemoryRegion::takes_dmabuf(&port.domain),
                    OneSidedFlags::DMABUF,
                ),
        }
    }

    #[inline]
    fn put(
        interface: &mut RcInterface,
        connection: ConnectionId,
        transfer: Transfer<'_>,
    ) -> Result<Sent> {
        let (engine, link) = interface.link(connection)?;
        engine.transfer(link, transfer, Access::REMOTE_WRITE)
    }

    #[inline]
    fn get(
        interface: &mut RcInterface,
        connection: ConnectionId,
        transfer: Transfer<'_>,
    ) -> Result<Sent> {
        let (engine, link) = interface.link(connection)?;
        engine.transfer(link, transfer, Access::REMOTE_READ)
    }
}

impl Atomics for Rc {
    fn atomic_info(&self, device: usize) -> AtomicInfo {
        match self
            .ports
            .get(device)
            .map(|port| port.domain.limits.atomic_cap)
        {
            Ok(IBV_ATOMIC_NONE) | Err(_) => AtomicInfo::default(),
            Ok(scope) => AtomicInfo {
                ops32: AtomicOps(0),
                ops64: AtomicOps::ADD | AtomicOps::COMPARE_SWAP,
                coherent: (scope == IBV_ATOMIC_GLOB).into(),
            },
        }
    }

    fn atomic(
        interface: &mut RcInterface,
        connection: ConnectionId,
        atomic: Atomic<'_>,
    ) -> Result<Sent> {
        let (engine, link) = interface.link(connection)?;
        engine.atomic(link, atomic)
    }
}

impl Registrar for Rc {
    type Registration = Registered;

    fn register(&self, device: usize, region: &Region) -> Result<Registered> {
        Registered::new(self.ports.get(device)?, region)
    }
}
