//! The table for short messages, which spares them gather lists and callbacks.

use super::ShmInterface;
use crate::connection::Connection;
use crate::direction::{INLINE_MAX, MAX_PAYLOAD};
use crate::ring::{Front, PAIR_PAYLOAD, Pushed, unlikely};
use polyrail_plugin_api::ConnectionId;
use polyrail_plugin_api::optional::{Arrived, Next, SHORT_HEADER, Short};

impl Short for ShmInterface {
    #[inline(always)]
    fn try_send_short(
        &mut self,
        id: ConnectionId,
        header: [u8; SHORT_HEADER],
        payload: &[u8],
    ) -> Option<bool> {
        (payload.len() <= PAIR_PAYLOAD).then_some(())?;
        let connection = self.connections.get(id.0)?;
        connection
            .producer
            .push_short(header, payload)
            .then_some(())?;
        Some(connection.producer.is_watched() || notify(connection))
    }

    /// A fault or a lack of room is met again by the send that follows.
    #[inline(always)]
    fn send_short(&mut self, id: ConnectionId, header: [u8; SHORT_HEADER], payload: &[u8]) -> bool {
        let Some(connection) = self
            .connections
            .get(id.0)
            .filter(|connection| connection.ending().is_none())
        else {
            return false;
        };
        if payload.len() > INLINE_MAX {
            return self.push_long(id.0, u128::from_ne_bytes(header), payload);
        }
        let is_pushed = connection.producer.push_short(header, payload)
            || push_after_report(connection, u128::from_ne_bytes(header), payload);
        is_pushed && (connection.producer.is_watched() || notify(connection))
    }

    #[inline(always)]
    fn try_take_short(&mut self, wants_more: bool) -> Option<Option<(ConnectionId, Arrived<'_>)>> {
        let (id, has_rung) = (self.latest, self.doorbell.has_rung());
        let consumer = &mut self.connections.get(id).filter(|_| !has_rung)?.consumer;
        let record = match consumer.front() {
            Front::Short(record) => record,
            Front::Empty => {
                let is_idle = match &self.polled[..] {
                    [ring] => ring.id == id,
                    rings => rings.iter().all(|ring| ring.lookout.is_unchanged()),
                };
                return is_idle.then_some(None);
            }
            _ => return None,
        };
        if wants_more {
            unlikely();
            consumer.is_last(record).then_some(())?;
        }
        Some(Some((ConnectionId(id), consumer.run_from(record).0)))
    }

    #[inline(always)]
    fn take_short(&mut self) -> Next<impl Iterator<Item = Arrived<'_>>> {
        if self.doorbell.has_rung() {
            return Next::Other;
        }
        match self.find_front() {
            (id, Front::Short(record)) => {
                self.latest = id;
                let (first, rest) = self.connections.listed(id).consumer.run_from(record);
                Next::Messages(ConnectionId(id), first, rest)
            }
            (_, Front::Empty) => Next::Nothing,
            _ => Next::Other,
        }
    }
}

/// It cannot panic, and its ABI tells the compiler so.
#[cold]
#[inline(never)]
extern "C" fn notify(connection: &mut Connection) -> bool {
    connection
        .producer
        .notify()
        .is_none_or(|call| connection.call(call))
}

/// The header is a number so that it stays in registers.
#[inline(never)]
fn push_after_report(connection: &mut Connection, header: u128, payload: &[u8]) -> bool {
    connection.producer.catch_up(payload.len()).is_ok()
        && connection
            .producer
            .push_short(header.to_ne_bytes(), payload)
}

impl ShmInterface {
    #[inline(never)]
    fn push_long(&mut self, id: u32, header: u128, payload: &[u8]) -> bool {
        let (header, connection) = (header.to_ne_bytes(), self.connections.listed(id));
        (INLINE_MAX + 1..=MAX_PAYLOAD).contains(&payload.len())
            && matches!(
                self.pool.push(id, connection, &header, payload.len(), [payload].into_iter()),
                Ok(Pushed::Done(call)) if call.is_none_or(|call| connection.call(call))
            )
    }

    /// Finds the first polled ring that is not empty, and puts it first.
    #[inline(always)]
    fn find_front(&mut self) -> (u32, Front) {
        let mut place = 0;
        while let Some(ring) = self.polled.get_mut(place) {
            if ring.lookout.is_unchanged() {
                place += 1;
                continue;
            }
            ring.lookout.forget();
            let (id, connection) = (ring.id, self.connections.listed(ring.id));
            match connection.consumer.front_of_any_length() {
                Front::Empty if connection.ending().is_none() => {
                    ring.watch(connection);
                    place += 1;
                }
                // Its loss is to be reported, which a busy peer before it would put off.
                Front::Empty => {
                    self.polled.swap(0, place);
                    return (id, Front::Other);
                }
                Front::ReportDue if !connection.corrupt => {
                    // The others come first then, so that a busy peer starves nobody.
                    if connection.consumer.has_had_turn() {
                        (place + 1..self.polled.len()).for_each(|at| self.polled.swap(at - 1, at));
                    }
                    connection.report();
                }
                front => {
                    self.polled.swap(0, place);
                    return (id, front);
                }
            }
        }
        (0, Front::Empty)
    }
}
