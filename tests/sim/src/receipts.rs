//! Puts that land, wholly or in part, with no word of it to their sender. A receipt counts bytes.

use crate::interface::{Connection, Deferred, Dice, SimInterface};
use crate::memory::Request;
use crate::network::{State, lock};
use crate::transport::Sim;
use polyrail_plugin_api::optional::{Doubt, Question, Receipts};
use polyrail_plugin_api::{ConnectionId, Error, Result};

impl Connection {
    /// Has a random share of the unfinished puts land, once, and says whether there were any.
    pub fn land_unheard(&mut self, state: &mut State, dice: &mut Dice) -> bool {
        if self.doubts.is_some() {
            return false;
        }
        let lent = self.accesses.iter_mut().filter_map(|it| match it {
            Deferred::OneSided(request, _) if request.put_source().is_some() => Some(request),
            _ => None,
        });
        let puts: Vec<&mut Request> = self.landing.iter_mut().chain(lent).collect();
        let total = puts.iter().map(|it| it.length).sum();
        let (mut left, mut start, mut receipt) = (dice.up_to(2 * total).min(total), 0, 0);
        let doubts = self.doubts.insert(Vec::new());
        for put in puts {
            let (local, remote_address) = put.put_source().expect("it is a put");
            doubts.push(Doubt {
                local,
                remote_address,
                landed: 0,
                start,
                unit: 1,
            });
            start += put.length as u64;
            let landed = put.perform_front(state, left);
            left = if landed == put.length {
                left - landed
            } else {
                0
            };
            receipt += landed as u64;
        }
        self.landing.clear();
        state.receipts.insert(self.question().words, receipt);
        total > 0
    }

    fn question(&self) -> Question {
        let words = [self.wire, self.side as u64];
        Question { words }
    }
}

impl Receipts for Sim<true> {
    fn doubts(interface: &mut SimInterface, id: ConnectionId) -> Result<(Question, Vec<Doubt>)> {
        let connection = interface.connections.get(id)?;
        connection.land_unheard(&mut lock(&interface.network), &mut interface.dice);
        let doubts = connection.doubts.clone().unwrap_or_default();
        Ok((connection.question(), doubts))
    }

    fn receipt(&self, _: usize, question: Question) -> Result<u64> {
        let found = lock(&self.network).receipts.get(&question.words).copied();
        (found.filter(|_| self.behaviour.gives_receipts))
            .ok_or_else(|| Error::unavailable("it does not know"))
    }
}
