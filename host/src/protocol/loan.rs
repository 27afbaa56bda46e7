//! What each token that a plugin holds stands for.

use super::{Block, Completion, Event, LinkId, OpId, Outcome, Phase, State};
use crate::memory::Backing;
use crate::wire::Frame;
use crate::{Error, ErrorKind};
use polyrail_loader::abi::{Status, Token};
use polyrail_loader::driver;
use std::sync::Arc;

pub(crate) enum Purpose {
    /// A send of one frame, which has no operation.
    Quick { cookie: u64, order: u64 },
    /// A frame of the engine's own, with its payload.
    Control(Vec<u8>),
    /// A frame with bytes of an operation.
    Piece(OpId),
    /// A device's put or get.
    Transfer { op: OpId, length: usize },
    /// A device's atomic.
    Atomic(OpId),
    /// Bytes of the link's assembly, arriving in place.
    Filling { op: Option<OpId>, length: usize },
    /// A `Data` frame arriving in place.
    Data { op: OpId, length: usize },
    /// A `Put` frame arriving in place.
    Put {
        backing: Arc<Backing>,
        op: u64,
        length: usize,
    },
    /// A payload that has no place of its own, to be handled once it is whole.
    Bounce { frame: Frame, bytes: Block },
    /// A payload that is dropped.
    Discard,
    /// A frame that nothing waits for.
    Nothing,
}

impl Purpose {
    fn is_placement(&self) -> bool {
        use Purpose::*;
        matches!(
            self,
            Filling { .. } | Data { .. } | Put { .. } | Bounce { .. } | Discard
        )
    }

    fn op(&self) -> Option<OpId> {
        match *self {
            Self::Piece(op)
            | Self::Transfer { op, .. }
            | Self::Atomic(op)
            | Self::Data { op, .. } => Some(op),
            Self::Filling { op, .. } => op,
            _ => None,
        }
    }
}

pub(crate) struct Loan {
    /// `None` once the link is gone, though the plugin never handed the token back.
    pub link: Option<LinkId>,
    pub purpose: Purpose,
}

impl State {
    /// The token that the next loan will have.
    #[inline]
    pub fn next_token(&self) -> Token {
        Token(self.loans.vacant_key() as u64)
    }

    #[inline]
    pub fn lend(&mut self, link: LinkId, purpose: Purpose) -> Token {
        self.links[link].loans += 1;
        if let Some(op) = purpose.op() {
            self.ops[op].loans += 1;
            if let Some(staged) = self.ops[op].buffer.staged() {
                staged.lend(self.next_token());
            }
        }
        Token(self.loans.insert(Loan {
            link: Some(link),
            purpose,
        }) as u64)
    }

    /// A plugin hands a token back.
    pub fn take_back(&mut self, token: Token, result: driver::Result<u64>) {
        let Some(Loan {
            link: Some(link),
            purpose,
        }) = self.loans.try_remove(token.0 as usize)
        else {
            return;
        };
        self.links[link].loans -= 1;
        let op = purpose.op();
        if let Some(op) = op {
            self.ops[op].loans -= 1;
            if let Some(staged) = self.ops[op].buffer.staged() {
                staged.take_back(token, result.is_ok());
            }
        }
        match result {
            // The link has said what it got, and this was not among it.
            Ok(_) if purpose.is_placement() && matches!(self.links[link].phase, Phase::Broken) => {}
            Ok(value) => self.loan_succeeded(link, purpose, value),
            Err(error) if error.status() != Status::DENIED && self.may_fail_over(link) => {
                self.loan_interrupted(link, purpose, &error);
            }
            Err(error) => self.loan_failed(link, purpose, &error, false),
        }
        if let Some(op) = op.filter(|&op| self.ops.contains_key(op)) {
            self.redo_if_due(op);
            self.settle(op);
        }
    }

    /// Gives up a link on which a device's operation failed. If the peer is out of reach, the plugin
    /// reports that itself, and first delivers messages that a peer which has closed cannot resend.
    pub fn lose_unless_reported(&mut self, link: LinkId, cause: &driver::Error) {
        if cause.status() != Status::UNREACHABLE {
            self.lose_link(link, cause.to_string());
        }
    }

    /// A link has broken, and another will do what it did not.
    #[cold]
    fn loan_interrupted(&mut self, link: LinkId, purpose: Purpose, cause: &driver::Error) {
        if purpose.is_placement() {
            self.lose_link(link, cause.to_string());
        } else if let Purpose::Transfer { .. } | Purpose::Atomic(_) = purpose {
            self.lose_unless_reported(link, cause);
        }
        match purpose {
            Purpose::Transfer { op, .. } => self.ops[op].redo = true,
            // Nobody can tell whether it was applied.
            Purpose::Atomic(_) => self.loan_failed(link, purpose, cause, false),
            Purpose::Bounce { bytes, .. } => self.pool.give(bytes),
            _ if purpose.is_placement() => {}
            // The journal has the frame.
            _ => self.loan_succeeded(link, purpose, 0),
        }
    }

    fn loan_succeeded(&mut self, link: LinkId, purpose: Purpose, value: u64) {
        if purpose.is_placement()
            && let Some(placing) = self.links[link].placing.take()
            && placing.counts
        {
            self.count_frame(link, placing.confirm);
        }
        match purpose {
            Purpose::Quick { cookie, order } => self.end_quick(
                link,
                order,
                Completion::new(cookie, Outcome::default(), None),
            ),
            Purpose::Transfer { op, length } | Purpose::Data { op, length } => {
                self.land(op, length)
            }
            Purpose::Atomic(op) => {
                self.ops[op].outcome.value = value;
                self.finish(op, Ok(()));
            }
            Purpose::Filling { length, .. } => self.advance_assembly(link, length),
            Purpose::Put {
                backing,
                op,
                length,
            } => {
                drop(backing);
                if let Some(peer) = self.links[link].peer {
                    self.answer(peer, op, Ok(length as u64));
                }
            }
            Purpose::Bounce { frame, bytes } => {
                self.dispatch(link, frame, &bytes);
                self.pool.give(bytes);
            }
            Purpose::Control(payload) => drop(payload),
            Purpose::Piece(_) | Purpose::Discard | Purpose::Nothing => {}
        }
    }

    #[cold]
    fn loan_failed(
        &mut self,
        link: LinkId,
        purpose: Purpose,
        cause: &driver::Error,
        buffer_lost: bool,
    ) {
        let name = self.locals[self.links[link].port].name();
        let kind = if cause.status() == Status::DENIED {
            ErrorKind::AccessDenied
        } else {
            ErrorKind::PeerFailed
        };
        let error = self
            .cause_of_death(link)
            .unwrap_or_else(|| Error::new(kind, format!("{name}: {cause}")));
        if let Purpose::Transfer { op, .. } | Purpose::Atomic(op) = purpose
            && !buffer_lost
        {
            return self.device_failed(link, op, cause, error);
        }
        if let Some(op) = purpose.op() {
            self.ops[op].buffer_lost |= buffer_lost;
            self.finish(op, Err(error));
        } else if let Purpose::Quick { cookie, order } = purpose {
            self.end_quick(
                link,
                order,
                Completion {
                    cookie,
                    outcome: Outcome::default(),
                    error: Some(error),
                    buffer_lost,
                },
            );
        } else if buffer_lost {
            self.leak_assembly(link);
            std::mem::forget(purpose);
        }
    }

    fn end_quick(&mut self, link: LinkId, order: u64, completion: Completion) {
        self.events.push_back(Event::Completed(completion));
        if let Some(peer) = self.links[link].peer {
            self.untrack(peer, order);
        }
    }

    /// Gives up on the tokens of a disconnected link. A device may still touch their memory.
    pub fn write_off_loans(&mut self, link: LinkId) {
        if std::mem::take(&mut self.links[link].loans) == 0 {
            return;
        }
        let cause = driver::Error::failed("the plugin did not hand the buffer back");
        if let Some(peer) = self.links[link].peer.filter(|_| self.may_fail_over(link)) {
            self.start_dying(peer, cause.message());
        }
        let kept = self
            .loans
            .iter_mut()
            .filter(|(_, loan)| loan.link == Some(link));
        let kept = Vec::from_iter(kept.map(|(_, loan)| {
            std::mem::replace(
                loan,
                Loan {
                    link: None,
                    purpose: Purpose::Nothing,
                },
            )
        }));
        for Loan { purpose, .. } in kept {
            if let Some(op) = purpose.op() {
                self.ops[op].loans -= 1;
            }
            self.loan_failed(link, purpose, &cause, true);
        }
    }
}
