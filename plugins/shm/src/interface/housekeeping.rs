//! The work too slow for each progress call: sockets and the clock.

use super::{Ring, ShmInterface, pool};
use crate::connection::{Connection, Contact};
use crate::dial::Dial;
use crate::direction::Direction;
use crate::listener::{Arrival, refuse};
use crate::poller::{Poller, Source};
use crate::watch::{Call, Departure};
use polyrail_plugin_api::{ConnectionId, Events, Result};
use polyrail_plugin_kit::Alarm;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

/// How often the clock's work is done while the worker spins.
const TICK: Duration = Duration::from_millis(1);
/// How soon a sleeping worker tries again to connect or accept.
const RETRY: Duration = Duration::from_millis(5);

/// Wakes a sleeping worker for work that no descriptor announces.
pub struct Timer {
    alarm: Alarm,
    due: Option<Instant>,
}

impl Timer {
    pub fn new(poller: &Poller) -> Result<Self> {
        let alarm = Alarm::new()?;
        poller.add_timer(&alarm)?;
        Ok(Self { alarm, due: None })
    }

    /// Makes sure that it fires within `delay`.
    fn fire_within(&mut self, delay: Duration) -> Result<()> {
        let due = Instant::now() + delay;
        if self.due.is_none_or(|earlier| due < earlier) {
            self.alarm.set(delay)?;
            self.due = Some(due);
        }
        Ok(())
    }

    fn acknowledge(&mut self) {
        if self.alarm.take_ring() {
            self.due = None;
        }
    }
}

impl ShmInterface {
    /// Says whether anything happened that the host would act on.
    #[inline(never)]
    pub(super) fn keep_house(&mut self, events: &mut Events<'_>) -> Result<bool> {
        self.poller.clone().ready(|source| self.handle(source))?;
        let mut moved = self.room_returned();
        let now = Instant::now();
        if now - self.last_tick >= TICK {
            self.last_tick = now;
            self.ticks = self.ticks.wrapping_add(1);
            self.listener.tick(now);
            moved |= self.redial(events);
            self.pool.trim(&mut self.connections, now);
            self.doze(now)?;
        }
        for arrival in std::mem::take(&mut self.listener.arrivals) {
            self.greet(arrival, events);
            moved = true;
        }
        Ok(moved)
    }

    fn handle(&mut self, source: Source) {
        match source {
            Source::Socket(id) => {
                if let Some(connection) = self.connections.get(id) {
                    connection.hear();
                }
                self.attend(id);
            }
            Source::Newcomer(serial) => self.listener.hear(serial),
            Source::Listener => self.listener.accept(),
            Source::Timer => self.timer.acknowledge(),
        }
    }

    /// Before sleeping.
    pub(super) fn set_timer(&mut self) -> Result<()> {
        if !self.dials.is_empty() || self.listener.is_short() {
            self.timer.fire_within(RETRY)
        } else if self.pool.holds_pages() {
            self.timer.fire_within(pool::LINGER)
        } else {
            Ok(())
        }
    }

    fn greet(&mut self, Arrival { contact, segment }: Arrival, events: &mut Events<'_>) {
        let Some(ConnectionId(id)) = events.accepted() else {
            if let Ok(contact) = contact {
                refuse(contact.socket, "its worker takes no more connections");
            }
            return;
        };
        if let Ok(contact) = &contact {
            contact.socket.report_as(Some(Source::Socket(id)));
        }
        let [incoming, outgoing] = Direction::pair(segment);
        let membarrier = self.membarrier && contact.is_ok();
        let mut connection = Connection::new(
            contact,
            [outgoing, incoming],
            membarrier,
            self.gates.as_ref(),
        );
        if connection.ending().is_some() {
            // The peer may not have seen the refusal. Asking for a call makes sure that each of its
            // sends is either read from the ring now, or calls and so finds the socket closed.
            let (call, mut departure) = (
                Call {
                    bit: 0,
                    asleep: true,
                },
                Departure::default(),
            );
            connection.consumer.await_data(call, &mut departure);
            // Only `membarrier` can fail.
            let _ = departure.settle();
        }
        connection.welcome(self.doorbell_file.as_fd());
        self.install(id, connection);
    }

    /// Opens the connection, or keeps the dial for later and gives `false`.
    pub(super) fn advance(&mut self, id: u32, mut dial: Dial) -> Result<bool> {
        let Some((socket, segment)) = dial.attempt(self.doorbell_file.as_fd())? else {
            self.dials.push((id, dial));
            return Ok(false);
        };
        drop(dial);
        let socket = self.poller.add(socket, Source::Socket(id))?;
        let contact = Contact {
            socket,
            doorbell: None,
        };
        let connection = Connection::new(
            Ok(contact),
            Direction::pair(segment),
            self.membarrier,
            self.gates.as_ref(),
        );
        self.install(id, connection);
        Ok(true)
    }

    fn redial(&mut self, events: &mut Events<'_>) -> bool {
        let mut moved = false;
        for (id, dial) in std::mem::take(&mut self.dials) {
            moved |= self.advance(id, dial).unwrap_or_else(|error| {
                events.lost(ConnectionId(id), error);
                true
            });
        }
        moved
    }

    fn install(&mut self, id: u32, connection: Connection) {
        let index = id as usize;
        if self.connections.0.len() <= index {
            self.connections.0.resize_with(index + 1, || None);
        }
        self.polled.push(Ring::new(id, &connection));
        self.connections.0[index] = Some(connection);
    }
}
