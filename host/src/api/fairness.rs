//! Keeping a task whose operations are always ready from holding its thread for ever.

use std::cell::Cell;
use std::task::{Context, Poll};

/// The results that a thread's tasks may take in a row, on an executor with no budget of its own.
const STREAK: u32 = 256;

thread_local!(static TAKEN: Cell<u32> = const { Cell::new(0) });

/// Polls, unless it is the turn of other tasks.
#[inline]
pub(super) fn fairly<T>(
    context: &mut Context<'_>,
    poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
) -> Poll<T> {
    #[cfg(feature = "tokio")]
    let Poll::Ready(budget) = tokio::task::coop::poll_proceed(context) else {
        TAKEN.set(0);
        return Poll::Pending;
    };
    let taken = TAKEN.replace(0);
    if taken >= STREAK {
        context.waker().wake_by_ref();
        return Poll::Pending;
    }
    let result = poll(context);
    if result.is_ready() {
        TAKEN.set(taken + 1);
        #[cfg(feature = "tokio")]
        budget.made_progress();
    }
    result
}
