//! Workers, and the progress call that runs the program's callbacks.

use crate::abi::*;
use crate::active::Active;
use crate::barrier::{barrier, status};
use crate::context::Context;
use crate::endpoint::Endpoint;
use crate::listener::Listener;
use crate::pointer::{self, Handle, Masked, Out, Packed, Text};
use crate::request::{self, Pool, Request};
use crate::status::{Code, Failure, Result, invalid};
use polyrail::raw::{
    EndpointId, Engine, Event, ListenerId, Lock, LockGuard, Offered, Outcome, Progress, Taker,
};
use polyrail::{Address, MAX_ACTIVE_HEADER, Signal, StreamChunk};
use rustc_hash::FxHashMap;
use std::cell::{RefCell, RefMut};

/// The cells may be touched only under [`lock`](Self::lock), and are never borrowed across a
/// callback, so callbacks may call back in.
pub struct Worker {
    engine: RefCell<Engine>,
    /// Callbacks run under it, as in UCX, so they keep their order.
    lock: Option<Lock<()>>,
    pub requests: Pool,
    pub active: RefCell<Active>,
    pub endpoints: RefCell<FxHashMap<EndpointId, Handle<Endpoint>>>,
    pub listeners: RefCell<FxHashMap<ListenerId, Handle<Listener>>>,
    /// Stream data that the program holds, by its address.
    pub chunks: RefCell<FxHashMap<usize, StreamChunk>>,
    /// The context, if it has a module for GPU memory.
    pub gpus: Option<polyrail::Context>,
    pub signal: Signal,
    /// Whether the program waits on an epoll set of its own.
    pub has_event_fd: bool,
    pub client_id: u64,
    pub name: String,
    thread_mode: u32,
}

/// The first thing in a progress call that runs the program's code waits here until the engine is
/// free. Later ones become events. `LOCKED` gives each of the two callers its own inlined copy.
struct First<'a, const LOCKED: bool> {
    worker: &'a Worker,
    taken: Taken,
}

enum Taken {
    Nothing,
    Receive(Request, Outcome),
    Message,
}

impl<const LOCKED: bool> Taker for First<'_, LOCKED> {
    #[inline(always)]
    fn received(&mut self, cookie: u64, outcome: Outcome) -> bool {
        // SAFETY: a tagged receive's cookie is its request's, and is reported once.
        let (request, is_first) = (
            unsafe { Request::from_cookie(cookie) },
            matches!(self.taken, Taken::Nothing),
        );
        if is_first && !request.succeed_quietly(outcome) {
            self.taken = Taken::Receive(request, outcome);
        }
        is_first
    }

    #[inline(always)]
    fn active(&mut self, message: Offered) -> bool {
        let is_copied =
            matches!(self.taken, Taken::Nothing) && self.worker.active.borrow_mut().copy(message);
        if is_copied {
            self.taken = Taken::Message;
        }
        is_copied
    }
}

impl Worker {
    #[inline(always)]
    pub fn lock(&self) -> Option<LockGuard<'_, ()>> {
        self.lock.as_ref().map(Lock::lock)
    }

    #[inline(always)]
    pub fn engine(&self) -> RefMut<'_, Engine> {
        self.engine.borrow_mut()
    }

    #[inline(always)]
    pub fn try_engine(&self) -> Option<RefMut<'_, Engine>> {
        self.engine.try_borrow_mut().ok()
    }

    #[inline(always)]
    pub fn is_shared(&self) -> bool {
        self.lock.is_some()
    }

    /// Runs `action` on the engine, under the lock.
    #[inline(always)]
    pub fn with<T>(&self, action: impl FnOnce(&mut Engine) -> T) -> T {
        let _lock = self.lock();
        action(&mut self.engine())
    }

    /// Says whether anything happened.
    #[inline(always)]
    pub fn progress(&self) -> bool {
        if self.is_shared() {
            return self.progress_under_lock();
        }
        self.progress_alone::<false>()
    }

    /// The same for any worker, out of line.
    #[inline(never)]
    pub fn progress_under_lock(&self) -> bool {
        let lock = self.lock();
        if self.progress_alone::<true>() {
            return true;
        }
        let pause = self.engine().due_pause();
        drop(lock);
        pause.into_iter().for_each(|pause| pause.take());
        false
    }

    #[inline(always)]
    fn progress_alone<const LOCKED: bool>(&self) -> bool {
        let mut first = First::<LOCKED> {
            worker: self,
            taken: Taken::Nothing,
        };
        let found = self.engine().progress_taking(&mut first);
        if found == Progress::Idle {
            return false;
        }
        match first.taken {
            Taken::Nothing => {}
            Taken::Receive(request, outcome) => request.succeed(self, outcome),
            Taken::Message => self.deliver_copy(),
        }
        if found == Progress::Events {
            self.report_events();
        }
        true
    }

    #[inline(never)]
    fn report_events(&self) {
        loop {
            let mut engine = self.engine();
            match engine.next_success(Request::is_cookie) {
                Some((cookie, outcome)) => {
                    drop(engine);
                    // SAFETY: every other cookie is a request's, and is reported once.
                    unsafe { Request::from_cookie(cookie) }.succeed(self, outcome);
                    if !self.engine().has_events() {
                        return;
                    }
                }
                None if engine.has_events() => self.on_other(engine),
                None => return,
            }
        }
    }

    #[inline(never)]
    fn on_other(&self, mut engine: RefMut<'_, Engine>) {
        let Some(event) = engine.next_event() else {
            return;
        };
        drop(engine);
        match event {
            Event::Completed(completion) if Request::is_cookie(completion.cookie) => {
                // SAFETY: as in `progress`.
                unsafe { Request::from_cookie(completion.cookie) }.complete(self, completion);
            }
            Event::Completed(completion) if Active::is_cookie(completion.cookie) => {
                self.on_fetched(completion);
            }
            Event::Completed(completion) => drop(completion.error.map(Failure::from)),
            Event::Piece(piece) => {
                // SAFETY: only requests have pieces, which come before their ends.
                unsafe { Request::from_cookie(piece.cookie) }.on_piece(self, *piece)
            }
            Event::Message(message) => self.on_message(message),
            Event::EndpointFailed(id, error) => self.on_endpoint_failed(id, &error),
            Event::ConnectionRequest(request) => self.on_connection_request(*request),
            _ => {}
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
        let engine = self.engine.get_mut();
        engine.stop();
        while let Some(event) = engine.next_event() {
            if let Event::Completed(completion) = event
                && Request::is_cookie(completion.cookie)
            {
                // SAFETY: as in `progress`.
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
        let has_event_fd = crate::wakeup::join_event_fd(&mut engine, params)?;
        let name = params.name().get().and_then(Text::optional);
        let worker = Worker {
            lock: (thread_mode == UCS_THREAD_MODE_MULTI).then(|| Lock::new(())),
            requests: Pool::new(context.user_area),
            active: active.into(),
            endpoints: RefCell::default(),
            listeners: RefCell::default(),
            chunks: RefCell::default(),
            gpus: context.gpu_modules().next().map(|_| context.host.clone()),
            signal: engine.signal(),
            has_event_fd,
            client_id: params.client_id().or(0),
            name: name.unwrap_or_else(|| format!("{:016x}", engine.address().worker_id())),
            thread_mode,
            engine: engine.into(),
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

/// Gives 1 if anything happened, not a count.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_progress(worker: Handle<Worker>) -> u32 {
    barrier(
        #[inline(always)]
        || Ok(worker.get()?.progress().into()),
    )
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
