//! Failing with an error, and not by aborting, when memory runs out.
//!
//! The standard collections abort the process if they cannot grow, and so does formatting an error.
//! So whatever a program or a peer can make many of is admitted only while a trial allocation shows
//! that there is room for the next few, for the collections to double, and for reporting a failure.

use crate::{Error, Result};

/// What the program's events may need, besides what a plugin leaves over.
const SLACK: usize = 1 << 20;
/// More than any record takes, with its places in queues and indexes, and its event.
const RECORD: usize = 1 << 10;
const FIRST_STEP: usize = 256;

/// Whether `bytes` more could be allocated now, and leave some over.
#[cold]
pub(crate) fn can_hold(bytes: usize) -> bool {
    polyrail_plugin_api::ensure_room(bytes.saturating_add(SLACK)).is_ok()
}

/// Guards the growth of one collection.
#[derive(Default)]
pub(crate) struct Headroom {
    checked_up_to: usize,
}

impl Headroom {
    /// Admits one more record to a collection that has `count`.
    #[inline(always)]
    pub fn admit(&mut self, count: usize) -> Result<()> {
        if count < self.checked_up_to {
            return Ok(());
        }
        self.check(count)
    }

    #[cold]
    fn check(&mut self, count: usize) -> Result<()> {
        if count > 0 && !can_hold(count.saturating_mul(RECORD / 2)) {
            return Err(Error::out_of_memory());
        }
        self.checked_up_to = count + FIRST_STEP.max(count / 16);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn a_count_that_memory_cannot_double_is_refused() {
        let mut headroom = Headroom::default();
        assert_eq!(headroom.admit(1000), Ok(()));
        let refused = headroom.admit(usize::MAX / RECORD).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::Exhausted);
        assert_eq!(headroom.admit(1001), Ok(()));
    }
}
