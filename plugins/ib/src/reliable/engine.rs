//! The life of RC connections: receiving, liveness, failure and orderly ends.

use super::BUFFER;
use super::link::{CREDITS, DEPTH, Frame, Link, Phase};
use super::outbox::Outbox;
use crate::options::Options;
use crate::verbs::{self, Channel, Domain, Inbox, QueuePair, Shape, SharedQueue};
use ibverbs_sys::ibv_qp_cap;
use polyrail_plugin_api::optional::Position;
use polyrail_plugin_api::{ConnectionId, Error, Events, Flow, Message, Result, Sent};
use polyrail_plugin_kit::{Alarm, Interest, Poller};
use rustc_hash::FxHashMap;
use slab::Slab;
use std::time::{Duration, Instant};
use std::{collections::VecDeque, sync::Arc};

/// The most messages of one progress call.
const BURST: usize = 64;
/// The sleep between looks at a device that is finishing its sends.
const PAUSE: Duration = Duration::from_micros(200);

/// Names a link from [`Engine::add`] until [`Engine::disconnect`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct LinkId(pub(super) usize);

pub struct Engine {
    pub(super) links: Slab<Link>,
    by_number: FxHashMap<u32, usize>,
    /// Halted links, each with the inbox's count by which all it received will have been taken.
    dying: VecDeque<(usize, u64)>,
    shared: Arc<SharedQueue>,
    inbox: Inbox,
    pub(super) outbox: Outbox,
    channel: Arc<Channel>,
    alarm: Alarm,
    next_probe: Instant,
    options: Options,
}

impl Engine {
    /// `poller` is readable when an armed engine has work.
    pub fn new(domain: &Arc<Domain>, options: Options, poller: &Poller) -> Result<Self> {
        let (channel, alarm) = (Channel::new(domain)?, Alarm::new()?);
        let mut inbox = Inbox::new(&channel, options.receive_buffers, BUFFER)?;
        let outbox = Outbox::new(&channel, options.receive_buffers / 2)?;
        let shared = SharedQueue::new(domain, options.receive_buffers)?;
        inbox.refill(&*shared)?;
        poller.watch(&channel, 0, Interest::IN)?;
        poller.watch(&alarm, 0, Interest::IN)?;
        Ok(Self {
            links: Slab::new(),
            by_number: FxHashMap::default(),
            dying: VecDeque::new(),
            shared,
            inbox,
            outbox,
            channel,
            alarm,
            next_probe: Instant::now(),
            options,
        })
    }

    /// A queue pair for [`add`](Self::add).
    pub fn new_pair(&self) -> Result<QueuePair> {
        QueuePair::new(Shape {
            sends: &self.outbox.completions,
            receives: &self.inbox.completions,
            shared: Some(&self.shared),
            capacity: ibv_qp_cap {
                max_send_wr: DEPTH as u32,
                max_send_sge: self.outbox.pieces as u32,
                max_inline_data: self.options.inline,
                ..Default::default()
            },
        })
    }

    /// Starts a link, which sends nothing until it is [established](Self::establish) or has
    /// received. `companion` is dropped just after the queue pair.
    pub fn add(
        &mut self,
        pair: QueuePair,
        owner: ConnectionId,
        companion: Option<Box<dyn Send>>,
    ) -> LinkId {
        self.by_number.insert(pair.number, self.links.vacant_key());
        LinkId(self.links.insert(Link::new(pair, owner, companion)))
    }

    /// The queue pair of a link that is still being set up.
    pub fn joining(&self, id: LinkId) -> Option<&QueuePair> {
        let link = &self.links[id.0];
        link.pair.as_ref().filter(|_| link.phase == Phase::Joining)
    }

    pub fn set_peer_domain(&mut self, id: LinkId, identity: u64) {
        self.links[id.0].peer_domain = identity;
    }

    /// Both queue pairs are ready.
    pub fn establish(&mut self, id: LinkId) {
        if self.joining(id).is_some() {
            self.links[id.0].phase = Phase::Up;
        }
    }

    /// Halts a link. Its loss is reported after the messages that have arrived on it.
    #[cold]
    pub fn fail(&mut self, id: LinkId, error: Error) {
        let link = &mut self.links[id.0];
        if let (Some(pair), false) = (&link.pair, matches!(link.phase, Phase::Broken(_))) {
            pair.halt();
            link.phase = Phase::Broken(error);
            let all_taken = self.inbox.taken + self.inbox.depth() as u64;
            self.dying.push_back((id.0, all_taken));
        }
    }

    /// Fails the link of one queue pair, or every link.
    pub fn fail_pairs(&mut self, only: Option<u32>, error: &Error) {
        let chosen = |(number, _): &(&u32, _)| only.is_none_or(|only| only == **number);
        for key in Vec::from_iter(self.by_number.iter().filter(chosen).map(|(_, &key)| key)) {
            self.fail(LinkId(key), error.clone());
        }
    }

    /// Fails a link if a post on it did.
    #[inline]
    pub(super) fn posted<T>(&mut self, key: usize, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.fail(LinkId(key), error.clone()))
    }

    #[inline]
    pub fn send(&mut self, id: LinkId, message: &Message<'_>) -> Result<Sent> {
        let sent = self.outbox.send(&mut self.links[id.0], message);
        self.posted(id.0, sent)
    }

    /// How many messages were sent, and how many of them the peer's device is known to have.
    pub fn delivery(&mut self, id: LinkId) -> Position {
        let asked = self.outbox.seek_confirmation(&mut self.links[id.0]);
        let _ = self.posted(id.0, asked);
        self.links[id.0].receipts.position()
    }

    #[inline]
    pub fn progress(&mut self, events: &mut Events<'_>, housekeeping: bool) -> Result<bool> {
        let mut moved = self.receive(events)?;
        // An unsignalled send can fail too, but that news can wait.
        if self.outbox.awaited > 0 || housekeeping {
            moved |= self.collect(events);
        }
        if !self.dying.is_empty() {
            moved |= self.reap(events);
        }
        if housekeeping && !self.by_number.is_empty() && Instant::now() >= self.next_probe {
            self.probe();
        }
        Ok(moved)
    }

    #[inline]
    fn receive(&mut self, events: &mut Events<'_>) -> Result<bool> {
        let before = self.inbox.taken;
        for _ in 0..BURST {
            let Some((completion, bytes)) = self.inbox.take() else {
                break;
            };
            let Some(&key) = self.by_number.get(&completion.qp_num) else {
                continue;
            };
            let frame = completion
                .imm_data()
                .and_then(|it| Frame::unpack(it, bytes.len()));
            let Some(frame) = frame else {
                let nonsense = || Error::invalid("the peer sent a malformed frame");
                self.fail(
                    LinkId(key),
                    verbs::failure(&completion).unwrap_or_else(nonsense),
                );
                continue;
            };
            let (link, mut flow) = (&mut self.links[key], Flow::MORE);
            if link.phase == Phase::Joining {
                link.phase = Phase::Up;
            }
            link.heard = true;
            link.credits = CREDITS.min(link.credits + frame.credits);
            link.receipts.note_credits(frame.credits);
            if let (1.., Some(owner)) = (frame.split, link.owner) {
                let (header, payload) = bytes.split_at(frame.split.into());
                flow = events.message(owner, header, payload);
                link.owed = CREDITS.min(link.owed + 1);
                let repaid = self.outbox.repay(link);
                let _ = self.posted(key, repaid);
            }
            if frame.last {
                self.fail(
                    LinkId(key),
                    Error::unreachable("the peer closed the connection"),
                );
            }
            if flow == Flow::ENOUGH {
                break;
            }
        }
        self.inbox.refill(&*self.shared)?;
        Ok(self.inbox.taken > before)
    }

    /// Takes every completion of a work request.
    fn collect(&mut self, events: &mut Events<'_>) -> bool {
        let mut moved = false;
        while let Some(completion) = self.outbox.completions.take() {
            moved = true;
            let Some(&key) = self.by_number.get(&completion.qp_num) else {
                continue;
            };
            let (link, serial) = (&mut self.links[key], completion.wr_id());
            if let Some(error) = verbs::failure(&completion) {
                self.fail(LinkId(key), error);
            } else if (link.finished..=link.posted).contains(&serial) {
                link.receipts.note_success(serial);
                self.outbox.settle(link, serial, None, events);
                if link.phase == Phase::Leaving && link.finished == link.posted {
                    self.fail(LinkId(key), Error::cancelled());
                } else {
                    let repaid = self.outbox.repay(link);
                    let _ = self.posted(key, repaid);
                }
            }
        }
        moved
    }

    /// Buries the halted links that have nothing left in the inbox. Destroying a queue pair sooner
    /// would discard its completions, and with them messages and shared buffers.
    #[cold]
    fn reap(&mut self, events: &mut Events<'_>) -> bool {
        let halted = self.dying.len();
        let moved = self.collect(events);
        let (emptied, taken) = (self.inbox.completions.is_empty(), self.inbox.taken);
        let ripe = |(_, all_taken): &&(usize, u64)| emptied || *all_taken <= taken;
        let count = self.dying.iter().take(halted).take_while(ripe).count();
        for (key, _) in Vec::from_iter(self.dying.drain(..count)) {
            let link = &mut self.links[key];
            if let Some(pair) = link.pair.take() {
                self.by_number.remove(&pair.number);
            }
            link.companion = None;
            let Phase::Broken(error) = link.phase.clone() else {
                unreachable!("only broken links are dying");
            };
            self.outbox.settle(link, link.posted, Some(&error), events);
            match link.owner {
                Some(owner) => events.lost(owner, error),
                None => drop(self.links.remove(key)),
            }
        }
        moved || count > 0
    }

    #[cold]
    fn probe(&mut self) {
        self.next_probe = Instant::now() + self.options.keepalive;
        for key in Vec::from_iter(self.by_number.values().copied()) {
            let probed = self.outbox.probe(&mut self.links[key]);
            let _ = self.posted(key, probed);
        }
    }

    /// Lets go of a link, which stays until its sends have arrived.
    pub fn disconnect(&mut self, id: LinkId, events: &mut Events<'_>) {
        self.leave(id);
        // A queue is served in order, so completed sends may be behind a put or get. That needs
        // only the peer's device, and cannot be withdrawn alone.
        let deadline = Instant::now() + self.options.timeout;
        let waiting = |link: &Link| link.phase == Phase::Leaving && link.holds_tokens();
        while waiting(&self.links[id.0]) && Instant::now() < deadline {
            if !self.collect(events) {
                std::thread::sleep(PAUSE);
            }
        }
        if self.links[id.0].holds_tokens() {
            self.fail(id, Error::cancelled());
            let link = &mut self.links[id.0];
            self.outbox
                .settle(link, link.posted, Some(&Error::cancelled()), events);
        }
        if self.links[id.0].pair.is_none() {
            self.links.remove(id.0);
        }
    }

    fn leave(&mut self, id: LinkId) {
        let link = &mut self.links[id.0];
        link.owner = None;
        if link.phase == Phase::Up {
            link.phase = Phase::Leaving;
            let said = self.outbox.say_goodbye(link);
            let _ = self.posted(id.0, said);
        } else if link.phase == Phase::Joining {
            self.fail(id, Error::cancelled());
        }
    }

    /// Ends every link of `engines`. They wait together, as a peer may wait for any of them.
    ///
    /// The wait for messages has no limit: a device retries for as long as a live peer has no buffer,
    /// and gives up on a dead one by itself. The last frames then get `ib.timeout`, since a peer
    /// that misses one finds out by its next probe.
    pub fn finish(mut engines: Vec<Self>, events: &mut Events<'_>) {
        for engine in &mut engines {
            for key in Vec::from_iter(engine.links.iter().map(|(key, _)| key)) {
                engine.leave(LinkId(key));
                engine.collect(events);
            }
        }
        let mut last_undelivered = Instant::now();
        while !engines.is_empty() {
            if engines.iter().any(Self::has_undelivered) {
                last_undelivered = Instant::now();
            }
            let mut moved = false;
            let is_over = |engine: &mut Self| {
                let turn = engine.progress(events, false);
                moved |= turn == Ok(true);
                let late = last_undelivered.elapsed() >= engine.options.timeout;
                turn.is_err() || engine.by_number.is_empty() || (late && !engine.has_undelivered())
            };
            for engine in Vec::from_iter(engines.extract_if(.., is_over)) {
                engine.destroy(events);
            }
            if !moved && !engines.is_empty() {
                std::thread::sleep(PAUSE);
            }
        }
    }

    fn has_undelivered(&self) -> bool {
        let mut links = self.links.iter().map(|(_, link)| link);
        links.any(|link| link.phase == Phase::Leaving && !link.receipts.is_all_delivered())
    }

    fn destroy(mut self, events: &mut Events<'_>) {
        for mut link in self.links.drain() {
            link.pair = None;
            let posted = link.posted;
            self.outbox
                .settle(&mut link, posted, Some(&Error::cancelled()), events);
        }
    }

    /// Prepares to sleep, unless there is work now.
    pub fn arm(&mut self) -> Result<bool> {
        self.channel.drain();
        self.inbox.completions.notify()?;
        self.outbox.completions.notify()?;
        let until_probe = self.next_probe.saturating_duration_since(Instant::now());
        match self.by_number.is_empty() {
            true => self.alarm.cancel()?,
            false => self.alarm.set(until_probe.max(PAUSE))?,
        }
        Ok(self.dying.is_empty()
            && self.inbox.completions.is_empty()
            && self.outbox.completions.is_empty())
    }
}
