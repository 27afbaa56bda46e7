//! The one place where a panic stops and a failure becomes a C value.

use crate::abi::constants::{Code, UCS_ERR_IO_ERROR, UCS_OK};
use crate::status::{Failure, Result};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// What an entry point returns to C.
pub trait Returned {
    fn failed(failure: Failure) -> Self;
}

/// Runs the body of an entry point. The panic hook has already printed a panic's message.
#[inline(always)]
pub fn barrier<T: Returned>(body: impl FnOnce() -> Result<T>) -> T {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(value)) => value,
        Ok(Err(failure)) => T::failed(failure),
        Err(_) => T::failed(Failure(UCS_ERR_IO_ERROR)),
    }
}

/// Makes an attempt, and if that declines the `full` call, which has a barrier of its own.
#[inline(always)]
pub fn attempt_or<T: Returned>(attempt: impl FnOnce() -> Option<T>, full: impl Fn() -> T) -> T {
    /// By reference, so that the arguments wait in memory and the attempt has the registers.
    #[cold]
    #[inline(never)]
    fn fall_back<T>(full: &impl Fn() -> T) -> T {
        full()
    }
    match catch_unwind(AssertUnwindSafe(attempt)) {
        Ok(Some(value)) => value,
        Ok(None) => fall_back(&full),
        Err(_) => T::failed(Failure(UCS_ERR_IO_ERROR)),
    }
}

/// Runs the body of an entry point that returns only a status.
#[inline(always)]
pub fn status(body: impl FnOnce() -> Result) -> Code {
    barrier(|| body().map(|()| UCS_OK))
}

impl Returned for Code {
    fn failed(failure: Failure) -> Self {
        failure.0
    }
}

impl Returned for isize {
    fn failed(failure: Failure) -> Self {
        failure.0.into()
    }
}

macro_rules! cannot_tell {
    ($($kind:ty),*) => {$(
        impl Returned for $kind {
            fn failed(_: Failure) -> Self {
                Self::default()
            }
        }
    )*};
}

cannot_tell!((), u32, u64, usize);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status() {
        assert_eq!(status(|| panic!("a fault")), UCS_ERR_IO_ERROR);
    }
}
