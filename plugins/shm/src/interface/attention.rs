//! Which rings are polled, and going to sleep.

use super::{Ring, ShmInterface, has_news};
use crate::connection::Attention;
use crate::doorbell::BITS;
use crate::watch::{Call, Departure};
use polyrail_plugin_api::optional::{Knock, Wakeup};
use polyrail_plugin_api::{ConnectionId, Context, Result};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

/// How long a ring is polled after its last message.
const QUIET: Duration = Duration::from_millis(2);
/// The same for a ring that was busy, since leaving it interrupts other CPUs.
const QUIET_AFTER_BUSY: Duration = Duration::from_millis(100);
/// A ring that has been quiet for longer stays asleep when the interface is disarmed. So a worker
/// that is often armed and disarmed does not walk all its peers each time.
const RECENT: Duration = Duration::from_millis(100);
const BARRIER_FAILED: &str = "membarrier has been forbidden; set shm.membarrier to false";

fn call_for(id: u32, asleep: bool) -> Call {
    Call {
        bit: (id as usize % BITS) as u8,
        asleep,
    }
}

impl ShmInterface {
    /// Has the next poll look at a connection.
    pub(super) fn attend(&mut self, id: u32) {
        let Some(connection) = self.connections.get(id) else {
            return;
        };
        if matches!(connection.attention, Attention::Dozing | Attention::Asleep) {
            self.is_disarmed |= connection.attention == Attention::Asleep;
            connection.attention = Attention::Polled;
            connection.consumer.resume();
            self.polled.push(Ring::new(id, connection));
        } else if connection.ending().is_some()
            && let Some(ring) = self.polled.iter_mut().find(|ring| ring.id == id)
        {
            ring.lookout.forget();
        }
    }

    fn attend_if_news(&mut self, id: u32) {
        if has_news(self.connections.listed(id)) {
            self.attend(id);
        }
    }

    #[inline(never)]
    pub(super) fn answer_doorbell(&mut self) {
        // Even an empty ring is polled again, because its peer calls only once.
        for bit in self.doorbell.take() {
            for id in (bit..self.connections.0.len()).step_by(BITS) {
                self.attend(id as u32);
            }
        }
    }

    /// Leaves quiet rings to the doorbell, except the latest, which every call looks at anyway.
    pub(super) fn doze(&mut self, now: Instant) -> Result<()> {
        // Every peer can write the doorbell, so one could hide another's call.
        if !self.dozing.is_empty() {
            self.attend_if_news(self.dozing[self.ticks % self.dozing.len()]);
        }
        if self.polled.len() <= 1 {
            return Ok(());
        }
        let mut departure = Departure::default();
        let mut left = Vec::new();
        self.polled.retain(|&Ring { id, .. }| {
            let connection = self.connections.listed(id);
            let costly = connection.consumer.is_costly_to_leave();
            let patience = if costly { QUIET_AFTER_BUSY } else { QUIET };
            let lull = (connection.arrivals).length(connection.consumer.position(), now);
            if lull < patience || id == self.latest || has_news(connection) {
                return true;
            }
            connection.attention = Attention::Dozing;
            connection
                .consumer
                .await_data(call_for(id, false), &mut departure);
            if !std::mem::replace(&mut connection.listed_dozing, true) {
                self.dozing.push(id);
            }
            left.push(id);
            false
        });
        departure.settle().context(BARRIER_FAILED)?;
        left.into_iter().for_each(|id| self.attend_if_news(id));
        Ok(())
    }

    /// Whether a blocked send is worth trying again.
    pub(super) fn room_returned(&mut self) -> bool {
        let waiting = self.blocked.len();
        self.blocked.retain(|&id| {
            let connection = self.connections.listed(id);
            // If the report is garbage, trying again is what finds that out.
            let waits = connection.producer.refresh().is_ok()
                && connection.blocked_at == Some(connection.producer.returned());
            if !waits {
                connection.blocked_at = None;
                connection.producer.resume();
            }
            waits
        });
        self.blocked.len() < waiting
    }

    fn has_work(&mut self) -> bool {
        let connections = &mut self.connections;
        self.polled
            .iter()
            .any(|ring| has_news(connections.listed(ring.id)))
            || self.room_returned()
    }
}

impl Wakeup for ShmInterface {
    fn descriptor(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    fn arm(&mut self) -> Result<bool> {
        if self.has_work() {
            return Ok(false);
        }
        // Connections stay asleep until they are called, so this walks only those used since.
        for id in self.dozing.drain(..) {
            let connection = self.connections.listed(id);
            connection.listed_dozing = false;
            if connection.attention == Attention::Dozing {
                connection.attention = Attention::Polled;
                self.polled.push(Ring::new(id, connection));
            }
        }
        let mut departure = Departure::default();
        for &Ring { id, .. } in &self.polled {
            let connection = self.connections.listed(id);
            connection
                .consumer
                .await_data(call_for(id, true), &mut departure);
        }
        for &id in &self.blocked {
            let connection = self.connections.listed(id);
            connection
                .producer
                .await_room(call_for(id, true), &mut departure);
        }
        departure.settle().context(BARRIER_FAILED)?;
        self.polled.retain(|&Ring { id, .. }| {
            let connection = self.connections.listed(id);
            let news = has_news(connection);
            if news {
                connection.consumer.resume();
            } else {
                connection.attention = Attention::Asleep;
                if !std::mem::replace(&mut connection.listed_asleep, true) {
                    self.asleep.push(id);
                }
            }
            news
        });
        if !self.polled.is_empty() || self.room_returned() {
            return Ok(false);
        }
        self.set_timer()?;
        let mut idle = true;
        self.poller.ready(|_| idle = false)?;
        Ok(idle)
    }
}

impl Knock for ShmInterface {
    fn knock(&mut self, ConnectionId(id): ConnectionId) {
        if let Some(connection) = self.connections.get(id) {
            connection.knock();
        }
    }

    fn disarm(&mut self) {
        let now = Instant::now();
        while let Some(id) = self.asleep.pop() {
            let connection = self.connections.listed(id);
            connection.listed_asleep = false;
            if (connection.arrivals).length(connection.consumer.position(), now) < RECENT {
                self.attend(id);
            }
        }
        self.is_disarmed = false;
    }
}
