//! A record of what an interface reports, which notes each event that breaks a rule.

use super::pattern::{Arrival, Letter};
use polyrail_loader::abi::{ConnectionId, Flow, ListenerId, Placement, Token};
use polyrail_loader::driver::{Handler, Result};
use std::collections::VecDeque;

/// Fills memory that the plugin must leave alone.
pub(crate) const UNTOUCHED: u8 = 0xa5;
pub(super) const GUARD: [u8; 64] = [UNTOUCHED; 64];
/// Tokens start above 32 bits, so a plugin that narrows them is caught.
const FIRST_TOKEN: u64 = 0x8765_4321_0000_0000;

#[derive(Debug, Default)]
pub(crate) struct Connection {
    /// Whether its id is in use.
    pub open: bool,
    /// Where it was accepted, unless this end started it.
    pub listener: Option<ListenerId>,
    pub lost: Option<String>,
    pub sent: Vec<Letter>,
    /// Arrivals not yet compared with what was sent.
    pub inbox: VecDeque<Arrival>,
    /// How many arrivals were compared.
    pub checked: usize,
    placing: bool,
}

#[derive(Debug)]
pub(crate) enum Purpose {
    /// A send, with its payload.
    Send(Vec<u8>),
    /// A placement, whose payload is followed by a guard.
    Place(Arrival),
    OneSided,
}

#[derive(Debug)]
pub(crate) struct Operation {
    pub connection: ConnectionId,
    pub result: Option<Result<u64>>,
    pub(super) purpose: Purpose,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    pub connections: Vec<Connection>,
    pub operations: Vec<Operation>,
    /// The first rule that an event broke.
    pub fault: Option<String>,
    pub events: usize,
    pub placements: usize,
    /// Refuses new connections.
    pub refuses: bool,
    /// Answers each message with `ENOUGH`.
    pub sated: bool,
    /// The most room that a placement gives.
    pub room: Option<usize>,
}

impl Ledger {
    /// Takes the lowest free id, as the host does.
    pub fn open(&mut self, listener: Option<ListenerId>) -> ConnectionId {
        let free = self.connections.iter().position(|it| !it.open);
        let index = free.unwrap_or_else(|| {
            self.connections.push(Connection::default());
            self.connections.len() - 1
        });
        self.connections[index] = Connection {
            open: true,
            listener,
            ..Connection::default()
        };
        ConnectionId(index as u32)
    }

    pub fn connection(&mut self, id: ConnectionId) -> &mut Connection {
        &mut self.connections[id.0 as usize]
    }

    /// The token of the next operation to begin.
    pub fn next_token(&self) -> Token {
        Self::token(self.operations.len())
    }

    pub(super) fn token(index: usize) -> Token {
        Token(FIRST_TOKEN + index as u64)
    }

    /// The index of the placement that a connection is filling.
    pub fn open_placement(&self, id: ConnectionId) -> Option<usize> {
        self.operations.iter().rposition(|it| {
            it.connection == id && it.result.is_none() && matches!(it.purpose, Purpose::Place(_))
        })
    }

    /// Records an operation, and gives its index.
    pub fn begin(&mut self, connection: ConnectionId, purpose: Purpose) -> usize {
        self.operations.push(Operation {
            connection,
            result: None,
            purpose,
        });
        self.operations.len() - 1
    }

    pub fn finish(&mut self, index: usize, result: Result<u64>) {
        let operation = &mut self.operations[index];
        let (id, succeeded) = (operation.connection, result.is_ok());
        operation.result = Some(result);
        match &mut operation.purpose {
            // The memory stays allocated, so a late read shows as corruption and not as a crash.
            Purpose::Send(payload) => payload.fill(UNTOUCHED),
            Purpose::Place(placed) => {
                let (payload, guard) = placed.payload.split_at(placed.payload.len() - GUARD.len());
                let overran = guard != GUARD;
                let arrival = Arrival {
                    header: placed.header.clone(),
                    payload_len: placed.payload_len,
                    payload: payload.to_vec(),
                };
                if overran {
                    self.broke("it wrote past the end of a placement".to_owned());
                }
                self.connection(id).placing = false;
                if succeeded && self.may_deliver(id) {
                    self.connection(id).inbox.push_back(arrival);
                }
            }
            Purpose::OneSided => {}
        }
    }

    /// How many tokens are out, on one connection or on all.
    pub fn pending(&self, id: Option<ConnectionId>) -> usize {
        let out = self.operations.iter().filter(|it| it.result.is_none());
        out.filter(|it| id.is_none_or(|id| id == it.connection))
            .count()
    }

    pub fn broke(&mut self, fault: String) {
        self.fault.get_or_insert(fault);
    }

    fn may_deliver(&mut self, id: ConnectionId) -> bool {
        let when = match self.connections.get(id.0 as usize) {
            Some(it) if it.open && it.lost.is_some() => "after reporting it lost",
            Some(it) if it.open && it.placing => "before handing back the last placement",
            Some(it) if it.open => return true,
            _ => "which is not open",
        };
        self.broke(format!("it delivered on connection {}, {when}", id.0));
        false
    }
}

// SAFETY: a placement's memory is a vector in `operations`, which only a recall replaces, and
// an end leaks its ledger if a token is still out.
unsafe impl Handler for Ledger {
    fn accepted(&mut self, listener: ListenerId) -> Option<ConnectionId> {
        self.events += 1;
        (!self.refuses).then(|| self.open(Some(listener)))
    }

    fn message(&mut self, id: ConnectionId, header: &[u8], payload: &[u8]) -> Flow {
        self.events += 1;
        if self.may_deliver(id) {
            self.connection(id).inbox.push_back(Arrival {
                header: header.to_vec(),
                payload_len: payload.len(),
                payload: payload.to_vec(),
            });
        }
        if self.sated { Flow::ENOUGH } else { Flow::MORE }
    }

    fn place(&mut self, id: ConnectionId, header: &[u8], payload_len: usize) -> Placement {
        self.events += 1;
        self.placements += 1;
        let token = self.next_token();
        let length = payload_len.min(self.room.unwrap_or(super::LONGEST));
        let mut payload = vec![UNTOUCHED; length + GUARD.len()];
        let data = payload.as_mut_ptr();
        if self.may_deliver(id) {
            self.connection(id).placing = true;
            let arrival = Arrival {
                header: header.to_vec(),
                payload_len,
                payload,
            };
            self.begin(id, Purpose::Place(arrival));
        } else {
            self.begin(id, Purpose::Send(payload));
        }
        Placement {
            data,
            length,
            token,
        }
    }

    fn completed(&mut self, token: Token, result: Result<u64>) {
        self.events += 1;
        let index = token.0.wrapping_sub(FIRST_TOKEN) as usize;
        match self.operations.get(index) {
            Some(operation) if operation.result.is_none() => self.finish(index, result),
            Some(_) => self.broke("it handed back a token that was already complete".to_owned()),
            None => self.broke(format!(
                "it handed back the token {:#x}, which it does not hold",
                token.0
            )),
        }
    }

    fn lost(&mut self, id: ConnectionId, reason: String) {
        self.events += 1;
        let how = match self.connections.get_mut(id.0 as usize) {
            Some(it) if it.open && it.lost.is_some() => "twice",
            Some(it) if it.open && reason.is_empty() => "with no reason",
            Some(it) if it.open => return it.lost = Some(reason),
            _ => "though it is not open",
        };
        self.broke(format!("it reported connection {} lost {how}", id.0));
    }
}
