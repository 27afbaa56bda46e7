//! Atomic operations on one word.

use crate::hint::require;
use polyrail_loader::abi::AtomicOps;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

/// What an atomic does to its word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Adds, wrapping.
    Add,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
    /// Stores the operand.
    Swap,
    /// Stores the operand if the word holds this value.
    CompareSwap(u64),
}

/// An atomic operation on an aligned word of 32 or 64 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    /// One of [`AtomicOps`], as frames and plugins take it.
    code: u8,
    pub(crate) width: u8,
    pub(crate) operand: u64,
    compare: u64,
}

impl Atomic {
    /// An operation on a 32-bit word.
    #[inline(always)]
    pub fn u32(op: AtomicOp, operand: u32) -> Self {
        Self {
            width: 4,
            ..Self::u64(op, operand.into())
        }
    }

    /// An operation on a 64-bit word.
    #[inline(always)]
    pub fn u64(op: AtomicOp, operand: u64) -> Self {
        let (code, compare) = match op {
            AtomicOp::Add => (AtomicOps::ADD, 0),
            AtomicOp::And => (AtomicOps::AND, 0),
            AtomicOp::Or => (AtomicOps::OR, 0),
            AtomicOp::Xor => (AtomicOps::XOR, 0),
            AtomicOp::Swap => (AtomicOps::SWAP, 0),
            AtomicOp::CompareSwap(expected) => (AtomicOps::COMPARE_SWAP, expected),
        };
        Self {
            code: code.0 as u8,
            width: 8,
            operand,
            compare,
        }
    }

    #[inline(always)]
    pub(crate) fn from_wire(code: u8, width: u8, operand: u64, compare: u64) -> Option<Self> {
        let atomic = Self {
            code,
            width,
            operand,
            compare,
        };
        require!(code.is_power_of_two() && atomic.code().0 <= AtomicOps::COMPARE_SWAP.0);
        require!(matches!(width, 4 | 8));
        Some(atomic)
    }

    #[inline(always)]
    pub(crate) fn code(self) -> AtomicOps {
        AtomicOps(self.code.into())
    }

    #[inline(always)]
    pub(crate) fn compare(self) -> u64 {
        self.compare
    }

    /// Whether it is one of the ways to try a lock or read a flag, and left this value as it was.
    #[inline(always)]
    pub(crate) fn was_futile(self, earlier: u64) -> bool {
        match self.code() {
            AtomicOps::COMPARE_SWAP => earlier != self.compare,
            AtomicOps::SWAP => earlier == self.operand,
            code => code != AtomicOps::AND && self.operand == 0,
        }
    }

    /// Does it with the CPU, and gives the word's earlier value.
    ///
    /// # Safety
    /// `word` must be writable and aligned for the width.
    #[inline(always)]
    pub(crate) unsafe fn apply(self, word: *mut u8) -> u64 {
        macro_rules! apply_as {
            ($atomic:ty, $integer:ty) => {{
                // SAFETY: the caller's promise.
                let word = unsafe { <$atomic>::from_ptr(word.cast()) };
                let operand = self.operand as $integer;
                match self.code() {
                    AtomicOps::ADD => word.fetch_add(operand, SeqCst),
                    AtomicOps::AND => word.fetch_and(operand, SeqCst),
                    AtomicOps::OR => word.fetch_or(operand, SeqCst),
                    AtomicOps::XOR => word.fetch_xor(operand, SeqCst),
                    AtomicOps::SWAP => word.swap(operand, SeqCst),
                    _ => word
                        .compare_exchange(self.compare as $integer, operand, SeqCst, SeqCst)
                        .unwrap_or_else(|found| found),
                }
            }};
        }
        if self.width == 4 {
            apply_as!(AtomicU32, u32).into()
        } else {
            apply_as!(AtomicU64, u64)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_may_name_just_one_known_operation() {
        let known = (0..=u8::MAX).filter(|&code| Atomic::from_wire(code, 8, 0, 0).is_some());
        assert_eq!(Vec::from_iter(known), [1, 2, 4, 8, 16, 32]);
        assert!(Atomic::from_wire(1, 2, 0, 0).is_none());
    }

    #[test]
    fn a_failed_try_of_a_lock_is_futile_and_one_that_takes_it_is_not() {
        for op in [AtomicOp::CompareSwap(0), AtomicOp::Swap] {
            let lock = Atomic::u32(op, 1);
            assert!(lock.was_futile(1) && !lock.was_futile(0));
        }
        assert!(Atomic::u64(AtomicOp::Add, 0).was_futile(7));
        assert!(!Atomic::u64(AtomicOp::Add, 1).was_futile(7));
        assert!(!Atomic::u64(AtomicOp::And, 0).was_futile(7));
    }
}
