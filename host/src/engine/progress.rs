//! Deciding which interfaces each progress call polls.
//!
//! Hot ports are polled every time. The others wait for housekeeping, so that an open TCP listener
//! does not tax shared memory. Even the clock is read only now and then.

use super::port::{Ear, Port};
use super::{Engine, Found, LOOPBACK};
use crate::protocol::{Completion, Event};
use std::time::{Duration, Instant};

const HOUSEKEEPING_PERIOD: Duration = Duration::from_micros(250);
/// How long a costly port stays hot after its last traffic, while a cheap one is in use.
const COOLING: Duration = Duration::from_millis(10);
/// The most calls between two looks at the clock.
const MAX_STRIDE: u32 = 128;
/// A program whose calls take this long on average is doing work of its own between them.
const SPINNING_CALL: Duration = Duration::from_micros(20);
/// A yield that takes this long has let another thread run.
const TAKEN_YIELD: Duration = Duration::from_micros(10);
/// The most calls between two yields while other threads want this core.
const SHARED_STRIDE: u32 = 4;

pub(super) struct Schedule {
    /// Counts progress calls.
    pub epoch: u64,
    /// The port with which every call starts.
    express: Option<usize>,
    /// The other hot ports.
    hot: Vec<usize>,
    /// Calls left until the next look at the clock, and how many that was at first.
    countdown: u32,
    stride: u32,
    last_look: Instant,
    last_housekeeping: Option<Instant>,
    /// Whether anything has moved since the last look.
    moved: bool,
    idle_since: Instant,
    yield_after: Duration,
    /// Whether the last yield let another thread run.
    shares_core: bool,
}

impl Schedule {
    pub fn new(express: Option<usize>, yield_after: Duration) -> Self {
        let now = Instant::now();
        Self {
            epoch: 1,
            express,
            hot: Vec::new(),
            countdown: 1,
            stride: 1,
            last_look: now,
            last_housekeeping: None,
            moved: false,
            idle_since: now,
            yield_after,
            shares_core: false,
        }
    }

    /// Has the next call poll everything.
    pub fn hurry(&mut self) {
        (
            self.countdown,
            self.stride,
            self.last_housekeeping,
            self.moved,
        ) = (1, 1, None, true);
    }

    #[inline(always)]
    pub fn note_movement(&mut self) {
        self.moved = true;
    }

    /// Notes traffic on a port.
    #[inline(always)]
    pub fn stir(&mut self, port: &mut Port, index: usize) {
        port.stirred = true;
        self.moved = true;
        if !port.hot {
            self.heat(port, index);
        }
    }

    #[cold]
    fn heat(&mut self, port: &mut Port, index: usize) {
        port.hot = true;
        if Some(index) != self.express {
            self.hot.push(index);
        }
    }

    pub fn cool(&mut self, ports: &mut [Port], index: usize) {
        ports[index].hot = false;
        self.hot.retain(|&other| other != index);
    }
}

impl Engine {
    /// Moves whatever can move without waiting, and says whether anything did or an event waits.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        let found = self.start_progress(|_, _| false);
        if let Found::Received(cookie, outcome) = found {
            (self.state.events)
                .push_with(|| Event::Completed(Completion::new(cookie, outcome, None)));
        }
        self.finish_progress() | !matches!(found, Found::Nothing)
    }

    #[inline(never)]
    pub(super) fn poll_express(&mut self) -> bool {
        (self.schedule.express).is_some_and(|port| self.poll(port, false))
    }

    /// All of a progress call but the express port.
    #[doc(hidden)]
    #[inline(always)]
    pub fn finish_progress(&mut self) -> bool {
        self.schedule.epoch += 1;
        self.schedule.countdown -= 1;
        let has_more = self.schedule.countdown == 0 || !self.schedule.hot.is_empty();
        (has_more || self.has_work()) && self.do_the_rest() || !self.state.events.is_empty()
    }

    #[inline(always)]
    fn has_work(&self) -> bool {
        !self.state.busy.is_empty() || !self.state.chores.is_empty() || self.state.gpus.is_copying()
    }

    #[inline(never)]
    fn do_the_rest(&mut self) -> bool {
        let mut moved = false;
        if self.schedule.countdown == 0 && self.look_at_clock() {
            moved = self.keep_house();
        } else {
            let mut place = 0;
            while let Some(&port) = self.schedule.hot.get(place) {
                moved |= self.poll(port, false);
                place += 1;
            }
        }
        if self.has_work() {
            moved |= self.work();
        }
        moved
    }

    #[inline(always)]
    fn poll(&mut self, port: usize, housekeeping: bool) -> bool {
        let Some(interface) = &mut self.ports[port].interface else {
            return false;
        };
        match interface.progress(
            &mut Ear {
                state: &mut self.state,
                port,
            },
            housekeeping,
        ) {
            Ok(false) => return false,
            Ok(true) => self.schedule.stir(&mut self.ports[port], port),
            Err(error) => self.fail_port(port, &error),
        }
        true
    }

    /// Says whether housekeeping is due.
    #[cold]
    fn look_at_clock(&mut self) -> bool {
        let schedule = &mut self.schedule;
        let now = Instant::now();
        let elapsed = now - std::mem::replace(&mut schedule.last_look, now);
        let spinning = elapsed < SPINNING_CALL * schedule.stride;
        // Aim for a look every few microseconds, however often the program calls.
        schedule.stride = match elapsed.as_micros() {
            0..4 => (schedule.stride * 2).min(MAX_STRIDE),
            4..16 => schedule.stride,
            16..1000 => schedule.stride.div_ceil(2),
            _ => 1,
        };
        if schedule.shares_core {
            schedule.stride = schedule.stride.min(SHARED_STRIDE);
        }
        schedule.countdown = schedule.stride;
        let patience = match schedule.shares_core && schedule.yield_after != Duration::MAX {
            true => Duration::ZERO,
            false => schedule.yield_after,
        };
        if std::mem::take(&mut schedule.moved) {
            schedule.idle_since = now;
        } else if spinning && now - schedule.idle_since >= patience {
            // The peer that this worker waits for may need this very core.
            std::thread::yield_now();
            schedule.last_look = Instant::now();
            schedule.shares_core = schedule.last_look - now > TAKEN_YIELD;
        }
        schedule
            .last_housekeeping
            .is_none_or(|last| now - last >= HOUSEKEEPING_PERIOD)
    }

    #[cold]
    fn keep_house(&mut self) -> bool {
        let now = self.schedule.last_look;
        self.schedule.last_housekeeping = Some(now);
        let mut moved = false;
        for port in 0..self.ports.len() {
            moved |= self.poll(port, true);
        }
        self.check_timers(now);
        self.state.publish(false);
        (self.state.meter).read_counters(self.ports.iter_mut().map(|it| it.interface.as_mut()));
        self.state.context.registrations().tidy();
        self.state.context.look_for_gpu_runtimes();

        // A plugin's cheap ports stay hot for good, and so do the others while no cheap one could suffer.
        let crowded = (self.ports.iter().skip(LOOPBACK + 1)).any(|port| port.hot && port.cheap);
        for index in 0..self.ports.len() {
            let port = &mut self.ports[index];
            if std::mem::take(&mut port.stirred) {
                port.last_stirred = Some(now);
            } else if port.hot
                && (!port.cheap || index == LOOPBACK)
                && port.last_stirred.is_some_and(|last| now - last > COOLING)
            {
                port.last_stirred = Some(now);
                if crowded || !self.state.links.iter().any(|(_, link)| link.port == index) {
                    self.schedule.cool(&mut self.ports, index);
                }
            }
        }
        moved
    }
}
