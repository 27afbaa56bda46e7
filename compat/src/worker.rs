//! Workers, with the endpoints and listeners that each owns and that point back at it.

use crate::abi::*;
use crate::active::state::Active;
use crate::barrier::{barrier, status};
use crate::context::Context;
use crate::pointer::{self, Handle, Masked, Opaque, Out, Packed, Request, Text};
use crate::request::{self, Core};
use crate::status::{Failure, Result, code_of, fail, invalid};
use polyrail::raw::{EndpointId, Engine, Event, ListenerId};
use polyrail::{Address, Error, ErrorKind, Lanes, MAX_ACTIVE_HEADER, Signal, StreamChunk};
use rustc_hash::FxHashMap;
use rustix::event::epoll::{self, EventData, EventFlags};
use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char};
use std::net::SocketAddr;
use std::ops::Deref;
use std::os::fd::BorrowedFd;

/// The rules for the cells of a [`Core`] hold for these too.
// With the core first, a worker's address is that of its core.
#[repr(C)]
pub struct Worker {
    core: Core,
    pub active: RefCell<Active>,
    pub endpoints: RefCell<FxHashMap<EndpointId, Handle<Endpoint>>>,
    pub listeners: RefCell<FxHashMap<ListenerId, Handle<Listener>>>,
    /// Stream data that the program holds, by its address.
    pub chunks: RefCell<FxHashMap<usize, StreamChunk>>,
    pub signal: Signal,
    /// Whether the program waits on an epoll set of its own.
    pub has_event_fd: bool,
    pub client_id: u64,
    pub name: String,
    thread_mode: u32,
}

impl Deref for Worker {
    type Target = Core;

    #[inline(always)]
    fn deref(&self) -> &Core {
        &self.core
    }
}

impl Worker {
    /// The handle of one of the engine's endpoints, made if the program has not met it yet.
    #[inline(always)]
    pub fn endpoint(&self, id: EndpointId) -> Handle<Endpoint> {
        let known = self.endpoints.borrow().get(&id).copied();
        known.unwrap_or_else(|| self.add_endpoint(id))
    }

    #[cold]
    fn add_endpoint(&self, id: EndpointId) -> Handle<Endpoint> {
        *self.endpoints.borrow_mut().entry(id).or_insert_with(|| {
            Handle::new(Endpoint {
                worker: Handle::of(self),
                id,
                stream: id.into(),
                is_spare: false.into(),
                user_data: Cell::default(),
                on_error: Cell::default(),
                name: format!("{:#x}", id.to_bits()).into(),
                strings: RefCell::default(),
            })
        })
    }

    pub fn on_endpoint_failed(&self, id: EndpointId, error: &Error) {
        let Some(handle) = self.endpoints.borrow().get(&id).copied() else {
            return;
        };
        let Some(endpoint) = handle.optional() else {
            return;
        };
        match endpoint.on_error.get() {
            Some(callback) => {
                polyrail_log::info!("{error}");
                callback(endpoint.user_data.get(), handle.opaque(), code_of(error));
            }
            None if error.kind() == ErrorKind::Closed => {}
            None => polyrail_log::error!("an endpoint with no error handler failed: {error}"),
        }
    }

    fn packed_address(&self, flags: u32) -> Result<(Packed, usize)> {
        let mut address = self.with(|engine| engine.address().clone());
        if flags & UCP_WORKER_ADDRESS_FLAG_NET_ONLY != 0 {
            address = address.network_only();
        }
        Ok((Packed::new(address.as_bytes())?, address.as_bytes().len()))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let mut engine = self.core.engine();
        engine.stop();
        while let Some(event) = engine.next_event() {
            if let Event::Completed(completion) = event
                && Request::is_cookie(completion.cookie)
            {
                // SAFETY: the cookie is a request's, and is reported once.
                unsafe { Request::from_cookie(completion.cookie) }.abandon(completion.buffer_lost);
            }
        }
        // SAFETY: a worker's endpoints and listeners end with it.
        unsafe {
            (self.endpoints.get_mut().drain()).for_each(|(_, handle)| drop(handle.take()));
            (self.listeners.get_mut().drain()).for_each(|(_, handle)| drop(handle.take()));
        }
    }
}

pub struct Endpoint {
    pub worker: Handle<Worker>,
    pub id: EndpointId,
    /// Whose stream it writes to: its own or, with `NO_LOOPBACK`, that of the other end.
    pub stream: Cell<EndpointId>,
    /// It is the other end of a pair, and the program has yet to ask for it.
    pub is_spare: Cell<bool>,
    pub user_data: Cell<Opaque>,
    on_error: Cell<Option<extern "C" fn(Opaque, EndpointHandle, Code)>>,
    pub name: RefCell<String>,
    /// The strings that `ucp_ep_query` has handed out.
    strings: RefCell<Vec<CString>>,
}

impl Handle<Endpoint> {
    #[inline(always)]
    pub fn parts(&self) -> Result<(&Worker, EndpointId)> {
        let endpoint = self.get()?;
        Ok((endpoint.worker(), endpoint.id))
    }

    pub fn lanes(&self) -> Result<Lanes> {
        let (worker, id) = self.parts()?;
        Ok(worker.with(|engine| engine.lanes(id))?)
    }
}

impl Endpoint {
    #[inline(always)]
    pub fn worker(&self) -> &Worker {
        // SAFETY: an endpoint is made with its worker's handle, and ends with that worker.
        unsafe { self.worker.optional().unwrap_unchecked() }
    }

    pub fn adjust(&self, params: Masked<EndpointParams>) {
        if let Some(handler) = params.err_handler().get() {
            self.on_error.set(handler.cb);
            self.user_data.set(handler.arg);
            if handler.cb.is_some() {
                self.worker().engine().watch(self.id);
            }
        }
        if let Some(data) = params.user_data().get() {
            self.user_data.set(data);
        }
        if let Some(name) = params.name().get().and_then(Text::optional) {
            self.name.replace(name);
        }
    }

    /// A copy of `text` that lives as long as the endpoint.
    pub fn keep(&self, text: &str) -> *const c_char {
        let (text, mut strings) = (
            CString::new(text).unwrap_or_default(),
            self.strings.borrow_mut(),
        );
        let index = strings.iter().position(|kept| *kept == text);
        let index = index.unwrap_or_else(|| {
            strings.push(text);
            strings.len() - 1
        });
        strings[index].as_ptr()
    }
}

pub struct Listener {
    pub worker: Handle<Worker>,
    pub id: ListenerId,
    pub bound: SocketAddr,
    pub handler: ListenerHandler,
}

#[derive(Clone, Copy)]
pub enum ListenerHandler {
    Accept(AcceptHandler),
    Connection(ConnectionHandler),
}

/// Adds the worker to the program's own epoll set, and says whether it has one.
fn join_event_fd(engine: &mut Engine, params: Masked<WorkerParams>) -> Result<bool> {
    let Some(set) = params.event_fd().get() else {
        return Ok(false);
    };
    if set < 0 {
        return Err(invalid(format_args!("the event_fd is {set}")));
    }
    let mut flags = EventFlags::IN;
    flags.set(EventFlags::ET, params.events().or(0) & UCP_WAKEUP_EDGE != 0);
    let data = EventData::new_u64(params.user_data().or(Opaque(0)).0 as u64);
    // SAFETY: the program keeps the descriptor open for the call.
    let set = unsafe { BorrowedFd::borrow_raw(set) };
    epoll::add(set, engine.descriptor()?, data, flags).map_err(|error| {
        let cause = format!("cannot add the worker to the event_fd: {error}");
        fail(UCS_ERR_IO_ERROR, cause)
    })?;
    Ok(true)
}

pub fn read_address(packed: Packed) -> Result<Address> {
    let read = || {
        Ok(Address::from_bytes(
            packed.bytes(Address::length_from_prefix)?,
        )?)
    };
    read().map_err(|_: Failure| Failure(UCS_ERR_INVALID_ADDR))
}

/// Only `UCS_THREAD_MODE_MULTI` takes a lock. The CPU mask is ignored, and every event wakes.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_create(
    context: Handle<Context>,
    params: Masked<WorkerParams>,
    out: Out<Handle<Worker>>,
) -> Code {
    status(|| {
        let context = context.get()?;
        let thread_mode = params.thread_mode().or(UCS_THREAD_MODE_SINGLE);
        if !matches!(
            thread_mode,
            UCS_THREAD_MODE_SINGLE | UCS_THREAD_MODE_SERIALIZED | UCS_THREAD_MODE_MULTI
        ) {
            return Err(invalid(format_args!("{thread_mode} is no thread mode")));
        }
        let active = Active::new(params.am_alignment().or(1))?;
        let mut engine = Engine::new(&context.host)?;
        if thread_mode == UCS_THREAD_MODE_MULTI {
            engine.defer_pauses();
        }
        let has_event_fd = join_event_fd(&mut engine, params)?;
        let name = params.name().get().and_then(Text::optional);
        let gpus = polyrail::raw::gpu_modules(&context.host)
            .next()
            .map(|_| context.host.clone());
        let worker = Worker {
            active: active.into(),
            endpoints: RefCell::default(),
            listeners: RefCell::default(),
            chunks: RefCell::default(),
            signal: engine.signal(),
            has_event_fd,
            client_id: params.client_id().or(0),
            name: name.unwrap_or_else(|| format!("{:016x}", engine.address().worker_id())),
            thread_mode,
            core: Core::new(
                engine,
                thread_mode == UCS_THREAD_MODE_MULTI,
                context.user_area,
                gpus,
            ),
        };
        out.put(|| Ok(Handle::new(worker)))
    })
}

/// Pending operations end without their callbacks.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_destroy(worker: Handle<Worker>) {
    // SAFETY: the program gives the handle up.
    barrier(|| unsafe { worker.take() }.map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_query(worker: Handle<Worker>, attr: Masked<WorkerAttr>) -> Code {
    status(|| {
        let worker = worker.get()?;
        if attr.address().is_present() {
            let (address, length) = worker.packed_address(attr.address_flags().or(0))?;
            attr.address().set(address);
            attr.address_length().set(length);
        }
        attr.thread_mode().set(worker.thread_mode);
        attr.max_am_header().set(MAX_ACTIVE_HEADER);
        attr.name().set(pointer::name(&worker.name));
        attr.max_debug_string().set(request::INFO_SIZE);
        Ok(())
    })
}

/// The address is Polyrail's, which UCX cannot read.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_address(
    worker: Handle<Worker>,
    out: Out<Packed>,
    length: Out<usize>,
) -> Code {
    status(|| {
        out.put(|| {
            let (address, bytes) = worker.get()?.packed_address(0)?;
            length.put_if_wanted(bytes);
            Ok(address)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_release_address(_worker: Handle<Worker>, address: Packed) {
    // SAFETY: the program gives the address up.
    unsafe { address.free() }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_address_query(address: Packed, attr: Masked<AddressAttr>) -> Code {
    status(|| {
        attr.worker_uid().set(read_address(address)?.worker_id());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_alloc(worker: Handle<Worker>) -> usize {
    barrier(|| Ok(Request::allocate(worker.get()?)?.0.expose_provenance()))
}

/// Receives, gets and flushes end at once, and what a receive had matched goes to the next. A send ends if its payload has not left, and no receive or probe has found it.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_cancel(worker: Handle<Worker>, request: Request) {
    barrier(|| request.cancel(worker.get()?))
}
