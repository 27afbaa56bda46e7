//! The counts of one connection's frames, and how many of them the peer's side is known to have.

use crate::wire::Weight;
use polyrail_loader::abi::Position;

/// The number of frames up to the last one of some kind. Only the other frames update it, so that the
/// common ones are counted by one addition.
#[derive(Default)]
struct Mark {
    /// The count after the last frame of another kind, and the mark as it was then.
    sent: u64,
    before: u64,
}

impl Mark {
    #[inline(always)]
    fn at(&self, sent: u64) -> u64 {
        if self.sent == sent { self.before } else { sent }
    }

    #[inline(always)]
    fn skip(&mut self, sent: u64) {
        (self.before, self.sent) = (self.at(sent), sent + 1);
    }
}

#[derive(Default)]
pub(crate) struct Ledger {
    sent: u64,
    received: u64,
    /// The frames up to the last that an operation depends on, and up to the last with a send's bytes.
    owed: Mark,
    promised: Mark,
    delivered: u64,
    /// A count of frames, and where the transport's own count stood after the last of them.
    checkpoint: Option<(u64, u64)>,
    /// What the current round of confirmation waits for.
    goal: u64,
    /// `sent` at the last request for an `Ack`, and `received` in the last `Ack` from this end.
    asked: u64,
    acknowledged: u64,
    has_failed: bool,
}

impl Ledger {
    #[inline(always)]
    pub fn count_sent(&mut self, weight: Weight) {
        if weight < Weight::Answer {
            self.owed.skip(self.sent);
        }
        if weight < Weight::Data {
            self.promised.skip(self.sent);
        }
        self.sent += 1;
    }

    #[inline(always)]
    pub fn count_received(&mut self) {
        self.received += 1;
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    /// Whether the peer's side has every frame that matters.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.delivered >= self.owed.at(self.sent)
    }

    /// Whether it has every frame with bytes of a send that may have been reported complete.
    pub fn has_kept_promises(&self) -> bool {
        self.delivered >= self.promised.at(self.sent)
    }

    /// The peer's library says that it has so many frames.
    pub fn on_ack(&mut self, count: u64) {
        self.delivered = count.clamp(self.delivered, self.sent);
    }

    /// A frame that was counted never left. Its own operation says so, and the transport's counts
    /// say nothing any more about the frames before it.
    pub fn on_failed_send(&mut self) {
        self.has_failed = true;
    }

    /// The transport says how far the peer's kernel or device has got.
    pub fn on_position(&mut self, position: Position) {
        if self.has_failed {
            return;
        }
        if let Some((frames, _)) = self.checkpoint.take_if(|it| it.1 <= position.delivered) {
            self.on_ack(frames);
        }
        if position.delivered >= position.sent {
            self.on_ack(self.sent);
        } else {
            self.checkpoint.get_or_insert((self.sent, position.sent));
        }
    }

    /// Starts a round of confirmation, which later frames do not prolong.
    #[inline]
    pub fn set_goal(&mut self) {
        self.goal = self.owed.at(self.sent);
        self.checkpoint = None;
    }

    /// The peer has answered a frame that followed the goal's.
    #[inline]
    pub fn reach_goal(&mut self) {
        self.delivered = self.delivered.max(self.goal);
    }

    #[inline]
    pub fn has_reached_goal(&self) -> bool {
        self.delivered >= self.goal
    }

    /// Says whether to send a `Probe` for the goal: one is enough.
    pub fn should_probe(&mut self) -> bool {
        let should = self.asked < self.goal;
        if should {
            self.asked = self.sent;
        }
        should
    }

    /// The count for an `Ack`, unless the peer has been told it.
    pub fn next_ack(&mut self) -> Option<u64> {
        let told = std::mem::replace(&mut self.acknowledged, self.received);
        (told != self.received).then_some(self.received)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(frames: &[bool]) -> Ledger {
        let mut ledger = Ledger::default();
        let weight = |is_bookkeeping| {
            if is_bookkeeping {
                Weight::Bookkeeping
            } else {
                Weight::Data
            }
        };
        frames.iter().for_each(|&it| ledger.count_sent(weight(it)));
        ledger
    }

    #[test]
    fn trailing_bookkeeping_is_not_waited_for() {
        assert!(after(&[true, true]).is_settled());
        let mut ledger = after(&[true, false, false, true, true]);
        ledger.on_ack(2);
        assert!(!ledger.is_settled());
        ledger.on_ack(3);
        assert!(ledger.is_settled());
        ledger.count_sent(Weight::Data);
        assert!(!ledger.is_settled());
    }

    #[test]
    fn a_lost_answer_breaks_no_promise() {
        let mut ledger = after(&[false]);
        ledger.count_sent(Weight::Answer);
        assert!(!ledger.has_kept_promises());
        ledger.on_ack(1);
        assert!(ledger.has_kept_promises() && !ledger.is_settled());
    }

    #[test]
    fn later_frames_do_not_put_a_goal_off() {
        let mut ledger = after(&[false; 3]);
        let at = |sent, delivered| Position { sent, delivered };
        ledger.set_goal();
        ledger.on_position(at(300, 100));
        assert!(ledger.should_probe() && !ledger.should_probe());
        ledger.count_sent(Weight::Data);
        ledger.on_position(at(400, 299));
        assert!(!ledger.has_reached_goal());
        ledger.on_position(at(400, 300));
        assert!(ledger.has_reached_goal() && !ledger.is_settled());
    }

    #[test]
    fn an_ack_counts_only_for_frames_that_were_sent() {
        let mut ledger = after(&[false]);
        ledger.on_ack(u64::MAX);
        ledger.count_sent(Weight::Data);
        assert!(!ledger.is_settled());
    }
}
