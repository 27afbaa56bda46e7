//! RDMA writes, reads and atomics.

use super::keys::{self, Grant};
use super::outbox::Outbox;
use super::{Engine, LinkId};
use crate::verbs::{Operation, Work};
use ibverbs_sys::ibv_sge;
use polyrail_plugin_api::optional::{Access, Atomic, AtomicOps, Transfer};
use polyrail_plugin_api::{Error, Result, Sent};

const WORD: usize = 8;

impl Engine {
    /// Starts a put if `access` is `REMOTE_WRITE`, and otherwise a get.
    #[inline]
    pub fn transfer(&mut self, id: LinkId, transfer: Transfer<'_>, access: Access) -> Result<Sent> {
        let (link, length) = (&mut self.links[id.0], transfer.length);
        if !self.outbox.admits(link)? {
            return Ok(Sent::WouldBlock);
        }
        let grant = Grant::parse(transfer.remote_key)?;
        let remote = grant.check(link.peer_domain, transfer.remote_address, length, access)?;
        let (lkey, on_host) = keys::local(transfer.local_key)?;
        let writes = access == Access::REMOTE_WRITE;
        let work = Work {
            operation: if writes {
                Operation::Write(remote)
            } else {
                Operation::Read(remote)
            },
            pieces: &[ibv_sge {
                addr: transfer.local as u64,
                length: u32::try_from(length)
                    .map_err(|_| Error::invalid("the transfer is too long"))?,
                lkey,
            }],
            inline: writes && on_host && link.pair.as_ref().is_some_and(|it| length <= it.inline),
        };
        // SAFETY: the link has room, and the host lends the memory until the token comes back.
        let posted = unsafe { self.outbox.post(link, work, true) };
        if posted.is_ok() {
            Outbox::lend(link, None, Some(transfer.defer()));
        }
        self.posted(id.0, posted.map(|()| Sent::Taken))
    }

    pub fn atomic(&mut self, id: LinkId, atomic: Atomic<'_>) -> Result<Sent> {
        let (link, address) = (&mut self.links[id.0], atomic.remote_address);
        let (true, Some(&buffer)) = (self.outbox.admits(link)?, self.outbox.free.last()) else {
            return Ok(Sent::WouldBlock);
        };
        let grant = Grant::parse(atomic.remote_key)?;
        let word = grant.check(link.peer_domain, address, WORD, Access::REMOTE_ATOMIC)?;
        let Atomic {
            operand, compare, ..
        } = atomic;
        let operation = match (atomic.op, atomic.width, address.is_multiple_of(WORD as u64)) {
            (AtomicOps::ADD, WORD, true) => Operation::Add { word, operand },
            (AtomicOps::COMPARE_SWAP, WORD, true) => Operation::CompareSwap {
                word,
                compare,
                swap: operand,
            },
            _ => {
                return Err(Error::invalid(
                    "the device has only add and compare-swap, on aligned 64-bit words",
                ));
            }
        };
        let work = Work {
            operation,
            pieces: &[self.outbox.buffers.piece(buffer, WORD)],
            inline: false,
        };
        // SAFETY: the link has room, and the buffer is lent until the atomic finishes.
        let posted = unsafe { self.outbox.post(link, work, true) };
        if posted.is_ok() {
            Outbox::lend(link, self.outbox.free.pop(), Some(atomic.defer()));
        }
        self.posted(id.0, posted.map(|()| Sent::Taken))
    }
}
