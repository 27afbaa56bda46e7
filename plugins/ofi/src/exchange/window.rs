//! The order and flow of one connection's packets, in both directions. It does no I/O.
//!
//! The fabric loses nothing, so nothing is sent twice. But it may reorder, and a provider buffers
//! without limit what its program does not take. So packets are numbered, and a sender stays within
//! a window of what the receiver's host has taken. Counts wrap around.
#![forbid(unsafe_code)]

use crate::wire::Header;
use polyrail_plugin_api::optional::Position;
use rustc_hash::FxHashMap;

#[inline]
pub fn is_before(count: u32, other: u32) -> bool {
    (other.wrapping_sub(count) as i32) > 0
}

pub struct Window {
    size: u32,
    pub sent: u32,
    /// How many of those the peer's host is known to have taken.
    credited: u32,
    /// How many of those are known to have arrived, and how many the peer was last asked about.
    pub confirmed: u32,
    asked: u32,
    /// `sent`, without wrapping.
    total: u64,
    /// How many packets have arrived with none missing before them.
    pub arrived: u32,
    consumed: u32,
    /// `consumed`, as the peer was last told.
    told: u32,
    /// The peer wants to hear when this many have arrived.
    awaited: Option<u32>,
    early: FxHashMap<u32, Box<[u8]>>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Arrival {
    InOrder,
    /// It was copied, and will come from [`Window::next_in_order`].
    Early,
    /// No honest peer sends this number now.
    Impossible,
}

impl Window {
    pub fn new(size: u32) -> Self {
        Self {
            size,
            sent: 0,
            credited: 0,
            confirmed: 0,
            asked: 0,
            total: 0,
            awaited: None,
            arrived: 0,
            consumed: 0,
            told: 0,
            early: FxHashMap::default(),
        }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.sent.wrapping_sub(self.credited) < self.size
    }

    /// The number of a new packet, for which there must be room.
    #[inline]
    pub fn number(&mut self) -> u32 {
        self.total += 1;
        let next = self.sent.wrapping_add(1);
        std::mem::replace(&mut self.sent, next)
    }

    /// The count to put in a packet that is leaving.
    #[inline]
    pub fn tell(&mut self) -> u32 {
        self.told = self.consumed;
        self.told
    }

    /// Takes the count from any of the peer's packets. Says whether it was news.
    #[inline]
    pub fn credit(&mut self, consumed: u32) -> bool {
        let gain = consumed.wrapping_sub(self.credited) & Header::CONSUMED_MASK;
        let is_news = gain != 0 && gain <= self.sent.wrapping_sub(self.credited);
        if is_news {
            self.credited = self.credited.wrapping_add(gain);
            self.confirm(self.credited);
        }
        is_news
    }

    /// The peer has this many packets. An older count, or an impossible one, changes nothing.
    #[inline]
    pub fn confirm(&mut self, arrived: u32) {
        if self.sent.wrapping_sub(arrived) < self.sent.wrapping_sub(self.confirmed) {
            self.confirmed = arrived;
        }
    }

    pub fn position(&self) -> Position {
        let unconfirmed = self.sent.wrapping_sub(self.confirmed);
        Position {
            sent: self.total,
            delivered: self.total - u64::from(unconfirmed),
        }
    }

    /// The count to ask the peer to confirm, unless it has done so or has been asked.
    pub fn question(&mut self) -> Option<u32> {
        let is_new = std::mem::replace(&mut self.asked, self.sent) != self.sent;
        (is_new && self.confirmed != self.sent).then_some(self.sent)
    }

    /// The peer has asked. Its question may have overtaken the packets, or a later question.
    pub fn expect(&mut self, count: u32) {
        if self.awaited.is_none_or(|awaited| is_before(awaited, count)) {
            self.awaited = Some(count);
        }
    }

    /// The count to tell the peer, once it has reached what the peer asked about.
    #[inline]
    pub fn answer(&mut self) -> Option<u32> {
        let reached = self
            .awaited
            .take_if(|awaited| !is_before(self.arrived, *awaited));
        reached.map(|_| self.arrived)
    }

    #[inline]
    pub fn arrive(&mut self, number: u32, packet: &[u8]) -> Arrival {
        let place = number.wrapping_sub(self.consumed) & Header::NUMBER_MASK;
        let number = self.consumed.wrapping_add(place);
        if place >= self.size || place < self.arrived.wrapping_sub(self.consumed) {
            Arrival::Impossible
        } else if number == self.arrived {
            self.arrived = number.wrapping_add(1);
            Arrival::InOrder
        } else if self.early.insert(number, packet.into()).is_none() {
            Arrival::Early
        } else {
            Arrival::Impossible
        }
    }

    /// An early packet whose turn has come.
    #[inline]
    pub fn next_in_order(&mut self) -> Option<Box<[u8]>> {
        if self.early.is_empty() {
            return None;
        }
        let packet = self.early.remove(&self.arrived)?;
        self.arrived = self.arrived.wrapping_add(1);
        Some(packet)
    }

    /// The host has taken a packet. Says whether the peer must be told without waiting for a reply.
    #[inline]
    pub fn consume(&mut self) -> bool {
        self.consumed = self.consumed.wrapping_add(1);
        self.consumed.wrapping_sub(self.told) >= self.size / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn near_wrapping() -> Window {
        let at = u32::MAX - 100;
        Window {
            sent: at,
            credited: at,
            confirmed: at,
            asked: at,
            arrived: at,
            consumed: at,
            told: at,
            ..Window::new(8)
        }
    }

    #[test]
    fn shuffled_packets_and_credits_arrive_in_order_within_the_window() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut sender, mut receiver) = (near_wrapping(), near_wrapping());
            let (mut packets, mut credits, mut waiting) = (Vec::new(), Vec::new(), Vec::new());
            let (mut sent, mut taken) = (0u8, 0u8);
            for _ in 0..20_000 {
                match random.u8(..4) {
                    0 if sender.has_room() && sent < 250 => {
                        packets.push((sender.number() & Header::NUMBER_MASK, sent));
                        sent += 1;
                    }
                    1 if !packets.is_empty() => {
                        let (number, byte) = packets.swap_remove(random.usize(..packets.len()));
                        match receiver.arrive(number, &[byte]) {
                            Arrival::InOrder => waiting.push(byte),
                            other => assert_eq!(other, Arrival::Early),
                        }
                        waiting.extend(std::iter::from_fn(|| Some(receiver.next_in_order()?[0])));
                    }
                    2 if !waiting.is_empty() => {
                        assert_eq!(waiting.remove(0), taken);
                        taken += 1;
                        credits.extend(
                            receiver
                                .consume()
                                .then(|| receiver.tell() & Header::CONSUMED_MASK),
                        );
                    }
                    3 if !credits.is_empty() => {
                        sender.credit(credits.swap_remove(random.usize(..credits.len())));
                    }
                    _ => assert!(sent - taken <= 8),
                }
            }
            assert_eq!(taken, 250);
        }
    }

    #[test]
    fn a_question_that_overtakes_the_packets_is_answered_when_they_have_come() {
        let (mut sender, mut receiver) = (near_wrapping(), near_wrapping());
        let numbers = [sender.number(), sender.number()];
        receiver.expect(sender.question().unwrap());
        assert_eq!(sender.question(), None);
        for number in numbers {
            assert_eq!((receiver.answer(), sender.position().delivered), (None, 0));
            receiver.arrive(number, &[]);
        }
        sender.confirm(receiver.answer().unwrap());
        sender.confirm(numbers[1]);
        assert_eq!(
            sender.position(),
            Position {
                sent: 2,
                delivered: 2
            }
        );
    }

    #[test]
    fn repeats_overruns_and_false_credit_are_refused() {
        let mut window = Window::new(8);
        let arrivals = [0, 0, 2, 2, 8, u32::MAX].map(|number| window.arrive(number, &[]));
        use Arrival::*;
        assert_eq!(
            arrivals,
            [
                InOrder, Impossible, Early, Impossible, Impossible, Impossible
            ]
        );
        window.number();
        assert_eq!(
            [2, 1, 1, 0].map(|count| window.credit(count)),
            [false, true, false, false]
        );
    }
}
