//! Taking lent memory back before its operation ends.

use crate::{ConnectionId, InterfaceState, Status, Table, TableId, Token};
use abi_stable::StableAbi;

/// Lets a cancel or a forced close end a request at once and keep the connection. Without it, the
/// memory stays lent until its token is back.
#[repr(C)]
#[derive(StableAbi, Debug)]
pub struct RecallTable {
    /// After `OK` the plugin never again touches the memory that was lent with `token`. The token
    /// still comes back as usual, but not in this call.
    ///
    /// For a pending send, `target` is null: the plugin copies what it still needs, and goes on
    /// sending. For a placement, it goes on writing at the same offsets from `target`, which is as
    /// long as the placement and is now the memory lent with the token. If that is null, it drops
    /// the rest.
    ///
    /// `WOULD_BLOCK` changes nothing. It is allowed only for a token that the connection does not
    /// hold, for a put, get or atomic, and for a send that a device is reading or that there is no
    /// memory to copy.
    pub recall: unsafe extern "C" fn(
        interface: *mut InterfaceState,
        connection: ConnectionId,
        token: Token,
        target: *mut u8,
    ) -> Status,
}

impl Table for RecallTable {
    const ID: TableId = TableId::RECALL;
}
