//! Where a receiver may get a payload that waits for it.

use super::codec::{Field, record};
use super::{DeviceKey, Share};

/// Sent with an envelope. A receiver that cannot use it asks for the payload in pieces instead.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Offer {
    pub address: u64,
    pub devices: Vec<DeviceKey>,
    pub gpu: Option<Share>,
    /// A short payload itself.
    pub enclosed: Vec<u8>,
}

record!(Offer {
    address,
    devices,
    gpu,
    enclosed
});

impl Offer {
    pub fn pack(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.write(&mut bytes);
        bytes
    }

    pub fn unpack(mut bytes: &[u8]) -> Option<Self> {
        Self::read(&mut bytes)
    }
}
