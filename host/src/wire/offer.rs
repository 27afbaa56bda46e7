//! Where a receiver may get a payload that waits for it.

use super::codec::{Field, record};
use super::{DeviceKey, Share};

/// Sent with an `Rts` or a `Cts`. A peer that cannot use it has the payload streamed instead.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Offer {
    pub address: u64,
    pub devices: Vec<DeviceKey>,
    pub gpu: Option<Share>,
}

record!(Offer {
    address,
    devices,
    gpu
});

impl Offer {
    pub fn pack(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(128);
        self.write(&mut bytes);
        bytes
    }

    pub fn unpack(mut bytes: &[u8]) -> Option<Self> {
        Self::read(&mut bytes)
    }
}
