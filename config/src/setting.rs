//! The declaration of one setting.

use std::borrow::Cow;
use std::fmt;

use crate::assignment::flat_name;

/// What values a setting takes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// `true` or `false`; also `yes`, `no`, `y`, `n`, `on`, `off`, `1` and `0`.
    Bool,
    /// A whole number from 0.
    Integer,
    /// A whole number from 1.
    Count,
    /// Bytes (`64k`, `64 KiB`), `auto` or `inf`.
    Size,
    /// A time (`250ms`, `15 s`); a bare number is seconds.
    Duration,
    /// Any text.
    Text,
    /// Directories, separated by `:` or `,`.
    Paths,
    /// Plain names, separated by commas.
    Names,
    /// An [`AllowList`](crate::AllowList).
    AllowList,
    /// One of some words, which are separated by `|`.
    Choice(Cow<'static, str>),
}

impl Kind {
    /// One of `words`, which are separated by `|`.
    #[doc(hidden)]
    pub const fn choice(words: &'static str) -> Self {
        Self::Choice(Cow::Borrowed(words))
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bool => "bool",
            Self::Integer => "integer",
            Self::Count => "count",
            Self::Size => "size",
            Self::Duration => "duration",
            Self::Text => "text",
            Self::Paths => "path list",
            Self::Names => "name list",
            Self::AllowList => "allow list",
            Self::Choice(words) => words,
        })
    }
}

/// Something that can be set: its name, kind, default and help.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    /// The key, such as `rails.max`. A module declares its names without the `<module>.` prefix.
    pub name: Cow<'static, str>,
    /// What values it takes.
    pub kind: Kind,
    /// The default, written as a user would write it.
    pub default: Cow<'static, str>,
    /// One or two sentences for `polyrail config` and the manual.
    pub help: Cow<'static, str>,
}

impl Setting {
    /// Declares a setting from constants.
    #[doc(hidden)]
    pub const fn new(
        name: &'static str,
        kind: Kind,
        default: &'static str,
        help: &'static str,
    ) -> Self {
        Self {
            name: Cow::Borrowed(name),
            kind,
            default: Cow::Borrowed(default),
            help: Cow::Borrowed(help),
        }
    }

    /// The environment variable that sets it, such as `POLYRAIL_RAILS_MAX`.
    pub fn variable(&self) -> String {
        format!("POLYRAIL_{}", flat_name(&self.name).to_uppercase())
    }
}
