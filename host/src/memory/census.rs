//! Refusing one more region, key or reservation when memory runs out, in place of aborting.
#![forbid(unsafe_code)]

use crate::{Error, Result};
use polyrail_plugin_api::ensure_room;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// One trial allocation answers for this many, at a few KiB each.
const STEP: usize = 64;
/// What each adds to a table, which may have to double.
const ENTRY: usize = 64;

static LIVE: AtomicUsize = AtomicUsize::new(0);

/// Counts as one of the process's live objects.
#[derive(Debug)]
pub(super) struct Counted(());

impl Counted {
    /// `action` says what was being done.
    pub fn admit(action: &str) -> Result<Self> {
        let (count, counted) = (LIVE.fetch_add(1, Relaxed) + 1, Self(()));
        if count.is_multiple_of(STEP) {
            ensure_room(count * ENTRY).map_err(|error| Error::from_plugin(action, &error))?;
        }
        Ok(counted)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        LIVE.fetch_sub(1, Relaxed);
    }
}
