//! The progress call, and preparing to sleep.

use super::Worker;
use crate::Result;
use crate::event::{Progress, Taker};
use crate::hint::unlikely;
use crate::ids::{EndpointId, PeerId};
use crate::iface::{Look, Pause, is_wary};
use crate::proto::{atomic, failure, flush, pending, report};
use polyrail_loader::driver;
use std::collections::BTreeSet;
use std::time::{Duration, Instant};

/// How often a sleeper asks a transport what it has delivered, while a flush waits for that.
const DELIVERY_ALARM: Duration = Duration::from_millis(5);
/// The sweeps that one call makes for something that has begun to drain.
const URGENT_SWEEPS: usize = 5;
/// How many of the latest backlogs a call tries that is not a progress call.
const FRESH_BACKLOGS: usize = 4;
/// Enough to empty the rings of a peer that has gone. Those of live ones may never be empty.
const MOST_DRAINING_POLLS: usize = 64;

impl Worker {
    /// `None` if it has been idle for so long that other threads should have the core.
    #[inline(always)]
    pub fn progress(&mut self, taker: &mut impl Taker) -> Option<Progress> {
        let moved = self.take_short(taker).unwrap_or_else(|| {
            unlikely();
            self.poll_primary()
        });
        if self.ifaces.schedule.count_call() {
            return self.do_the_rest(moved);
        }
        if self.rx.has_work() || !self.rx.events.is_empty() {
            return Some(self.work_and_report(moved));
        }
        Some(Progress::of(moved))
    }

    #[inline(never)]
    pub(super) fn poll_primary(&mut self) -> bool {
        self.poll(self.ifaces.primary(), false)
    }

    #[inline(always)]
    pub(super) fn poll(&mut self, iface: usize, is_sweep: bool) -> bool {
        self.listening(iface, |ifaces, sink| ifaces.poll(iface, sink, is_sweep))
            .unwrap_or_else(|error| {
                self.fail_iface(iface, &error);
                true
            })
    }

    /// Polls the other interfaces that are due, and keeps the clock.
    #[cold]
    #[inline(never)]
    fn do_the_rest(&mut self, has_moved: bool) -> Option<Progress> {
        let schedule = &mut self.ifaces.schedule;
        let look = match schedule.look_is_due() {
            true => schedule.look_at_clock(atomic::take_futility(&mut self.rx)),
            false => Look::default(),
        };
        let mut moved = match look.sweep {
            Some(now) => self.sweep(now),
            None => self.poll_hot(),
        };
        moved = moved || (!look.idle.is_zero() && self.on_stall(look.idle));
        let found = self.work_and_report(moved | has_moved);
        // Such a wait may end before the next look, though it is long for a put.
        if found == Progress::Idle && look.may_lose_core {
            self.note_wait(Duration::ZERO, false);
        }
        (found != Progress::Idle || !look.is_weary).then_some(found)
    }

    #[cold]
    #[inline(never)]
    fn work_and_report(&mut self, has_moved: bool) -> Progress {
        let moved = has_moved | (self.rx.has_work() && self.work());
        match self.rx.events.is_empty() {
            true => Progress::of(moved),
            false => Progress::Events,
        }
    }

    #[inline(always)]
    pub(super) fn poll_hot(&mut self) -> bool {
        let (mut moved, mut place) = (false, 0);
        while let Some(iface) = self.ifaces.schedule.hot(place) {
            moved |= self.poll(iface, false);
            place += 1;
        }
        moved
    }

    /// Does what was deferred and sends what is queued; says whether anything moved.
    #[inline(never)]
    pub(super) fn work(&mut self) -> bool {
        let mut moved = false;
        loop {
            moved |= self.do_deferred();
            moved |= pending::progress_all(&mut self.tx());
            moved |= self.rx.connections.has_backlog() && self.send_backlogs(0);
            if self.rx.deferred.is_empty() {
                return moved;
            }
        }
    }

    /// Sends what one of the program's calls has queued, since the next may be long in coming.
    #[inline(always)]
    pub fn finish_call(&mut self) {
        if self.rx.has_work() {
            unlikely();
            self.work_for_call();
        }
    }

    #[inline(never)]
    fn work_for_call(&mut self) {
        loop {
            self.do_deferred();
            pending::progress_woken(&mut self.tx());
            if self.rx.connections.has_backlog() {
                self.send_backlogs(
                    self.rx
                        .connections
                        .backlogs()
                        .saturating_sub(FRESH_BACKLOGS),
                );
            }
            if self.rx.deferred.is_empty() {
                return;
            }
        }
    }

    /// Reads what an endpoint's peer has said, or every used peer, before a flush or a close. A ring
    /// takes frames even when its reader has gone, and those must not count as delivered.
    #[inline]
    pub fn hear_farewells(&mut self, endpoint: Option<EndpointId>) {
        let iface_of = |peer: PeerId| {
            flush::unconfirmed(&self.rx, peer).map(|id| self.rx.connections[id].iface())
        };
        match endpoint {
            Some(id) => {
                let iface = self.rx.endpoints.if_open(id).and_then(|it| iface_of(it.0));
                iface.into_iter().for_each(|iface| self.hear_out(iface));
            }
            None => {
                let peers = self.rx.peers.unflushed().iter();
                let ifaces = BTreeSet::from_iter(peers.filter_map(|&peer| iface_of(peer)));
                ifaces.into_iter().for_each(|iface| self.hear_out(iface));
            }
        }
    }

    #[inline(never)]
    fn hear_out(&mut self, iface: usize) {
        let polls = (0..MOST_DRAINING_POLLS).take_while(|_| self.poll(iface, true));
        self.has_news |= polls.count() > 0;
    }

    pub(super) fn poll_all(&mut self) -> bool {
        (0..self.ifaces.len()).fold(false, |moved, iface| self.poll(iface, true) | moved)
    }

    /// Polls every interface, then does what depends on time or silence.
    pub(super) fn poll_and_keep_up(&mut self) -> bool {
        let (mut moved, mut left) = (false, 1);
        self.tick();
        for done in 0..2 * URGENT_SWEEPS {
            moved |= self.poll_all();
            moved |= self.do_deferred();
            self.keep_up();
            left = if self.upkeep.take_urgency() && done < URGENT_SWEEPS {
                URGENT_SWEEPS
            } else {
                left - 1
            };
            if left == 0 {
                break;
            }
        }
        moved
    }

    #[cold]
    fn sweep(&mut self, now: Instant) -> bool {
        let moved = self.poll_and_keep_up() | std::mem::take(&mut self.has_news);
        self.wakeup.may_sleep = false;
        self.publish(false);
        self.rx.context.registrations().tidy();
        self.rx.context.look_for_gpu_runtimes();
        (self.ifaces.schedule)
            .cool_the_quiet(now, |iface| self.rx.connections.on(iface).next().is_some());
        moved
    }

    fn publish(&mut self, asleep: bool) {
        report::publish(&mut self.rx, asleep, self.lobby.len());
        self.rx.report.meter.read_counters(self.ifaces.plugins());
    }

    #[cold]
    fn fail_iface(&mut self, iface: usize, error: &driver::Error) {
        polyrail_log::error!("{} has failed: {error}", self.rx.locals[iface].name());
        self.close_iface(iface, error.message());
    }

    /// Ends an interface and all its connections.
    pub(super) fn close_iface(&mut self, iface: usize, reason: &str) {
        for id in Vec::from_iter(self.rx.connections.on(iface)) {
            failure::lose(&mut self.rx, id, reason);
        }
        if let Some(plugin) = self.ifaces.retire(iface, &mut self.rx.connections) {
            self.listening(iface, |_, sink| plugin.close(sink));
        }
    }

    /// Has the next progress call report a movement that the program has not seen.
    pub fn keep_news(&mut self) {
        if self.rx.events.is_empty() {
            self.has_news = true;
            self.ifaces.schedule.hurry();
        }
    }

    /// Says whether the signal was raised, and lowers it.
    pub fn take_signal(&mut self) -> bool {
        // What follows a sleep, or a refusal to, must poll every interface.
        self.ifaces.schedule.hurry();
        self.ifaces.signal().take()
    }

    /// Has the descriptor become readable when there is work; `false` if there is some now.
    pub fn arm(&mut self) -> Result<bool> {
        self.ifaces.descriptor()?;
        if self.work() || self.has_news || !self.rx.events.is_empty() || !self.arm_plugins() {
            return Ok(false);
        }
        self.note_wait(Duration::ZERO, true);
        self.ifaces.set_alarm(self.next_alarm())?;
        self.note_stilled();
        self.wakeup.may_sleep = true;
        self.publish(true);
        Ok(true)
    }

    pub(super) fn arm_plugins(&mut self) -> bool {
        let is_quiet = !self.rx.is_copying() && !self.upkeep.is_urgent();
        is_quiet
            && (0..self.ifaces.len()).all(|iface| {
                self.ifaces
                    .arm(iface)
                    .inspect_err(|error| self.fail_iface(iface, error))
                    .unwrap_or(false)
            })
    }

    pub(super) fn next_alarm(&self) -> Option<Duration> {
        let mut busy = self
            .rx
            .peers
            .busy()
            .iter()
            .filter_map(|&id| self.rx.peers.get(id));
        let alarm = match busy.any(|peer| peer.polls_delivery()) {
            true => Some(DELIVERY_ALARM),
            false => self.alarm(),
        };
        alarm.into_iter().chain(self.knock_alarm()).min()
    }

    /// The wait for a worker that is weary.
    pub fn pause(&mut self) -> Option<Pause> {
        let presence = self.ifaces.schedule.presence().clone();
        self.note_wait(Duration::ZERO, false);
        if !is_wary() {
            return Some(Pause::new(presence, None));
        }
        if self.wakeup.is_waking_sleeper() {
            return None;
        }
        self.ifaces.schedule.hurry();
        let is_armed = self.arm().ok()?;
        is_armed.then(|| Pause::new(presence, self.ifaces.descriptor().ok().cloned()))
    }
}
