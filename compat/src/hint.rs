//! Telling the compiler which paths are rare, so that it inlines the others and gives them the registers.

#[cold]
#[inline(always)]
pub fn unlikely() {}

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
