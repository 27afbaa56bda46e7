//! The tables for puts, gets, atomics and registration, which `rc` and `ud` have alike.

use crate::port::{Port, Ports, has_peer_memory};
use crate::reliable::{self, Doubts, Engine, LinkId, MAX_PAYLOAD, Registered};
use crate::verbs::MemoryRegion;
use ibverbs_sys::{IBV_ATOMIC_GLOB, IBV_ATOMIC_NONE};
use polyrail_plugin_api::optional::*;
use polyrail_plugin_api::*;
use std::{marker::PhantomData, sync::Arc};

/// The one-way time of a small message through one switch.
pub const LATENCY_NS: u64 = 900;

/// What an operation asks of a connection's queue pair.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// It waits for one.
    Certain,
    /// It could go as a message, and is not worth another connection's pair.
    Slight,
    /// With no pair, it has nothing to do.
    None,
}

/// An interface whose connections have RC queue pairs, or can get them.
pub trait Rdma: Interface {
    /// Whether a connection's messages share its queue pair.
    const ORDERS_MESSAGES: bool;

    fn open(port: &Arc<Port>) -> Result<Self>;

    /// A port's longest payload and costs, or why it cannot be used.
    fn offer(port: &Port) -> Result<(usize, Costs)>;

    /// The time of a small get, if the port has any.
    fn get_latency_ns(port: &Port) -> Option<u64>;

    /// Starts an operation on a connection's queue pair.
    fn access(
        &mut self,
        connection: ConnectionId,
        need: Need,
        start: impl FnOnce(&mut Engine, LinkId) -> Result<Sent>,
    ) -> Result<Sent>;

    /// The puts that a connection would leave in doubt.
    fn doubts(&mut self, connection: ConnectionId) -> Result<Doubts>;
}

/// The transport whose interfaces are `I`.
pub struct Verbs<I>(Ports, PhantomData<fn() -> I>);

impl<I: Rdma> Verbs<I> {
    /// A port that has puts and gets, with the time of a small get.
    fn able(&self, device: usize) -> Option<(&Port, u64)> {
        let port = self.0.get(device).ok()?;
        Some((port, I::get_latency_ns(port)?))
    }
}

impl<I: Rdma> Transport for Verbs<I> {
    type Interface = I;

    fn start(settings: &Settings) -> Result<Self> {
        let options = crate::options::Options::read(settings)?;
        Ok(Self(Ports::discover(options)?, PhantomData))
    }

    fn devices(&self) -> Vec<Device> {
        self.0.devices(I::offer)
    }

    fn open(&self, device: usize) -> Result<I> {
        I::open(self.0.get(device)?)
    }
}

impl<I: Rdma> OneSided for Verbs<I> {
    fn one_sided_info(&self, device: usize) -> OneSidedInfo {
        let Some((port, latency_ns)) = self.able(device) else {
            return OneSidedInfo::default();
        };
        let flag = |offered: bool, flag| if offered { flag } else { OneSidedFlags(0) };
        OneSidedInfo {
            max_put: port.max_transfer,
            max_get: port.max_transfer,
            latency_ns,
            bandwidth: port.bandwidth,
            flags: flag(has_peer_memory(), OneSidedFlags::DEVICE_MEMORY)
                | flag(
                    MemoryRegion::takes_dmabuf(&port.domain),
                    OneSidedFlags::DMABUF,
                ),
        }
    }

    #[inline]
    fn put(interface: &mut I, id: ConnectionId, transfer: Transfer<'_>) -> Result<Sent> {
        interface.access(id, Need::Certain, |engine, link| {
            engine.transfer(link, transfer, Access::REMOTE_WRITE)
        })
    }

    #[inline]
    fn get(interface: &mut I, id: ConnectionId, transfer: Transfer<'_>) -> Result<Sent> {
        interface.access(id, Need::Certain, |engine, link| {
            engine.transfer(link, transfer, Access::REMOTE_READ)
        })
    }
}

impl<I: Rdma> Buffered for Verbs<I> {
    fn buffered_info(&self, device: usize) -> BufferedInfo {
        BufferedInfo {
            max_length: self.able(device).map_or(0, |_| MAX_PAYLOAD),
            orders_messages: I::ORDERS_MESSAGES.into(),
        }
    }

    #[inline]
    fn put_buffered(
        interface: &mut I,
        id: ConnectionId,
        bytes: &[u8],
        address: u64,
        key: &[u8],
    ) -> Result<Sent> {
        interface.access(id, Need::Slight, |engine, link| {
            engine.put_buffered(link, bytes, (key, address))
        })
    }

    fn get_buffered(interface: &mut I, id: ConnectionId, transfer: Transfer<'_>) -> Result<Sent> {
        interface.access(id, Need::Slight, |engine, link| {
            engine.get_buffered(link, transfer)
        })
    }

    fn flush(interface: &mut I, id: ConnectionId, flush: Flush<'_>) -> Result<Sent> {
        interface.access(id, Need::None, |engine, link| {
            engine.flush(link, Some(flush))
        })
    }
}

impl<I: Rdma> Receipts for Verbs<I> {
    fn doubts(interface: &mut I, id: ConnectionId) -> Result<Doubts> {
        interface.doubts(id)
    }

    fn receipt(&self, device: usize, question: Question) -> Result<u64> {
        reliable::receipt(&self.0.get(device)?.domain, question)
    }
}

impl<I: Rdma> Atomics for Verbs<I> {
    fn atomic_info(&self, device: usize) -> AtomicInfo {
        match self.able(device).map(|it| it.0.domain.limits.atomic_cap) {
            Some(IBV_ATOMIC_NONE) | None => AtomicInfo::default(),
            Some(scope) => AtomicInfo {
                ops32: AtomicOps(0),
                ops64: AtomicOps::ADD | AtomicOps::COMPARE_SWAP,
                coherent: (scope == IBV_ATOMIC_GLOB).into(),
            },
        }
    }

    fn atomic(interface: &mut I, id: ConnectionId, atomic: Atomic<'_>) -> Result<Sent> {
        interface.access(id, Need::Certain, |engine, link| {
            engine.atomic(link, atomic)
        })
    }
}

impl<I: Rdma> Registrar for Verbs<I> {
    type Registration = Registered;

    fn register(&self, device: usize, region: &Region) -> Result<Registered> {
        Registered::new(self.0.get(device)?, region)
    }
}
