//! Learning which puts had landed when their connection was given up.

use crate::{ConnectionId, ErrorText, InterfaceState, Status, Table, TableId, TransportState};
use abi_stable::StableAbi;

/// Names a connection's puts to the peer's plugin. The hosts carry it there by another rail.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Question {
    /// The plugin's own.
    pub words: [u64; 2],
}

/// The `start` of a put whose remaining bytes never left, so that it needs no receipt.
pub const NOT_SENT: u64 = u64::MAX;

/// A put that is not known to have landed. For each unit by which the receipt exceeds `start`,
/// `unit` more of its bytes have, from the front.
#[repr(C)]
#[derive(StableAbi, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Doubt {
    /// The address of the put's local memory, or 0 if it was buffered.
    pub local: usize,
    /// Its address in the peer's process.
    pub remote_address: u64,
    /// How many of its first bytes have landed whatever the receipt says.
    pub landed: usize,
    /// Where the others begin, in the receipt's units; or [`NOT_SENT`].
    pub start: u64,
    /// The bytes in a unit.
    pub unit: usize,
}

impl Doubt {
    /// How many of the put's `length` bytes have landed. `None` if that takes a receipt and there is
    /// none.
    pub fn bytes_landed(&self, length: usize, receipt: Option<u64>) -> Option<usize> {
        let receipt = receipt.or((self.start == NOT_SENT).then_some(0))?;
        let units = usize::try_from(receipt.saturating_sub(self.start)).unwrap_or(usize::MAX);
        let bytes = units.saturating_mul(self.unit).saturating_add(self.landed);
        Some(bytes.min(length))
    }
}

/// Lets the host finish a lost connection's puts on another rail, and write no byte twice. Without
/// it, they fail.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct ReceiptsTable {
    /// Comes just before `disconnect`, for a lost connection too, and reports no events. It writes
    /// the question, up to `room` doubts and how many there are; a second call gives the same.
    ///
    /// It lists each put whose token has failed with the connection or may yet, and in their order
    /// the buffered puts from the first that may not have landed.
    pub doubts: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        connection: ConnectionId,
        question: *mut Question,
        doubts: *mut Doubt,
        room: usize,
        count: *mut usize,
    ) -> Status,
    /// Answers a peer's question, which is untrusted, about a connection to `device`, whether or not
    /// this end has disconnected it. Nothing more of those puts lands after `OK`, so the call may
    /// break that connection. It fails if it cannot tell.
    pub receipt: unsafe extern "C" fn(
        transport: *mut TransportState,
        device: u32,
        question: *const Question,
        receipt: *mut u64,
        error: *mut ErrorText,
    ) -> Status,
}

impl Table for ReceiptsTable {
    const ID: TableId = TableId::RECEIPTS;
}
