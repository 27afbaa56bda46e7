//! What became of each module and device, and why.

use std::fmt;
use std::path::PathBuf;

/// How a module ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It started, and can be used.
    Loaded,
    /// A setting or the site's policy leaves it out.
    Disabled,
    /// It, or a library, driver or device that it needs, is missing.
    Unavailable,
    /// It is damaged, unsafe to load, or built for another ABI.
    Rejected,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Loaded => "loaded",
            Self::Disabled => "disabled",
            Self::Unavailable => "unavailable",
            Self::Rejected => "rejected",
        })
    }
}

/// One attempt at a module. A name has several when a later file took the place of an unusable one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModuleReport {
    /// The module's name.
    pub name: String,
    /// How it ended.
    pub state: State,
    /// One line: what it offers, or why it is not loaded.
    pub reason: String,
    /// Its file, unless it is built in or not installed.
    pub path: Option<PathBuf>,
}

/// A transport or device that is left out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Skipped {
    /// The transport's name.
    pub transport: String,
    /// The device's name, or empty when the whole transport is left out.
    pub device: String,
    /// One line that names the setting or the fault.
    pub reason: String,
}

/// Why a plugin is not loaded.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{state}: {reason}")]
#[non_exhaustive]
pub struct Refusal {
    /// Never [`State::Loaded`].
    pub state: State,
    /// One line.
    pub reason: String,
    pub(crate) detail: Detail,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Detail {
    None,
    /// The file is installed, and cannot be loaded for want of another.
    LacksLibrary,
    /// None of its transports is allowed, so no other copy of it need be tried.
    Excluded,
}

impl Refusal {
    pub(crate) fn disabled(reason: impl fmt::Display) -> Self {
        Self::new(State::Disabled, reason)
    }

    pub(crate) fn excluded(reason: impl fmt::Display) -> Self {
        Self {
            detail: Detail::Excluded,
            ..Self::disabled(reason)
        }
    }

    pub(crate) fn unavailable(reason: impl fmt::Display) -> Self {
        Self::new(State::Unavailable, reason)
    }

    pub(crate) fn lacks_library(reason: impl fmt::Display) -> Self {
        Self {
            detail: Detail::LacksLibrary,
            ..Self::unavailable(reason)
        }
    }

    pub(crate) fn rejected(reason: impl fmt::Display) -> Self {
        Self::new(State::Rejected, reason)
    }

    fn new(state: State, reason: impl fmt::Display) -> Self {
        let reason = reason.to_string().replace(char::is_control, " ");
        Self {
            state,
            reason,
            detail: Detail::None,
        }
    }
}
