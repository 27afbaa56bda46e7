//! Carrying on when one of a peer's rails is lost.
//!
//! Both ends count a link's frames, so no header carries a number. When a link is lost, each end
//! tells the other on a surviving link how many frames it got, and the other sends the rest there.

use super::inbound::Fault;
use super::journal::{Entry, Journal, Kept};
use super::{Chore, LinkId, OpId, PeerId, Phase, Route, State};
use crate::Error;
use crate::wire::Frame;
use polyrail_loader::abi::DeviceFlags;
use std::time::{Duration, Instant};

/// How often a lost rail is dialled again while there is bulk data for it.
pub(crate) const REDIAL_PERIOD: Duration = Duration::from_secs(1);

/// A lost link whose peer has not yet said what it got.
pub(crate) struct Severed {
    pub name: u64,
    pub journal: Journal,
    pub was_lane: bool,
    pub cause: String,
}

impl State {
    /// Starts journals if the peer has open links on several network devices, or ever had.
    pub fn protect(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        let is_rail = |link: &super::Link| {
            matches!(link.phase, Phase::Open { .. })
                && !self.locals[link.port].has(DeviceFlags::INTRA_NODE)
        };
        let rails = peer.links.iter().map(|&link| &self.links[link]);
        let mut ports = rails.filter(|link| is_rail(link)).map(|link| link.port);
        let first = ports.next();
        peer.protected |= ports.any(|port| Some(port) != first);
        for &link in peer.links.iter().filter(|_| peer.protected) {
            let link = &mut self.links[link];
            if is_rail(link) && !std::mem::replace(&mut link.protected, true) {
                link.journal = Some(Box::new(Journal::new(link.sent)));
            }
        }
    }

    /// Whether the loss of a link would be made good, as far as is known now.
    pub fn may_fail_over(&self, link: LinkId) -> bool {
        self.links[link].protected && self.cause_of_death(link).is_none()
    }

    /// Tells the peer how many of a link's frames have come.
    #[cold]
    pub(super) fn confirm(&mut self, link: LinkId) {
        let record = &self.links[link];
        let (link, count) = (record.name, record.received);
        if let Some(peer) = record.peer {
            self.tell(peer, Frame::Confirmed { link, count });
            self.consider_redial(peer);
        }
    }

    pub(super) fn on_confirmed(&mut self, id: PeerId, name: u64, count: u64) {
        while let Some(entry) =
            (self.journal_named(id, name)).and_then(|it| it.pop_confirmed(count))
        {
            self.discard(entry, None);
        }
    }

    fn link_named(&self, peer: PeerId, name: u64) -> Option<LinkId> {
        let mut links = self.peers[peer].links.iter().copied();
        links.find(|&link| self.links[link].name == name)
    }

    fn journal_named(&mut self, peer: PeerId, name: u64) -> Option<&mut Journal> {
        let link = self.link_named(peer, name);
        let mut severed = self.peers[peer].severed.iter_mut();
        match severed.find(|severed| severed.name == name) {
            Some(severed) => Some(&mut severed.journal),
            None => self.links[link?].journal.as_deref_mut(),
        }
    }

    /// Lets go of a frame that has arrived, or with `error` never will.
    pub(super) fn discard(&mut self, entry: Entry, error: Option<&Error>) {
        match entry.payload {
            Kept::Copy(bytes) => self.pool.give(bytes),
            Kept::Piece { op, .. } => {
                self.ops[op].loans -= 1;
                match error {
                    Some(error) => self.finish(op, Err(error.clone())),
                    None => self.settle(op),
                }
            }
        }
    }

    /// Moves a link's journal to its peer, where confirmations can still find it.
    pub(super) fn sever(&mut self, id: LinkId, peer: PeerId, cause: &str) {
        let (link, peer) = (&mut self.links[id], &mut self.peers[peer]);
        if let Some(journal) = link.journal.take() {
            peer.severed.push(Severed {
                name: link.name,
                journal: *journal,
                was_lane: peer.lane == Some(id),
                cause: cause.to_owned(),
            });
        }
    }

    /// Starts to make good the loss of an open link; `false` if nothing can.
    pub(super) fn fail_over(&mut self, id: LinkId, peer: PeerId, cause: &str) -> bool {
        let (lost, record) = (&self.links[id], &self.peers[peer]);
        let others = record.lane.iter().chain(&record.links);
        let survivor = others
            .copied()
            .find(|&other| other != id && self.links[other].journal.is_some());
        let Some(survivor) = survivor.filter(|_| self.may_fail_over(id) && !record.said_goodbye)
        else {
            return false;
        };
        let report = Frame::Severed {
            link: lost.name,
            count: lost.received,
            opened: lost.placing.is_some_and(|placing| placing.opened),
        };
        let unsent = lost.greetings.iter().map(|greeting| greeting.0);
        let unsent = unsent.filter(|frame| !frame.is_handshake());
        for frame in Vec::from_iter(unsent.chain([report])) {
            self.greet(survivor, frame, Vec::new());
        }
        self.sever(id, peer, cause);
        let candidate = self.candidate_of(peer, id);
        let carriers = self.carriers(peer).count();
        let record = &mut self.peers[peer];
        record.lane = record.lane.filter(|&lane| lane != id);
        record.rails.retain(|&rail| rail != id);
        record.most_carriers = record.most_carriers.max(carriers);
        record.redial = Some(Instant::now() + REDIAL_PERIOD);
        if let Some((plan, candidate)) = record.plan.as_mut().zip(candidate) {
            plan.note_failure(candidate, cause.to_owned());
        }
        // A worker with no lane yet may now take it for one.
        if !matches!(record.route, Route::Ready) {
            self.links[survivor].phase = Phase::Open { rail: false };
        }
        true
    }

    /// The peer, speaking on `survivor`, has lost a link after `count` of its frames.
    pub(super) fn on_severed(
        &mut self,
        survivor: LinkId,
        id: PeerId,
        (name, count, opened): (u64, u64, bool),
    ) -> Result<(), Fault> {
        if let Some(link) = self.link_named(id, name) {
            self.lose_link(link, "the peer lost this connection".to_owned());
        }
        if matches!(self.peers[id].route, Route::Dying { .. }) {
            return Ok(());
        }
        let severed = &self.peers[id].severed;
        let Some(place) = severed.iter().position(|severed| severed.name == name) else {
            // It never opened at this end.
            let (link, count, opened) = (name, 0, false);
            self.greet(
                survivor,
                Frame::Severed {
                    link,
                    count,
                    opened,
                },
                Vec::new(),
            );
            return Ok(());
        };
        if self.links[survivor].journal.is_none() {
            return Err("it reported a loss on a connection that cannot make it good");
        }
        if !severed[place].journal.covers(count) {
            let cause = format!("{}, before a second rail was ready", severed[place].cause);
            self.start_dying(id, &cause);
            return Ok(());
        }
        self.on_confirmed(id, name, count);
        let severed = self.peers[id].severed.remove(place);
        self.resume(survivor, id, severed, opened);
        Ok(())
    }

    fn resume(&mut self, survivor: LinkId, id: PeerId, severed: Severed, opened: bool) {
        let (link, peer) = (&mut self.links[survivor], &mut self.peers[id]);
        let mut entries = severed.journal.into_entries();
        if let Some(first) = entries.front_mut().filter(|_| opened) {
            first.frame = Frame::More {};
        }
        if let Some(journal) = &mut link.journal {
            entries.into_iter().for_each(|entry| journal.adopt(entry));
        }
        let port = link.port;
        if severed.was_lane {
            link.phase = Phase::Open { rail: false };
            peer.lane = Some(survivor);
            peer.rails.retain(|&rail| self.links[rail].port != port);
        }
        let name = self.locals[port].name();
        let text = format!("a rail was lost, and {name} carries on: {}", severed.cause);
        polyrail_log::info!("{text}");
        self.warn_once("failover", text);
        self.chores.push_back(Chore::Greet(survivor));
        self.chores.push_back(Chore::Route(id));
    }

    /// Has the engine dial a lost rail again, if it is time to.
    pub(super) fn consider_redial(&mut self, id: PeerId) {
        if (self.peers[id].redial).is_some_and(|due| due <= Instant::now()) {
            self.chores.push_back(Chore::Route(id));
        }
    }

    /// Starts a device's put or get afresh if it lost a piece, once no device has its buffer.
    pub(super) fn redo_if_due(&mut self, id: OpId) {
        let op = &mut self.ops[id];
        if op.redo && op.loans == 0 && !op.finished {
            (op.redo, op.issued, op.landed) = (false, 0, 0);
            let peer = op.peer;
            if !self.peers[peer].bulk.contains(&id) {
                self.peers[peer].bulk.push_front(id);
            }
            self.wake(peer);
        }
    }
}
