//! Endpoints: making, describing, flushing and closing them.

use crate::abi::*;
use crate::attempt;
use crate::barrier::{attempt_or, barrier, status};
use crate::call::Call;
use crate::hint::{require, usually};
use crate::listener::{read_socket_address, socket_storage};
use crate::pointer::{self, Callback, Data, Handle, Masked, Out, Request};
use crate::request::Kind;
use crate::status::{Failure, Result, invalid};
use crate::worker::{Endpoint, Worker, read_address};
use polyrail::raw::EndpointId;

/// Errors are always detected, whatever the mode. A UCX address gives `UCS_ERR_INVALID_ADDR`.
#[unsafe(no_mangle)]
extern "C" fn ucp_ep_create(
    worker: Handle<Worker>,
    params: Masked<EndpointParams>,
    out: Out<Handle<Endpoint>>,
) -> Code {
    status(|| {
        let worker = worker.get()?;
        let _lock = worker.lock();
        out.put(|| {
            let handle = match pair_with_itself(worker, params)? {
                Some(handle) => handle,
                None => worker.endpoint(connect(worker, params)?),
            };
            handle.get()?.adjust(params);
            Ok(handle)
        })
    })
}

/// With `NO_LOOPBACK`, a worker's endpoints to itself come in pairs. Both ends are made with the
/// first, so that it can send at once.
fn pair_with_itself(
    worker: &Worker,
    params: Masked<EndpointParams>,
) -> Result<Option<Handle<Endpoint>>> {
    let wanted = params.flags().or(0) & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK != 0
        && !params.sockaddr().is_present()
        && !params.conn_request().is_present();
    let Some(address) = params.address().get().filter(|_| wanted) else {
        return Ok(None);
    };
    if read_address(address)?.worker_id() != worker.engine().address().worker_id() {
        return Ok(None);
    }
    let claim = |it: &Handle<Endpoint>| it.optional().is_some_and(|it| it.is_spare.take());
    if let Some(spare) = worker.endpoints.borrow().values().copied().find(claim) {
        return Ok(Some(spare));
    }
    let ids = [connect(worker, params)?, connect(worker, params)?];
    let [first, second] = ids.map(|id| worker.endpoint(id));
    first.get()?.stream.set(ids[1]);
    second.get()?.stream.set(ids[0]);
    second.get()?.is_spare.set(true);
    Ok(Some(first))
}

fn connect(worker: &Worker, params: Masked<EndpointParams>) -> Result<EndpointId> {
    let mut engine = worker.engine();
    if let Some(request) = params.conn_request().get() {
        // SAFETY: the program gives the request up.
        Ok(engine.accept(*unsafe { request.take()? })?)
    } else if let Some(server) = params.sockaddr().get() {
        let local = params.local_sockaddr().get().map(read_socket_address);
        let client_id = match params.flags().or(0) & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID {
            0 => 0,
            _ => worker.client_id,
        };
        Ok(engine.connect_to(read_socket_address(server)?, local.transpose()?, client_id)?)
    } else if let Some(address) = params.address().get() {
        Ok(engine.connect(&read_address(address)?)?)
    } else {
        Err(invalid(
            "an endpoint needs a worker address, a socket address or a connection request",
        ))
    }
}

/// Changes the error handler, the user data and the name.
#[unsafe(no_mangle)]
extern "C" fn ucp_ep_modify_nb(
    endpoint: Handle<Endpoint>,
    params: Masked<EndpointParams>,
) -> Request {
    barrier(|| {
        if params.address().is_present() || params.sockaddr().is_present() {
            return Err(invalid("an endpoint's peer cannot be changed"));
        }
        let _lock = endpoint.parts()?.0.lock();
        endpoint.get()?.adjust(params);
        Ok(Request::DONE)
    })
}

/// Transports have Polyrail's names.
#[unsafe(no_mangle)]
extern "C" fn ucp_ep_query(handle: Handle<Endpoint>, attr: Masked<EndpointAttr>) -> Code {
    status(|| {
        let (endpoint, (worker, id)) = (handle.get()?, handle.parts()?);
        let _lock = worker.lock();
        attr.name().set(pointer::name(&endpoint.name.borrow()));
        attr.user_data().set(endpoint.user_data.get());
        if let Some(mut list) = attr.transports().get() {
            let lanes = handle.lanes()?.lanes;
            list.num_entries = list.num_entries.min(lanes.len() as u32);
            for (index, lane) in lanes.iter().take(list.num_entries as usize).enumerate() {
                let names = [&lane.transport, &lane.device].map(|name| endpoint.keep(name));
                let fitting = list.entry_size.min(size_of::<TransportEntry>()) / size_of::<usize>();
                let entry = list.entries.0.wrapping_add(index * list.entry_size);
                for (place, name) in names.into_iter().take(fitting).enumerate() {
                    let field = Data(entry.wrapping_add(place * size_of::<usize>()));
                    // SAFETY: the program's list has entries of that size.
                    unsafe { field.out() }.put(|| Ok(name))?;
                }
            }
            attr.transports().set(list);
        }
        if attr.local_sockaddr().is_present() || attr.remote_sockaddr().is_present() {
            let ends = worker.engine().socket_addresses(id);
            let (local, remote) = ends.ok_or(Failure(UCS_ERR_NOT_CONNECTED))?;
            attr.local_sockaddr().set(socket_storage(local));
            attr.remote_sockaddr().set(socket_storage(remote));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_evaluate_perf(
    endpoint: Handle<Endpoint>,
    params: Masked<PerfParams>,
    attr: Masked<PerfAttr>,
) -> Code {
    status(|| {
        let size = (params.message_size()).required("UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE")?;
        let lanes = endpoint.lanes()?.lanes;
        let first = lanes.first().ok_or(Failure(UCS_ERR_NOT_CONNECTED))?;
        let bandwidth: f64 = lanes.iter().map(|lane| lane.bandwidth as f64).sum();
        (attr.estimated_time()).set(first.latency_ns as f64 / 1e9 + size as f64 / bandwidth);
        Ok(())
    })
}

/// A flushing close waits for the endpoint's sends, and until the peer's side has them. A forced one ends them at once.
#[unsafe(no_mangle)]
extern "C" fn ucp_ep_close_nbx(endpoint: Handle<Endpoint>, call: Call) -> Request {
    barrier(|| {
        let (worker, id) = (endpoint.get()?.worker, endpoint.get()?.id);
        let worker = worker.get()?;
        let _lock = worker.lock();
        worker.endpoints.borrow_mut().remove(&id);
        // SAFETY: the program gives the handle up, and the worker has forgotten it.
        drop(unsafe { endpoint.take() });
        worker.start(call, Kind::Send, |engine, cookie| {
            if call.flags().or(0) & UCP_EP_CLOSE_FLAG_FORCE != 0 {
                engine.close_by_force(id);
            }
            let started = engine.close(id, cookie);
            engine.behind_events(started)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_close_nb(endpoint: Handle<Endpoint>, mode: u32) -> Request {
    let flags = match mode {
        UCP_EP_CLOSE_MODE_FORCE => UCP_EP_CLOSE_FLAG_FORCE,
        _ => 0,
    };
    let mut params = RequestParams::old(0, Callback::NONE, flags);
    ucp_ep_close_nbx(endpoint, params.masked())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_disconnect_nb(endpoint: Handle<Endpoint>) -> Request {
    ucp_ep_close_nbx(endpoint, Call::NONE)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_destroy(endpoint: Handle<Endpoint>) {
    barrier(|| {
        let worker = endpoint.get()?.worker;
        worker.wait(ucp_disconnect_nb(endpoint)).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush_nbx(endpoint: Handle<Endpoint>, call: Call) -> Request {
    attempt_or(
        #[inline(always)]
        move || {
            let endpoint = usually!(endpoint.optional());
            require!(!usually!(call.given()).has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL));
            attempt::start(
                endpoint.worker(),
                (call, Kind::Send),
                #[inline(always)]
                |engine, cookie| engine.try_flush(endpoint.id, cookie),
            )
        },
        #[inline(always)]
        move || flush(endpoint, call),
    )
}

#[inline(never)]
extern "C" fn flush(endpoint: Handle<Endpoint>, call: Call) -> Request {
    barrier(|| {
        let (worker, id) = endpoint.parts()?;
        worker.start(call, Kind::Send, |engine, cookie| {
            let started = engine.flush(id, cookie);
            engine.behind_events(started)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush_nb(
    endpoint: Handle<Endpoint>,
    _flags: u32,
    callback: Callback,
) -> Request {
    ucp_ep_flush_nbx(endpoint, RequestParams::calling(callback).masked())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush(endpoint: Handle<Endpoint>) -> Code {
    barrier(|| endpoint.wait(ucp_ep_flush_nbx(endpoint, Call::NONE)))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush_nbx(worker: Handle<Worker>, call: Call) -> Request {
    barrier(|| {
        worker.get()?.start(call, Kind::Send, |engine, cookie| {
            let started = engine.flush_all(cookie);
            engine.behind_events(started)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush_nb(
    worker: Handle<Worker>,
    _flags: u32,
    callback: Callback,
) -> Request {
    ucp_worker_flush_nbx(worker, RequestParams::calling(callback).masked())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush(worker: Handle<Worker>) -> Code {
    barrier(|| worker.wait(ucp_worker_flush_nbx(worker, Call::NONE)))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_fence(worker: Handle<Worker>) -> Code {
    status(|| (worker.get()).map(|worker| worker.with(|engine| engine.fence())))
}
