//! The budget for data that arrives before the program asks for it.
//!
//! A sender spends credit on each payload that it sends unasked. Every peer starts with a reserve
//! that is always made good; beyond that, a receiver grants from its one budget.

use super::{PeerId, State};
use crate::wire::Frame;

/// What each peer may use however much the others hold. Both ends assume it.
const RESERVE: u64 = 256 << 10;
/// The memory that holding any message takes, besides its bytes.
const OVERHEAD: u64 = 320;
/// The most credit that one peer keeps in hand.
const MAX_WINDOW: u64 = 8 << 20;

/// The credit that a payload of `length` bytes takes.
#[inline]
pub(crate) fn cost(length: usize) -> u64 {
    OVERHEAD.saturating_add(length as u64)
}

/// A worker's side of the accounts.
pub(crate) struct Budget {
    limit: u64,
    /// The bytes held for the program.
    pub held: u64,
    /// The credit that peers have in hand beyond their reserves.
    promised: u64,
}

impl Budget {
    pub fn new(limit: u64) -> Self {
        Self {
            limit,
            held: 0,
            promised: 0,
        }
    }
}

/// Why a sender that is short of credit does not ask for more.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Shortage {
    #[default]
    None,
    Asked,
    /// The receiver has none to give, and will say when it has.
    Refused,
}

/// The accounts with one peer.
pub(crate) struct Credit {
    /// What this worker may still send.
    pub available: u64,
    shortage: Shortage,
    /// What the peer may still send.
    allowance: u64,
    /// How far the allowance is refilled. It grows with use.
    window: u64,
    /// The peer's part of the budget's `promised`.
    promised: u64,
    /// The peer's part of the budget's `held`.
    held: u64,
    /// What the peer was refused, up to the reserve.
    owed: u64,
    /// Below this the allowance is refilled.
    low_water: u64,
}

impl Credit {
    /// Whether the peer may spend `cost` and still not be running low.
    #[inline(always)]
    pub fn is_ample(&self, cost: u64) -> bool {
        (self.allowance.checked_sub(cost)).is_some_and(|left| left >= self.low_water)
    }

    /// Charges what [`is_ample`](Self::is_ample) has allowed.
    #[inline(always)]
    pub fn spend(&mut self, cost: u64) {
        self.allowance -= cost;
    }

    fn set_terms(&mut self, window: u64, owed: u64) {
        (self.window, self.owed, self.low_water) = (window, owed, owed.max(window / 2));
    }
}

impl Default for Credit {
    fn default() -> Self {
        Self {
            available: RESERVE,
            shortage: Shortage::None,
            allowance: RESERVE,
            window: RESERVE,
            promised: 0,
            held: 0,
            owed: 0,
            low_water: RESERVE / 2,
        }
    }
}

impl State {
    /// Whether a payload may be sent unasked: `None` while the receiver's answer is awaited.
    /// The caller subtracts the cost when it sends.
    pub fn has_credit(&mut self, id: PeerId, need: u64) -> Option<bool> {
        let credit = &mut self.peers[id].credit;
        match credit.shortage {
            _ if credit.available >= need => Some(true),
            Shortage::Refused => Some(false),
            Shortage::Asked => None,
            Shortage::None => {
                credit.shortage = Shortage::Asked;
                self.tell(id, Frame::WantCredit { need });
                None
            }
        }
    }

    pub(super) fn on_credit(&mut self, id: PeerId, amount: u64) {
        let credit = &mut self.peers[id].credit;
        credit.available = credit.available.saturating_add(amount);
        credit.shortage = if amount == 0 {
            Shortage::Refused
        } else {
            Shortage::None
        };
        if amount == 0 {
            self.warn_once("credit", "a peer holds all the unreceived messages that its `unexpected.budget` allows; sends to it now wait for their receives");
        }
    }

    pub(super) fn on_want_credit(&mut self, id: PeerId, need: u64) {
        let credit = &mut self.peers[id].credit;
        // Otherwise a grant is already on its way, and that is the answer.
        if credit.allowance < need {
            credit.set_terms(credit.window, need);
            if !self.refill(id) {
                self.tell(id, Frame::Credit { amount: 0 });
                // The budget may never cover it, and waiting for that would end all grants.
                let credit = &mut self.peers[id].credit;
                credit.set_terms(credit.window, need.min(RESERVE));
                self.replenish(id);
            }
        }
    }

    /// Charges a payload that the peer sent unasked; `false` if it had not the credit.
    /// The caller then either holds the payload or is done with it, and calls `replenish`.
    #[inline]
    pub(super) fn charge(&mut self, id: PeerId, cost: u64) -> bool {
        let credit = &mut self.peers[id].credit;
        credit
            .allowance
            .checked_sub(cost)
            .map(|left| credit.allowance = left)
            .is_some()
    }

    /// Grants more credit if the peer is running low.
    #[inline]
    pub(super) fn replenish(&mut self, id: PeerId) {
        if self
            .peers
            .get(id)
            .is_some_and(|peer| peer.credit.allowance < peer.credit.low_water)
        {
            self.refill(id);
        }
    }

    pub(super) fn hold(&mut self, id: PeerId, cost: u64) {
        self.budget.held += cost;
        self.peers[id].credit.held += cost;
    }

    pub(super) fn unhold(&mut self, id: PeerId, cost: u64) {
        self.budget.held -= cost;
        if let Some(peer) = self.peers.get_mut(id) {
            peer.credit.held -= cost;
            self.replenish(id);
        }
    }

    pub(super) fn forget_credit(&mut self, id: PeerId) {
        self.budget.promised -= self.peers[id].credit.promised;
    }

    #[cold]
    fn refill(&mut self, id: PeerId) -> bool {
        let (budget, credit) = (&mut self.budget, &mut self.peers[id].credit);
        let window = (credit.window * 2)
            .min(MAX_WINDOW)
            .min(budget.limit / 16)
            .max(RESERVE);
        let others = budget.promised - credit.promised;
        let from_budget = budget.limit.saturating_sub(budget.held + others);
        let target = window
            .max(credit.owed)
            .min(from_budget.max(RESERVE.saturating_sub(credit.held)));
        let amount = target.saturating_sub(credit.allowance);
        // Crumbs would cost a frame each. A peer whose data is all taken always gets its due.
        let crumb = amount < RESERVE / 4 && credit.held > 0;
        if amount == 0 || crumb || target < credit.owed {
            return false;
        }
        credit.allowance = target;
        credit.set_terms(window, 0);
        credit.promised = target.saturating_sub(RESERVE);
        budget.promised = others + credit.promised;
        self.tell(id, Frame::Credit { amount });
        true
    }
}
