//! Telling a fabric that carries nothing from a peer that is stopped. It does no I/O.
//!
//! The socket may take another network than the fabric, and a provider may retry for ever. So a
//! sender whose packets are unconfirmed asks on the socket how many have arrived. A stopped peer
//! does not answer, which proves nothing. One that keeps answering with the same count is cut off.
//!
//! A put or get that takes long causes a question on the fabric, and those count as packets here.
#![forbid(unsafe_code)]

use super::window::is_before;

#[derive(Default)]
pub struct Probe {
    /// The count that had been sent when the unanswered query left.
    asked: Option<u32>,
    /// The count that had arrived at the last sweep or report.
    confirmed: u32,
    strikes: u32,
    /// Questions about regions: sent, answered, reported to have arrived, and heard from the peer.
    pub asks_sent: u32,
    pub asks_answered: u32,
    asks_reported: u32,
    pub asks_heard: u32,
}

impl Probe {
    /// At each sweep, says whether to send a query.
    pub fn should_ask(&mut self, sent: u32, confirmed: u32) -> bool {
        let asks = match is_before(self.asks_answered, self.asks_reported) {
            true => self.asks_reported,
            false => self.asks_answered,
        };
        let (sent, confirmed) = (
            sent.wrapping_add(self.asks_sent),
            confirmed.wrapping_add(asks),
        );
        if std::mem::replace(&mut self.confirmed, confirmed) != confirmed || sent == confirmed {
            self.strikes = 0;
            return false;
        }
        let is_first = self.asked.is_none();
        self.asked.get_or_insert(sent);
        is_first
    }

    pub fn is_asking(&self) -> bool {
        self.asked.is_some()
    }

    /// Takes a report, and gives how many in a row have shown no headway.
    pub fn report(&mut self, arrived: u32, asks: u32) -> u32 {
        self.asks_reported = asks;
        let arrived = arrived.wrapping_add(asks);
        let is_missing = self
            .asked
            .take()
            .is_some_and(|sent| is_before(arrived, sent));
        let is_stuck = std::mem::replace(&mut self.confirmed, arrived) == arrived && is_missing;
        self.strikes = if is_stuck { self.strikes + 1 } else { 0 };
        self.strikes
    }
}

#[cfg(test)]
mod tests {
    use super::Probe;

    /// The queries and the last count of strikes, after 20 sweeps with 100 packets sent.
    fn sweeps(answer: impl Fn(u32) -> Option<u32>) -> (u32, u32) {
        let (mut probe, mut queries, mut strikes) = (Probe::default(), 0, 0);
        for sweep in 0..20 {
            if probe.should_ask(100, probe.confirmed) {
                queries += 1;
                strikes = answer(sweep).map_or(strikes, |count| probe.report(count, 0));
            }
        }
        (queries, strikes)
    }

    #[test]
    fn only_a_peer_that_answers_and_gets_nothing_is_cut_off() {
        assert_eq!(sweeps(|_| Some(7)), (20, 19), "cut off");
        assert_eq!(sweeps(|_| None), (1, 0), "stopped");
        assert_eq!(sweeps(|sweep| Some(sweep + 1)), (20, 0), "slow");
        assert_eq!(sweeps(|_| Some(100)), (1, 0), "computing");
    }
}
