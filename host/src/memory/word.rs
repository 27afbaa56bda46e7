//! Atomic operations on one word.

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
    op: AtomicOp,
    pub(crate) operand: u64,
    pub(crate) width: u8,
}

impl Atomic {
    /// An operation on a 32-bit word.
    #[inline(always)]
    pub fn u32(op: AtomicOp, operand: u32) -> Self {
        Self {
            op,
            operand: operand.into(),
            width: 4,
        }
    }

    /// An operation on a 64-bit word.
    #[inline(always)]
    pub fn u64(op: AtomicOp, operand: u64) -> Self {
        Self {
            op,
            operand,
            width: 8,
        }
    }

    #[inline(always)]
    pub(crate) fn from_wire(code: u8, width: u8, operand: u64, compare: u64) -> Option<Self> {
        let op = match AtomicOps(code.into()) {
            AtomicOps::ADD => AtomicOp::Add,
            AtomicOps::AND => AtomicOp::And,
            AtomicOps::OR => AtomicOp::Or,
            AtomicOps::XOR => AtomicOp::Xor,
            AtomicOps::SWAP => AtomicOp::Swap,
            AtomicOps::COMPARE_SWAP => AtomicOp::CompareSwap(compare),
            _ => return None,
        };
        matches!(width, 4 | 8).then_some(Self { op, operand, width })
    }

    #[inline(always)]
    pub(crate) fn code(self) -> AtomicOps {
        match self.op {
            AtomicOp::Add => AtomicOps::ADD,
            AtomicOp::And => AtomicOps::AND,
            AtomicOp::Or => AtomicOps::OR,
            AtomicOp::Xor => AtomicOps::XOR,
            AtomicOp::Swap => AtomicOps::SWAP,
            AtomicOp::CompareSwap(_) => AtomicOps::COMPARE_SWAP,
        }
    }

    #[inline(always)]
    pub(crate) fn compare(self) -> u64 {
        if let AtomicOp::CompareSwap(expected) = self.op {
            expected
        } else {
            0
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
                match self.op {
                    AtomicOp::Add => word.fetch_add(operand, SeqCst),
                    AtomicOp::And => word.fetch_and(operand, SeqCst),
                    AtomicOp::Or => word.fetch_or(operand, SeqCst),
                    AtomicOp::Xor => word.fetch_xor(operand, SeqCst),
                    AtomicOp::Swap => word.swap(operand, SeqCst),
                    AtomicOp::CompareSwap(expected) => word
                        .compare_exchange(expected as $integer, operand, SeqCst, SeqCst)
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
