//! Put and get.

use crate::abi::*;
use crate::attempt;
use crate::barrier::{attempt_or, barrier};
use crate::call::{BYTE, Call};
use crate::datatype::Elements;
use crate::hint::usually;
use crate::mapping::Mapping;
use crate::pointer::{Callback, Data, Handle, Request};
use crate::request::{Kind, UNWATCHED};
use crate::status::{Failure, Result, invalid, unsupported};
use crate::worker::Endpoint;
use polyrail::RemoteKey;
use polyrail::raw::{Buffer, Started};

#[inline(always)]
fn class(call: Call) -> u64 {
    call.datatype().or(BYTE) & UCP_DATATYPE_CLASS_MASK
}

/// The blocks of an SGL element with a count and a stride arrive end to end. A put of an SGL ends when the peer has it.
#[unsafe(no_mangle)]
extern "C" fn ucp_put_nbx(
    endpoint: Handle<Endpoint>,
    data: Data,
    count: usize,
    address: u64,
    key: Handle<RemoteKey>,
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
                |engine, endpoint, buffer| {
                    key.optional().is_some_and(
                        #[inline(always)]
                        |key| engine.try_put(endpoint.id, buffer, address, key),
                    )
                },
            )
        },
        #[inline(always)]
        move || put(endpoint, data, count, address, key, call),
    )
}

#[inline(never)]
extern "C" fn put(
    endpoint: Handle<Endpoint>,
    data: Data,
    count: usize,
    address: u64,
    key: Handle<RemoteKey>,
    call: Call,
) -> Request {
    barrier(|| {
        if class(call) == UCP_DATATYPE_SGL {
            return put_list(endpoint, data, count, call);
        }
        if count == 0 && key.optional().is_none() {
            return Ok(Request::DONE);
        }
        let ((worker, id), key) = (endpoint.parts()?, key.get()?);
        worker.send(call, data, count, move |engine, buffer, cookie| {
            engine.put(id, buffer, address, key, cookie)
        })
    })
}

/// Starts a put for each element, and ends with a flush behind them.
#[cold]
fn put_list(endpoint: Handle<Endpoint>, local: Data, count: usize, call: Call) -> Result<Request> {
    let (worker, id) = endpoint.parts()?;
    if call.remote_datatype().get() != Some(UCP_DATATYPE_SGL)
        || call.remote_count().or(count) != count
    {
        return Err(invalid("an SGL needs a remote SGL of as many elements"));
    }
    let remote = call.remote().required("UCP_OP_ATTR_FIELD_REMOTE")?;
    // SAFETY: with these datatypes, the program gave these descriptors.
    let (local, remote) = unsafe { (local.masked::<LocalList>(), remote.masked::<RemoteList>()) };
    // SAFETY: each array that is given has `count` entries.
    let (counts, strides, mappings) = unsafe {
        (
            local
                .counts()
                .get()
                .map(|it| it.slice::<usize>(count))
                .transpose()?,
            local
                .strides()
                .get()
                .map(|it| it.slice::<usize>(count))
                .transpose()?,
            local
                .memhs()
                .get()
                .map(|it| it.slice::<Handle<Mapping>>(count))
                .transpose()?,
        )
    };
    // SAFETY: each array has `count` entries.
    let (buffers, lengths, addresses, remote_lengths, keys) = unsafe {
        let lengths = local.lengths().or(Data::NULL);
        (
            local.buffers().or(Data::NULL).slice::<Data>(count)?,
            lengths.slice::<usize>(count)?,
            remote.remote_addrs().or(Data::NULL).slice::<u64>(count)?,
            remote.lengths().or(lengths).slice::<usize>(count)?,
            (remote.rkeys().or(Data::NULL)).slice::<Handle<RemoteKey>>(count)?,
        )
    };
    let keys = keys.iter().map(Handle::get).collect::<Result<Vec<_>>>()?;
    // All are checked first, so that a failed call has left no put under way.
    let mut sources = Vec::with_capacity(count);
    for (index, key) in keys.iter().enumerate() {
        let fault = |what| invalid(format_args!("element {index} of an SGL {what}"));
        let (length, blocks) = (lengths[index], counts.map_or(1, |it| it[index]));
        let stride = strides.map_or(length, |it| it[index]);
        let total = length.saturating_mul(blocks);
        if ![length, total].contains(&remote_lengths[index]) {
            return Err(fault("differs in its local and remote lengths"));
        }
        let offset = addresses[index].checked_sub(key.address());
        let end = offset.and_then(|offset| offset.checked_add(total as u64));
        if total > 0 && end.is_none_or(|end| end > key.len() as u64) {
            return Err(fault("is outside its remote memory"));
        }
        let mapping = mappings.and_then(|it| it[index].optional());
        let span = stride
            .saturating_mul(blocks.saturating_sub(1))
            .saturating_add(length.min(total));
        let first = mapping.map_or(Ok(buffers[index].0), |it| it.locate(buffers[index], span))?;
        let block = |n: usize| {
            (
                first.wrapping_add(n.wrapping_mul(stride)).cast_const(),
                length,
            )
        };
        // SAFETY: the program keeps the buffers until the flush ends.
        let buffer = unsafe {
            match total == 0 || blocks == 1 || stride == length {
                true => Buffer::new(first, total),
                false => Buffer::gather((0..blocks).map(block)),
            }
        };
        sources.push(match mapping {
            Some(mapping) => buffer.within(&mapping.memory),
            None => buffer,
        });
    }
    if call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        return Err(Failure(UCS_ERR_NO_RESOURCE));
    }
    worker.start(call, Kind::Send, |engine, cookie| {
        let mut failure = None;
        for (index, (key, buffer)) in keys.iter().zip(sources).enumerate() {
            if let Started::Ended(ended) = engine.put(id, buffer, addresses[index], key, UNWATCHED)
            {
                failure = failure.or(ended.error);
            }
        }
        match (engine.flush(id, cookie), failure) {
            (Started::Ended(mut flushed), failure) => {
                flushed.error = failure.or(flushed.error);
                Started::Ended(flushed)
            }
            (pending, failure) => {
                failure
                    .into_iter()
                    .for_each(|error| _ = Failure::from(error));
                pending
            }
        }
    })
}

/// Takes contiguous and IOV datatypes.
#[unsafe(no_mangle)]
extern "C" fn ucp_get_nbx(
    endpoint: Handle<Endpoint>,
    data: Data,
    count: usize,
    address: u64,
    key: Handle<RemoteKey>,
    call: Call,
) -> Request {
    attempt_or(
        #[inline(always)]
        move || {
            let (endpoint, key) = (usually!(endpoint.optional()), usually!(key.optional()));
            attempt::transfer(
                endpoint.worker(),
                (data, count),
                (call, Kind::Send),
                #[inline(always)]
                |engine, buffer, cookie| engine.try_get(endpoint.id, buffer, address, key, cookie),
            )
        },
        #[inline(always)]
        move || get(endpoint, data, count, address, key, call),
    )
}

#[inline(never)]
extern "C" fn get(
    endpoint: Handle<Endpoint>,
    data: Data,
    count: usize,
    address: u64,
    key: Handle<RemoteKey>,
    call: Call,
) -> Request {
    barrier(|| {
        if class(call) == UCP_DATATYPE_GENERIC {
            return Err(unsupported("a get into a generic datatype"));
        }
        if count == 0 && key.optional().is_none() {
            return Ok(Request::DONE);
        }
        let ((worker, id), key) = (endpoint.parts()?, key.get()?);
        worker.transfer(
            call,
            Kind::Send,
            Elements::target(data, count),
            |_| {},
            move |engine, buffer, cookie| engine.get(id, buffer, address, key, cookie),
        )
    })
}

/// Defines the older forms of a put or a get.
macro_rules! older_forms {
    ($nbx:ident: $nb:ident, $nbi:ident, $blocking:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $nb(
            endpoint: Handle<Endpoint>,
            data: Data,
            length: usize,
            address: u64,
            key: Handle<RemoteKey>,
            callback: Callback,
        ) -> Request {
            let mut params = RequestParams::calling(callback);
            $nbx(endpoint, data, length, address, key, params.masked())
        }

        #[unsafe(no_mangle)]
        extern "C" fn $nbi(
            endpoint: Handle<Endpoint>,
            data: Data,
            length: usize,
            address: u64,
            key: Handle<RemoteKey>,
        ) -> Code {
            barrier(|| $nbx(endpoint, data, length, address, key, Call::NONE).detach())
        }

        #[unsafe(no_mangle)]
        extern "C" fn $blocking(
            endpoint: Handle<Endpoint>,
            data: Data,
            length: usize,
            address: u64,
            key: Handle<RemoteKey>,
        ) -> Code {
            barrier(|| endpoint.wait($nbx(endpoint, data, length, address, key, Call::NONE)))
        }
    };
}

older_forms!(ucp_put_nbx: ucp_put_nb, ucp_put_nbi, ucp_put);
older_forms!(ucp_get_nbx: ucp_get_nb, ucp_get_nbi, ucp_get);
