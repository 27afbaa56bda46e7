//! What a plugin adds to `polyrail stat` and `polyrail doctor`.

use crate::{Bytes, ErrorText, InterfaceState, Startup, Status, Table, TableId, TransportState};
use abi_stable::StableAbi;

/// The most counters of one transport.
pub const MAX_COUNTERS: usize = 32;

/// How a counter's value moves.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq)]
pub struct CounterKind(pub u32);

impl CounterKind {
    /// It only grows, as a count of retransmissions does.
    pub const TOTAL: CounterKind = CounterKind(0);
    /// It goes up and down, as the depth of a queue does.
    pub const LEVEL: CounterKind = CounterKind(1);
}

/// Declares a counter.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug)]
pub struct CounterInfo {
    /// Lower-case letters, digits and underscores.
    pub name: Bytes,
    /// How it moves.
    pub kind: CounterKind,
    /// One sentence.
    pub help: Bytes,
}

/// A transport's own counters, which `polyrail stat` shows for each interface.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct CountersTable {
    /// Points `counters` at the declarations, which last until `stop`, and gives their number.
    pub list: unsafe extern "C" fn(
        transport: *mut TransportState,
        counters: *mut *const CounterInfo,
    ) -> usize,
    /// Writes the first `count` values, in the order of `list`. It is called several times a
    /// millisecond, so it should only copy numbers.
    pub read: unsafe extern "C" fn(interface: *mut InterfaceState, values: *mut u64, count: usize),
}

impl Table for CountersTable {
    const ID: TableId = TableId::COUNTERS;
}

/// How much a finding matters.
#[repr(transparent)]
#[derive(StableAbi, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Severity(pub u32);

impl Severity {
    /// All is well.
    pub const OK: Severity = Severity(0);
    /// Worth knowing, and harmless for most jobs.
    pub const NOTE: Severity = Severity(1);
    /// Jobs run, but slowly.
    pub const SLOW: Severity = Severity(2);
    /// Jobs fail, and so does `polyrail doctor`.
    pub const BROKEN: Severity = Severity(3);
}

/// Where a plugin's checks put what they find.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct Findings {
    /// The first argument of `add`.
    pub state: *mut u8,
    /// Adds one line, which names the fix if there is one.
    pub add: unsafe extern "C" fn(state: *mut u8, severity: Severity, text: Bytes),
}

/// A module's own checks of the machine, which `polyrail doctor` runs.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct ChecksTable {
    /// Looks at the machine and changes nothing. It is called whether or not the module's
    /// transports could start. A failure means that the checks themselves could not run.
    pub run: unsafe extern "C" fn(
        startup: *const Startup,
        findings: *const Findings,
        error: *mut ErrorText,
    ) -> Status,
}

impl Table for ChecksTable {
    const ID: TableId = TableId::CHECKS;
}
