//! Accepted connections that belong to no peer yet.
//!
//! One that came to the worker's own address must present its secret in a `Hello`. One that came to
//! a listener sends a `Request` with the client's address, and then waits for the program's answer.

use super::{Breach, OUT_OF_TURN, Ticket};
use crate::ids::{ConnectionId, ListenerId};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// The most connections that may wait, besides the peers that are expected.
const MOST_WAITING: u64 = 4096;
/// With more than this, the silent ones are dropped soon.
const CROWD: usize = 128;
const CROWDED_PATIENCE: Duration = Duration::from_secs(1);
/// With fewer, they get this many times `connect.timeout`: a real peer may compute before it speaks.
const UNCROWDED_TIMEOUTS: u32 = 20;

/// A client's whole request.
pub(crate) struct Application {
    pub listener: ListenerId,
    pub client_id: u64,
    pub session: u64,
    pub address: Vec<u8>,
}

enum Stage {
    /// With the listener that it came to, and as much of its address as has come.
    Unauthenticated(Instant, Option<ListenerId>, Vec<u8>),
    Applied(Application),
    /// The program knows of it.
    Announced(Ticket),
    /// The client disconnects once it has read the `Reject`.
    Rejected,
}

/// What a connection needs now.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Overdue {
    Drop,
    Reject,
}

#[derive(Default)]
pub(crate) struct Lobby {
    waiting: BTreeMap<u32, Stage>,
    accepted: u64,
}

impl Lobby {
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn is_crowded(&self) -> bool {
        self.len() > CROWD && self.unauthenticated() > CROWD
    }

    pub fn unauthenticated(&self) -> usize {
        self.waiting
            .values()
            .filter(|it| matches!(it, Stage::Unauthenticated(..)))
            .count()
    }

    pub fn has_room(&self, expected_peers: u64) -> bool {
        (self.len() as u64) < MOST_WAITING.saturating_add(expected_peers)
    }

    /// Counts the connections that have ever come.
    pub fn accepted(&self) -> u64 {
        self.accepted
    }

    pub fn on_accepted(&mut self, id: ConnectionId, listener: Option<ListenerId>, now: Instant) {
        self.accepted += 1;
        let stage = Stage::Unauthenticated(now, listener, Vec::new());
        self.waiting.insert(id.0, stage);
    }

    /// Whether a connection may say `Hello`.
    pub fn expects_hello(&self, id: ConnectionId) -> bool {
        matches!(
            self.waiting.get(&id.0),
            Some(Stage::Unauthenticated(_, None, _))
        )
    }

    /// Takes a piece of a client's address, and says whether that is whole now.
    pub fn on_request(
        &mut self,
        id: ConnectionId,
        (client_id, session, total): (u64, u64, usize),
        piece: &[u8],
    ) -> Result<bool, Breach> {
        let stage = self.waiting.get_mut(&id.0).ok_or(OUT_OF_TURN)?;
        let Stage::Unauthenticated(_, Some(listener), address) = stage else {
            return Err(OUT_OF_TURN);
        };
        if piece.is_empty() || address.len() + piece.len() > total || session == 0 {
            return Err("its request is malformed");
        }
        address.extend_from_slice(piece);
        let is_whole = address.len() == total;
        if is_whole {
            *stage = Stage::Applied(Application {
                listener: *listener,
                client_id,
                session,
                address: std::mem::take(address),
            });
        }
        Ok(is_whole)
    }

    /// Gives a whole request, and keeps the listening end of its ticket.
    pub fn announce(&mut self, id: ConnectionId, ticket: Ticket) -> Option<Application> {
        let stage = self.waiting.get_mut(&id.0);
        let stage = stage.filter(|stage| matches!(stage, Stage::Applied(_)))?;
        match std::mem::replace(stage, Stage::Announced(ticket)) {
            Stage::Applied(application) => Some(application),
            _ => None,
        }
    }

    /// Whether the connection that `ticket` answers is still here. Its id may have been used again.
    pub fn holds(&self, id: ConnectionId, ticket: &Ticket) -> bool {
        matches!(self.waiting.get(&id.0), Some(Stage::Announced(own)) if own.pairs_with(ticket))
    }

    /// Says whether it was still unauthenticated.
    pub fn remove(&mut self, id: ConnectionId) -> bool {
        matches!(self.waiting.remove(&id.0), Some(Stage::Unauthenticated(..)))
    }

    /// The connections of a listener that the program has not heard of.
    pub fn unannounced(&self, of: ListenerId) -> Vec<ConnectionId> {
        let found = self.waiting.iter().filter(|(_, stage)| match stage {
            Stage::Unauthenticated(_, listener, _) => *listener == Some(of),
            Stage::Applied(application) => application.listener == of,
            _ => false,
        });
        found.map(|(&id, _)| ConnectionId(id)).collect()
    }

    /// Call it just after a sweep, so that silence is real.
    pub fn overdue(&mut self, timeout: Duration, now: Instant) -> Vec<(ConnectionId, Overdue)> {
        let patience = match self.is_crowded() {
            true => CROWDED_PATIENCE,
            false => timeout.saturating_mul(UNCROWDED_TIMEOUTS),
        };
        let need = |stage: &mut Stage| match stage {
            Stage::Unauthenticated(since, ..) if now - *since > patience => Some(Overdue::Drop),
            Stage::Announced(ticket) if ticket.is_rejected() => {
                *stage = Stage::Rejected;
                Some(Overdue::Reject)
            }
            _ => None,
        };
        let waiting = self.waiting.iter_mut();
        Vec::from_iter(waiting.filter_map(|(&id, stage)| Some((ConnectionId(id), need(stage)?))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Signal;

    const ID: ConnectionId = ConnectionId(3);
    const TIMEOUT: Duration = Duration::from_secs(1);

    #[test]
    fn a_request_comes_in_pieces_and_a_dropped_answer_rejects_it_once() {
        let (mut lobby, now) = (Lobby::default(), Instant::now());
        lobby.on_accepted(ID, Some(ListenerId(0)), now);
        assert!(!lobby.expects_hello(ID));
        assert_eq!(lobby.on_request(ID, (1, 2, 4), b"ab"), Ok(false));
        assert!(lobby.on_request(ID, (1, 2, 4), b"cde").is_err());
        assert_eq!(lobby.on_request(ID, (1, 2, 4), b"cd"), Ok(true));
        let (listening, answering) = Ticket::pair(Signal::new().unwrap());
        assert_eq!(lobby.announce(ID, listening).unwrap().address, b"abcd");
        assert!(lobby.holds(ID, &answering));
        assert_eq!(lobby.overdue(TIMEOUT, now + 99 * TIMEOUT), []);
        drop(answering);
        assert_eq!(lobby.overdue(TIMEOUT, now), [(ID, Overdue::Reject)]);
        assert_eq!(lobby.overdue(TIMEOUT, now), []);
    }

    #[test]
    fn a_crowd_shortens_the_wait_for_the_silent() {
        let (mut lobby, now) = (Lobby::default(), Instant::now());
        for id in 0..=CROWD {
            assert_eq!(lobby.overdue(TIMEOUT, now + 2 * TIMEOUT), []);
            lobby.on_accepted(ConnectionId(id as u32), None, now);
        }
        assert_eq!(lobby.overdue(TIMEOUT, now + 2 * TIMEOUT).len(), CROWD + 1);
    }
}
