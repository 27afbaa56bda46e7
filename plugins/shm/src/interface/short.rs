//! The table for short messages, which spares them gather lists and callbacks.

use super::ShmInterface;
use crate::lane::{INLINE_MAX, MAX_PAYLOAD};
use crate::link::Link;
use crate::ring::{Front, LINE_PAYLOAD, Pushed, consumer::Record};
use polyrail_plugin_api::ConnectionId;
use polyrail_plugin_api::optional::{Arrived, Next, SHORT_HEADER, Short};

impl Short for ShmInterface {
    #[inline(always)]
    fn send_short(&mut self, id: ConnectionId, header: [u8; SHORT_HEADER], payload: &[u8]) -> bool {
        let Some(link) = self.links.get(id.0).filter(|link| link.ending().is_none()) else {
            return false;
        };
        match payload.len() <= LINE_PAYLOAD && link.producer.push_short(header, payload) {
            true => link.producer.is_watched() || notify(link),
            false => self.push_slowly(id.0, u128::from_ne_bytes(header), payload),
        }
    }

    #[inline(always)]
    fn take_short(&mut self) -> Next<impl Iterator<Item = Arrived<'_>>> {
        if self.doorbell.has_rung() {
            return Next::Other;
        }
        let Some((&first, others)) = self.polled.split_first() else {
            return Next::Nothing;
        };
        let (id, record) = match self.links.get(first).map(|link| link.consumer.front()) {
            Some(Front::Short(record)) => return self.run_from(first, record),
            Some(Front::Empty) if others.is_empty() => return Next::Nothing,
            _ => match self.find_front() {
                (id, Front::Short(record)) => (id, record),
                (_, Front::Empty) => return Next::Nothing,
                _ => return Next::Other,
            },
        };
        self.run_from(id, record)
    }
}

#[cold]
#[inline(never)]
fn notify(link: &mut Link) -> bool {
    link.producer.notify().is_none_or(|call| link.call(call))
}

impl ShmInterface {
    /// The part that makes calls. The header is a number so that it stays in registers. A fault or
    /// a lack of room is met again by the send that follows.
    #[inline(never)]
    fn push_slowly(&mut self, id: u32, header: u128, payload: &[u8]) -> bool {
        let (header, link) = (header.to_ne_bytes(), self.links.listed(id));
        if payload.len() > INLINE_MAX {
            let parts = [payload].into_iter();
            return payload.len() <= MAX_PAYLOAD
                && matches!(
                    self.pool.push(id, link, &header, payload.len(), parts),
                    Ok(Pushed::Done(call)) if call.is_none_or(|call| link.call(call))
                );
        }
        let is_pushed = link.producer.push_short(header, payload)
            || (link.producer.catch_up(payload.len()).is_ok()
                && link.producer.push_short(header, payload));
        is_pushed && (link.producer.is_watched() || notify(link))
    }

    #[inline(always)]
    fn run_from(&mut self, id: u32, record: Record) -> Next<impl Iterator<Item = Arrived<'_>>> {
        let (first, rest) = self.links.listed(id).consumer.run_from(record);
        Next::Messages(ConnectionId(id), first, rest)
    }

    /// Finds the first polled ring that is not empty, and puts it first.
    #[inline(never)]
    fn find_front(&mut self) -> (u32, Front) {
        let mut place = 0;
        while let Some(&id) = self.polled.get(place) {
            let link = self.links.listed(id);
            match link.consumer.front_of_any_length() {
                Front::Empty if link.ending().is_none() => place += 1,
                // Its loss is to be reported, which a busy peer before it would put off.
                Front::Empty => {
                    self.polled.swap(0, place);
                    return (id, Front::Other);
                }
                Front::ReportDue if !link.corrupt => {
                    link.report();
                    // The others come first now, so that a busy peer starves nobody.
                    if place + 1 < self.polled.len() {
                        self.polled[place..].rotate_left(1);
                    }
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
