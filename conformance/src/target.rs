//! What a case runs on.

use crate::{Case, cases, device_memory_cases};
use polyrail_loader::driver::DeviceMemory;
use std::fmt;

/// One thing that a module offers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// A transport.
    Transport {
        /// Its name.
        name: String,
        /// The device that connects, and the one that accepts.
        devices: [String; 2],
    },
    /// An accelerator's memory.
    Accelerator {
        /// The module's name.
        module: String,
        /// The accelerator's number.
        index: u32,
    },
}

impl Target {
    /// One for each accelerator.
    #[doc(hidden)]
    pub fn accelerators(memory: &DeviceMemory) -> impl Iterator<Item = Self> {
        (0..memory.devices().len() as u32).map(|index| Self::Accelerator {
            module: memory.name().to_owned(),
            index,
        })
    }

    /// The cases for its kind.
    pub fn cases(&self) -> std::vec::IntoIter<&'static Case> {
        match self {
            Self::Transport { .. } => Vec::from_iter(cases()),
            Self::Accelerator { .. } => Vec::from_iter(device_memory_cases()),
        }
        .into_iter()
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Transport { name, devices } => match devices {
                [near, far] if near == far => write!(f, "{name}/{near}"),
                [near, far] => write!(f, "{name}/{near} to {far}"),
            },
            Self::Accelerator { module, index } => write!(f, "{module}/{index}"),
        }
    }
}
