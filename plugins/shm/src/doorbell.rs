//! One word for each worker, which stands in for all the rings that it has stopped polling.

use crate::mapping::{Mapping, sealed_file};
use polyrail_plugin_api::Result;
use rustix::fs::MemfdFlags;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Connections whose ids differ by a multiple of this share a bit.
pub const BITS: usize = 64;
const LENGTH: usize = 8;

pub struct Doorbell(Mapping);

impl Doorbell {
    /// A new doorbell, and the file that peers map it from.
    pub fn create() -> Result<(Self, OwnedFd)> {
        let file = sealed_file("polyrail-doorbell", LENGTH, MemfdFlags::empty())?;
        Ok((Self::map(&file)?, file))
    }

    pub fn map(file: impl AsFd) -> Result<Self> {
        Mapping::whole(file, LENGTH).map(Self)
    }

    pub fn ring(&self, bit: u8) {
        self.0
            .first_word()
            .fetch_or(1 << (bit as usize % BITS), Release);
    }

    #[inline(always)]
    pub fn has_rung(&self) -> bool {
        self.0.first_word().load(Relaxed) != 0
    }

    /// The bits rung since the last call.
    pub fn take(&self) -> impl Iterator<Item = usize> + use<> {
        let mut bits = self.0.first_word().swap(0, Acquire);
        std::iter::from_fn(move || {
            let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
            bits &= bits - 1;
            Some(lowest)
        })
    }
}
