//! The engine's `try_` calls, for a plain buffer in host memory and before any request is set up.
//! Each gives `None`, having done nothing, where the full call is needed.

use crate::abi::*;
use crate::call::Call;
use crate::datatype::{MIN_REGISTERED, element_size};
use crate::hint::{unlikely, usually};
use crate::pointer::{Data, Handle, Request};
use crate::request::{Ending, Kind};
use crate::worker::{Endpoint, Worker};
use polyrail::raw::{Buffer, EndpointId, Engine, Started, copy};
use std::mem::{ManuallyDrop, MaybeUninit};

/// What few calls give, so that one test passes the others.
const UNUSUAL: u32 =
    UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL | UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE;

#[inline(always)]
fn is_on_host(worker: &Worker, call: Call) -> bool {
    match call.memory_type().get() {
        Some(UCS_MEMORY_TYPE_HOST) => true,
        Some(..=UCS_MEMORY_TYPE_ROCM_MANAGED) => false,
        _ => worker.gpus.is_none(),
    }
}

/// A buffer of bytes in host memory, for a call that has none of the `refused` flags.
#[inline(always)]
fn bare(
    worker: &Worker,
    (data, count): (Data, usize),
    call: Call,
    refused: u32,
) -> Option<ManuallyDrop<Buffer>> {
    let (mut length, mut is_plain) = (count, worker.gpus.is_none());
    if call.has(UCP_OP_ATTR_FIELD_DATATYPE | UNUSUAL | refused) {
        unlikely();
        if let Some(datatype) = call.datatype().get() {
            length = usually!(usually!(element_size(datatype)).checked_mul(count));
        }
        if call.has(UNUSUAL | refused) {
            is_plain = !call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL | refused)
                && (!call.memh().is_present() || (length < MIN_REGISTERED && !call.is_imported()))
                && is_on_host(worker, call);
        }
    }
    if !is_plain || data.0.is_null() {
        unlikely();
        return None;
    }
    // SAFETY: the program keeps the buffer until the operation ends.
    Some(ManuallyDrop::new(unsafe {
        Buffer::on_host(data.0, length)
    }))
}

/// A send or a put that `attempt` may do whole.
#[inline(always)]
pub fn send(
    endpoint: &Handle<Endpoint>,
    elements: (Data, usize),
    call: Call,
    attempt: impl FnOnce(&mut Engine, &Endpoint, &Buffer) -> bool,
) -> Option<Request> {
    let endpoint = usually!(endpoint.optional());
    let worker = endpoint.worker();
    let buffer = usually!(bare(
        worker,
        elements,
        usually!(call.given()),
        UCP_OP_ATTR_FLAG_NO_IMM_CMPL
    ));
    worker.if_free(
        #[inline(always)]
        || {
            // SAFETY: an attempt only calls the engine.
            let engine = unsafe { worker.engine_unmarked() };
            attempt(engine, endpoint, &buffer).then_some(Request::DONE)
        },
    )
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
    const LONGEST: usize = 8 << 10;
    let (worker, id) = endpoint.optional().map(|it| (it.worker(), it.id))?;
    let is_plain = usually!(call.given()).datatype().get() == Some(UCP_DATATYPE_IOV)
        && !call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL | UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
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
        unsafe { copy::raw(piece.buffer.0, start.add(length), piece.length) };
        length += piece.length;
    }
    // SAFETY: so many bytes were written, and an attempt is over when it returns.
    let buffer = ManuallyDrop::new(unsafe { Buffer::on_host(start, length) });
    let _lock = worker.lock();
    attempt(&mut worker.engine(), id, buffer).then_some(Request::DONE)
}

/// An operation on a buffer that `attempt` may start, given a cookie.
#[inline(always)]
pub fn transfer(
    worker: &Worker,
    elements: (Data, usize),
    (call, kind): (Call, Kind),
    attempt: impl FnOnce(&mut Engine, &Buffer, u64) -> Option<Started>,
) -> Option<Request> {
    let buffer = usually!(bare(worker, elements, usually!(call.given()), 0));
    start(
        worker,
        (call, kind),
        #[inline(always)]
        |engine, cookie| attempt(engine, &buffer, cookie),
    )
}

/// The same with no buffer. An atomic's words must be in host memory.
#[inline(always)]
pub fn start(
    worker: &Worker,
    (call, kind): (Call, Kind),
    attempt: impl FnOnce(&mut Engine, u64) -> Option<Started>,
) -> Option<Request> {
    worker.if_free(
        #[inline(always)]
        || {
            let request = match call.request().get() {
                Some(own) => own,
                None => usually!(worker.requests.first()),
            };
            // SAFETY: an attempt only calls the engine.
            let started = attempt(unsafe { worker.engine_unmarked() }, request.cookie())?;
            Some(match started {
                Started::Pending(operation) => {
                    worker.claim(request, kind, call);
                    request.wait_for(operation, None);
                    request
                }
                Started::Ended(ended) => {
                    let outcome = ManuallyDrop::new(ended).outcome;
                    succeed(worker, outcome.into(), request, (call, kind))
                }
            })
        },
    )
}

/// What a call gives whose operation has succeeded in it.
#[inline(always)]
fn succeed(
    worker: &Worker,
    ending: Ending,
    request: Request,
    (call, kind): (Call, Kind),
) -> Request {
    // SAFETY: the program gave room for what this kind of call reports.
    unsafe { kind.store_word(call.reply_buffer().or(Data::NULL), ending.info.sender_tag) };
    if call.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
        worker.claim(request, kind, call);
        request.announce(ending);
        return request;
    }
    if call.request().is_present() && kind != Kind::Send {
        worker.claim(request, kind, call);
        request.record(ending);
    }
    if kind == Kind::Tag {
        // SAFETY: for a tagged receive, the field points to a `ucp_tag_recv_info_t`.
        unsafe { call.recv_info().or(Data::NULL).out() }.put_if_wanted(ending.info);
    }
    Request::DONE
}
