//! The progress call, and preparing to sleep.

use super::{Sink, Worker};
use crate::Result;
use crate::event::Outcome;
use crate::proto::{failure, pending, report, tag};
use polyrail_loader::abi::MAX_RUN;
use polyrail_loader::driver::{self, Next};
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

/// How often a sleeper asks a transport what it has delivered, while a flush waits for that.
const DELIVERY_ALARM: Duration = Duration::from_millis(5);
/// The sweeps that one call makes for something that has begun to drain.
const URGENT_SWEEPS: usize = 5;
/// How many of the latest backlogs a call tries that is not a progress call.
const FRESH_BACKLOGS: usize = 4;

impl Worker {
    /// `settle` may take the end of a tagged receive in place of an event.
    #[inline(always)]
    pub fn progress(&mut self, settle: impl FnMut(u64, Outcome) -> bool) -> bool {
        let mut moved = self
            .take_short(settle)
            .unwrap_or_else(|| self.poll_primary());
        if self.ifaces.schedule.count_call() || self.rx.has_work() {
            moved |= self.do_the_rest();
        }
        moved || !self.rx.events.is_empty()
    }

    /// Takes the primary interface's short messages, and says whether there were any. `None` if it
    /// has something else, for a poll.
    #[inline(always)]
    fn take_short(&mut self, mut settle: impl FnMut(u64, Outcome) -> bool) -> Option<bool> {
        let (primary, mut run) = (self.ifaces.primary(), MaybeUninit::uninit());
        // After a look that found nothing, only one is asked for: a look beyond it can miss the
        // cache, and so delay a lone message. A tagged message with no receive costs a second copy.
        let most = if self.appetite == 0 {
            tag::ready_receives(&self.rx)
        } else {
            self.appetite
        };
        let (id, mut next, mut rest) = match self.ifaces.take_short(&mut run, most) {
            Next::Messages(id, first, rest) => (id, first, rest),
            Next::Nothing => {
                self.appetite = 1;
                return Some(false);
            }
            _ => return None,
        };
        let mut sink = Sink::new(
            &mut self.rx,
            (&mut self.lobby, &mut self.directory),
            primary,
        );
        self.appetite = loop {
            let was_tag = sink.deliver(id, next.0, next.1, &mut settle);
            match rest.next() {
                Some(message) => next = message,
                None => break if was_tag { 0 } else { MAX_RUN },
            }
        };
        drop(rest);
        self.ifaces.schedule.note_movement();
        Some(true)
    }

    #[inline(never)]
    fn poll_primary(&mut self) -> bool {
        self.poll(self.ifaces.primary(), false)
    }

    #[inline(always)]
    fn poll(&mut self, iface: usize, is_sweep: bool) -> bool {
        self.listening(iface, |ifaces, sink| ifaces.poll(iface, sink, is_sweep))
            .unwrap_or_else(|error| {
                self.fail_iface(iface, &error);
                true
            })
    }

    #[inline(never)]
    fn do_the_rest(&mut self) -> bool {
        let mut moved = false;
        if let Some(now) = self.ifaces.schedule.sweep_is_due() {
            moved = self.sweep(now);
        } else {
            let mut place = 0;
            while let Some(iface) = self.ifaces.schedule.hot(place) {
                moved |= self.poll(iface, false);
                place += 1;
            }
        }
        if self.rx.has_work() {
            moved |= self.work();
        }
        moved
    }

    /// Does what was deferred and sends what is queued; says whether anything moved.
    #[inline]
    fn work(&mut self) -> bool {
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

    /// Polls every interface, then does what depends on time or silence.
    #[cold]
    fn sweep(&mut self, now: Instant) -> bool {
        let (mut moved, mut left) = (false, 1);
        self.tick();
        for done in 0..2 * URGENT_SWEEPS {
            for iface in 0..self.ifaces.len() {
                moved |= self.poll(iface, true);
            }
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

    /// Says whether the signal was raised, and lowers it.
    pub fn take_signal(&mut self) -> bool {
        // What follows a sleep, or a refusal to, must poll every interface.
        self.ifaces.schedule.hurry();
        self.ifaces.signal().take()
    }

    /// Has the descriptor become readable when there is work; `false` if there is some now.
    pub fn arm(&mut self) -> Result<bool> {
        self.ifaces.descriptor()?;
        if self.work()
            || !self.rx.events.is_empty()
            || self.rx.is_copying()
            || self.upkeep.is_urgent()
        {
            return Ok(false);
        }
        for iface in 0..self.ifaces.len() {
            if !self
                .ifaces
                .arm(iface)
                .inspect_err(|error| self.fail_iface(iface, error))
                .unwrap_or(false)
            {
                return Ok(false);
            }
        }
        let mut busy = self
            .rx
            .peers
            .busy()
            .iter()
            .filter_map(|&id| self.rx.peers.get(id));
        let polls = busy.any(|peer| peer.polls_delivery());
        self.ifaces.set_alarm(if polls {
            Some(DELIVERY_ALARM)
        } else {
            self.alarm()
        })?;
        self.publish(true);
        Ok(true)
    }
}
