//! Recalling memory, and then spoiling it so that any later use shows.

use super::End;
use super::ledger::{GUARD, Ledger, Purpose, UNTOUCHED};
use crate::case::{Step, ensure};
use polyrail_loader::abi::ConnectionId;
use std::ptr::null_mut;

impl End {
    /// Recalls a connection's pending sends, and says how many it got back.
    pub fn recall_sends(&mut self, id: ConnectionId) -> usize {
        let mut count = 0;
        for letter in self.ledger.connection(id).sent.clone() {
            let index = letter.operation;
            let token = Ledger::token(index);
            if self.ledger.operations[index].result.is_none()
                // SAFETY: the target of a send is null.
                && unsafe { self.interface().recall(id, token, null_mut()) }
                && let Purpose::Send(payload) = &mut self.ledger.operations[index].purpose
            {
                payload.fill(UNTOUCHED);
                count += 1;
            }
        }
        count
    }

    /// Recalls a placement, with new memory if `keep`. Gives the former memory, wiped.
    pub fn recall_placement(&mut self, index: usize, keep: bool) -> Step<Vec<u8>> {
        let mut new = match keep {
            true => self.placed(index).clone(),
            false => GUARD.to_vec(),
        };
        let target = if keep { new.as_mut_ptr() } else { null_mut() };
        let id = self.ledger.operations[index].connection;
        // SAFETY: the target is as long as the placement, and moves into the ledger.
        let recalled = unsafe { self.interface().recall(id, Ledger::token(index), target) };
        ensure!(recalled, "it refused to give back a placement");
        let mut former = std::mem::replace(self.placed(index), new);
        former.fill(UNTOUCHED);
        Ok(former)
    }

    fn placed(&mut self, index: usize) -> &mut Vec<u8> {
        match &mut self.ledger.operations[index].purpose {
            Purpose::Place(arrival) => &mut arrival.payload,
            _ => unreachable!("the case chose a placement"),
        }
    }
}
