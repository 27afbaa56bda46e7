//! The commonest arrival: a whole tagged message for the oldest receive, which needs only a copy.

use super::credit::Credit;
use super::matching::Posted;
use super::queue::Queue;
use super::{Completion, Event, Link, LinkId, Outcome, Phase, Receive, State, cost};
use crate::wire::Frame;

/// All that such messages on one link touch.
pub(crate) struct Inlet<'a> {
    link: &'a mut Link,
    credit: &'a mut Credit,
    posted: &'a mut Posted<Receive>,
    events: &'a mut Queue<Event>,
}

impl State {
    /// The inlet of one of a port's links, if that is open.
    #[inline(always)]
    pub fn inlet(&mut self, port: usize, link: LinkId) -> Option<Inlet<'_>> {
        let link = self.links.get_mut(link)?;
        if link.port != port || !matches!(link.phase, Phase::Open { .. }) {
            return None;
        }
        link.heard = true;
        Some(Inlet {
            credit: &mut self.peers[link.peer?].credit,
            link,
            posted: &mut self.posted,
            events: &mut self.events,
        })
    }
}

impl Inlet<'_> {
    /// Ends a receive, or does nothing and gives `false`. It queues the event, unless none is older
    /// and `settle` takes the end.
    #[inline(always)]
    pub fn receive(
        &mut self,
        header: &[u8],
        payload: &[u8],
        settle: impl FnOnce(u64, Outcome) -> bool,
    ) -> bool {
        let Some((cookie, outcome)) = self.receive_unreported(header, payload) else {
            return false;
        };
        if !(self.events.is_empty() && settle(cookie, outcome)) {
            (self.events).push_with(|| Event::Completed(Completion::new(cookie, outcome, None)));
        }
        true
    }

    /// The same, and gives the cookie and outcome in place of the event.
    #[inline(always)]
    pub fn receive_unreported(&mut self, header: &[u8], payload: &[u8]) -> Option<(u64, Outcome)> {
        let (tag, length) = (Frame::decode_tag(header)?, payload.len());
        if !self.credit.is_ample(cost(length)) {
            return None;
        }
        let fits = |receive: &Receive| receive.buffer.is_bare() && receive.buffer.len() >= length;
        let Receive { buffer, cookie } = self.posted.take_oldest(tag, fits)?;
        // A bare buffer owns nothing.
        let buffer = std::mem::ManuallyDrop::new(buffer);
        self.credit.spend(cost(length));
        self.link.received += 1;
        self.link.meter.count_received(length);
        buffer.fill(payload);
        Some((cookie, Outcome { length, value: tag }))
    }
}
