//! How links end: by a failure, at the host's wish, or with their interface.

use super::engine::{Engine, LinkId, Notice, PAUSE};
use super::link::{Owner, Phase};
use polyrail_plugin_api::{Error, Events};
use std::time::{Duration, Instant};

/// How long a disconnection lets puts and gets finish, which spares it a new queue pair.
const GRACE: Duration = Duration::from_millis(2);
/// How long a halted queue pair is kept if its device does not say that it is drained.
const REMAINS: Duration = Duration::from_secs(1);

impl Engine {
    /// Halts a link for good. Its loss is reported after the messages that have arrived on it.
    #[cold]
    pub fn fail(&mut self, id: LinkId, error: Error) {
        let link = &self.links[id.0];
        match link.phase {
            Phase::Broken(_) => return,
            Phase::Mending if link.pair.is_some() => {}
            _ => self.halt(id),
        }
        self.links[id.0].phase = Phase::Broken(error);
    }

    pub(super) fn halt(&mut self, id: LinkId) {
        self.links[id.0].pair.iter().for_each(|pair| pair.halt());
        let inbox = self.receiving.as_ref().map(|it| &it.1);
        let all_taken = inbox.map_or(0, |it| it.taken + it.depth() as u64);
        self.dying.push_back((id.0, all_taken));
    }

    /// Takes their queue pairs from the halted links that have nothing left in the inbox.
    #[cold]
    pub(super) fn reap(&mut self, events: &mut Events<'_>) -> bool {
        let halted = self.dying.len();
        let moved = self.collect(events);
        let taken = match &mut self.receiving {
            Some((_, inbox)) => match inbox.completions.is_empty() {
                true => u64::MAX,
                false => inbox.taken,
            },
            None => u64::MAX,
        };
        let ripe = self
            .dying
            .iter()
            .take(halted)
            .take_while(|it| it.1 <= taken);
        let count = ripe.count();
        for (key, _) in Vec::from_iter(self.dying.drain(..count)) {
            self.release_dead(key, events);
        }
        moved || count > 0
    }

    fn release_dead(&mut self, key: usize, events: &mut Events<'_>) {
        let link = &mut self.links[key];
        if let Some(pair) = link.pair.take() {
            self.by_number.remove(&pair.number);
            if link.phase == Phase::Mending {
                link.past.next_packet = pair.next_packet();
            }
            // Destroying it discards its completions, and a shared buffer would go with a late one.
            if self.receiving.is_some() {
                self.remains.push((pair, Instant::now() + REMAINS));
            }
        }
        link.companion = None;
        let Phase::Broken(error) = link.phase.clone() else {
            link.cut_short = link.under_way();
            self.outbox.recover(link, link.posted);
            return (self.notices).extend(link.tag.map(|tag| (tag, Notice::NeedsPair)));
        };
        match (link.owner, link.tag) {
            (Owner::Host(_), _) => link.last_doubts = Some(link.doubts().into()),
            (Owner::Borrower, Some(tag)) => drop(self.bequests.insert(tag, link.doubts())),
            _ => {}
        }
        self.outbox.fail_all(link, &error, events);
        if let Some(tag) = link.tag.take() {
            self.by_tag.remove(&tag);
            self.notices.push_back((tag, Notice::Ended(error.clone())));
        }
        match link.owner {
            Owner::Host(owner) => events.lost(owner, error),
            _ => drop(self.links.remove(key)),
        }
    }

    /// Lets go of a link, which stays until its messages have arrived. It waits for no peer.
    pub fn disconnect(&mut self, id: LinkId, events: &mut Events<'_>) {
        self.leave(id);
        if self.links[id.0].has_accesses() {
            let start = Instant::now();
            let is_busy = |it: &Self| it.links[id.0].is_up() && it.links[id.0].has_accesses();
            while is_busy(self) && start.elapsed() < GRACE {
                self.collect(events);
            }
            // A put or get cannot be withdrawn alone, and completed sends may be behind it. So the
            // queue pair is halted, and another carries those.
            if is_busy(self) {
                self.interrupt(id, Error::cancelled());
            }
        }
        let link = &mut self.links[id.0];
        for request in &mut link.queue {
            request.is_void = request.kind.is_access();
            if let Some(completion) = request.completion.take() {
                events.fail(completion, &Error::cancelled());
            }
        }
        if link.tag.is_none() && link.pair.is_none() {
            self.links.remove(id.0);
        }
        // With no inbox to empty, the queue pair goes now, before another is made in its place.
        if self.receiving.is_none() {
            self.reap(events);
        }
    }

    pub(super) fn leave(&mut self, id: LinkId) {
        let link = &mut self.links[id.0];
        let is_new = link.phase == Phase::Joining && link.failures == 0;
        match std::mem::replace(&mut link.owner, Owner::Gone) {
            Owner::Gone => {}
            _ if matches!(link.phase, Phase::Broken(_)) => {}
            owner if is_new || owner == Owner::Borrower => self.fail(id, Error::cancelled()),
            _ => {
                let said = self.outbox.say_goodbye(link);
                let _ = self.posted(id.0, said);
            }
        }
    }

    /// Ends every link, and says whether all are over. Call it between progress calls until they are.
    ///
    /// The wait for messages has no limit: a device retries for as long as a live peer has no buffer,
    /// and a silent peer is given up. The last frames then get `ib.timeout`, since a peer that misses
    /// one finds out by its next probe.
    pub fn wind_down(&mut self, events: &mut Events<'_>) -> bool {
        let kept = self.links.iter().filter(|it| it.1.owner != Owner::Gone);
        for key in Vec::from_iter(kept.map(|it| it.0)) {
            self.disconnect(LinkId(key), events);
            self.collect(events);
        }
        let mut links = self.links.iter().map(|(_, link)| link);
        let is_owing =
            links.any(|it| !matches!(it.phase, Phase::Broken(_)) && !it.is_all_delivered());
        let now = Instant::now();
        let since = *self
            .closing
            .insert(self.closing.filter(|_| !is_owing).unwrap_or(now));
        self.links.is_empty() || now - since >= self.options.timeout
    }

    /// Ends engines whose links are not mended. They wait together, as a peer may wait for any.
    pub fn finish(mut engines: Vec<Self>, events: &mut Events<'_>) {
        while !engines.is_empty() {
            engines.retain_mut(|it| !it.wind_down(events) && it.progress(events, false).is_ok());
            std::thread::sleep(PAUSE);
        }
    }
}
