//! A peer's lost connections, until both ends have said what they got.

use super::{Entry, RetransmitQueue};
use crate::ids::ConnectionId;
use crate::wire::Frame;
use std::collections::VecDeque;
use std::time::Instant;

/// The most lost connections that are remembered, and the most reports that may wait.
const MOST_REPORTS: usize = 256;

/// What one end got of a lost connection: the contents of a `Severed` frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Report {
    pub name: u64,
    pub received: u64,
    pub opened: bool,
}

/// What this end sent on a lost connection.
pub(crate) struct Severed {
    pub name: u64,
    pub queue: RetransmitQueue,
    /// Whether the peer's side was known to have every frame that matters.
    pub settled: bool,
    pub was_lane: bool,
    pub cause: String,
}

/// What to do about a connection that both ends have lost.
pub(crate) struct Resumption {
    /// The connection that the peer's report came by.
    pub survivor: ConnectionId,
    /// This end's report, which the peer may still lack.
    pub own: Option<Report>,
    pub arrived: Vec<Entry>,
    pub missing: VecDeque<Entry>,
    /// `false` if the peer lacks frames that left before the queue began to keep any.
    pub possible: bool,
    pub was_lane: bool,
    pub cause: String,
}

/// A report can be lost with the connection that carries it. So each end asks again after every
/// loss, and remembers its own reports in order to answer.
#[derive(Default)]
pub(crate) struct Recovery {
    severed: Vec<Severed>,
    own: VecDeque<Report>,
    /// The peer's reports that are still to be acted on, each with the connection that it came by.
    theirs: Vec<(Report, ConnectionId)>,
}

impl Recovery {
    pub fn on_lost(&mut self, severed: Severed) {
        self.severed.push(severed);
    }

    pub fn add_own(&mut self, report: Report) {
        if self.own.len() == MOST_REPORTS {
            self.own.pop_front();
        }
        self.own.push_back(report);
        if !self.knows(report.name) {
            self.theirs.retain(|it| it.0.name != report.name);
        }
    }

    /// This end's reports on the connections for which it still needs the peer's.
    pub fn questions(&self) -> Vec<Report> {
        Vec::from_iter(self.own.iter().copied().filter(|it| self.knows(it.name)))
    }

    /// Takes the peer's report, and gives this end's if it has lost that connection too.
    pub fn on_report(
        &mut self,
        report: Report,
        by: ConnectionId,
        answers: bool,
    ) -> Result<Option<Report>, &'static str> {
        if self.theirs.len() >= MOST_REPORTS {
            return Err("it reported more lost connections than it could have");
        }
        let own = self.own.iter().copied().find(|it| it.name == report.name);
        if self.knows(report.name) || (own.is_none() && !answers) {
            self.theirs.retain(|it| it.0.name != report.name);
            self.theirs.push((report, by));
        }
        Ok(own)
    }

    /// The names of the connections that only the peer has lost, and where it said so.
    pub fn unanswered(&self) -> Vec<(u64, ConnectionId)> {
        Vec::from_iter(
            self.theirs
                .iter()
                .map(|it| (it.0.name, it.1))
                .filter(|it| !self.knows(it.0)),
        )
    }

    fn knows(&self, name: u64) -> bool {
        self.severed.iter().any(|severed| severed.name == name)
    }

    pub fn is_idle(&self) -> bool {
        self.severed.is_empty()
    }

    /// Whether the lost connections left nothing undelivered that a program depends on.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.severed.iter().all(|severed| severed.settled)
    }

    /// The next lost connection of which both accounts are in.
    pub fn next(&mut self, now: Instant) -> Option<Resumption> {
        let reported = self.theirs.iter().position(|it| self.knows(it.0.name))?;
        let (report, survivor) = self.theirs.remove(reported);
        let place = self.severed.iter().position(|it| it.name == report.name)?;
        let mut severed = self.severed.remove(place);
        let possible = severed.queue.covers(report.received);
        let arrived = std::iter::from_fn(|| severed.queue.pop_acknowledged(report.received, now));
        let arrived = arrived.collect();
        let mut missing = severed.queue.into_entries();
        // The peer has acted on that frame's header, and lacks only its payload.
        if let Some(first) = missing.front_mut().filter(|_| report.opened) {
            first.frame = Frame::Fragment {};
        }
        Some(Resumption {
            survivor,
            own: self.own.iter().copied().find(|it| it.name == report.name),
            arrived,
            missing,
            possible,
            was_lane: severed.was_lane,
            cause: severed.cause,
        })
    }

    /// The retransmit queues of the lost connections.
    pub fn queues(&mut self) -> impl Iterator<Item = &mut RetransmitQueue> {
        self.severed.iter_mut().map(|severed| &mut severed.queue)
    }

    /// Gives up, and hands back every frame that was kept.
    pub fn abandon(&mut self) -> impl Iterator<Item = Entry> + use<> {
        let severed = std::mem::take(self).severed;
        severed.into_iter().flat_map(|it| it.queue.into_entries())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::failover::retransmit::tests::entry;

    const BY: ConnectionId = ConnectionId(9);

    /// A connection that sent 5 frames unprotected, then the tags 5, 6 and 7.
    fn lost() -> Severed {
        let mut queue = RetransmitQueue::new(5);
        (5..8).for_each(|tag| queue.record(entry(tag), false, Instant::now));
        Severed {
            name: 1,
            queue,
            settled: false,
            was_lane: true,
            cause: String::new(),
        }
    }

    fn report(received: u64, opened: bool) -> Report {
        Report {
            name: 1,
            received,
            opened,
        }
    }

    #[test]
    fn either_account_may_come_first() {
        for report_first in [true, false] {
            let (mut recovery, now) = (Recovery::default(), Instant::now());
            for is_report in [report_first, !report_first] {
                assert!(recovery.next(now).is_none());
                match is_report {
                    true => drop(recovery.on_report(report(6, true), BY, false).unwrap()),
                    false => recovery.on_lost(lost()),
                }
            }
            assert!(!recovery.is_settled());
            let resumption = recovery.next(now).unwrap();
            let missing = Vec::from_iter(resumption.missing.iter().map(|it| it.frame));
            assert_eq!(missing, [Frame::Fragment {}, Frame::Tag { tag: 7 }]);
            assert!(resumption.possible && recovery.is_idle());
        }
    }

    #[test]
    fn a_report_that_comes_again_is_answered_and_not_acted_on() {
        let (mut recovery, own) = (Recovery::default(), report(2, false));
        recovery.on_lost(lost());
        recovery.add_own(own);
        assert_eq!(recovery.questions(), [own]);
        for is_first in [true, false] {
            assert_eq!(
                recovery.on_report(report(6, false), BY, false),
                Ok(Some(own))
            );
            assert_eq!(recovery.next(Instant::now()).is_some(), is_first);
        }
        assert!(recovery.questions().is_empty() && recovery.unanswered().is_empty());
    }

    #[test]
    fn frames_that_were_never_kept_cannot_be_made_good() {
        let mut recovery = Recovery::default();
        recovery.on_lost(lost());
        recovery.on_report(report(4, false), BY, false).unwrap();
        assert!(!recovery.next(Instant::now()).unwrap().possible);
    }
}
