//! A worker's open interfaces: the only calls into transport plugins, and what those hold.

mod connection;
mod in_flight;
mod loopback;
mod pause;
mod presence;
mod schedule;
mod sleep;
mod transmit;
mod wariness;

pub(crate) use connection::{Connection, Connections, LONGEST_SHORT, Placing};
pub(crate) use in_flight::{InFlight, Purpose, Unrecorded};
pub use pause::Pause;
pub(crate) use pause::{is_crowded, is_wary};
pub(crate) use presence::Presence;
pub(crate) use schedule::Look;
pub(crate) use sleep::wait_readable;
pub(crate) use transmit::{Batching, Sent, Wire};

use crate::ids::{ConnectionId, ListenerId};
use crate::select::{Local, Rejection};
use crate::{Config, Context, Error, Result, sockets};
use polyrail_loader::abi::{self, Flow, Placement, Reach, ShortRun, Token};
use polyrail_loader::driver::{
    self, Device, Handler, Interface, NoRun, Plugin, Run, RunLength, ShortCalls, Transport,
};
use polyrail_topology::CpuSet;
pub(crate) use schedule::Schedule;
use sleep::Sleep;
use std::{mem::MaybeUninit, net::SocketAddr, sync::Arc};

/// The interface from a worker to itself.
pub(crate) const LOOPBACK: usize = 0;

struct Iface {
    /// `None` once it has failed or closed.
    plugin: Option<Interface>,
    address: Vec<u8>,
    has_manager: bool,
    has_recall: bool,
    has_knock: bool,
    /// Whether an idle poll costs about as little as a function call.
    is_cheap: bool,
}

impl Iface {
    fn open(transport: &Arc<Transport>, device: &Device) -> driver::Result<Self> {
        let plugin = Interface::open(transport, device)?;
        let address = match plugin.address() {
            Ok(address) => address.to_vec(),
            Err(error) => {
                plugin.close(&mut NullSink(|_| {}));
                return Err(error);
            }
        };
        Ok(Self {
            plugin: Some(plugin),
            address,
            has_manager: transport.has_manager(),
            has_recall: transport.has_recall(),
            has_knock: transport.has_knock(),
            is_cheap: device.costs.poll_ns < 100,
        })
    }

    fn open_loopback() -> driver::Result<(Self, Local)> {
        let transport =
            Plugin::new(polyrail_plugin_api::entry!(loopback::module))?.start(0, &[])?;
        let device = transport.devices().into_iter().flatten().next();
        let device = device.unwrap_or_default();
        let local = Local::new(u16::MAX, transport.name(), &device, false);
        Ok((Self::open(&transport, &device)?, local))
    }
}

pub(crate) struct Ifaces {
    /// The first interface that has a table for short messages. Every progress call starts there.
    primary: usize,
    primary_calls: ShortCalls,
    pub schedule: Schedule,
    list: Vec<Iface>,
    sleep: Sleep,
}

impl Ifaces {
    /// Opens the loopback, then the devices of each transport that serve this thread best. Gives
    /// what is known of each, and why the context's other devices are left out.
    pub fn open(context: &Context) -> Result<(Self, Vec<Local>, Vec<Rejection>)> {
        let sleep = Sleep::new()?;
        let resources = context.resources();
        let locals = (0..u16::MAX).zip(resources).map(|(index, resource)| {
            let (transport, device) = (&resource.transport, &resource.device);
            Local::new(
                index,
                transport.name(),
                device,
                transport.has_registration(),
            )
        });
        let loopback = Iface::open_loopback();
        let loopback =
            loopback.map_err(|error| Error::from_plugin("cannot make a worker", &error))?;
        let open = |local: &Local| {
            let resource = &resources[usize::from(local.resource)];
            let pin_buffers = || Iface::open(&resource.transport, &resource.device);
            context
                .registrations()
                .with_room(pin_buffers)
                .map_err(|error| {
                    let topic = format!("{} is skipped", local.name());
                    crate::notice::warn_once(&topic, &format!("{topic}: {error}"));
                    format!("it failed to open: {error}")
                })
        };
        let (site, tuning) = (context.site(), context.tuning());
        let (mut opened, unopened) =
            site.open_best(locals.collect(), CpuSet::of_this_thread, tuning, open);
        crate::fallback::check_opened(context, opened.iter().map(|it| &it.1), &unopened)?;
        opened.insert(LOOPBACK, loopback);
        let (list, locals): (Vec<Iface>, _) = opened.into_iter().unzip();
        let calls =
            |(index, iface): (usize, &Iface)| Some((index, iface.plugin.as_ref()?.short_calls()?));
        let primary = list.iter().enumerate().find_map(calls);
        let (primary, primary_calls) = primary.unwrap_or((usize::MAX, ShortCalls::default()));
        let ifaces = Self {
            schedule: Schedule::new(
                list.iter().map(|it| it.is_cheap),
                primary,
                tuning.yield_after,
            ),
            primary,
            primary_calls,
            list,
            sleep,
        };
        let plugins = ifaces.list.iter().filter_map(|iface| iface.plugin.as_ref());
        // SAFETY: an interface's descriptor stays open until `retire` has let go of it.
        unsafe {
            ifaces
                .schedule
                .presence()
                .set_descriptors(plugins.filter_map(Interface::descriptor))
        };
        Ok((ifaces, locals, unopened))
    }

    pub fn len(&self) -> usize {
        self.list.len()
    }

    /// Each interface's plugin, unless it has failed.
    pub fn plugins(&mut self) -> impl Iterator<Item = Option<&mut Interface>> {
        self.list.iter_mut().map(|iface| iface.plugin.as_mut())
    }

    pub fn address(&self, index: usize) -> &[u8] {
        &self.list[index].address
    }

    /// Whether it is open and can listen and connect by socket address.
    pub fn has_manager(&self, index: usize) -> bool {
        self.list[index].has_manager && self.list[index].plugin.is_some()
    }

    fn plugin(&mut self, index: usize) -> driver::Result<&mut Interface> {
        let plugin = self.list[index].plugin.as_mut();
        plugin.ok_or_else(|| driver::Error::unavailable("the interface has failed"))
    }

    /// A new connection's table for short messages. Sending by it does not make its interface hot,
    /// so only those that stay hot anyway may use theirs.
    pub fn short_calls(&self, index: usize) -> Option<ShortCalls> {
        let iface = &self.list[index];
        let plugin = iface.plugin.as_ref();
        plugin
            .filter(|_| index == self.primary || iface.is_cheap)?
            .short_calls()
    }

    /// The connections whose plugins say that their paths seem to be down.
    pub fn stalled(&mut self, connections: &Connections) -> rustc_hash::FxHashSet<ConnectionId> {
        let each = self.plugins().enumerate().flat_map(|(index, plugin)| {
            let ids = plugin
                .map(Interface::stalled)
                .unwrap_or_default()
                .into_iter();
            ids.filter(move |&id| connections.get(id).is_some_and(|it| it.iface() == index))
        });
        each.collect()
    }

    pub fn give_up(&mut self, index: usize, id: ConnectionId) {
        if let Ok(plugin) = self.plugin(index) {
            plugin.give_up(id);
        }
    }

    pub fn delivery(&mut self, index: usize, id: ConnectionId) -> Option<abi::Position> {
        self.list[index].plugin.as_mut()?.delivery(id)
    }

    pub fn doubts(
        &mut self,
        index: usize,
        id: ConnectionId,
    ) -> Option<(abi::Question, Vec<abi::Doubt>)> {
        self.list[index].plugin.as_mut()?.doubts(id)
    }

    pub fn reach(&mut self, index: usize, address: &[u8]) -> driver::Result<Reach> {
        self.plugin(index)?.reach(address)
    }

    pub fn connect(
        &mut self,
        index: usize,
        id: ConnectionId,
        address: &[u8],
    ) -> driver::Result<()> {
        self.schedule.stir(index);
        self.plugin(index)?.connect(id, address)
    }

    pub fn dial(
        &mut self,
        index: usize,
        config: &Config,
        id: ConnectionId,
        (local, remote): (Option<SocketAddr>, SocketAddr),
    ) -> driver::Result<()> {
        self.schedule.stir(index);
        sockets::dial(config, self.plugin(index)?, id, remote, local)
    }

    pub fn has_knock(&self, index: usize) -> bool {
        self.list[index].has_knock
    }

    pub fn knock(&mut self, index: usize, id: ConnectionId) {
        if let Ok(plugin) = self.plugin(index) {
            plugin.knock(id);
        }
    }

    pub fn ends(&mut self, index: usize, id: ConnectionId) -> Option<(SocketAddr, SocketAddr)> {
        self.plugin(index).and_then(|plugin| plugin.ends(id)).ok()
    }

    pub fn peer_identity(&mut self, index: usize, id: ConnectionId) -> Option<driver::Identity> {
        self.plugin(index).ok()?.peer_identity(id)
    }

    pub fn flow_state(&mut self, index: usize, id: ConnectionId) -> abi::FlowState {
        (self.plugin(index).map(|plugin| plugin.flow_state(id))).unwrap_or_default()
    }

    pub fn listen(
        &mut self,
        index: usize,
        config: &Config,
        id: ListenerId,
        at: SocketAddr,
    ) -> driver::Result<SocketAddr> {
        sockets::listen(config, self.plugin(index)?, abi::ListenerId(id.0), at)
    }

    pub fn stop_listening(&mut self, index: usize, id: ListenerId) {
        if let Ok(plugin) = self.plugin(index) {
            plugin.stop_listening(abi::ListenerId(id.0));
        }
    }

    pub fn disconnect(&mut self, index: usize, id: ConnectionId, sink: &mut impl Handler) {
        if let Ok(plugin) = self.plugin(index) {
            plugin.disconnect(id, sink);
        }
    }

    #[inline(always)]
    pub fn primary(&self) -> usize {
        self.primary
    }

    /// Takes up to `most` short messages from the primary interface. They borrow `self`, which keeps
    /// other calls from the plugin. The caller needs the interface's index and the schedule meanwhile.
    #[inline(always)]
    pub fn take_short<'a>(
        &'a mut self,
        run: &'a mut MaybeUninit<ShortRun>,
        most: RunLength,
    ) -> Result<(Run<'a>, usize, &'a mut Schedule), NoRun> {
        // SAFETY: the calls are those of no interface once theirs is closed.
        let run = unsafe { self.primary_calls.take(run, most) }?;
        Ok((run, self.primary(), &mut self.schedule))
    }

    /// Says whether anything moved.
    #[inline(always)]
    pub fn poll(
        &mut self,
        index: usize,
        sink: &mut impl Handler,
        sweep: bool,
    ) -> driver::Result<bool> {
        let Some(plugin) = self.list.get_mut(index).and_then(|it| it.plugin.as_mut()) else {
            return Ok(false);
        };
        let moved = plugin.progress(sink, sweep)?;
        if moved {
            self.schedule.stir(index);
        }
        Ok(moved)
    }

    /// Takes an interface out of use, for the caller to close.
    pub fn retire(&mut self, index: usize, connections: &mut Connections) -> Option<Interface> {
        connections.forget_short_calls(index);
        if index == self.primary {
            (self.primary, self.primary_calls) = (usize::MAX, ShortCalls::default());
        }
        self.schedule.cool(index);
        let plugin = self.list[index].plugin.take()?;
        self.sleep.forget(&plugin);
        plugin
            .descriptor()
            .into_iter()
            .for_each(|it| self.schedule.presence().forget(it));
        Some(plugin)
    }
}

/// Hears an interface that nobody listens to any more, and passes on only the tokens.
pub(crate) struct NullSink<F: FnMut(Token)>(pub F);

/// A placement for a payload that is dropped, whose token means nothing.
pub(crate) const NOWHERE: Placement = Placement {
    data: std::ptr::null_mut(),
    length: 0,
    token: Token(u64::MAX),
};

// SAFETY: it places nothing.
unsafe impl<F: FnMut(Token)> Handler for NullSink<F> {
    fn accepted(&mut self, _: abi::ListenerId) -> Option<ConnectionId> {
        None
    }

    fn message(&mut self, _: ConnectionId, _: &[u8], _: &[u8]) -> Flow {
        Flow::MORE
    }

    fn place(&mut self, _: ConnectionId, _: &[u8], _: usize) -> Placement {
        NOWHERE
    }

    fn completed(&mut self, token: Token, _: driver::Result<u64>) {
        self.0(token);
    }

    fn lost(&mut self, _: ConnectionId, _: String) {}
}
