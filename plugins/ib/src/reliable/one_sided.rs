//! RDMA writes, reads and atomics.

use super::keys::{self, Grant};
use super::link::Link;
use super::outbox::Outbox;
use super::request::{Bytes, Kind, Request};
use super::{Engine, LinkId, MAX_PAYLOAD};
use crate::verbs::{Remote, RemoteOp};
use ibverbs_sys::ibv_sge;
use polyrail_plugin_api::optional::{Access, Atomic, AtomicOps, Flush, Transfer};
use polyrail_plugin_api::{Error, Result, Sent, copy};

const WORD: usize = 8;

impl Engine {
    /// Where an access leads, or `None` if the link has no room for it.
    #[inline]
    fn admit(
        &self,
        id: LinkId,
        (key, address): (&[u8], u64),
        length: usize,
        access: Access,
    ) -> Result<Option<Remote>> {
        let link = &self.links[id.0];
        let check = || Grant::parse(key)?.check(link.far.domain, address, length, access);
        self.outbox.admits(link)?.then(check).transpose()
    }

    /// Submits the request that `make` gives, unless there is no buffer for it.
    #[inline]
    fn start(
        &mut self,
        id: LinkId,
        make: impl FnOnce(&mut Outbox, &mut Link) -> Result<Option<Request>>,
    ) -> Result<Sent> {
        let (outbox, link) = (&mut self.outbox, &mut self.links[id.0]);
        let sent = make(outbox, link).and_then(|request| match request {
            Some(request) => {
                link.is_dirty |= request.kind.writes();
                outbox.submit(link, request)
            }
            None => Ok(Sent::WouldBlock),
        });
        self.posted(id.0, sent)
    }

    /// Starts a put if `access` is `REMOTE_WRITE`, and otherwise a get.
    #[inline]
    pub fn transfer(&mut self, id: LinkId, transfer: Transfer<'_>, access: Access) -> Result<Sent> {
        let there = (transfer.remote_key, transfer.remote_address);
        let Some(remote) = self.admit(id, there, transfer.length, access)? else {
            return Ok(Sent::WouldBlock);
        };
        let bytes = Bytes::Lent(ibv_sge {
            addr: transfer.local as u64,
            length: u32::try_from(transfer.length).map_err(|_| too_long())?,
            lkey: keys::local(transfer.local_key)?,
        });
        let kind = match access {
            Access::REMOTE_WRITE => Kind::Access(RemoteOp::Write, remote),
            _ => Kind::Access(RemoteOp::Read, remote),
        };
        self.start(id, |_, _| {
            Ok(Some(Request::new(kind, bytes, Some(transfer.defer()))))
        })
    }

    #[inline]
    pub fn put_buffered(&mut self, id: LinkId, bytes: &[u8], there: (&[u8], u64)) -> Result<Sent> {
        let length = buffered(bytes.len())?;
        let Some(remote) = self.admit(id, there, length, Access::REMOTE_WRITE)? else {
            return Ok(Sent::WouldBlock);
        };
        self.start(id, |outbox, link| {
            let kept = outbox.keep(link, length, |room| copy::slice(room, bytes))?;
            Ok(kept.map(|kept| Request::new(Kind::Access(RemoteOp::Write, remote), kept, None)))
        })
    }

    pub fn get_buffered(&mut self, id: LinkId, transfer: Transfer<'_>) -> Result<Sent> {
        let (length, target) = (buffered(transfer.length)?, Some(transfer.local as usize));
        let there = (transfer.remote_key, transfer.remote_address);
        let Some(remote) = self.admit(id, there, length, Access::REMOTE_READ)? else {
            return Ok(Sent::WouldBlock);
        };
        self.start(id, |outbox, link| {
            Ok(outbox.take_buffer(link, length)?.map(|buffer| Request {
                target,
                ..Request::new(
                    Kind::Access(RemoteOp::Read, remote),
                    buffer,
                    Some(transfer.defer()),
                )
            }))
        })
    }

    /// Reads the peer's beacon, unless every write is known to have landed.
    pub fn flush(&mut self, id: LinkId, flush: Option<Flush<'_>>) -> Result<Sent> {
        let link = &mut self.links[id.0];
        let is_open = self.outbox.admits(link)?;
        if !link.is_dirty && !link.has_accesses() {
            return Ok(Sent::Taken);
        }
        if !is_open {
            return Ok(Sent::WouldBlock);
        }
        link.is_dirty = false;
        let (kind, bytes) = (
            Kind::Access(RemoteOp::Read, link.far.beacon),
            Bytes::Lent(self.beacon.piece()),
        );
        self.start(id, |_, _| {
            Ok(Some(Request::new(kind, bytes, flush.map(Flush::defer))))
        })
    }

    /// Whether a link could be dropped with nothing lost. If not, it works towards that.
    pub fn drain(&mut self, id: LinkId) -> bool {
        if self.links[id.0].is_dirty {
            let _ = self.flush(id, None);
        }
        let link = &self.links[id.0];
        link.is_up() && !link.is_dirty && link.queue.is_empty()
    }

    pub fn atomic(&mut self, id: LinkId, atomic: Atomic<'_>) -> Result<Sent> {
        let there = (atomic.remote_key, atomic.remote_address);
        let Some(word) = self.admit(id, there, WORD, Access::REMOTE_ATOMIC)? else {
            return Ok(Sent::WouldBlock);
        };
        let Atomic {
            operand, compare, ..
        } = atomic;
        let op = match (
            atomic.op,
            atomic.width,
            word.address.is_multiple_of(WORD as u64),
        ) {
            (AtomicOps::ADD, WORD, true) => RemoteOp::Add(operand),
            (AtomicOps::COMPARE_SWAP, WORD, true) => RemoteOp::CompareSwap {
                compare,
                swap: operand,
            },
            _ => {
                return Err(Error::invalid(
                    "the device has only add and compare-swap, on aligned 64-bit words",
                ));
            }
        };
        self.start(id, |outbox, link| {
            let buffer = outbox.take_buffer(link, WORD)?;
            Ok(buffer
                .map(|buffer| Request::new(Kind::Access(op, word), buffer, Some(atomic.defer()))))
        })
    }
}

fn too_long() -> Error {
    Error::invalid("the transfer is too long")
}

#[inline]
fn buffered(length: usize) -> Result<usize> {
    (1..=MAX_PAYLOAD)
        .contains(&length)
        .then_some(length)
        .ok_or_else(too_long)
}
