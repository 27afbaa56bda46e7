//! Learning which puts had landed when their connection was given up.

use crate::abi::{Doubt, Question};
use crate::optional::OneSided;
use crate::{ConnectionId, Result};

/// Lets the host finish a lost connection's puts on another rail, and write no byte twice. Without
/// it, they fail.
pub trait Receipts: OneSided {
    /// Lists each put whose completion has failed with the connection or may yet, and in their order
    /// the buffered puts from the first that may not have landed. It is called just before
    /// `disconnect`, for a lost connection too, and a second call gives the same.
    fn doubts(
        interface: &mut Self::Interface,
        connection: ConnectionId,
    ) -> Result<(Question, Vec<Doubt>)>;

    /// Answers a peer's untrusted question about a connection to `device`, whether or not this end
    /// has disconnected it. Nothing more of those puts may land afterwards.
    fn receipt(&self, device: usize, question: Question) -> Result<u64>;
}
