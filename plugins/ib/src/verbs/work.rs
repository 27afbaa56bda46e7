//! Posting to a send queue.

use super::{AddressHandle, QueuePair, checked};
use ibverbs_sys::{ibv_wr_opcode::*, *};
use std::{io, ptr::null_mut};

/// Keeps other programs' datagrams out. The top bit is for privileged users.
pub(super) const QUEUE_KEY: u32 = 0x504f_4c59;

/// A place in a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

/// What a peer's device does to its memory.
#[derive(Clone, Copy, PartialEq)]
pub enum RemoteOp {
    Write,
    Read,
    Add(u64),
    CompareSwap { compare: u64, swap: u64 },
}

#[derive(Clone, Copy)]
pub enum Operation<'a> {
    Send { immediate: u32 },
    Datagram { path: &'a AddressHandle, pair: u32 },
    Access(RemoteOp, Remote),
}

pub struct Work<'a> {
    pub operation: Operation<'a>,
    /// None may be empty: to some devices that length means 2 GiB.
    pub pieces: &'a [ibv_sge],
    /// Copy the pieces during the call. They then need no keys.
    pub inline: bool,
}

/// Unregistered bytes, as a piece of an inline work request.
#[inline]
pub fn piece(bytes: &[u8]) -> ibv_sge {
    ibv_sge {
        addr: bytes.as_ptr() as u64,
        length: bytes.len() as u32,
        lkey: 0,
    }
}

impl QueuePair {
    /// # Safety
    /// Inline pieces must be readable now. The device may use others until the request is done.
    #[inline(always)]
    pub unsafe fn post(&self, id: u64, work: Work<'_>, signalled: bool) -> io::Result<()> {
        let flag = |wanted: bool, flag: ibv_send_flags| if wanted { flag.0 } else { 0 };
        let mut request = ibv_send_wr {
            wr_id: id,
            sg_list: work.pieces.as_ptr().cast_mut(),
            num_sge: work.pieces.len() as _,
            send_flags: flag(work.inline, ibv_send_flags::IBV_SEND_INLINE)
                | flag(signalled, ibv_send_flags::IBV_SEND_SIGNALED),
            ..Default::default()
        };
        request.opcode = describe(work.operation, &mut request);
        // SAFETY: the queue pair is live, the request outlives the call, and the caller's promise.
        checked(unsafe { (self.post)(self.raw.get(), &raw mut request, &mut null_mut()) })
    }
}

#[inline(always)]
fn describe(operation: Operation<'_>, request: &mut ibv_send_wr) -> ibv_wr_opcode::Type {
    match operation {
        Operation::Send { immediate } => {
            request.__bindgen_anon_1.imm_data = immediate.to_le();
            IBV_WR_SEND_WITH_IMM
        }
        Operation::Datagram { path, pair } => {
            request.wr.ud.ah = path.raw.get();
            request.wr.ud.remote_qpn = pair;
            request.wr.ud.remote_qkey = QUEUE_KEY;
            IBV_WR_SEND
        }
        Operation::Access(op, remote) => describe_access(op, remote, request),
    }
}

#[inline(always)]
fn describe_access(op: RemoteOp, remote: Remote, request: &mut ibv_send_wr) -> ibv_wr_opcode::Type {
    let (opcode, operands) = match op {
        RemoteOp::Write => (IBV_WR_RDMA_WRITE, None),
        RemoteOp::Read => (IBV_WR_RDMA_READ, None),
        RemoteOp::Add(operand) => (IBV_WR_ATOMIC_FETCH_AND_ADD, Some((operand, 0))),
        RemoteOp::CompareSwap { compare, swap } => {
            (IBV_WR_ATOMIC_CMP_AND_SWP, Some((compare, swap)))
        }
    };
    if let Some((compare_add, swap)) = operands {
        request.wr.atomic.remote_addr = remote.address;
        request.wr.atomic.rkey = remote.key;
        request.wr.atomic.compare_add = compare_add;
        request.wr.atomic.swap = swap;
    } else {
        request.wr.rdma.remote_addr = remote.address;
        request.wr.rdma.rkey = remote.key;
    }
    opcode
}
