//! The life of RC connections: starting, receiving and liveness.

use super::link::{CREDITS, Frame, Link, Owner, Phase};
use super::outbox::Outbox;
use super::{BUFFER, Doubts, FIRST_RECEIVES};
use crate::options::Options;
use crate::verbs::{self, Beacon, Channel, Domain, Fault, Growth, Inbox};
use crate::verbs::{QueuePair, Scope, Shape, SharedQueue};
use ibverbs_sys::{ibv_qp_cap, ibv_wc};
use polyrail_plugin_api::optional::Position;
use polyrail_plugin_api::{ConnectionId, Error, Events, Flow, Message, Result, Sent};
use polyrail_plugin_kit::{Alarm, Interest, Poller};
use rustc_hash::FxHashMap;
use slab::Slab;
use std::time::{Duration, Instant};
use std::{collections::VecDeque, sync::Arc};

/// The most messages of one progress call.
const BURST: usize = 64;
/// About the most idle links that are checked in one period of `ib.keepalive`.
const PROBES: usize = 128;
/// The sleep between looks at a device that is finishing its sends.
pub const PAUSE: Duration = Duration::from_micros(200);

/// Names a link from [`Engine::add`] until [`Engine::disconnect`], or until its [`Notice::Ended`] if
/// it is not the host's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct LinkId(pub(super) usize);

/// What an engine's links carry.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Everything,
    /// Only puts, gets and atomics, and only from this end.
    Accesses,
}

/// What the engine's user must hear of a link that has a tag, before its next call.
pub enum Notice {
    /// The host knows it by this id.
    Announced(ConnectionId, LinkId),
    /// Its queue pair is gone, and it waits to be given [another](Engine::attach).
    NeedsPair,
    Ended(Error),
}

pub struct Engine {
    pub(super) links: Slab<Link>,
    pub(super) by_number: FxHashMap<u32, usize>,
    pub(super) by_tag: FxHashMap<u64, usize>,
    /// Halted links, each with the inbox's count by which all it received will have been taken.
    pub(super) dying: VecDeque<(usize, u64)>,
    /// Halted queue pairs that may still hold a shared buffer, each with the time to destroy it.
    pub(super) remains: Vec<(QueuePair, Instant)>,
    pub(super) receiving: Option<(Arc<SharedQueue>, Inbox)>,
    pub(super) outbox: Outbox,
    pub beacon: Beacon,
    pub notices: VecDeque<(u64, Notice)>,
    /// By tag, what the borrowers' links that broke have left in doubt. Its user takes them out.
    pub bequests: FxHashMap<u64, Doubts>,
    channel: Arc<Channel>,
    alarm: Alarm,
    next_probe: Instant,
    probes: usize,
    /// While it closes: when a message was last undelivered.
    pub(super) closing: Option<Instant>,
    pub(super) options: Options,
}

impl Engine {
    /// `poller` is readable when an armed engine has work.
    pub fn new(
        domain: &Arc<Domain>,
        options: Options,
        poller: &Poller,
        role: Role,
    ) -> Result<Self> {
        let (channel, alarm) = (Channel::new(domain)?, Alarm::new()?);
        let (depth, receiving) = match role {
            Role::Everything => (255, Some(Self::start_receiving(&channel, &options)?)),
            Role::Accesses => (63, None),
        };
        poller.watch(&channel, 0, Interest::IN)?;
        poller.watch(&alarm, 0, Interest::IN)?;
        Ok(Self {
            links: Slab::new(),
            by_number: FxHashMap::default(),
            by_tag: FxHashMap::default(),
            dying: VecDeque::new(),
            remains: Vec::new(),
            receiving,
            outbox: Outbox::new(&channel, &options, depth)?,
            beacon: Beacon::new(domain)?,
            notices: VecDeque::new(),
            bequests: FxHashMap::default(),
            channel,
            alarm,
            next_probe: Instant::now(),
            probes: 0,
            closing: None,
            options,
        })
    }

    fn start_receiving(
        channel: &Arc<Channel>,
        options: &Options,
    ) -> Result<(Arc<SharedQueue>, Inbox)> {
        // Providers add an entry to a queue and then round it up to a power of two.
        let most = (options.receive_buffers - 1).min(channel.domain.limits.max_srq_wr as usize);
        let growth = Growth {
            first: FIRST_RECEIVES,
            most,
            per_peer: (4, CREDITS.into()),
        };
        let mut inbox = Inbox::new(channel, growth, BUFFER)?;
        let shared = SharedQueue::new(&channel.domain, most)?;
        inbox.refill(&*shared, 0)?;
        Ok((shared, inbox))
    }

    /// A queue pair for [`add`](Self::add) or [`attach`](Self::attach).
    pub fn new_pair(&self) -> Result<QueuePair> {
        let (receiving, sends) = (self.receiving.as_ref(), &self.outbox.completions);
        let unshared = receiving.is_none().into();
        QueuePair::new(Shape {
            reliable: true,
            sends,
            receives: receiving.map_or(sends, |it| &it.1.completions),
            shared: receiving.map(|it| &it.0),
            capacity: ibv_qp_cap {
                max_send_wr: self.outbox.depth as u32,
                max_send_sge: 1,
                max_recv_wr: unshared,
                max_recv_sge: unshared,
                max_inline_data: self.options.inline,
            },
        })
    }

    /// Starts a link, which sends nothing until it is [established](Self::establish) or has received.
    pub fn add(&mut self, pair: QueuePair, tag: Option<u64>, owner: Owner) -> LinkId {
        let key = self.links.vacant_key();
        self.by_number.insert(pair.number, key);
        self.by_tag.extend(tag.map(|tag| (tag, key)));
        LinkId(self.links.insert(Link::new(pair, tag, owner)))
    }

    /// Has `companion` kept until the link's queue pair has stopped.
    pub fn accompany(&mut self, id: LinkId, companion: Box<dyn Send>) {
        self.links[id.0].companion = Some(companion);
    }

    /// The link of that tag, unless it has ended.
    pub fn find(&self, tag: u64) -> Option<LinkId> {
        self.by_tag.get(&tag).map(|&key| LinkId(key))
    }

    /// The queue pair of a link that is still being set up.
    pub fn joining(&self, id: LinkId) -> Option<&QueuePair> {
        let link = &self.links[id.0];
        link.pair.as_ref().filter(|_| link.phase == Phase::Joining)
    }

    pub fn is_up(&self, id: LinkId) -> bool {
        self.links[id.0].is_up()
    }

    pub fn owner(&self, id: LinkId) -> Owner {
        self.links[id.0].owner
    }

    /// The connections that the host knows.
    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.links.iter().filter_map(|(_, link)| match link.owner {
            Owner::Host(connection) => Some(connection),
            _ => None,
        })
    }

    /// The bytes of its buffers, and how many queue pairs it has.
    pub fn counts(&self) -> [u64; 2] {
        let inbox = self.receiving.as_ref().map_or(0, |it| it.1.pinned_bytes());
        [inbox + self.outbox.pinned_bytes(), self.by_number.len()].map(|it| it as u64)
    }

    /// Lets the first message wait in a link that is not up. The host takes that for an answer from
    /// the peer's machine, and then waits for its program for as long as it takes.
    pub fn note_answer(&mut self, id: LinkId) {
        self.links[id.0].may_hold = true;
    }

    /// Both queue pairs are ready.
    #[cold]
    pub fn establish(&mut self, id: LinkId, events: &mut Events<'_>) {
        let link = &mut self.links[id.0];
        if link.phase != Phase::Joining {
            return;
        }
        (link.phase, link.may_hold) = (Phase::Up, false);
        for request in std::mem::take(&mut link.queue) {
            match request.is_void {
                true => self.outbox.release(link, request.bytes),
                false => link.queue.push_back(request),
            }
        }
        let pumped = self.outbox.pump(link);
        if let (Owner::Unannounced, Some(tag)) = (link.owner, link.tag) {
            match events.accepted() {
                Some(connection) => {
                    link.owner = Owner::Host(connection);
                    (self.notices).push_back((tag, Notice::Announced(connection, id)));
                }
                None => self.leave(id),
            }
        }
        let _ = self.posted(id.0, pumped);
    }

    /// Acts on what the device has reported.
    pub fn suffer(&mut self, fault: &Fault) {
        let keys = match fault.scope {
            Scope::Device => Vec::from_iter(self.links.iter().map(|(key, _)| key)),
            Scope::QueuePair(number) => Vec::from_iter(self.by_number.get(&number).copied()),
            Scope::Port(_) => return,
            Scope::Drained(number) => {
                let found = self.remains.iter_mut().find(|it| it.0.number == number);
                return found.into_iter().for_each(|it| it.1 = Instant::now());
            }
        };
        for key in keys {
            self.fail(LinkId(key), Error::unreachable(&fault.reason));
        }
    }

    /// Fails a link if a post on it did.
    #[inline]
    pub(super) fn posted<T>(&mut self, key: usize, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.fail(LinkId(key), error.clone()))
    }

    #[inline]
    pub fn send(&mut self, id: LinkId, message: Message<'_>) -> Result<Sent> {
        let sent = self.outbox.send(&mut self.links[id.0], message);
        self.posted(id.0, sent)
    }

    /// How many messages were sent, and how many of them the peer's device is known to have.
    pub fn delivery(&mut self, id: LinkId) -> Position {
        let link = &mut self.links[id.0];
        if !link.is_all_delivered() {
            let asked = self.outbox.ask(link);
            let _ = self.posted(id.0, asked);
        }
        self.links[id.0].position()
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
        if housekeeping && !(self.by_number.is_empty() && self.remains.is_empty()) {
            self.keep_house(Instant::now());
        }
        Ok(moved)
    }

    #[inline]
    fn receive(&mut self, events: &mut Events<'_>) -> Result<bool> {
        let mut moved = false;
        for _ in 0..BURST {
            let Some((completion, index)) = self.receiving.as_mut().and_then(|it| it.1.next())
            else {
                break;
            };
            moved = true;
            let key = self.by_number.get(&completion.qp_num).copied();
            if key.is_some_and(|key| self.hear(key, &completion, index, events) == Flow::ENOUGH) {
                break;
            }
        }
        if let (true, Some((shared, inbox))) = (moved, &mut self.receiving) {
            inbox.refill(&**shared, self.links.len())?;
        }
        Ok(moved)
    }

    #[inline]
    fn hear(
        &mut self,
        key: usize,
        completion: &ibv_wc,
        index: u32,
        events: &mut Events<'_>,
    ) -> Flow {
        if !completion.is_valid() {
            self.on_error(LinkId(key), completion);
            return Flow::MORE;
        }
        let length = completion.len().min(BUFFER);
        let Some(frame) = completion
            .imm_data()
            .and_then(|it| Frame::unpack(it, length))
        else {
            self.fail(
                LinkId(key),
                Error::invalid("the peer sent a malformed frame"),
            );
            return Flow::MORE;
        };
        if self.links[key].phase == Phase::Joining {
            self.establish(LinkId(key), events);
        }
        let (link, mut flow) = (&mut self.links[key], Flow::MORE);
        link.heard = true;
        link.note_credits(frame.credits);
        link.past.messages += u64::from(frame.split > 0);
        if let (1.., Owner::Host(owner), Some((_, inbox))) =
            (frame.split, link.owner, &mut self.receiving)
        {
            let (header, payload) = inbox.bytes(index, length).split_at(frame.split.into());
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
        flow
    }

    /// Takes every completion of a work request.
    pub(super) fn collect(&mut self, events: &mut Events<'_>) -> bool {
        let mut moved = false;
        while let Some(completion) = self.outbox.completions.take() {
            moved = true;
            let Some(&key) = self.by_number.get(&completion.qp_num) else {
                continue;
            };
            let (link, serial) = (&mut self.links[key], completion.wr_id());
            if !completion.is_valid() {
                self.on_error(LinkId(key), &completion);
            } else if (link.finished + 1..=link.posted).contains(&serial) {
                self.outbox.settle(link, serial, events);
                if link.owner == Owner::Gone && link.queue.is_empty() {
                    self.fail(LinkId(key), Error::cancelled());
                } else {
                    let repaid = self.outbox.repay(link);
                    let _ = self.posted(key, repaid);
                }
            }
        }
        if (moved || !self.dying.is_empty()) && std::mem::take(&mut self.outbox.has_backlog) {
            self.each_link(|outbox, _, link| outbox.pump(link));
        }
        moved
    }

    #[cold]
    fn on_error(&mut self, id: LinkId, completion: &ibv_wc) {
        let (link, Some(error)) = (&self.links[id.0], verbs::failure(completion)) else {
            return;
        };
        // A peer that misses only the goodbye finds out by its next probe.
        let is_needed = link.owner != Owner::Gone || !link.is_all_delivered();
        match link.phase {
            Phase::Mending => {}
            _ if is_needed && verbs::may_be_outage(completion) => self.interrupt(id, error),
            _ => self.fail(id, error),
        }
    }

    fn each_link(&mut self, mut post: impl FnMut(&mut Outbox, usize, &mut Link) -> Result<()>) {
        for key in Vec::from_iter(self.by_number.values().copied()) {
            let posted = post(&mut self.outbox, key, &mut self.links[key]);
            let _ = self.posted(key, posted);
        }
    }

    /// Destroys old queue pairs, checks quiet peers, and brings back what unsignalled requests hold.
    fn keep_house(&mut self, now: Instant) {
        if let (false, Some((_, inbox))) = (self.remains.is_empty(), &mut self.receiving)
            && inbox.completions.is_empty()
        {
            self.remains.retain(|it| it.1 > now);
        }
        if now < self.next_probe {
            return;
        }
        (self.next_probe, self.probes) = (now + self.options.keepalive, self.probes + 1);
        let (turn, period) = (self.probes, self.links.len().div_ceil(PROBES).max(1));
        self.each_link(|outbox, key, link| {
            let is_quiet = !std::mem::take(&mut link.heard) && link.owner != Owner::Borrower;
            match is_quiet && (key + turn).is_multiple_of(period) {
                true => outbox.probe(link),
                false => outbox.ask(link),
            }
        });
    }

    /// Prepares to sleep, unless there is work now.
    pub fn arm(&mut self) -> Result<bool> {
        self.channel.drain();
        self.outbox.completions.notify()?;
        let mut is_idle = self.dying.is_empty() && self.notices.is_empty();
        if let Some((_, inbox)) = &mut self.receiving {
            inbox.completions.notify()?;
            is_idle &= inbox.completions.is_empty();
        }
        let probe = (!self.by_number.is_empty()).then_some(self.next_probe);
        match self.remains.iter().map(|it| it.1).chain(probe).min() {
            None => self.alarm.cancel()?,
            Some(due) => {
                (self.alarm).set(due.saturating_duration_since(Instant::now()).max(PAUSE))?
            }
        }
        Ok(is_idle && self.outbox.completions.is_empty())
    }
}
