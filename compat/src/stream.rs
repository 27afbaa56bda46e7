//! Streams of bytes.

use crate::abi::*;
use crate::attempt;
use crate::barrier::{attempt_or, barrier};
use crate::call::{BYTE, Call};
use crate::datatype::{Elements, element_size};
use crate::hint::{require, usually};
use crate::pointer::{Callback, Data, Handle, Out, Request};
use crate::request::Kind;
use crate::status::invalid;
use crate::worker::{Endpoint, Worker};
use polyrail::raw::Engine;

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_send_nbx(
    endpoint: Handle<Endpoint>,
    data: Data,
    count: usize,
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
                |engine, endpoint, buffer| engine.try_send_stream(endpoint.stream.get(), buffer),
            )
        },
        #[inline(always)]
        move || send(endpoint, data, count, call),
    )
}

#[inline(never)]
extern "C" fn send(endpoint: Handle<Endpoint>, data: Data, count: usize, call: Call) -> Request {
    barrier(|| {
        let (worker, id) = (endpoint.parts()?.0, endpoint.get()?.stream.get());
        let attempt = |engine: &mut Engine, _, buffer| engine.try_send_stream(id, buffer);
        if let Some(done) = attempt::send_joined(&endpoint, (data, count), call, attempt) {
            return Ok(done);
        }
        worker.send(call, data, count, move |engine, buffer, cookie| {
            engine.send_stream(id, buffer, cookie)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_send_nb(
    endpoint: Handle<Endpoint>,
    data: Data,
    count: usize,
    datatype: u64,
    callback: Callback,
    flags: u32,
) -> Request {
    let mut params = RequestParams::old(datatype, callback, flags);
    ucp_stream_send_nbx(endpoint, data, count, params.masked())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_nbx(
    endpoint: Handle<Endpoint>,
    data: Data,
    count: usize,
    length: Out<usize>,
    call: Call,
) -> Request {
    attempt_or(
        #[inline(always)]
        move || {
            let endpoint = usually!(endpoint.optional());
            let is_bytes = usually!(call.given()).datatype().or(BYTE) == BYTE;
            require!(is_bytes || waits_for_all(call));
            attempt::transfer(
                endpoint.worker(),
                (data, count),
                (call, Kind::Length),
                #[inline(always)]
                |engine, buffer, cookie| {
                    engine.try_receive_stream(endpoint.id, buffer, waits_for_all(call), cookie)
                },
            )
        },
        #[inline(always)]
        move || receive(endpoint, data, count, length, call),
    )
}

#[inline(always)]
fn waits_for_all(call: Call) -> bool {
    call.flags().or(0) & UCP_STREAM_RECV_FLAG_WAITALL != 0
}

#[inline(never)]
extern "C" fn receive(
    endpoint: Handle<Endpoint>,
    data: Data,
    count: usize,
    length: Out<usize>,
    call: Call,
) -> Request {
    barrier(|| {
        let ((worker, id), wait_all) = (endpoint.parts()?, waits_for_all(call));
        let unit = element_size(call.datatype().or(BYTE)).unwrap_or(1).max(1);
        worker.transfer(
            call,
            Kind::Length,
            Elements::target(data, count),
            |info: TagInfo| length.put_if_wanted(info.length),
            move |engine, buffer, cookie| {
                let started = engine.receive_stream(id, buffer, wait_all, unit, cookie);
                engine.behind_events(started)
            },
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_nb(
    endpoint: Handle<Endpoint>,
    data: Data,
    count: usize,
    datatype: u64,
    callback: Callback,
    length: Out<usize>,
    flags: u32,
) -> Request {
    let mut params = RequestParams::old(datatype, callback, flags);
    ucp_stream_recv_nbx(endpoint, data, count, length, params.masked())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_data_nb(endpoint: Handle<Endpoint>, length: Out<usize>) -> isize {
    barrier(|| {
        let (worker, id) = endpoint.parts()?;
        let _lock = worker.lock();
        let Some(chunk) = worker.engine().take_stream_chunk(id)? else {
            return Ok(0);
        };
        let address = chunk.as_ptr().expose_provenance();
        length.put_if_wanted(chunk.len());
        worker.chunks.borrow_mut().insert(address, chunk);
        Ok(address as isize)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_data_release(endpoint: Handle<Endpoint>, data: Data) {
    barrier(|| {
        let (worker, _) = endpoint.parts()?;
        let _lock = worker.lock();
        let chunk = worker.chunks.borrow_mut().remove(&data.0.addr());
        (chunk.map(drop)).ok_or_else(|| invalid("the released data is not a stream's"))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_worker_poll(
    worker: Handle<Worker>,
    list: Data,
    room: usize,
    _flags: u32,
) -> isize {
    barrier(|| {
        let worker = worker.get()?;
        let _lock = worker.lock();
        let mut count = 0;
        while count < room
            && let Some(id) = worker.with(|engine| engine.next_ready_stream())
        {
            let ep = worker.endpoint(id);
            let ready = ReadyStream {
                ep: ep.opaque(),
                user_data: ep.get()?.user_data.get(),
                flags: 0,
                reserved: Default::default(),
            };
            let place = Data(list.0.wrapping_add(count * size_of::<ReadyStream>()));
            // SAFETY: the list has `room` entries.
            unsafe { place.out() }.put(|| Ok(ready))?;
            count += 1;
        }
        Ok(count as isize)
    })
}
