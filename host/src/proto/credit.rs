//! The frames of flow control. The rules are in [`crate::flow`].

use super::{Fault, Peers, Rx};
use crate::flow::{Budget, ReceiveCredit, Verdict};
use crate::ids::PeerId;
use crate::memory::can_hold;
use crate::wire::Frame;
use std::collections::BTreeSet;
use std::time::Instant;

const OVERSPENT: &str = "it sent more than its credit";

/// The budget, and the peers that it must come back to.
pub(super) struct Lender {
    budget: Budget,
    borrowers: BTreeSet<PeerId>,
    /// Those that were refused, and hear of it when the program takes anybody's messages.
    starved: BTreeSet<PeerId>,
}

impl Lender {
    pub fn new(limit: u64) -> Self {
        Self {
            budget: Budget::new(limit),
            borrowers: BTreeSet::new(),
            starved: BTreeSet::new(),
        }
    }

    pub fn forget_peers(&mut self) {
        (self.borrowers, self.starved) = Default::default();
    }

    /// Counts a payload that waits for the program.
    #[inline(always)]
    pub fn hold(&mut self, account: &mut ReceiveCredit, cost: u64) {
        self.budget.hold(Some(account), cost);
    }

    /// Undoes that, and says whether [`grant_after_release`] is due.
    #[inline(always)]
    pub fn release(&mut self, peers: &mut Peers, id: PeerId, cost: u64) -> bool {
        let mut account = peers.get_mut(id).map(|peer| &mut peer.receive_credit);
        self.budget.release(account.as_deref_mut(), cost);
        account.is_some_and(|account| account.is_low()) || !self.starved.is_empty()
    }

    pub fn held(&self) -> u64 {
        self.budget.held()
    }
}

/// Whether a payload may be sent unasked: `None` while the receiver's answer is awaited.
#[inline]
pub(super) fn request(rx: &mut Rx, id: PeerId, need: u64) -> Option<bool> {
    match rx.peers[id].send_credit.request(need) {
        Verdict::Send => return Some(true),
        Verdict::Refused => return Some(false),
        Verdict::Ask => rx.peers.tell(id, Frame::WantCredit { need }),
        Verdict::Wait => {}
    }
    None
}

pub(super) fn on_credit(rx: &mut Rx, id: PeerId, amount: u64) {
    rx.peers[id].send_credit.on_grant(amount);
    if amount == 0 {
        rx.report.warn_once("credit", "a peer holds all the unreceived messages that its `unexpected.budget` allows; sends to it now wait for their receives");
    }
}

pub(super) fn on_recall(rx: &mut Rx, id: PeerId) {
    let amount = rx.peers[id].send_credit.on_recall();
    rx.peers.tell(id, Frame::ReturnCredit { amount });
}

pub(super) fn on_return(rx: &mut Rx, id: PeerId, amount: u64) {
    rx.peers[id].receive_credit.on_return(amount);
    replenish(rx, id);
}

pub(super) fn on_want_credit(rx: &mut Rx, id: PeerId, need: u64) {
    if rx.peers[id].receive_credit.on_request(need) && !refill(rx, id) {
        rx.peers.tell(id, Frame::Credit { amount: 0 });
        rx.peers[id].receive_credit.on_refusal();
        rx.lender.starved.insert(id);
        replenish(rx, id);
    }
}

/// Debits a payload that the peer sent unasked. Once that is held or delivered, [`replenish`].
#[inline(always)]
pub(super) fn charge(rx: &mut Rx, id: PeerId, cost: u64) -> Result<(), Fault> {
    match rx.peers[id].receive_credit.charge(cost) {
        true => Ok(()),
        false => Err(OVERSPENT.into()),
    }
}

/// Grants more credit if the peer is running low.
#[inline(always)]
pub(super) fn replenish(rx: &mut Rx, id: PeerId) {
    if (rx.peers.get(id)).is_some_and(|peer| peer.receive_credit.is_low()) {
        refill(rx, id);
    }
}

/// Counts a payload that waits for the program.
#[inline(always)]
pub(super) fn hold(rx: &mut Rx, id: PeerId, cost: u64) {
    let account = rx.peers.get_mut(id).map(|peer| &mut peer.receive_credit);
    rx.lender.budget.hold(account, cost);
}

#[inline(always)]
pub(super) fn release(rx: &mut Rx, id: PeerId, cost: u64) {
    if rx.lender.release(&mut rx.peers, id, cost) {
        grant_after_release(rx, id);
    }
}

#[cold]
pub(super) fn grant_after_release(rx: &mut Rx, id: PeerId) {
    replenish(rx, id);
    while rx.lender.budget.has_room()
        && let Some(&id) = rx.lender.starved.first()
        && (!rx.peers[id].receive_credit.is_low() || refill(rx, id))
    {
        rx.lender.starved.remove(&id);
    }
}

/// Closes the accounts with a peer. What it has sent stays held.
pub(super) fn forget(rx: &mut Rx, id: PeerId) {
    let peer = &mut rx.peers[id];
    rx.lender.budget.strike_off(&mut peer.receive_credit);
    (peer.send_credit, peer.receive_credit) = Default::default();
    rx.lender.borrowers.remove(&id);
    rx.lender.starved.remove(&id);
}

#[cold]
pub(super) fn refill(rx: &mut Rx, id: PeerId) -> bool {
    let (now, lender) = (Instant::now(), &mut rx.lender);
    if lender.budget.is_crowded(&rx.peers[id].receive_credit) {
        let is_idle = |other: &PeerId| *other != id && rx.peers[*other].receive_credit.is_idle(now);
        for idle in Vec::from_iter(lender.borrowers.iter().copied().filter(is_idle)) {
            lender.budget.strike_off(&mut rx.peers[idle].receive_credit);
            lender.borrowers.remove(&idle);
            rx.peers.tell(idle, Frame::RecallCredit {});
        }
    }
    let account = &mut rx.peers[id].receive_credit;
    let had_loan = account.has_loan();
    let fits = |bytes| can_hold(usize::try_from(bytes).unwrap_or(usize::MAX));
    let Some(amount) = lender.budget.grant(account, now, fits) else {
        return false;
    };
    match (had_loan, account.has_loan()) {
        (false, true) => _ = lender.borrowers.insert(id),
        (true, false) => _ = lender.borrowers.remove(&id),
        _ => {}
    }
    rx.peers.tell(id, Frame::Credit { amount });
    true
}
