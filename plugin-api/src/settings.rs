//! Declaring settings and reading their values.

use crate::abi::{Bytes, SettingInfo, SettingKind};
use std::time::Duration;

/// Declares a setting, which users know as `<module>.<name>`. Defaults are written as a user would.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    name: &'static str,
    kind: SettingKind,
    default: &'static str,
    help: &'static str,
}

impl Setting {
    /// Any text.
    pub const fn text(name: &'static str, default: &'static str, help: &'static str) -> Self {
        Self {
            name,
            kind: SettingKind::TEXT,
            default,
            help,
        }
    }

    /// On or off.
    pub const fn bool(name: &'static str, default: &'static str, help: &'static str) -> Self {
        Self {
            name,
            kind: SettingKind::BOOL,
            default,
            help,
        }
    }

    /// An unsigned number.
    pub const fn integer(name: &'static str, default: &'static str, help: &'static str) -> Self {
        Self {
            name,
            kind: SettingKind::INTEGER,
            default,
            help,
        }
    }

    /// A number of bytes, such as `64 KiB`.
    pub const fn size(name: &'static str, default: &'static str, help: &'static str) -> Self {
        Self {
            name,
            kind: SettingKind::SIZE,
            default,
            help,
        }
    }

    /// A length of time, such as `15s`.
    pub const fn duration(name: &'static str, default: &'static str, help: &'static str) -> Self {
        Self {
            name,
            kind: SettingKind::DURATION,
            default,
            help,
        }
    }

    pub(crate) fn to_abi(self) -> SettingInfo {
        SettingInfo {
            name: Bytes::of(self.name.as_bytes()),
            kind: self.kind,
            default_value: Bytes::of(self.default.as_bytes()),
            help: Bytes::of(self.help.as_bytes()),
        }
    }
}

/// The values of a module's settings, which the host has checked.
///
/// Asking for a setting that was not declared with that type is a bug, and panics.
#[derive(Clone, Debug)]
pub struct Settings(pub(crate) Vec<(String, String)>);

impl Settings {
    /// The value of a text setting.
    pub fn text(&self, name: &str) -> &str {
        match self.0.iter().find(|(declared, _)| declared == name) {
            Some((_, value)) => value,
            None => panic!("the setting `{name}` was not declared"),
        }
    }

    /// The value of an on-or-off setting.
    pub fn bool(&self, name: &str) -> bool {
        self.parsed(name)
    }

    /// The value of an integer setting.
    pub fn integer(&self, name: &str) -> u64 {
        self.parsed(name)
    }

    /// The value of a size setting, in bytes.
    pub fn size(&self, name: &str) -> usize {
        usize::try_from(self.integer(name)).unwrap_or(usize::MAX)
    }

    /// The value of a duration setting.
    pub fn duration(&self, name: &str) -> Duration {
        Duration::from_nanos(self.integer(name))
    }

    fn parsed<T: std::str::FromStr>(&self, name: &str) -> T {
        self.text(name)
            .parse()
            .unwrap_or_else(|_| panic!("the setting `{name}` has another type"))
    }
}
