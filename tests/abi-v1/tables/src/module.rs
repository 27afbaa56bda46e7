//! What a module says about itself, and what the host offers it.

use crate::{Bytes, Table, TableId, TableRef};
use abi_stable::StableAbi;

/// Describes a module. Everything it points at lives as long as the process.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct ModuleTable {
    /// The module's name, as in its file name and entry function.
    pub name: Bytes,
    /// The module's own version, for people to read.
    pub version: Bytes,
    /// The settings it takes.
    pub settings: *const SettingInfo,
    /// How many settings there are.
    pub setting_count: usize,
    /// The names of its transports.
    pub transports: *const Bytes,
    /// How many transports there are.
    pub transport_count: usize,
}

impl Table for ModuleTable {
    const ID: TableId = TableId::MODULE;
}

/// A setting's type, which also fixes the text that the plugin receives.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq)]
pub struct SettingKind(pub u32);

impl SettingKind {
    /// Any text, as typed. An unknown kind is treated as this one.
    pub const TEXT: SettingKind = SettingKind(0);
    /// Received as `true` or `false`.
    pub const BOOL: SettingKind = SettingKind(1);
    /// Received as an unsigned decimal number.
    pub const INTEGER: SettingKind = SettingKind(2);
    /// Typed like `64k`; received as decimal bytes.
    pub const SIZE: SettingKind = SettingKind(3);
    /// Typed like `15s`; received as decimal nanoseconds.
    pub const DURATION: SettingKind = SettingKind(4);
}

/// Declares a setting, which users know as `<module>.<name>`.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct SettingInfo {
    /// Lower-case letters, digits and underscores.
    pub name: Bytes,
    /// Its type.
    pub kind: SettingKind,
    /// The default, as a user would type it.
    pub default_value: Bytes,
    /// One or two sentences for the manual.
    pub help: Bytes,
}

/// The checked value of one declared setting.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct SettingValue {
    /// [`SettingInfo::name`].
    pub name: Bytes,
    /// The value, in the form that its [`SettingKind`] gives.
    pub value: Bytes,
}

/// What a plugin gets when it starts.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct Startup {
    /// Gives the host's tables. Callable from any thread for the life of the process.
    pub host_table: unsafe extern "C" fn(id: TableId) -> TableRef,
    /// A value for every declared setting, in the order of declaration.
    pub settings: *const SettingValue,
    /// How many values there are.
    pub setting_count: usize,
}

/// How much a log line matters.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogLevel(pub u32);

impl LogLevel {
    /// Something failed.
    pub const ERROR: LogLevel = LogLevel(1);
    /// The user should act. Shown by default.
    pub const WARN: LogLevel = LogLevel(2);
    /// A choice that was made.
    pub const INFO: LogLevel = LogLevel(3);
    /// Detail for the plugin's author.
    pub const DEBUG: LogLevel = LogLevel(4);
}

/// Writes to the host's log. Callable from any thread.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct LogTable {
    /// Logs one line.
    pub log: unsafe extern "C" fn(level: LogLevel, line: Bytes),
}

impl Table for LogTable {
    const ID: TableId = TableId::LOG;
}
