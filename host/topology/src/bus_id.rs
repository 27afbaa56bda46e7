//! The address of a PCI function.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::SyntaxError;

/// A PCI address such as `0000:3b:00.0`.
///
/// Parsing also takes upper case, a missing domain, and domains of up to 32 bits, so the spellings
/// of sysfs, CUDA and NVML compare equal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct BusId {
    domain: u32,
    bus: u8,
    slot: u8,
    function: u8,
}

impl BusId {
    /// From a domain and the 16 bits of bus, slot and function, as the kernel packs them.
    pub(crate) fn from_packed(domain: u32, location: u16) -> Self {
        let [bus, low] = location.to_be_bytes();
        Self {
            domain,
            bus,
            slot: low >> 3,
            function: low & 7,
        }
    }

    /// Names the `index`th NIC that is on no PCI bus. No machine has this domain.
    pub(crate) fn stand_in(index: u16) -> Self {
        let [bus, slot] = [index / 32, index % 32].map(|part| part as u8);
        Self {
            domain: u32::MAX,
            bus,
            slot,
            function: 0,
        }
    }

    /// Whether it only names a NIC that has no PCI address. Such ids are in the domain `ffffffff`.
    pub fn is_stand_in(self) -> bool {
        self.domain == u32::MAX
    }

    /// The address of function 0 of the same card.
    pub(crate) fn first_function(self) -> Self {
        Self {
            function: 0,
            ..self
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let (rest, function) = text.rsplit_once('.')?;
        let (rest, slot) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.rsplit_once(':').unwrap_or(("0", rest));
        Some(Self {
            domain: u32::from_str_radix(domain, 16).ok()?,
            bus: u8::from_str_radix(bus, 16).ok()?,
            slot: u8::from_str_radix(slot, 16).ok()?,
            function: u8::from_str_radix(function, 16).ok()?,
        })
    }
}

impl FromStr for BusId {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        Self::parse(text.trim())
            .ok_or_else(|| SyntaxError::new(text, "a PCI bus id like 0000:3b:00.0"))
    }
}

impl TryFrom<String> for BusId {
    type Error = SyntaxError;

    fn try_from(text: String) -> Result<Self, SyntaxError> {
        text.parse()
    }
}

impl From<BusId> for String {
    fn from(id: BusId) -> Self {
        id.to_string()
    }
}

impl fmt::Display for BusId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            domain,
            bus,
            slot,
            function,
        } = self;
        write!(f, "{domain:04x}:{bus:02x}:{slot:02x}.{function:x}")
    }
}

impl fmt::Debug for BusId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
