//! Telling the compiler which paths are rare.
//!
//! Without this it takes each check for a toss-up. After a dozen, the usual path looks so rare that
//! it is neither inlined nor given registers.

#[cold]
#[inline(always)]
pub(crate) fn unlikely() {}

/// The value of an `Option` that is nearly always `Some`. Otherwise the caller gives `None`.
macro_rules! usually {
    ($option:expr) => {
        match $option {
            Some(value) => value,
            None => {
                $crate::hint::unlikely();
                return None;
            }
        }
    };
}

/// Has the caller give `None`, unless something holds that nearly always does.
macro_rules! require {
    ($holds:expr) => {
        if !$holds {
            $crate::hint::unlikely();
            return None;
        }
    };
}

pub(crate) use {require, usually};
