//! Ending an operation: deciding its result, letting go of what it has, and telling the program.

use super::{Op, State};
use crate::event::{Completion, Event, Operation, Outcome, Started, Taker, Waiting};
use crate::hint::unlikely;
use crate::ids::{OpId, PeerId};
use crate::proto::bulk::{Remote, Transfer};
use crate::proto::{Rx, flush, gpu, rndv, tag};
use crate::{Error, Result};

impl Rx {
    /// Ends a request that [`take_pristine`](super::Ops::take_pristine) would give, with the outcome from `settle`.
    #[inline(always)]
    pub(in crate::proto) fn end_request(
        &mut self,
        (peer, wire): (PeerId, u64),
        wanted: impl FnOnce(&Op) -> bool,
        settle: impl FnOnce(&Op) -> Outcome,
        taker: &mut impl Taker,
    ) -> bool {
        let Some((id, cookie, op)) = self.ops.take_pristine(peer, wire, wanted) else {
            return false;
        };
        let outcome = settle(op);
        if let Some(access) = op.overtakable.take() {
            let record = &mut self.peers[peer];
            record.order.on_end(id, access);
            if let Some(segment) = op.segment.take()
                && record.flushes.untrack(segment)
            {
                self.peers.wake(peer);
            }
        }
        self.succeed(cookie, outcome, taker);
        true
    }

    /// Reports a success to `taker`, or by an event if it declines or older ones wait.
    #[inline(always)]
    pub(in crate::proto) fn succeed(
        &mut self,
        cookie: u64,
        outcome: Outcome,
        taker: &mut impl Taker,
    ) {
        if !(self.events.is_empty() && taker.succeeded(cookie, outcome)) {
            unlikely();
            self.queue_success(cookie, (outcome.length, outcome.value), outcome.sequence);
        }
    }

    /// The outcome comes in parts, which stay in registers.
    #[inline(never)]
    fn queue_success(&mut self, cookie: u64, (length, value): (usize, u64), sequence: u64) {
        let outcome = Outcome {
            length,
            value,
            sequence,
        };
        (self.events).push_with(|| Event::Completed(Completion::new(cookie, outcome, None)));
    }

    /// Decides how an operation ends. The first failure stands.
    #[inline(always)]
    pub(in crate::proto) fn finish(&mut self, id: OpId, result: Result<()>) {
        let Some(op) = self.ops.get_mut(id) else {
            return;
        };
        if let Err(error) = result
            && (!op.is_finished || op.error.is_none())
        {
            op.error = Some(error);
        }
        op.is_finished = true;
        self.report_if_free(id);
    }

    /// Reports an operation if it has finished and nothing holds it.
    #[inline(never)]
    pub(in crate::proto) fn report_if_free(&mut self, id: OpId) {
        if self.ops.get(id).is_some_and(|op| !op.is_starting)
            && let Some(completion) = self.remove_if_free(id)
        {
            self.events.push_with(|| Event::Completed(completion));
        }
    }

    /// What a call says of an operation that it started, once it has sent what it could.
    #[inline(always)]
    pub fn conclude(&mut self, started: Started) -> Started {
        let Started::Pending(Operation(Waiting::Op(id))) = started else {
            return started;
        };
        let Some(op) = self.ops.get_mut(id).filter(|op| op.is_starting) else {
            return started;
        };
        op.is_starting = false;
        if op.is_finished {
            self.end_in_call(id)
        } else {
            started
        }
    }

    #[inline(never)]
    fn end_in_call(&mut self, id: OpId) -> Started {
        // Its end must come after the events of its pieces.
        if self.ops[id].pieces.is_some() {
            self.report_if_free(id);
            return Started::pending(id);
        }
        self.remove_if_free(id)
            .map_or(Started::pending(id), Started::Ended)
    }

    #[inline(always)]
    fn remove_if_free(&mut self, id: OpId) -> Option<Completion> {
        let op = self.ops.get(id).filter(|op| !op.is_held())?;
        let has_belongings = op.has_belongings();
        if !(if has_belongings {
            self.may_let_go(id)
        } else {
            op.is_finished
        }) {
            return None;
        }
        let closer = self.ops.vacate(id);
        let op = &mut self.ops.all[id.index()];
        let (peer, cookie, segment) = (op.peer, op.cookie, op.segment.take());
        let (outcome, error, buffer_lost) = (op.outcome, op.error.take(), op.is_buffer_lost);
        let flush = if let State::Flush(state) = op.state {
            Some(state)
        } else {
            None
        };
        if let Some(access) = op.overtakable.take()
            && let Some(peer) = self.peers.get_mut(peer)
        {
            peer.order.on_end(id, access);
            peer.outbox.set_writing(peer.order.is_writing());
        }
        if has_belongings {
            self.let_go(id, &error);
        } else {
            std::mem::forget(std::mem::replace(&mut op.transfer, Transfer::of(0)));
            (op.is_finished, op.is_starting) = (false, false);
        }
        if let Some(segment) = segment {
            flush::untrack(self, peer, segment);
        }
        if let Some(closer) = closer {
            flush::confirm_close(self, closer);
        }
        if let Some(state) = flush {
            flush::on_end(self, state, peer, &error);
        }
        Some(Completion {
            cookie: cookie?,
            outcome,
            error,
            buffer_lost,
        })
    }

    #[inline(never)]
    fn may_let_go(&mut self, id: OpId) -> bool {
        if self.ops[id].fills.is_some() {
            tag::free_buffer_if_due(self, id);
        }
        self.ops[id].is_finished && gpu::copies_have_ended(self, id)
    }

    /// Empties a record that has just become vacant.
    #[inline(never)]
    fn let_go(&mut self, id: OpId, error: &Option<Error>) {
        let record = &mut self.ops.all[id.index()];
        let vacant = Op {
            is_noted: record.is_noted,
            next_vacant: record.next_vacant,
            ..Op::vacant()
        };
        let mut op = std::mem::replace(record, vacant);
        let (refill, is_buffer_lost) = (op.fills.take(), op.is_buffer_lost);
        if op.posted != 0 {
            self.tags.forget_matched(op.posted);
        }
        if let Some(Remote::Offer(_)) = op.transfer.remote {
            rndv::adaptive::on_end(self, op.peer, id, error.is_none());
        }
        if is_buffer_lost {
            std::mem::forget(op);
        } else {
            self.pool.give(std::mem::take(&mut op.prefix));
            op.pieces
                .take()
                .into_iter()
                .for_each(|it| it.recycle(&mut self.pool));
            drop(op);
        }
        if let Some(refill) = refill {
            tag::on_refilled(self, refill, error.clone(), is_buffer_lost);
        }
    }
}
