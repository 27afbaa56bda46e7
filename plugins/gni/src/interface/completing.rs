//! Ending the transactions that the NIC reports.

use super::link::Stage;
use super::{BATCH, GniInterface};
use crate::transactions::{Transaction, Work};
use crate::ugni::{Event, RETRIES};
use polyrail_plugin_api::{Error, Events, Result};

impl GniInterface {
    /// Says whether anything moved. After a failure, what the NIC still holds is unknown.
    #[inline]
    pub(super) fn complete(&mut self, events: &mut Events<'_>) -> Result<bool> {
        let mut moved = false;
        for _ in 0..BATCH {
            match self.completions.completion()? {
                Some(Event::Sent(id, result)) => self.end_send(id, result, events),
                Some(Event::Posted(slot, result, passing)) => {
                    self.end_post(slot as u16, result, passing, events)
                }
                Some(_) => {
                    return Err(Error::failed(
                        "the NIC's completion queue overran, and completions were lost",
                    ));
                }
                None => break,
            }
            moved = true;
        }
        while let Some(&slot) = self.stalled.front() {
            let &mut Transaction { link, post, .. } =
                self.transactions.get(slot).expect("it is occupied");
            match self
                .transactions
                .post(slot, &mut self.links[link].endpoint, &post)
            {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => self.finish(slot, Err(error), events),
            }
            self.stalled.pop_front();
            moved = true;
        }
        Ok(moved)
    }

    /// Sends complete in order. One that overtook another cannot be read before it, and the library
    /// repeats a message only while the sender makes calls.
    #[inline]
    fn end_send(&mut self, id: u32, result: Result<()>, events: &mut Events<'_>) {
        let Some(&mut Transaction {
            link: number,
            work: Work::Send(_, ref mut outcome),
            ..
        }) = self.transactions.send_of(id)
        else {
            return;
        };
        *outcome = Some(result);
        while let Some(&slot) = self.links[number].sends.front()
            && let Some(Transaction {
                work: Work::Send(_, outcome),
                ..
            }) = self.transactions.get(slot)
            && let Some(result) = outcome.take()
        {
            let link = &mut self.links[number];
            link.sends.pop_front();
            link.has_gap |= result.is_err();
            link.position.delivered += u64::from(!link.has_gap);
            let result = match result {
                Ok(()) if link.has_gap => Err(Error::failed("an earlier message was lost")),
                result => result,
            };
            self.finish(slot, result, events);
        }
    }

    #[inline]
    fn end_post(&mut self, slot: u16, result: Result<()>, passing: bool, events: &mut Events<'_>) {
        let scratch = self.transactions.scratch(slot);
        let Some(transaction) = self.transactions.get(slot) else {
            return;
        };
        let again = match (&mut transaction.work, &result) {
            // It may have been done although its answer was lost.
            (Work::Atomic(_), _) => false,
            (_, Err(_)) => {
                transaction.retries += 1;
                passing && transaction.retries <= RETRIES
            }
            (Work::Get(_, get), Ok(())) => {
                let done = get.reads.iter_mut().find_map(Option::take);
                let more = get.reads.iter().any(Option::is_some);
                if more {
                    transaction.post = get.post(scratch, self.options.fma_limit);
                }
                done.inspect(|read| self.transactions.settle(slot, read));
                more
            }
            _ => false,
        };
        match again {
            true => self.stalled.push_back(slot),
            false => self.finish(slot, result, events),
        }
    }

    #[inline]
    fn finish(&mut self, slot: u16, mut result: Result<()>, events: &mut Events<'_>) {
        let Transaction {
            link: number,
            work,
            post,
            ..
        } = self.transactions.vacate(slot);
        let link = &mut self.links[number];
        link.in_flight -= 1;
        let mut value = 0;
        let completion = match work {
            Work::Send(completion, _) | Work::Put(completion) | Work::Get(completion, _) => {
                Some(completion)
            }
            Work::Atomic(completion) => {
                let word @ [a, b, c, d, ..] = self.transactions.word(slot);
                value = match post.length {
                    4 => u32::from_ne_bytes([a, b, c, d]).into(),
                    _ => u64::from_ne_bytes(word),
                };
                Some(completion)
            }
            Work::Probe => {
                let lit = u64::from_le_bytes(self.transactions.word(slot)) == link.peer.identity;
                result = match result {
                    Ok(()) if lit => Ok(()),
                    Ok(()) => Err(Error::unreachable("the peer is gone")),
                    Err(error) => Err(Error::unreachable(format!("the peer is gone ({error})"))),
                };
                if link.stage == Stage::Probing && result.is_ok() {
                    link.stage = Stage::Proven;
                }
                None
            }
            Work::Goodbye => None,
        };
        // A probe does not count, so that a silent peer is probed in every round.
        link.heard |= completion.is_some();
        if link.stage != Stage::Open || link.owner.is_none() {
            self.links.wake(number);
        }
        match (
            result.map_err(|error| self.links.fail(number, error)),
            completion,
        ) {
            (Ok(()), Some(completion)) => events.complete_with(completion, value),
            (Err(error), Some(completion)) => events.fail(completion, &error),
            (_, None) => {}
        }
    }
}
