//! The path of a message that travels in the ring.

use super::ShmInterface;
use crate::link::Link;
use crate::{
    lane::{FEW, INLINE_MAX},
    ring::{Front, LINE_PAYLOAD},
};
use polyrail_plugin_api::ConnectionId;
use polyrail_plugin_api::optional::{Arrived, Next, SHORT_HEADER, Short};

impl Short for ShmInterface {
    #[inline(always)]
    fn send_short(&mut self, id: ConnectionId, header: [u8; SHORT_HEADER], payload: &[u8]) -> bool {
        let Some(link) = self.links.get(id.0).filter(|link| link.ending().is_none()) else {
            return false;
        };
        // Apart, so that each is compiled for its lengths.
        let pushed = match payload.len() {
            length if length <= LINE_PAYLOAD => link.producer.push_short(header, payload),
            ..=FEW => link.producer.push_short(header, payload),
            _ => false,
        };
        match pushed {
            true => link.producer.is_watched() || notify(link),
            false => push_slowly(link, u128::from_ne_bytes(header), payload),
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
        let (id, record) = match self.links.get(first).map(|link| link.consumer.take_short()) {
            Some(Front::Short(record)) => (first, record),
            Some(Front::Empty) if others.is_empty() => return Next::Nothing,
            _ => match self.take_from_any() {
                (id, Front::Short(record)) => (id, record),
                (_, Front::Empty) => return Next::Nothing,
                _ => return Next::Other,
            },
        };
        let (first, rest) = self.links.listed(id).consumer.run_from(record);
        Next::Messages(ConnectionId(id), first, rest)
    }
}

/// The part that makes calls. The header is a number so that it stays in registers.
#[inline(never)]
fn push_slowly(link: &mut Link, header: u128, payload: &[u8]) -> bool {
    let header = header.to_ne_bytes();
    if payload.len() > INLINE_MAX {
        return false;
    }
    if link.producer.push_short(header, payload) {
        return link.producer.is_watched() || notify(link);
    }
    // A fault is met again by the send that follows, which also takes what needs the window.
    link.producer.catch_up(payload.len()).is_ok()
        && link.producer.push_short(header, payload)
        && (link.producer.is_watched() || notify(link))
}

#[cold]
#[inline(never)]
fn notify(link: &mut Link) -> bool {
    link.producer.notify().is_none_or(|call| link.call(call))
}

impl ShmInterface {
    /// Finds the first polled ring that is not empty, and puts it first.
    #[inline(never)]
    fn take_from_any(&mut self) -> (u32, Front) {
        let mut place = 0;
        while let Some(&id) = self.polled.get(place) {
            let link = self.links.listed(id);
            match link.consumer.take_short() {
                Front::Empty if link.ending().is_none() => place += 1,
                // Its loss is to be reported, which a busy peer before it would put off.
                Front::Empty => {
                    self.polled.swap(0, place);
                    return (id, Front::Other);
                }
                Front::ReportDue if !link.corrupt => {
                    if let Some(call) = link.consumer.report() {
                        link.call(call);
                    }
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
