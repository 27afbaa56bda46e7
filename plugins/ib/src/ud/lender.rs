//! The queue pairs that peers put and get through. They have no queue to tend, so the helper thread
//! makes them while the program is away.
//!
//! A borrower opens a datagram link aside and sends its card. Closing that link ends the loan.

use super::seats::Seats;
use crate::datagram::{Event, Links, Name, Service};
use crate::port::Port;
use crate::reliable::Card;
use crate::verbs::{Beacon, Channel, CompletionQueue, QueuePair, Shape};
use ibverbs_sys::ibv_qp_cap;
use polyrail_plugin_api::{Result, Sent};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// The headers of the messages. A card asks for a pair or grants one, and a second replaces the first.
pub const CARD: &[u8] = b"c";
/// As `CARD`, but only if no other peer must give way. Otherwise the answer is `FULL`.
pub const CARD_IF_FREE: &[u8] = b"f";
pub const FULL: &[u8] = b"n";
/// Asks the borrower to finish what it has begun, and to end the loan.
pub const RECALL: &[u8] = b"r";
/// The payload says why there is no pair.
pub const FAILED: &[u8] = b"x";

enum Loan {
    Waiting(Card),
    Made(QueuePair),
}

pub struct Lender {
    port: Arc<Port>,
    seats: Seats<Name>,
    loans: FxHashMap<Name, Loan>,
    /// Made for the first loan. Nothing is ever posted, but a queue pair needs a completion queue.
    common: Option<(CompletionQueue, Beacon)>,
    unsent: Vec<(Name, &'static [u8], Vec<u8>)>,
}

impl Lender {
    pub fn new(port: &Arc<Port>) -> Self {
        Self {
            port: port.clone(),
            // A peer's own setting decides whether it asks.
            seats: Seats::new(port.options.pairs.max(1)),
            loans: FxHashMap::default(),
            common: None,
            unsent: Vec::new(),
        }
    }

    fn on_card(&mut self, name: Name, card: Card, is_modest: bool) {
        match self.loans.get(&name) {
            Some(Loan::Made(_)) => self.lend(name, &card),
            Some(Loan::Waiting(_)) => {}
            None if is_modest && self.seats.is_full() => self.unsent.push((name, FULL, Vec::new())),
            None if self.seats.request(name) => self.lend(name, &card),
            None => drop(self.loans.insert(name, Loan::Waiting(card))),
        }
    }

    fn lend(&mut self, name: Name, theirs: &Card) {
        let (header, body) = match self.make_pair(name, theirs) {
            Ok(own) => (CARD, own.to_bytes()),
            Err(error) => (FAILED, error.message().bytes().take(200).collect()),
        };
        self.unsent.push((name, header, body));
    }

    fn make_pair(&mut self, name: Name, theirs: &Card) -> Result<Card> {
        let next_packet = match self.loans.remove(&name) {
            Some(Loan::Made(last)) => {
                last.halt();
                last.next_packet()
            }
            _ => None,
        };
        let domain = &self.port.domain;
        let (completions, beacon) = match &mut self.common {
            Some(common) => common,
            none => none.insert((
                CompletionQueue::new(&Channel::new(domain)?, 1)?,
                Beacon::new(domain)?,
            )),
        };
        let pair = QueuePair::new(Shape {
            reliable: true,
            sends: completions,
            receives: completions,
            shared: None,
            capacity: ibv_qp_cap {
                max_send_wr: 1,
                max_recv_wr: 1,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
        })?;
        let mut own = Card::new(&self.port, &pair, beacon)?;
        own.past.next_packet = next_packet;
        own.join(&self.port, &pair, theirs)?;
        self.loans.insert(name, Loan::Made(pair));
        Ok(own)
    }

    fn on_end(&mut self, name: Name) {
        self.loans.remove(&name);
        if let Some(next) = self.seats.release(name)
            && let Some(Loan::Waiting(card)) = self.loans.remove(&next)
        {
            self.lend(next, &card);
        }
    }
}

impl Service for Lender {
    #[inline]
    fn serve(&mut self, links: &mut Links) {
        let mut hear = |name, event: Event<'_>| match event {
            Event::Message(header @ (CARD | CARD_IF_FREE), body) => match Card::parse(body) {
                Ok(card) => self.on_card(name, card, header == CARD_IF_FREE),
                Err(error) => self.unsent.push((name, FAILED, error.message().into())),
            },
            Event::Lost(..) => self.on_end(name),
            Event::Opened | Event::Message(..) => {}
        };
        while links.deliver_aside(&mut hear).is_some() {}
        while let Some(name) = self.seats.next_to_leave() {
            self.unsent.push((name, RECALL, Vec::new()));
        }
        self.unsent.retain(|(name, header, body)| {
            let fill = |room: &mut [u8]| room.copy_from_slice(body);
            links.send(*name, header, body.len(), fill) == Ok(Sent::WouldBlock)
        });
    }

    fn pairs(&self) -> usize {
        self.seats.taken()
    }
}
