//! The queue pairs that a `ud` interface opens for its own puts, gets and atomics.
//!
//! They carry no messages, so one can be dropped as soon as its writes have landed, and neither
//! host need know. There are at most `ib.pairs`, and the least recently used makes way.

use super::lender::{CARD, CARD_IF_FREE, FAILED, FULL, RECALL};
use super::seats::Seats;
use crate::datagram::{Heard, Hub, Name};
use crate::port::{Address, Port};
use crate::rdma::Need;
use crate::reliable::{Card, Doubts, Engine, LinkId, Notice, Owner, Role};
use polyrail_plugin_api::{ConnectionId, Error, Events, Result, Sent};
use polyrail_plugin_kit::Poller;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

/// How many progress calls a new pair waits for its first operation before it makes way.
const GRACE: u8 = 16;

struct Loan {
    peer: Address,
    need: Need,
    /// The datagram link to the lender, which is also the link's tag. There is none without a seat.
    channel: Option<Name>,
    /// This end's card, until the lender has answered it, and whether it has been sent.
    card: Option<(Card, bool)>,
    grace: u8,
    /// It takes no more operations.
    is_sealed: bool,
}

pub struct Borrower {
    pub engine: Engine,
    port: Arc<Port>,
    seats: Seats<ConnectionId>,
    loans: FxHashMap<ConnectionId, Loan>,
    channels: FxHashMap<Name, ConnectionId>,
    /// The loans that have a card to send, and those that must end.
    asking: Vec<ConnectionId>,
    leaving: Vec<ConnectionId>,
    /// Peers that had no pair to spare. Only an operation that needs one asks them again.
    crowded: FxHashSet<ConnectionId>,
    /// The connections that a pair's failure has broken.
    pub failures: Vec<(ConnectionId, Error)>,
    pub opened: u64,
}

impl Borrower {
    pub fn new(port: &Arc<Port>, poller: &Poller) -> Result<Self> {
        Ok(Self {
            engine: Engine::new(&port.domain, port.options, poller, Role::Accesses)?,
            port: port.clone(),
            seats: Seats::new(port.options.pairs),
            loans: FxHashMap::default(),
            channels: FxHashMap::default(),
            asking: Vec::new(),
            leaving: Vec::new(),
            crowded: FxHashSet::default(),
            failures: Vec::new(),
            opened: 0,
        })
    }

    /// The connection whose loan a datagram link serves.
    pub fn connection_of(&self, channel: Name) -> Option<ConnectionId> {
        self.channels.get(&channel).copied()
    }

    fn link_of(&self, id: ConnectionId) -> Option<LinkId> {
        self.engine.find(self.loans.get(&id)?.channel?)
    }

    /// The puts that a connection would leave in doubt if it were released now.
    pub fn doubts(&self, id: ConnectionId) -> Doubts {
        let bequest = || {
            self.engine
                .bequests
                .get(&self.loans.get(&id)?.channel?)
                .cloned()
        };
        let current = self.link_of(id).map(|link| self.engine.doubts(link));
        current.or_else(bequest).unwrap_or_default()
    }

    /// Starts an operation, or sees to it that the connection gets a pair. `name` is its own link.
    #[inline]
    pub fn access(
        &mut self,
        hub: &Hub,
        (id, name): (ConnectionId, Name),
        need: Need,
        start: impl FnOnce(&mut Engine, LinkId) -> Result<Sent>,
    ) -> Result<Sent> {
        let Some(loan) = self.loans.get_mut(&id) else {
            return self.borrow(hub, (id, name), need);
        };
        let link = loan.channel.and_then(|tag| self.engine.find(tag));
        let Some(link) = link.filter(|_| !loan.is_sealed) else {
            return Ok(Sent::WouldBlock);
        };
        let sent = start(&mut self.engine, link)?;
        if sent == Sent::Taken && need != Need::None {
            loan.grace = 0;
            self.seats.touch(id);
        }
        Ok(sent)
    }

    #[cold]
    fn borrow(&mut self, hub: &Hub, (id, name): (ConnectionId, Name), need: Need) -> Result<Sent> {
        let peer = hub
            .peer(name)
            .filter(|_| self.failures.iter().all(|it| it.0 != id));
        let peer = peer.ok_or_else(|| Error::unreachable("the connection has ended"))?;
        match need {
            Need::None => return Ok(Sent::Taken),
            Need::Slight if self.seats.is_full() || self.crowded.contains(&id) => {
                return Err(Error::unavailable(
                    "every queue pair is in use; see ib.pairs",
                ));
            }
            Need::Slight | Need::Certain => self.crowded.remove(&id),
        };
        let loan = Loan {
            peer,
            need,
            channel: None,
            card: None,
            grace: GRACE,
            is_sealed: false,
        };
        self.loans.insert(id, loan);
        if self.seats.request(id) {
            self.seat(hub, id);
        }
        self.leaving.extend(self.seats.next_to_leave());
        Ok(Sent::WouldBlock)
    }

    fn seat(&mut self, hub: &Hub, id: ConnectionId) {
        let asked = self.ask(hub, id);
        self.failures.extend(asked.err().map(|error| (id, error)));
    }

    /// Makes a queue pair for a loan that has a seat, in place of any last one.
    fn ask(&mut self, hub: &Hub, id: ConnectionId) -> Result<()> {
        let Some(loan) = self.loans.get_mut(&id) else {
            return Ok(());
        };
        let pair = self.engine.new_pair()?;
        loan.card = Some((Card::new(&self.port, &pair, &self.engine.beacon)?, false));
        match loan.channel.and_then(|tag| self.engine.find(tag)) {
            Some(link) => self.engine.attach(link, pair),
            None => {
                let channel = hub.attend(|links| links.open_aside(&loan.peer.to_bytes()))?;
                self.engine.add(pair, Some(channel), Owner::Borrower);
                self.channels.insert(*loan.channel.insert(channel), id);
            }
        }
        self.opened += 1;
        self.asking.push(id);
        Ok(())
    }

    /// Takes what has come on a link to a lender.
    pub fn hear(&mut self, hub: &Hub, channel: Name, heard: Heard, events: &mut Events<'_>) {
        let Some((id, link)) = self.connection_of(channel).zip(self.engine.find(channel)) else {
            return;
        };
        let result = match heard.as_ref().map(|(header, body)| (&header[..], body)) {
            Ok((CARD, body)) => self.join(id, link, body, events),
            Ok((RECALL, _)) => return self.leaving.push(id),
            Ok((FULL, _)) if self.loans[&id].need == Need::Slight => {
                self.release(hub, id, events);
                return self.crowded.extend([id]);
            }
            Ok((FAILED, why)) => Err(Error::unreachable(format!(
                "the peer has no queue pair to give: {}",
                String::from_utf8_lossy(why).escape_debug()
            ))),
            Ok(_) => Err(Error::invalid("the peer's handshake is malformed")),
            Err(reason) => Err(Error::unreachable(reason)),
        };
        result.unwrap_or_else(|error| self.engine.fail(link, error));
    }

    fn join(
        &mut self,
        id: ConnectionId,
        link: LinkId,
        card: &[u8],
        events: &mut Events<'_>,
    ) -> Result<()> {
        let own = self.loans.get_mut(&id).and_then(|loan| {
            loan.need = Need::Certain;
            loan.card.take()
        });
        if let (Some((own, _)), Some(pair)) = (own, self.engine.joining(link)) {
            let theirs = Card::parse(card)?;
            own.join(&self.port, pair, &theirs)?;
            self.engine.meet(link, &own, &theirs, events)?;
            self.engine.establish(link, events);
        }
        Ok(())
    }

    /// Drops a connection's pair, or its claim to one, and hands back its tokens.
    pub fn release(&mut self, hub: &Hub, id: ConnectionId, events: &mut Events<'_>) {
        if let Some(link) = self.link_of(id) {
            self.engine.disconnect(link, events);
        }
        self.crowded.remove(&id);
        self.failures.retain(|it| it.0 != id);
        let Some(loan) = self.loans.remove(&id) else {
            return;
        };
        if let Some(channel) = loan.channel {
            self.channels.remove(&channel);
            self.engine.bequests.remove(&channel);
            hub.abandon(channel);
        }
        self.leaving.retain(|&other| other != id);
        if let Some(next) = self.seats.release(id) {
            self.seat(hub, next);
        }
        self.leaving.extend(self.seats.next_to_leave());
    }

    pub fn release_all(&mut self, hub: &Hub, events: &mut Events<'_>) {
        // Those that wait go first, so that none is given a seat.
        let mut ids = Vec::from_iter(
            self.loans
                .iter()
                .map(|(id, it)| (it.channel.is_some(), *id)),
        );
        ids.sort_by_key(|it| it.0);
        ids.into_iter()
            .for_each(|it| self.release(hub, it.1, events));
    }

    #[inline]
    pub fn progress(
        &mut self,
        hub: &Hub,
        events: &mut Events<'_>,
        housekeeping: bool,
    ) -> Result<bool> {
        let moved = self.engine.progress(events, housekeeping)?;
        let is_busy = self.asking.len() + self.leaving.len() + self.engine.notices.len() > 0;
        Ok((is_busy && self.tend(hub, events)) | moved)
    }

    #[cold]
    fn tend(&mut self, hub: &Hub, events: &mut Events<'_>) -> bool {
        let mut moved = false;
        while let Some((tag, notice)) = self.engine.notices.pop_front() {
            match (self.connection_of(tag), notice) {
                (Some(id), Notice::NeedsPair) => self.seat(hub, id),
                (Some(id), Notice::Ended(error)) => self.failures.push((id, error)),
                _ => {}
            }
        }
        for id in self.leaving.clone() {
            let (Some(link), Some(loan)) = (self.link_of(id), self.loans.get_mut(&id)) else {
                continue;
            };
            if loan.grace > 0 {
                let is_up = self.engine.is_up(link);
                (loan.grace, moved) = (loan.grace - u8::from(is_up), moved || is_up);
                continue;
            }
            loan.is_sealed = true;
            if self.engine.drain(link) {
                self.release(hub, id, events);
                moved = true;
            }
        }
        self.asking.retain(|id| {
            let Some(Loan {
                channel: Some(channel),
                card: Some((card, is_sent @ false)),
                need,
                ..
            }) = self.loans.get_mut(id)
            else {
                return false;
            };
            let header = if *need == Need::Slight {
                CARD_IF_FREE
            } else {
                CARD
            };
            let body = card.to_bytes();
            let fill = |room: &mut [u8]| room.copy_from_slice(&body);
            *is_sent = hub.send(*channel, header, body.len(), fill) != Ok(Sent::WouldBlock);
            !*is_sent
        });
        moved
    }

    /// Prepares to sleep, unless there is work now.
    pub fn arm(&mut self) -> Result<bool> {
        let is_due = |&id: &ConnectionId| {
            !self.loans[&id].is_sealed && self.link_of(id).is_some_and(|it| self.engine.is_up(it))
        };
        Ok(self.failures.is_empty() && !self.leaving.iter().any(is_due) && self.engine.arm()?)
    }
}
