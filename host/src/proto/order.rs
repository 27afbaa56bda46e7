//! What keeps one peer's one-sided operations in order, although they take different routes.
//!
//! Frames on the lane arrive in order. A plain instruction, a device or another rail can overtake
//! them and be overtaken, so after a fence such a route waits until the peer has applied the earlier
//! writes, and everything waits for the earlier operations that took one.

use super::landing::Landing;
use crate::Error;
use crate::hint::unlikely;
use crate::ids::OpId;
use crate::memory::Use;
use crate::queue::Queue;
use std::ops::Range;

/// A write is compared with this many gets under way. With more, it waits for some to end.
const MOST_COMPARED: usize = 64;

pub(super) struct Order {
    /// The last of the worker's fences that nothing started before is still to be waited for. At
    /// first it is none, so that the first access takes the path that connects.
    fence: u64,
    /// Counts of the writes that went as frames with no answer: those sent, those that the peer was
    /// asked to confirm, those that it has confirmed, and those before `fence`.
    sent: u64,
    asked: u64,
    applied: u64,
    fenced: u64,
    /// `fenced`, or more than can ever be applied while a put from before the fence has not landed.
    clear_from: u64,
    /// Made for the first put that may end before it has landed.
    landing: Option<Box<Landing>>,
    /// The operations under way that later ones could overtake, and how many of them write.
    overtakable: usize,
    writing: usize,
    /// The addresses that gets are reading, oldest first.
    gets: Queue<(OpId, Range<u64>)>,
    /// Why the peer refused a write that had been reported complete.
    refusal: Option<Error>,
    is_get_denied: bool,
}

impl Default for Order {
    fn default() -> Self {
        Self {
            fence: u64::MAX,
            sent: 0,
            asked: 0,
            applied: 0,
            fenced: 0,
            clear_from: 0,
            landing: None,
            overtakable: 0,
            writing: 0,
            gets: Queue::default(),
            refusal: None,
            is_get_denied: false,
        }
    }
}

impl Order {
    /// Whether an operation that follows `fence` may start by the lane. All that was started before
    /// it must have had its turn.
    #[inline(always)]
    pub fn pass(&mut self, fence: u64) -> bool {
        if self.fence == fence {
            return true;
        }
        unlikely();
        if self.overtakable == 0 {
            match self.landing.is_none() {
                true => (self.fence, self.fenced, self.clear_from) = (fence, self.sent, self.sent),
                false => self.pass_puts(fence),
            }
        }
        self.fence == fence
    }

    #[inline(never)]
    fn pass_puts(&mut self, fence: u64) {
        if let Some(landing) = self.landing.as_mut().filter(|it| !it.has_stray()) {
            landing.note_fence();
            (self.fence, self.fenced) = (fence, self.sent);
            self.on_landed();
        }
    }

    pub fn on_landed(&mut self) {
        self.clear_from = match self.landing().is_none_or(Landing::has_passed_fence) {
            true => self.fenced,
            false => u64::MAX,
        };
    }

    #[inline(always)]
    pub fn landing(&self) -> Option<&Landing> {
        self.landing.as_deref()
    }

    #[inline(always)]
    pub fn landing_if_any(&mut self) -> Option<&mut Landing> {
        self.landing.as_deref_mut()
    }

    #[inline]
    pub fn landing_mut(&mut self) -> &mut Landing {
        self.landing.get_or_insert_default()
    }

    /// A device's put goes again as a frame. A fence may have been passed on its account.
    pub fn count_redone_write(&mut self) {
        self.count_write();
        self.fenced = self.sent;
        self.on_landed();
    }

    /// Whether an operation that follows `fence` may take any route, whatever is queued.
    #[inline(always)]
    pub fn is_clear(&self, fence: u64) -> bool {
        self.fence == fence && self.applied >= self.clear_from
    }

    /// The writes that must be applied before an operation may leave the lane.
    pub fn fenced(&self) -> u64 {
        self.fenced
    }

    /// Whether writing these bytes could change what an earlier get reads. Open MPI 4 counts on
    /// that order, with no fence.
    #[inline(always)]
    pub fn would_spoil_a_get(&self, address: u64, length: usize) -> bool {
        !self.gets.is_empty() && self.overlaps_a_get(address..address.saturating_add(length as u64))
    }

    #[cold]
    #[inline(never)]
    fn overlaps_a_get(&self, bytes: Range<u64>) -> bool {
        let overlaps =
            |(_, read): &(_, Range<u64>)| read.start < bytes.end && bytes.start < read.end;
        self.gets.len() > MOST_COMPARED || self.gets.iter().any(overlaps)
    }

    #[inline(always)]
    pub fn on_start(&mut self, id: OpId, access: Use, bytes: Range<u64>) {
        self.overtakable += 1;
        match access {
            Use::Read => self.gets.push_back((id, bytes)),
            Use::Write => self.writing += 1,
            Use::Atomic => {}
        }
    }

    #[inline(always)]
    pub fn on_end(&mut self, id: OpId, access: Use) {
        self.overtakable -= 1;
        match access {
            Use::Read => (self.gets.take_front(|it| (it.0 == id).then_some(())))
                .unwrap_or_else(|| self.remove_later_get(id)),
            Use::Write => self.writing -= 1,
            Use::Atomic => {}
        }
    }

    #[cold]
    #[inline(never)]
    fn remove_later_get(&mut self, id: OpId) {
        (self.gets.find_sorted(id, |it| it.0)).and_then(|place| self.gets.remove(place));
    }

    /// Whether a write is under way that a message could overtake.
    #[inline(always)]
    pub fn is_writing(&self) -> bool {
        self.writing > 0 || self.landing().is_some_and(Landing::has_stray)
    }

    #[inline(always)]
    pub fn count_write(&mut self) {
        self.sent += 1;
    }

    #[inline(always)]
    pub fn writes(&self) -> u64 {
        self.sent
    }

    #[inline(always)]
    pub fn has_applied(&self, writes: u64) -> bool {
        self.applied >= writes
    }

    /// Whether there are writes that no `Flush` covers, and all went as frames.
    #[inline(always)]
    pub fn awaits_only_a_flush(&self) -> bool {
        self.asked < self.sent && self.landing.is_none()
    }

    /// The count for a `Flush` frame, unless one that covers `writes` is on its way.
    #[inline]
    pub fn ask(&mut self, writes: u64) -> Option<u64> {
        (self.asked < writes).then(|| {
            self.asked = self.sent;
            self.sent
        })
    }

    #[inline]
    pub fn on_applied(&mut self, writes: u64) {
        self.applied = writes.min(self.sent).max(self.applied);
    }

    pub fn on_refused(&mut self, error: Error) {
        self.refusal.get_or_insert(error);
    }

    #[inline(always)]
    pub fn has_refusal(&self) -> bool {
        self.refusal.is_some()
    }

    #[inline(always)]
    pub fn take_refusal(&mut self) -> Option<Error> {
        self.refusal.take()
    }

    /// Whether every operation that has been started has had its effect.
    pub fn is_idle(&self) -> bool {
        self.overtakable == 0 && self.is_settled()
    }

    /// How many operations and writes an answer has been asked for.
    pub fn awaited(&self) -> u64 {
        self.overtakable as u64 + self.asked.saturating_sub(self.applied)
    }

    /// Whether a flush would have nothing to wait for or to report.
    #[inline(always)]
    pub fn is_settled(&self) -> bool {
        self.applied == self.sent
            && self.refusal.is_none()
            && self.landing().is_none_or(Landing::is_settled)
    }

    pub fn is_get_denied(&self) -> bool {
        self.is_get_denied
    }

    pub fn deny_get(&mut self) {
        polyrail_log::info!(
            "a peer's memory may not be read, so its large messages will come in pieces"
        );
        self.is_get_denied = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fence_holds_other_routes_back_until_earlier_writes_are_applied() {
        let mut order = Order::default();
        assert!(!order.is_clear(0) && order.pass(0) && order.is_clear(0));
        order.count_write();
        assert!(order.is_clear(0) && order.pass(1) && !order.is_clear(1));
        assert_eq!([order.ask(order.fenced()), order.ask(1)], [Some(1), None]);
        order.on_applied(99);
        assert!(order.is_clear(1) && order.is_settled());
    }

    #[test]
    fn a_fence_and_an_overlapping_write_wait_for_a_get() {
        let (mut order, ids) = (Order::default(), [1, 2].map(|serial| OpId::new(serial, 0)));
        assert!(order.pass(0));
        order.on_start(ids[0], Use::Read, 0..8);
        order.on_start(ids[1], Use::Read, 16..24);
        assert!(!order.would_spoil_a_get(8, 8) && order.would_spoil_a_get(8, 9));
        order.on_end(ids[1], Use::Read);
        assert!(!order.would_spoil_a_get(8, 9) && !order.pass(1));
        order.on_end(ids[0], Use::Read);
        assert!(order.pass(1));
    }
}
