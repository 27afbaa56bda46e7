//! Carrying on with a new queue pair where one has given up.
//!
//! A device tries seven times and then fails its queue pair for good, so waits that outlast a long
//! outage would also make each lost packet cost seconds. Instead each end halts its queue pair, and
//! tells the other how many messages and packets it had accepted. What was not done is posted again
//! on a new pair, and nothing is done twice.

use super::Card;
use super::engine::{Engine, LinkId};
use super::link::{CREDITS, Far, Owner, Phase};
use super::request::{Kind, Request};
use crate::verbs::QueuePair;
use polyrail_plugin_api::{Error, Events, Result};

/// So many queue pairs in a row may fail. Datagrams then pass where their packets do not, as when a
/// switch has a smaller MTU.
const MOST_FAILURES: u32 = 8;
pub const PACKET_MASK: u32 = 0xff_ffff;

/// What one end of a link has accepted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Past {
    pub messages: u64,
    /// On its last queue pair, if the device tells.
    pub next_packet: Option<u32>,
}

impl Engine {
    /// Halts a link's queue pair so that another can take its place. If none may, `error` ends it.
    #[cold]
    pub fn interrupt(&mut self, id: LinkId, error: Error) {
        let link = &mut self.links[id.0];
        match link.phase {
            Phase::Mending | Phase::Broken(_) => {}
            Phase::Up if link.tag.is_some() && link.failures < MOST_FAILURES => {
                (link.phase, link.failures) = (Phase::Mending, link.failures + 1);
                self.halt(id);
            }
            _ => self.fail(id, error),
        }
    }

    /// Gives a link the queue pair that it needs.
    pub fn attach(&mut self, id: LinkId, pair: QueuePair) {
        let link = &mut self.links[id.0];
        if link.phase == Phase::Mending && link.pair.is_none() {
            self.by_number.insert(pair.number, id.0);
            (link.pair, link.phase) = (Some(pair), Phase::Joining);
            link.failures = link.failures.max(1);
        }
    }

    pub fn past(&self, id: LinkId) -> Past {
        self.links[id.0].past
    }

    /// Notes that a link's queue pair, whose card is `own`, has joined the peer's. What the peer's last
    /// one had done ends here.
    pub fn meet(
        &mut self,
        id: LinkId,
        own: &Card,
        peer: &Card,
        events: &mut Events<'_>,
    ) -> Result<()> {
        let link = &mut self.links[id.0];
        let posted = link.queue.iter().take(link.cut_short);
        let posted = Vec::from_iter(posted.map(|it| Step::of(it, link.far.mtu_shift)));
        let packets =
            (peer.past.next_packet).map(|next| next.wrapping_sub(link.packet) & PACKET_MASK);
        let messages = peer.past.messages.checked_sub(link.confirmed);
        let done = messages.and_then(|messages| count_done(&posted, packets, messages));
        let done = done.ok_or_else(|| {
            Error::unreachable(
                "the path was down, and the peer's device does not tell what it had done",
            )
        })?;
        let whole = posted[..done].iter().map(|it| it.packets).sum();
        let begun = packets.and_then(|packets| packets.checked_sub(whole));
        if let Some((step, begun)) = posted.get(done).zip(begun)
            && begun < step.packets
        {
            (self.outbox).shorten(&mut link.queue[done], begun << link.far.mtu_shift);
        }
        link.cut_short = 0;
        for (place, request) in std::mem::take(&mut link.queue).into_iter().enumerate() {
            match request.kind {
                // A peer may halt before it acknowledges the goodbye, so the marker before that stays.
                Kind::Marker if link.owner == Owner::Gone => link.queue.push_back(request),
                Kind::Credits | Kind::Marker => {}
                kind if kind.is_read() => link.queue.push_back(request),
                kind if place < done && kind.is_atomic() => {
                    let error =
                        Error::failed("the atomic was applied, but an outage lost its result");
                    self.outbox.fail(link, request, &error, events);
                }
                _ if place < done => self.outbox.succeed(link, request, events),
                _ => link.queue.push_back(request),
            }
        }
        // Each end has handed on all that it received, so only the messages left here hold credits.
        link.credits = CREDITS.saturating_sub((link.sent - link.confirmed) as u16);
        (link.owed, link.repaid, link.packet) = (0, link.confirmed, own.first_packet);
        link.far = Far {
            domain: peer.address.nonce,
            pair: (peer.address.pair, peer.first_packet),
            beacon: peer.beacon,
            mtu_shift: own.mtu_with(peer).ilog2(),
        };
        Ok(())
    }
}

/// What matters of a request that was under way.
#[derive(Clone, Copy)]
struct Step {
    packets: u32,
    is_message: bool,
    writes: bool,
}

impl Step {
    fn of(request: &Request, mtu_shift: u32) -> Self {
        Self {
            packets: request.packets(mtu_shift),
            is_message: request.kind.is_message(),
            writes: request.kind.writes() && !request.is_void,
        }
    }
}

/// How many of `steps` a peer has done that accepted so many of their packets and messages. The
/// packets count only if they agree with the messages. `None` if a write is left in doubt.
fn count_done(steps: &[Step], packets: Option<u32>, messages: u64) -> Option<usize> {
    // The packets and the messages before each step, and after the last.
    let mut sums = vec![(0, 0)];
    for step in steps {
        let (packets, messages) = sums[sums.len() - 1];
        sums.push((
            packets + u64::from(step.packets),
            messages + u64::from(step.is_message),
        ));
    }
    let by_messages = sums.iter().position(|sum| sum.1 == messages)?;
    let by_packets = packets
        .map(u64::from)
        .filter(|&it| it <= sums[steps.len()].0);
    let by_packets = by_packets.and_then(|packets| sums.iter().rposition(|sum| sum.0 <= packets));
    let agreed = by_packets.filter(|&count| sums[count].1 == messages);
    let mut in_doubt = steps[by_messages..].iter().take_while(|it| !it.is_message);
    agreed.or((!in_doubt.any(|it| it.writes)).then_some(by_messages))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Messages and writes of one packet; a capital is three.
    fn done(steps: &str, packets: Option<u32>, messages: u64) -> Option<usize> {
        let step = |letter: char| Step {
            packets: if letter.is_uppercase() { 3 } else { 1 },
            is_message: "mM".contains(letter),
            writes: "wW".contains(letter),
        };
        count_done(&Vec::from_iter(steps.chars().map(step)), packets, messages)
    }

    #[test]
    fn a_write_counts_as_done_only_with_its_last_packet() {
        let counts = [1, 2, 4, 5, 6].map(|packets| done("mwWwm", Some(packets), 1));
        assert_eq!(counts, [1, 2, 2, 3, 4].map(Some));
        assert_eq!(done("mwWwm", Some(7), 2), Some(5));
        assert_eq!(done("", None, 0), Some(0));
    }

    #[test]
    fn packets_that_make_no_sense_leave_only_the_messages_to_go_by() {
        for packets in [None, Some(99), Some(0)] {
            assert_eq!(done("wmMw", packets, 1), Some(2));
            assert_eq!(done("wmMw", packets, 2), None);
        }
        assert_eq!(done("mm", Some(2), 3), None);
    }
}
