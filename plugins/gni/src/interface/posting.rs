//! Starting puts, gets and atomics.

use super::GniInterface;
use crate::get;
use crate::transactions::{Get, Post, Work};
use crate::ugni::{Place, sys::*};
use crate::wire::Key;
use polyrail_plugin_api::optional::{Access, Atomic, AtomicOps, Transfer};
use polyrail_plugin_api::{ConnectionId, Error, Result, Sent};

/// The command and operands of an atomic. Only Aries has those for 32 bits.
fn command(atomic: &Atomic<'_>) -> Result<(gni_fma_cmd_type_t, [u64; 2])> {
    let (operand, long) = (atomic.operand, atomic.width == 8);
    let (commands, operands) = match atomic.op {
        AtomicOps::ADD => ([GNI_FMA_ATOMIC2_FIADD_S, GNI_FMA_ATOMIC_FADD], [operand, 0]),
        AtomicOps::AND => ([GNI_FMA_ATOMIC2_FAND_S, GNI_FMA_ATOMIC_FAND], [operand, 0]),
        AtomicOps::OR => ([GNI_FMA_ATOMIC2_FOR_S, GNI_FMA_ATOMIC_FOR], [operand, 0]),
        AtomicOps::XOR => ([GNI_FMA_ATOMIC2_FXOR_S, GNI_FMA_ATOMIC_FXOR], [operand, 0]),
        // Gemini has no swap, but `word & 0 ^ operand` is one.
        AtomicOps::SWAP => (
            [GNI_FMA_ATOMIC2_FSWAP_S, GNI_FMA_ATOMIC_FAX],
            if long { [0, operand] } else { [operand, 0] },
        ),
        AtomicOps::COMPARE_SWAP => (
            [GNI_FMA_ATOMIC2_FCSWAP_S, GNI_FMA_ATOMIC_CSWAP],
            [atomic.compare, operand],
        ),
        _ => return Err(Error::invalid("gni has no such atomic")),
    };
    Ok((commands[usize::from(long)], operands))
}

/// The two ends of a put or get, each checked against its key.
#[inline]
fn locate(transfer: &Transfer<'_>, here: Access, there: Access) -> Result<[Place; 2]> {
    let Transfer {
        local_key,
        remote_key,
        remote_address,
        length,
        ..
    } = *transfer;
    Ok([
        Key::locate(
            local_key,
            transfer.local.expose_provenance() as u64,
            length,
            here,
        )?,
        Key::locate(remote_key, remote_address, length, there)?,
    ])
}

impl Get {
    /// The post of the first read that is not done, which there must be.
    #[inline]
    pub(super) fn post(&self, scratch: Place, fma_limit: u64) -> Post {
        let read = self.reads.iter().flatten().next().expect("a read is left");
        let place = |side: usize, address| Place {
            address,
            handle: self.handles[side],
        };
        let by_fma = read.local.is_none() || read.length <= fma_limit;
        Post {
            kind: if by_fma {
                GNI_POST_FMA_GET
            } else {
                GNI_POST_RDMA_GET
            },
            local: read.local.map_or(scratch, |address| place(0, address)),
            remote: place(1, read.remote),
            length: read.length,
            ..Post::default()
        }
    }
}

impl GniInterface {
    /// Starts a transaction if there is room. `post` is given its scratch memory.
    #[inline]
    pub(super) fn start(
        &mut self,
        number: u32,
        post: impl FnOnce(Place) -> Post,
        work: impl FnOnce() -> Work,
    ) -> Result<Sent> {
        let Some(slot) = self.transactions.vacancy() else {
            return Ok(Sent::WouldBlock);
        };
        let (post, link) = (
            post(self.transactions.scratch(slot)),
            &mut self.links[number],
        );
        match self.transactions.post(slot, &mut link.endpoint, &post) {
            Ok(true) => link.in_flight += 1,
            Ok(false) => return Ok(Sent::WouldBlock),
            Err(error) => return Err(self.links.fail(number, error)),
        }
        self.transactions.occupy(number, work(), post);
        Ok(Sent::Taken)
    }

    #[inline]
    pub fn put(&mut self, connection: ConnectionId, transfer: Transfer<'_>) -> Result<Sent> {
        let Some(number) = self.usable(connection)? else {
            return Ok(Sent::WouldBlock);
        };
        let [local, remote] = locate(&transfer, Access(0), Access::REMOTE_WRITE)?;
        let length = transfer.length as u64;
        let by_fma = length <= self.options.fma_limit;
        let post = |_| Post {
            kind: if by_fma {
                GNI_POST_FMA_PUT
            } else {
                GNI_POST_RDMA_PUT
            },
            local,
            remote,
            length,
            ..Post::default()
        };
        self.start(number, post, || Work::Put(transfer.defer()))
    }

    #[inline]
    pub fn get(&mut self, connection: ConnectionId, transfer: Transfer<'_>) -> Result<Sent> {
        let Some(number) = self.usable(connection)? else {
            return Ok(Sent::WouldBlock);
        };
        let [local, remote] = locate(&transfer, Access::LOCAL_WRITE, Access::REMOTE_READ)?;
        let get = Get {
            handles: [local.handle, remote.handle],
            reads: get::split(local.address, remote.address, transfer.length as u64),
        };
        let fma_limit = self.options.fma_limit;
        let post = |scratch| get.post(scratch, fma_limit);
        self.start(number, post, || Work::Get(transfer.defer(), get))
    }

    #[inline]
    pub fn atomic(&mut self, connection: ConnectionId, atomic: Atomic<'_>) -> Result<Sent> {
        let Some(number) = self.usable(connection)? else {
            return Ok(Sent::WouldBlock);
        };
        let Atomic {
            remote_key,
            remote_address,
            width,
            ..
        } = atomic;
        let remote = Key::locate(remote_key, remote_address, width, Access::REMOTE_ATOMIC)?;
        let command = command(&atomic)?;
        let post = |local| Post {
            kind: GNI_POST_AMO,
            local,
            remote,
            length: width as u64,
            atomic: command,
            notify: false,
        };
        self.start(number, post, || Work::Atomic(atomic.defer()))
    }
}
