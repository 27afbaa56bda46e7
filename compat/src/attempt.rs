//! The engine's `try_` calls, for a plain buffer in host memory and before any request is set up.
//! Each gives `None`, having done nothing, where the full call is needed.

use crate::abi::*;
use crate::barrier::unlikely;
use crate::call::Call;
use crate::datatype::{MIN_REGISTERED, element_size};
use crate::pointer::{Data, Handle, Request};
use crate::request::{Ending, Kind};
use crate::worker::{Endpoint, Worker};
use polyrail::raw::{Buffer, EndpointId, Engine, MessageId};
use polyrail::{Atomic, AtomicOp, RemoteKey};
use std::mem::{ManuallyDrop, MaybeUninit};

#[inline(always)]
fn is_on_host(worker: &Worker, call: Call) -> bool {
    match call.memory_type().get() {
        Some(UCS_MEMORY_TYPE_HOST) => true,
        Some(..=UCS_MEMORY_TYPE_ROCM_MANAGED) => false,
        _ => worker.gpus.is_none(),
    }
}

/// A buffer of bytes in host memory.
#[inline(always)]
fn bare(worker: &Worker, data: Data, count: usize, call: Call) -> Option<ManuallyDrop<Buffer>> {
    let length = match call.datatype().get() {
        Some(datatype) => element_size(datatype)?.checked_mul(count)?,
        None => count,
    };
    if data.0.is_null() {
        return None;
    }
    if call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) || call.memh().is_present() {
        unlikely();
        if call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
            || length >= MIN_REGISTERED
            || call.is_imported()
        {
            return None;
        }
    }
    is_on_host(worker, call).then_some(())?;
    // SAFETY: the program keeps the buffer until the operation ends.
    Some(ManuallyDrop::new(unsafe {
        Buffer::on_host(data.0, length)
    }))
}

/// The worker and the endpoint's id, for a call that may end at once.
#[inline(always)]
fn open<'a>(endpoint: &'a Handle<Endpoint>, call: Call) -> Option<(&'a Worker, EndpointId)> {
    let endpoint = endpoint.optional()?;
    let worker = endpoint.worker.optional()?;
    (!call.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)).then_some((worker, endpoint.id))
}

/// A send, a put or a get that `attempt` may do whole.
#[inline(always)]
pub fn send(
    endpoint: &Handle<Endpoint>,
    (data, count): (Data, usize),
    call: Call,
    attempt: impl FnOnce(&mut Engine, EndpointId, &Buffer) -> bool,
) -> Option<Request> {
    let (worker, id) = open(endpoint, call.given()?)?;
    let buffer = bare(worker, data, count, call)?;
    let _lock = worker.lock();
    attempt(&mut *worker.try_engine()?, id, &buffer).then_some(Request::DONE)
}

/// The same for a send from a few short pieces, which are joined here. The buffer has another type,
/// so that each of the two gets its own inlined copy of the call.
#[inline(always)]
pub fn send_joined(
    endpoint: &Handle<Endpoint>,
    (list, count): (Data, usize),
    call: Call,
    attempt: impl FnOnce(&mut Engine, EndpointId, ManuallyDrop<Buffer>) -> bool,
) -> Option<Request> {
    const LONGEST: usize = 1 << 10;
    let (worker, id) = open(endpoint, call.given()?)?;
    let is_plain = call.datatype().get() == Some(UCP_DATATYPE_IOV)
        && !call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
        && !call.memh().is_present()
        && !list.0.is_null();
    (is_plain && is_on_host(worker, call)).then_some(())?;
    let (mut joined, mut length) = (MaybeUninit::<[u8; LONGEST]>::uninit(), 0);
    let start = joined.as_mut_ptr().cast::<u8>();
    // SAFETY: the program gave `count` pieces.
    for piece in unsafe { list.slice::<Iov>(count) }.ok()? {
        if piece.length > LONGEST - length || piece.buffer.0.is_null() {
            return None;
        }
        // SAFETY: the program gave the piece's bytes, and there is room for them.
        unsafe {
            start
                .add(length)
                .copy_from_nonoverlapping(piece.buffer.0, piece.length)
        };
        length += piece.length;
    }
    // SAFETY: so many bytes were written, and an attempt is over when it returns.
    let buffer = ManuallyDrop::new(unsafe { Buffer::on_host(start, length) });
    let _lock = worker.lock();
    attempt(&mut *worker.try_engine()?, id, buffer).then_some(Request::DONE)
}

/// A receive of a message that a probe has removed.
#[inline(always)]
pub fn fetch(
    worker: Handle<Worker>,
    data: Data,
    count: usize,
    message: MessageId,
    call: Call,
) -> Option<Request> {
    let worker = worker.optional()?;
    let buffer = bare(worker, data, count, call.given()?)?;
    let _lock = worker.lock();
    let request = call.request().get().or(worker.requests.first())?;
    let outcome = worker.try_engine()?.try_fetch(message, &buffer)?;
    Some(end_receive(worker, outcome.into(), (request, call)))
}

#[inline(always)]
pub fn receive(
    worker: Handle<Worker>,
    data: Data,
    count: usize,
    [tag, mask]: [u64; 2],
    call: Call,
) -> Option<Request> {
    let worker = worker.optional()?;
    let buffer = ManuallyDrop::into_inner(bare(worker, data, count, call.given()?)?);
    let _lock = worker.lock();
    let request = call.request().get().or(worker.requests.first())?;
    let posted = (worker.try_engine()?).try_receive(tag, mask, buffer, request.cookie());
    match posted {
        Ok(operation) => {
            worker.claim(request, Kind::Tag, call);
            request.wait_for(operation, None);
            Some(request)
        }
        Err(buffer) => take(
            worker,
            &ManuallyDrop::new(buffer),
            [tag, mask],
            (request, call),
        ),
    }
}

/// A receive of a message that came first.
#[inline(never)]
fn take(
    worker: &Worker,
    buffer: &Buffer,
    [tag, mask]: [u64; 2],
    (request, call): (Request, Call),
) -> Option<Request> {
    let outcome = worker.try_engine()?.try_take(tag, mask, buffer)?;
    Some(end_receive(worker, outcome.into(), (request, call)))
}

/// What a call gives whose receive has ended in it.
#[inline(always)]
fn end_receive(worker: &Worker, ending: Ending, (request, call): (Request, Call)) -> Request {
    if call.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
        worker.claim(request, Kind::Tag, call);
        request.announce(ending);
        return request;
    }
    if call.request().is_present() {
        worker.claim(request, Kind::Tag, call);
        request.record(ending);
    }
    // SAFETY: for a tagged receive, the field points to a `ucp_tag_recv_info_t`.
    unsafe { call.recv_info().or(Data::NULL).out() }.put_if_wanted(ending.info);
    Request::DONE
}

/// An addition to a 64-bit word, with both of the program's words in host memory.
#[inline(always)]
pub fn add(
    endpoint: Handle<Endpoint>,
    operand: Data,
    address: u64,
    key: Handle<RemoteKey>,
    call: Call,
) -> Option<Request> {
    let (worker, id) = open(&endpoint, call)?;
    let reply = call.reply_buffer().get();
    let is_usual = element_size(call.datatype().get()?) == Some(size_of::<u64>())
        && !call.request().is_present()
        && !operand.0.is_null()
        && reply.is_none_or(|reply| !reply.0.is_null());
    if !is_usual || worker.gpus.is_some() {
        return None;
    }
    // SAFETY: the program gave one such element.
    let atomic = Atomic::u64(AtomicOp::Add, unsafe {
        operand.0.cast::<u64>().read_unaligned()
    });
    let _lock = worker.lock();
    let earlier = (worker.try_engine()?).try_atomic(id, atomic, address, key.optional()?)?;
    // SAFETY: a reply buffer has the atomic's width.
    unsafe { reply.unwrap_or(Data::NULL).out() }.put_if_wanted(earlier);
    Some(Request::DONE)
}
