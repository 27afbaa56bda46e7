//! Something that the driver gave, and the call that gives it back.

use crate::{Driver, Owner, Undo};
use polyrail_plugin_api::device_memory::Lease;
use polyrail_plugin_api::{LogLevel, Result, log};
use std::{ops::Range, sync::Arc};

pub(crate) struct Held<D: Driver> {
    driver: Arc<D>,
    owner: Owner,
    pub(crate) range: Range<usize>,
    undo: Undo<D>,
}

impl<D: Driver> Held<D> {
    /// Runs `take`, which gives the address of `length` bytes and the call that gives them back.
    pub(crate) fn take(
        driver: &Arc<D>,
        owner: Owner,
        length: usize,
        take: impl FnOnce() -> Result<(usize, Undo<D>)>,
    ) -> Result<Self> {
        let (start, undo) = driver.within(owner, take)?;
        Ok(Self {
            driver: driver.clone(),
            owner,
            range: start..start.saturating_add(length),
            undo,
        })
    }
}

// SAFETY: the range is the driver's answer, and only dropping this undoes it.
unsafe impl<D: Driver> Lease for Held<D> {
    fn range(&self) -> Range<usize> {
        self.range.clone()
    }
}

impl<D: Driver> Drop for Held<D> {
    fn drop(&mut self) {
        // SAFETY: `undo` matches how the memory was taken, and the host releases it after its copies.
        let undo = || unsafe { (self.undo)(&self.driver, self.range.clone()) };
        // An application may end its context first, and that releases everything in it.
        if let Err(error) = self.driver.within(self.owner, undo) {
            log(
                LogLevel::DEBUG,
                format!("cannot release GPU memory: {error}"),
            );
        }
    }
}
