//! Flow control: the budget for data that arrives before the program asks for it.
//!
//! A sender spends credit on each payload that it sends unasked. Every peer starts with a reserve,
//! which the receiver keeps topping up while it has any room. Beyond that, a busy peer borrows a
//! window from the receiver's one budget. When the budget is all lent, the loans of idle peers are
//! struck off and recalled, so credit that nobody uses never holds anybody up.

#![forbid(unsafe_code)]

use crate::hint::unlikely;
use std::time::{Duration, Instant};

/// What each peer may use however much the others hold. Both ends assume it.
const RESERVE: u64 = 256 << 10;
/// The memory that holding any message takes, besides its bytes.
const OVERHEAD: u64 = 320;
/// The most credit that one peer keeps in hand.
const MAX_WINDOW: u64 = 8 << 20;
/// The least loan, where the budget allows: a burst of 256 messages of 8 KiB, and as much again
/// because it is refilled only when half is spent.
const FIRST_WINDOW: u64 = 2 * 256 * (OVERHEAD + (8 << 10));
/// A peer that has needed no grant for this long is idle.
const IDLE: Duration = Duration::from_millis(50);

/// The credit that a payload of `length` bytes takes.
#[inline(always)]
pub(crate) fn cost(length: usize) -> u64 {
    // No buffer is long enough to wrap it, and a peer's lengths are bounded before they get here.
    OVERHEAD.wrapping_add(length as u64)
}

/// What a sender may do about a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Send,
    /// Send `WantCredit`, and wait for the answer.
    Ask,
    /// The answer is awaited.
    Wait,
    /// The receiver has none to give, and will say when it has.
    Refused,
}

/// What this worker may still send to one peer.
pub(crate) struct SendCredit {
    available: u64,
    /// The verdict on a payload that `available` does not cover.
    when_short: Verdict,
}

impl Default for SendCredit {
    fn default() -> Self {
        Self {
            available: RESERVE,
            when_short: Verdict::Ask,
        }
    }
}

impl SendCredit {
    #[inline(always)]
    pub fn covers(&self, cost: u64) -> bool {
        self.available >= cost
    }

    /// Debits a cost that it [`covers`](Self::covers).
    #[inline(always)]
    pub fn spend(&mut self, cost: u64) {
        self.available -= cost;
    }

    pub fn request(&mut self, cost: u64) -> Verdict {
        match self.when_short {
            _ if self.covers(cost) => Verdict::Send,
            Verdict::Ask => std::mem::replace(&mut self.when_short, Verdict::Wait),
            verdict => verdict,
        }
    }

    /// Takes a grant, where 0 is a refusal.
    pub fn on_grant(&mut self, amount: u64) {
        self.available = self.available.saturating_add(amount);
        self.when_short = match amount {
            0 => Verdict::Refused,
            _ => Verdict::Ask,
        };
    }

    /// Gives up all but the reserve, and says how much that was.
    pub fn on_recall(&mut self) -> u64 {
        let amount = self.available.saturating_sub(RESERVE);
        self.available -= amount;
        amount
    }
}

/// One peer's account with this worker's [`Budget`].
pub(crate) struct ReceiveCredit {
    /// What the peer may still send.
    allowance: u64,
    /// Below this the allowance is refilled.
    low_water: u64,
    /// How far it is refilled. It grows with use.
    window: u64,
    /// What the peer has asked for and not got.
    wanted: u64,
    /// The peer's parts of the budget's two sums.
    held: u64,
    lent: u64,
    last_grant: Option<Instant>,
}

impl Default for ReceiveCredit {
    fn default() -> Self {
        Self {
            allowance: RESERVE,
            // Its first message earns it a loan, in time for a burst.
            low_water: RESERVE,
            window: RESERVE,
            wanted: 0,
            held: 0,
            lent: 0,
            last_grant: None,
        }
    }
}

impl ReceiveCredit {
    /// Debits a payload that the peer sent unasked; `false` if it had not the credit.
    #[inline(always)]
    pub fn charge(&mut self, cost: u64) -> bool {
        let left = self.allowance.checked_sub(cost);
        left.map(|left| self.allowance = left).is_some()
    }

    /// The same if no grant is due afterwards. Otherwise it does nothing.
    #[inline(always)]
    pub fn charge_if_ample(&mut self, cost: u64) -> bool {
        match self.allowance.checked_sub(cost) {
            Some(left) if left >= self.low_water => self.allowance = left,
            _ => {
                unlikely();
                return false;
            }
        }
        true
    }

    /// Whether a grant is due.
    #[inline(always)]
    pub fn is_low(&self) -> bool {
        self.allowance < self.low_water
    }

    /// Notes a `WantCredit`, and says whether it needs an answer. If the allowance covers it, a
    /// grant is already on its way.
    pub fn on_request(&mut self, need: u64) -> bool {
        let is_short = self.allowance < need;
        if is_short {
            self.want(need);
        }
        is_short
    }

    /// After a refusal. The budget may never cover the request, and waiting for that would end all
    /// grants, so the next one is due as soon as an ordinary message could be covered.
    pub fn on_refusal(&mut self) {
        self.want(self.wanted.min(RESERVE));
    }

    pub fn on_return(&mut self, amount: u64) {
        self.allowance = self.allowance.saturating_sub(amount);
    }

    pub fn has_loan(&self) -> bool {
        self.lent > 0
    }

    pub fn is_idle(&self, now: Instant) -> bool {
        self.last_grant.is_none_or(|last| now - last >= IDLE)
    }

    fn want(&mut self, need: u64) {
        (self.wanted, self.low_water) = (need, need.max(self.window / 2));
    }
}

/// What one worker holds for its program, and what it has promised to hold.
pub(crate) struct Budget {
    limit: u64,
    held: u64,
    /// The credit that peers have in hand beyond their reserves, less what was struck off.
    lent: u64,
}

impl Budget {
    pub fn new(limit: u64) -> Self {
        Self {
            limit,
            held: 0,
            lent: 0,
        }
    }

    pub fn held(&self) -> u64 {
        self.held
    }

    /// Counts bytes that wait for the program. A message can outlive its peer's account.
    #[inline(always)]
    pub fn hold(&mut self, account: Option<&mut ReceiveCredit>, cost: u64) {
        self.held += cost;
        if let Some(account) = account {
            account.held += cost;
        }
    }

    #[inline(always)]
    pub fn release(&mut self, account: Option<&mut ReceiveCredit>, cost: u64) {
        self.held -= cost;
        if let Some(account) = account {
            account.held = account.held.saturating_sub(cost);
        }
    }

    /// Whether a grant worth a frame could be made to anybody.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.held.saturating_add(RESERVE) <= self.limit
    }

    /// Whether other peers' loans keep this account from its next window.
    pub fn is_crowded(&self, account: &ReceiveCredit) -> bool {
        let others = self.lent - account.lent;
        others > 0 && self.free().saturating_sub(others) < self.next_window(account)
    }

    /// Takes a loan off the books: its peer has gone, or is about to be sent `RecallCredit`.
    pub fn strike_off(&mut self, account: &mut ReceiveCredit) {
        self.lent -= std::mem::take(&mut account.lent);
        account.window = RESERVE;
        account.want(account.wanted);
    }

    /// Refills an account, and gives the amount to tell its peer. `can_hold` says whether the
    /// process could still allocate so many bytes.
    pub fn grant(
        &mut self,
        account: &mut ReceiveCredit,
        now: Instant,
        can_hold: impl FnOnce(u64) -> bool,
    ) -> Option<u64> {
        let (window, others) = (self.next_window(account), self.lent - account.lent);
        let mut free = self.free();
        if self.held > MAX_WINDOW && !can_hold(window.max(account.wanted).min(free) + others) {
            free = 0;
        }
        let reserve = RESERVE.min(free).max(RESERVE.saturating_sub(account.held));
        let mut target = window.min(free.saturating_sub(others)).max(reserve);
        // A peer that asks will spend at once, so it may be lent what others only might spend.
        if account.wanted <= free && others + account.wanted <= self.limit.saturating_mul(2) {
            target = target.max(account.wanted);
        }
        let amount = target.saturating_sub(account.allowance);
        // Tiny grants would cost a frame each, so they wait for the peer's messages to be taken.
        let tiny = amount < RESERVE / 4 && account.held > 0 && account.wanted <= account.allowance;
        if amount == 0 || tiny || target < account.wanted {
            return None;
        }
        (account.allowance, account.window) = (target, window);
        account.want(0);
        account.last_grant = Some(now);
        account.lent = target.saturating_sub(RESERVE);
        self.lent = others + account.lent;
        Some(amount)
    }

    fn free(&self) -> u64 {
        self.limit.saturating_sub(self.held)
    }

    fn next_window(&self, account: &ReceiveCredit) -> u64 {
        let most = MAX_WINDOW.min(self.limit / 16);
        // Only the first few peers get it unearned, or their loans would crowd out the busy ones.
        let least = if self.lent + FIRST_WINDOW <= self.limit / 4 {
            FIRST_WINDOW
        } else {
            0
        };
        (account.window * 2).max(least).min(most).max(RESERVE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: u64 = 128 << 20;

    /// Sends `total` bytes that the receiver takes at once or else holds, and gives how many went.
    fn send(budget: &mut Budget, account: &mut ReceiveCredit, total: u64, held: bool) -> u64 {
        let (cost, mut sent) = (cost(4096), 0);
        while sent < total && account.charge(cost) {
            sent += cost;
            if held {
                budget.hold(Some(account), cost);
            }
            if account.is_low() {
                budget.grant(account, Instant::now(), |_| true);
            }
        }
        sent
    }

    #[test]
    fn a_sender_asks_once_and_again_only_after_a_grant() {
        let mut credit = SendCredit::default();
        assert_eq!(credit.request(RESERVE), Verdict::Send);
        credit.spend(RESERVE);
        assert_eq!(credit.request(1), Verdict::Ask);
        assert_eq!(credit.request(1), Verdict::Wait);
        credit.on_grant(0);
        assert_eq!(credit.request(1), Verdict::Refused);
        credit.on_grant(RESERVE + 7);
        assert_eq!(credit.on_recall(), 7);
        assert_eq!(credit.request(RESERVE + 1), Verdict::Ask);
    }

    #[test]
    fn loans_that_cover_the_whole_budget_stall_nobody() {
        let mut budget = Budget::new(LIMIT);
        let mut idle = Vec::from_iter((0..40).map(|_| ReceiveCredit::default()));
        for account in &mut idle {
            send(&mut budget, account, 20 << 20, false);
        }
        let mut newcomer = ReceiveCredit::default();
        assert!(budget.is_crowded(&newcomer));
        assert!(send(&mut budget, &mut newcomer, 64 << 20, true) >= 64 << 20);
        idle.iter_mut().for_each(|it| budget.strike_off(it));
        assert!(!budget.is_crowded(&newcomer));
    }

    #[test]
    fn a_flood_is_held_to_the_budget_and_each_peers_reserve() {
        let mut budget = Budget::new(LIMIT);
        let mut peers = Vec::from_iter((0..64).map(|_| ReceiveCredit::default()));
        while 0 < (peers.iter_mut()).fold(0, |sum, it| sum + send(&mut budget, it, 1, true)) {}
        assert!((LIMIT - RESERVE..=LIMIT + 64 * 2 * RESERVE).contains(&budget.held()));
    }

    #[test]
    fn a_peer_whose_messages_were_taken_gets_its_reserve_from_a_full_budget() {
        let (mut budget, mut account) = (Budget::new(LIMIT), ReceiveCredit::default());
        budget.hold(None, LIMIT);
        assert!(send(&mut budget, &mut account, LIMIT, false) >= LIMIT);
    }

    #[test]
    fn a_request_beyond_the_budget_does_not_end_grants() {
        let (mut budget, mut account) = (Budget::new(1 << 20), ReceiveCredit::default());
        assert!(account.on_request(8 << 20));
        assert_eq!(budget.grant(&mut account, Instant::now(), |_| true), None);
        account.on_refusal();
        assert!(send(&mut budget, &mut account, 8 << 20, false) >= 8 << 20);
    }

    #[test]
    fn nothing_is_lent_that_memory_could_not_hold() {
        let (mut budget, mut account) = (Budget::new(LIMIT), ReceiveCredit::default());
        budget.hold(Some(&mut account), 2 * MAX_WINDOW);
        assert!(account.charge(RESERVE));
        assert_eq!(budget.grant(&mut account, Instant::now(), |_| false), None);
    }
}
