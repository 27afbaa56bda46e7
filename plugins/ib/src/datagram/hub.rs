//! The protocol on a device, shared between the application's calls and the helper thread.

use super::helper::Helper;
use super::nic::{FIRST_BUFFERS, Nic, Route};
use crate::port::{Address, Port};
use crate::verbs::{Channel, Fault, Growth, Inbox, Scope};
use ibverbs_sys::{ibv_wc, ibv_wc_flags};
use polyrail_plugin_api::optional::Position;
use polyrail_plugin_api::{Error, Flow, LogLevel, Result, Sent, log};
use polyrail_plugin_kit::Bell;
use polyrail_plugin_kit::reliable::{Event, Name, Protocol};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// The protocol's fast timer.
const TICK: Duration = Duration::from_millis(4);
/// A device leaves this much before each datagram, for its global routing header.
const ROUTING_HEADER: usize = 40;
/// The most events of one progress call.
const BURST: usize = 64;
const MOST_FAULTS: usize = 4096;

#[derive(Clone, Copy)]
pub struct Sizes {
    /// The longest packet.
    pub packet: usize,
    pub receives: Growth,
    /// The most send buffers, and the depth of the send queue.
    pub sends: usize,
    pub queue: usize,
}

pub type Links = Protocol<Nic>;

/// A message's header and payload, or why its link was lost.
pub type Heard = std::result::Result<(Vec<u8>, Vec<u8>), String>;

/// Copies an event, to be handled once the hub is unlocked.
pub fn keep(name: Name, event: Event<'_>) -> Option<(Name, Heard)> {
    match event {
        Event::Opened => None,
        Event::Message(header, payload) => Some((name, Ok((header.into(), payload.into())))),
        Event::Lost(reason, _) => Some((name, Err(reason.into()))),
    }
}

/// Answers the links that peers open aside, in the helper thread if the program is away.
pub trait Service: Send {
    /// Takes the events of [`Links::deliver_aside`], and sends what it could not before.
    fn serve(&mut self, links: &mut Links);

    /// How many queue pairs it has.
    fn pairs(&self) -> usize;
}

impl Sizes {
    /// What a hub pins before it has any peer.
    pub fn pinned_bytes(self) -> usize {
        self.receives.first * (self.packet + ROUTING_HEADER) + FIRST_BUFFERS * self.packet
    }
}

pub struct Hub {
    shared: Arc<Shared>,
    helper: Arc<Helper>,
    pub address: Address,
}

pub(super) struct Shared {
    pub(super) port: Arc<Port>,
    /// Only the helper listens to this; it rings `bell` for an application that sleeps.
    pub(super) channel: Arc<Channel>,
    bell: Bell,
    state: Mutex<State>,
}

struct State {
    protocol: Links,
    inbox: Inbox,
    service: Option<Box<dyn Service>>,
    next_tick: Instant,
    /// How many ticks from that one the helper may sleep through.
    idle_ticks: u32,
    next_sweep: Instant,
    faults: Vec<Fault>,
    /// The application has handled traffic since the helper's last visit.
    attended: bool,
    /// The helper will not come back for the next tick unless it is called.
    parked: bool,
    sleeping: bool,
}

impl Hub {
    pub fn new(port: &Arc<Port>, sizes: Sizes, service: Option<Box<dyn Service>>) -> Result<Self> {
        let channel = Channel::new(&port.domain)?;
        let mut inbox = Inbox::new(&channel, sizes.receives, sizes.packet + ROUTING_HEADER)?;
        let nic = Nic::new(port, &channel, &inbox, sizes)?;
        inbox.refill(&nic.pair, 0)?;
        let (address, options) = (nic.address, port.options);
        let patience = options.timeout.div_duration_f64(options.keepalive).ceil() as u32;
        let shared = Arc::new(Shared {
            port: port.clone(),
            channel,
            bell: Bell::new()?,
            state: Mutex::new(State {
                protocol: Protocol::new(nic, address.nonce, patience),
                inbox,
                service,
                next_tick: Instant::now(),
                idle_ticks: 0,
                next_sweep: Instant::now(),
                faults: Vec::new(),
                attended: false,
                parked: false,
                sleeping: false,
            }),
        });
        let helper = Helper::get()?;
        helper.adopt(&shared)?;
        Ok(Self {
            shared,
            helper,
            address,
        })
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, State> {
        (self.shared.state.lock()).expect("the helper thread panicked")
    }

    /// Runs `call`, which may start a timer, and makes sure that the helper will see it out.
    #[inline]
    pub fn attend<R>(&self, call: impl FnOnce(&mut Links) -> R) -> R {
        let mut state = self.lock();
        let result = call(&mut state.protocol);
        self.leave(state);
        result
    }

    #[inline]
    fn leave(&self, mut state: MutexGuard<'_, State>) {
        state.attended = true;
        if std::mem::take(&mut state.parked) {
            drop(state);
            self.helper.call();
        }
    }

    pub fn open(&self, address: &[u8]) -> Result<Name> {
        self.attend(|protocol| protocol.open(address))
    }

    pub fn close(&self, name: Name) {
        self.attend(|protocol| protocol.close(name));
    }

    pub fn abandon(&self, name: Name) {
        self.attend(|protocol| protocol.abandon(name));
    }

    /// Sends `header`, then `length` bytes that `payload` writes.
    #[inline]
    pub fn send(
        &self,
        name: Name,
        header: &[u8],
        length: usize,
        payload: impl FnOnce(&mut [u8]),
    ) -> Result<Sent> {
        self.attend(|protocol| protocol.send(name, header, length, payload))
    }

    pub fn delivery(&self, name: Name) -> Option<Position> {
        self.lock().protocol.delivery(name)
    }

    /// Hands events to `deliver`, which must not call the hub. Says whether anything moved.
    #[inline]
    pub fn progress(&self, mut deliver: impl FnMut(Name, Event<'_>) -> Flow) -> Result<bool> {
        let mut state = self.lock();
        let State {
            protocol, inbox, ..
        } = &mut *state;
        let mut moved = false;
        for _ in 0..BURST {
            let flow = if let Some(flow) = protocol.deliver(&mut deliver) {
                flow
            } else if let Some((completion, bytes)) = inbox.take() {
                protocol.wire.is_halted |= !completion.is_valid();
                let packet = packet(&self.shared.port, &completion, bytes);
                match packet.and_then(|packet| protocol.receive(packet, true)) {
                    Some((name, header, payload)) => deliver(name, Event::Message(header, payload)),
                    None => Flow::MORE,
                }
            } else {
                break;
            };
            moved = true;
            if flow == Flow::ENOUGH {
                break;
            }
        }
        moved |= protocol.take_unblocked();
        if moved {
            state.catch_up()?;
            state.sleeping = false;
            self.leave(state);
            return Ok(true);
        }
        protocol.wire.broken.clone().map_or(Ok(false), Err)
    }

    /// What the device has reported of this port since the last call.
    pub fn faults(&self) -> Vec<Fault> {
        std::mem::take(&mut self.lock().faults)
    }

    /// As [`progress`](Self::progress), giving the events for a caller that must call the hub.
    pub fn news(&self) -> Result<(bool, Vec<(Name, Heard)>)> {
        let mut news = Vec::new();
        let moved = self.progress(|name, event| {
            news.extend(keep(name, event));
            Flow::MORE
        })?;
        Ok((moved, news))
    }

    /// The hub at the other end of a link that is neither closed nor lost.
    pub fn peer(&self, name: Name) -> Option<Address> {
        self.lock().protocol.route(name).map(Route::address)
    }

    pub fn is_port_down(&self) -> bool {
        self.lock().protocol.wire.is_port_down
    }

    /// The links whose peers have not answered for over a second.
    pub fn stalled(&self) -> Vec<Name> {
        self.lock().protocol.stalled().to_vec()
    }

    /// The bytes of its buffers, the messages that it has resent, and its service's queue pairs.
    pub fn counts(&self) -> [u64; 3] {
        let state = self.lock();
        let pinned = state.inbox.pinned_bytes() + state.protocol.wire.pinned_bytes();
        let pairs = state.service.as_ref().map_or(0, |it| it.pairs());
        [pinned as u64, state.protocol.resent(), pairs as u64]
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.shared.bell.as_fd()
    }

    /// Prepares to sleep, unless there is work now.
    pub fn arm(&self) -> Result<bool> {
        let mut state = self.lock();
        self.shared.bell.silence();
        state.inbox.completions.notify()?;
        state.sleeping = !state.has_news() && state.inbox.completions.is_empty();
        Ok(state.sleeping)
    }

    /// Closes every link, and waits until each peer has what was sent or has fallen silent.
    pub fn finish(self) {
        loop {
            // Again each time, for the links that peers open meanwhile.
            self.attend(Protocol::close_all);
            if !self.lock().protocol.has_live_links() {
                break;
            }
            match self.progress(|_, _| Flow::MORE) {
                Ok(true) => {}
                Ok(false) => std::thread::sleep(TICK / 8),
                Err(_) => break,
            }
        }
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.helper.release(&self.shared);
    }
}

impl State {
    fn has_news(&self) -> bool {
        self.protocol.has_news() || !self.faults.is_empty() || self.protocol.wire.broken.is_some()
    }

    /// Does what packets that were taken in have left to do.
    #[inline]
    fn catch_up(&mut self) -> Result<()> {
        match &mut self.service {
            Some(service) => service.serve(&mut self.protocol),
            None => while self.protocol.deliver_aside(&mut |_, _| ()).is_some() {},
        }
        if self.protocol.wire.is_halted {
            return Ok(());
        }
        (self.inbox).refill(&self.protocol.wire.pair, self.protocol.links())
    }

    /// An error stops a queue pair for all its peers, so it is started again.
    fn restart_if_halted(&mut self) -> Result<()> {
        let nic = &mut self.protocol.wire;
        nic.collect();
        if nic.is_halted && nic.broken.is_none() {
            nic.restart()?;
            self.inbox.reclaim();
        }
        self.catch_up()
    }

    /// Takes in packets on the application's behalf. Says whether it took them all.
    fn absorb(&mut self, port: &Port) -> Result<bool> {
        if !self.attended {
            self.inbox.completions.notify()?;
        }
        for _ in 0..self.inbox.depth() {
            let Some((completion, bytes)) = self.inbox.take() else {
                return Ok(true);
            };
            self.protocol.wire.is_halted |= !completion.is_valid();
            if let Some(packet) = packet(port, &completion, bytes) {
                self.protocol.receive(packet, false);
            }
            self.catch_up()?;
        }
        Ok(false)
    }
}

impl Shared {
    /// The helper's turn. Gives the time of the next, unless only a packet calls for one.
    pub(super) fn visit(&self) -> Option<Instant> {
        self.channel.drain();
        let mut state = self.state.lock().ok()?;
        let state = &mut *state;
        // Interrupts are not worth their cost while the application is polling.
        state.attended &= !state.sleeping;
        let now = Instant::now();
        let emptied = state.protocol.wire.broken.is_some()
            || state.absorb(&self.port).unwrap_or_else(|error| {
                state.protocol.wire.broken = Some(error);
                true
            });
        let (is_tick, idle_ticks) = (
            now >= state.next_tick,
            std::mem::take(&mut state.idle_ticks),
        );
        if is_tick {
            let missed = (now - state.next_tick).div_duration_f32(TICK) as u32;
            state.protocol.skip_ticks(missed.min(idle_ticks));
            state.next_tick = now + TICK;
            if let Err(error) = state.restart_if_halted() {
                state.protocol.wire.broken.get_or_insert(error);
            }
            state.protocol.tick();
        }
        if now >= state.next_sweep {
            state.next_sweep = now + self.port.options.keepalive;
            // The port may have come back before this hub was told of its events.
            let nic = &mut state.protocol.wire;
            nic.is_port_down = nic.is_port_down && !self.port.is_active();
            state.protocol.sweep();
            if let Some(service) = &mut state.service {
                service.serve(&mut state.protocol);
            }
        }
        if state.has_news() && std::mem::take(&mut state.sleeping) {
            self.bell.ring();
        }
        let nic = &state.protocol.wire;
        let is_busy =
            std::mem::take(&mut state.attended) || (nic.is_halted && nic.broken.is_none());
        if is_tick && !is_busy {
            state.idle_ticks = state.protocol.idle_ticks();
        }
        state.parked = !is_busy && (state.idle_ticks > 0 || !state.protocol.needs_ticks());
        match (emptied, state.parked) {
            (false, _) => Some(now),
            (true, false) => Some(state.next_tick),
            (true, true) if state.idle_ticks > 0 => {
                Some((state.next_tick + TICK * state.idle_ticks).min(state.next_sweep))
            }
            (true, true) => state.protocol.needs_sweeps().then_some(state.next_sweep),
        }
    }

    /// Takes note of a fault on this hub's device.
    pub(super) fn suffer(&self, fault: &Fault) {
        let Ok(mut state) = self.state.lock() else {
            return;
        };
        let nic = &mut state.protocol.wire;
        match fault.scope {
            Scope::Device => {
                nic.broken = Some(Error::failed(&fault.reason));
                state.protocol.fail_all(&fault.reason);
            }
            Scope::Port(port) if port != self.port.number => return,
            Scope::Port(port) => {
                nic.is_port_down = !self.port.is_active();
                let (name, reason) = (&self.port.domain.name, &fault.reason);
                log(
                    LogLevel::INFO,
                    format_args!("{name}:{port} has changed: {reason}"),
                );
            }
            Scope::QueuePair(number) => nic.is_halted |= number == nic.pair.number,
            Scope::Drained(_) => {}
        }
        // A worker that is never polled must not gather them for ever.
        if state.faults.len() == MOST_FAULTS {
            return;
        }
        state.faults.push(fault.clone());
    }
}

/// The packet in a receive buffer, unless it is damaged or was meant for another GID.
#[inline]
fn packet<'a>(port: &Port, completion: &ibv_wc, bytes: &'a [u8]) -> Option<&'a [u8]> {
    let (routing, packet) = bytes.split_first_chunk::<ROUTING_HEADER>()?;
    let routed = (completion.wc_flags & ibv_wc_flags::IBV_WC_GRH).0 != 0;
    (completion.is_valid() && (!routed || port.place.is_destination(routing))).then_some(packet)
}
