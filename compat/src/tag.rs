//! Tagged messages.

use crate::abi::*;
use crate::attempt;
use crate::barrier::{attempt_or, barrier};
use crate::call::Call;
use crate::datatype::Elements;
use crate::hint::usually;
use crate::pointer::{Callback, Data, Handle, Out, Request};
use crate::request::Kind;
use crate::worker::{Endpoint, Worker};
use polyrail::raw::{Engine, MessageId, Probed};

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_nbx(
    endpoint: Handle<Endpoint>,
    data: Data,
    count: usize,
    tag: u64,
    call: Call,
) -> Request {
    attempt_or(
        #[inline(always)]
        move || {
            attempt::send(
                &endpoint,
                (data, count),
                call,
                #[inline(always)]
                |engine, endpoint, buffer| engine.try_send(endpoint.id, tag, buffer),
            )
        },
        #[inline(always)]
        move || send(endpoint, data, count, tag, call),
    )
}

#[inline(never)]
extern "C" fn send(
    endpoint: Handle<Endpoint>,
    data: Data,
    count: usize,
    tag: u64,
    call: Call,
) -> Request {
    barrier(|| {
        let attempt = |engine: &mut Engine, id, buffer| engine.try_send(id, tag, buffer);
        if let Some(done) = attempt::send_joined(&endpoint, (data, count), call, attempt) {
            return Ok(done);
        }
        let (worker, id) = endpoint.parts()?;
        worker.send_message(call, data, count, move |engine, buffer, cookie| {
            engine.send(id, tag, buffer, cookie)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_nb(
    endpoint: Handle<Endpoint>,
    data: Data,
    count: usize,
    datatype: u64,
    tag: u64,
    callback: Callback,
) -> Request {
    let mut params = RequestParams::old(datatype, callback, 0);
    ucp_tag_send_nbx(endpoint, data, count, tag, params.masked())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_nbr(
    endpoint: Handle<Endpoint>,
    data: Data,
    count: usize,
    datatype: u64,
    tag: u64,
    request: Request,
) -> Code {
    let mut params = RequestParams::old(datatype, Callback::NONE, 0).in_request(request);
    let started = ucp_tag_send_nbx(endpoint, data, count, tag, params.masked());
    started.as_status().unwrap_or(UCS_INPROGRESS)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_sync_nbx(
    endpoint: Handle<Endpoint>,
    data: Data,
    count: usize,
    tag: u64,
    call: Call,
) -> Request {
    attempt_or(
        #[inline(always)]
        move || {
            let endpoint = usually!(endpoint.optional());
            attempt::transfer(
                endpoint.worker(),
                (data, count),
                (call, Kind::Send),
                #[inline(always)]
                |engine, buffer, cookie| engine.try_send_sync(endpoint.id, tag, buffer, cookie),
            )
        },
        #[inline(always)]
        move || send_sync(endpoint, data, count, tag, call),
    )
}

#[inline(never)]
extern "C" fn send_sync(
    endpoint: Handle<Endpoint>,
    data: Data,
    count: usize,
    tag: u64,
    call: Call,
) -> Request {
    if call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        return Request::ended(UCS_ERR_NO_RESOURCE);
    }
    barrier(|| {
        let (worker, id) = endpoint.parts()?;
        worker.send_message(call, data, count, move |engine, buffer, cookie| {
            engine.send_sync(id, tag, buffer, cookie)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_sync_nb(
    endpoint: Handle<Endpoint>,
    data: Data,
    count: usize,
    datatype: u64,
    tag: u64,
    callback: Callback,
) -> Request {
    let mut params = RequestParams::old(datatype, callback, 0);
    ucp_tag_send_sync_nbx(endpoint, data, count, tag, params.masked())
}

#[inline(always)]
fn report(call: Call) -> impl FnOnce(TagInfo) {
    // SAFETY: for a tagged receive, the field points to a `ucp_tag_recv_info_t`.
    move |info| unsafe { call.recv_info().or(Data::NULL).out() }.put_if_wanted(info)
}

/// A truncated receive gets the start of its message.
#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_nbx(
    worker: Handle<Worker>,
    data: Data,
    count: usize,
    tag: u64,
    mask: u64,
    call: Call,
) -> Request {
    attempt_or(
        #[inline(always)]
        move || {
            attempt::transfer(
                usually!(worker.optional()),
                (data, count),
                (call, Kind::Tag),
                #[inline(always)]
                |engine, buffer, cookie| engine.try_receive(tag, mask, buffer, cookie),
            )
        },
        #[inline(always)]
        move || receive(worker, data, count, tag, mask, call),
    )
}

#[inline(never)]
extern "C" fn receive(
    worker: Handle<Worker>,
    data: Data,
    count: usize,
    tag: u64,
    mask: u64,
    call: Call,
) -> Request {
    barrier(|| {
        worker.get()?.transfer(
            call,
            Kind::Tag,
            Elements::target(data, count).of_message(),
            report(call),
            move |engine, buffer, cookie| engine.receive(tag, mask, buffer, cookie),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_nb(
    worker: Handle<Worker>,
    data: Data,
    count: usize,
    datatype: u64,
    tag: u64,
    mask: u64,
    callback: Callback,
) -> Request {
    let mut params = RequestParams::old(datatype, callback, 0).never_immediate();
    ucp_tag_recv_nbx(worker, data, count, tag, mask, params.masked())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_nbr(
    worker: Handle<Worker>,
    data: Data,
    count: usize,
    datatype: u64,
    tag: u64,
    mask: u64,
    request: Request,
) -> Code {
    let params = RequestParams::old(datatype, Callback::NONE, 0);
    let mut params = params.in_request(request).never_immediate();
    let started = ucp_tag_recv_nbx(worker, data, count, tag, mask, params.masked());
    started.as_status().unwrap_or(UCS_OK)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_probe_nb(
    worker: Handle<Worker>,
    tag: u64,
    mask: u64,
    remove: std::ffi::c_int,
    info: Out<TagInfo>,
) -> u64 {
    attempt_or(
        #[inline(always)]
        move || {
            let worker = usually!(worker.optional());
            let probed = worker.if_free(
                #[inline(always)]
                // SAFETY: it only calls the engine.
                || unsafe { worker.engine_unmarked() }.try_probe(tag, mask, remove != 0),
            )?;
            Some(tell(probed, info))
        },
        #[inline(always)]
        move || probe(worker, tag, mask, remove, info),
    )
}

#[inline(never)]
extern "C" fn probe(
    worker: Handle<Worker>,
    tag: u64,
    mask: u64,
    remove: std::ffi::c_int,
    info: Out<TagInfo>,
) -> u64 {
    barrier(|| {
        let probed = (worker.get()?).with(|engine| engine.probe(tag, mask, remove != 0));
        Ok(tell(probed, info))
    })
}

/// Gives the message's handle, or 0.
#[inline(always)]
fn tell(probed: Option<Probed>, info: Out<TagInfo>) -> u64 {
    let Some(probed) = probed else {
        return 0;
    };
    info.put_if_wanted(TagInfo {
        sender_tag: probed.tag,
        length: probed.length,
    });
    probed.message.to_bits()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_msg_recv_nbx(
    worker: Handle<Worker>,
    data: Data,
    count: usize,
    message: u64,
    call: Call,
) -> Request {
    attempt_or(
        #[inline(always)]
        move || {
            attempt::transfer(
                usually!(worker.optional()),
                (data, count),
                (call, Kind::Tag),
                #[inline(always)]
                |engine, buffer, cookie| {
                    engine.try_fetch(MessageId::from_bits(message), buffer, cookie)
                },
            )
        },
        #[inline(always)]
        move || fetch(worker, data, count, message, call),
    )
}

#[inline(never)]
extern "C" fn fetch(
    worker: Handle<Worker>,
    data: Data,
    count: usize,
    message: u64,
    call: Call,
) -> Request {
    barrier(|| {
        worker.get()?.transfer(
            call,
            Kind::Tag,
            Elements::target(data, count).of_message(),
            report(call),
            move |engine, buffer, cookie| {
                engine.fetch(MessageId::from_bits(message), buffer, cookie)
            },
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_msg_recv_nb(
    worker: Handle<Worker>,
    data: Data,
    count: usize,
    datatype: u64,
    message: u64,
    callback: Callback,
) -> Request {
    let mut params = RequestParams::old(datatype, callback, 0).never_immediate();
    ucp_tag_msg_recv_nbx(worker, data, count, message, params.masked())
}
