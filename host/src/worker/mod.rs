//! One worker: its interfaces and its protocols, and what joins them.
//!
//! This passes what plugins deliver to the protocols, carries out the actions of the state machines
//! in [`wireup`](crate::wireup), and keeps the clock. It sends only the frames that open and release
//! connections.

mod connect;
mod flows;
mod handshake;
mod lifecycle;
mod listen;
mod outage;
mod progress;
mod serving;
mod short;
mod sink;
mod stall;
mod stop;
mod upkeep;
mod wakeup;

pub(crate) use serving::Rest;

use crate::context::random_id;
use crate::iface::{Ifaces, LOOPBACK};
use crate::proto::{Rx, Tx};
use crate::wire::Identity;
use crate::wireup::{Directory, Lobby};
use crate::{Address, Context, Rejection, Result};
use polyrail_loader::abi::DeviceFlags;
use sink::Sink;

pub(crate) struct Worker {
    pub rx: Rx,
    pub ifaces: Ifaces,
    appetite: short::Appetite,
    lobby: Lobby,
    directory: Directory,
    upkeep: upkeep::Upkeep,
    flows: flows::Flows,
    /// For each listener, the interfaces that listen.
    listeners: slab::Slab<Vec<usize>>,
    address: Address,
    /// Why the context's other devices have no interface.
    unopened: Vec<Rejection>,
    wakeup: wakeup::Wakeup,
    knocks: stall::Knocks,
    lingering: serving::Lingering,
    /// Something has moved outside a progress call, and none has reported it yet.
    has_news: bool,
    stage: stop::Stage,
    /// A forked child shares the parent's connections, and must leave them alone.
    process: u32,
}

impl Worker {
    pub fn new(context: &Context) -> Result<Self> {
        let identity = Identity {
            worker: random_id()?,
            secret: u128::from(random_id()?) << 64 | u128::from(random_id()?),
            host: context.host(),
        };
        let (ifaces, locals, unopened) = Ifaces::open(context)?;
        let public = locals.iter().enumerate().skip(LOOPBACK + 1);
        let public = public.filter(|(_, local)| !local.has(DeviceFlags::MANAGER_ONLY));
        let entries = public.map(|(index, local)| local.entry(ifaces.address(index).to_vec()));
        Ok(Self {
            address: Address::new(identity, entries.collect()),
            rx: Rx::new(context.clone(), identity, locals),
            ifaces,
            appetite: short::Appetite::new(),
            lobby: Lobby::default(),
            directory: Directory::default(),
            upkeep: upkeep::Upkeep::new(),
            flows: flows::Flows::default(),
            listeners: slab::Slab::new(),
            unopened,
            wakeup: wakeup::Wakeup::default(),
            knocks: stall::Knocks::default(),
            lingering: serving::Lingering::default(),
            has_news: false,
            stage: stop::Stage::Running,
            process: std::process::id(),
        })
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    #[inline(always)]
    pub fn tx(&mut self) -> Tx<'_> {
        Tx {
            rx: &mut self.rx,
            ifaces: &mut self.ifaces,
        }
    }

    /// Makes a call in which an interface's plugin may report what has happened.
    #[inline(always)]
    fn listening<R>(&mut self, iface: usize, call: impl FnOnce(&mut Ifaces, &mut Sink) -> R) -> R {
        let mut sink = Sink::new(&mut self.rx, (&mut self.lobby, &mut self.directory), iface);
        let result = call(&mut self.ifaces, &mut sink);
        sink.finish();
        result
    }
}
