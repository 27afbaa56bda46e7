//! Requests. A program holds the address of its own area, and this library's state lies just before.
//! That state leads back to the [`Core`] of its worker, which is therefore declared here too.

use crate::abi::*;
use crate::barrier::{Returned, barrier, status};
use crate::datatype::Staging;
use crate::hint::{unlikely, usually};
use crate::pointer::{Callback, Data, Handle, Masked, Opaque, Out, Request};
use crate::status::{Failure, Result, fail, invalid};
use polyrail::raw::{
    BiasGuard, Buffer, Completion, Engine, Lock, LockGuard, Operation, Outcome, Piece,
};
use std::cell::{Cell, RefCell, RefMut};
use std::ffi::c_void;
use std::mem::transmute;
use std::sync::atomic::{AtomicI8, Ordering};

/// Keeps the program's area aligned as `malloc` would.
pub const STATE_SIZE: usize = size_of::<State>().next_multiple_of(16);
/// The cookie of an operation that nobody waits for.
pub const UNWATCHED: u64 = 1;
/// The room that `ucp_request_query` needs for its text.
pub const INFO_SIZE: usize = 32;

/// The part of a worker that operations need. Its cells may be touched only under
/// [`lock`](Self::lock), and are never borrowed across a callback, so callbacks may call back in.
pub struct Core {
    engine: RefCell<Engine>,
    /// Callbacks run under it, as in UCX, so they keep their order.
    lock: Option<Lock<()>>,
    pub requests: Pool,
    /// The context, if it has a module for GPU memory.
    pub gpus: Option<polyrail::Context>,
}

impl Core {
    pub fn new(
        engine: Engine,
        is_shared: bool,
        user_area: UserArea,
        gpus: Option<polyrail::Context>,
    ) -> Self {
        Self {
            engine: engine.into(),
            lock: is_shared.then(|| Lock::new(())),
            requests: Pool::new(user_area),
            gpus,
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> Option<LockGuard<'_, ()>> {
        self.lock.as_ref().map(Lock::lock)
    }

    pub fn is_locked(&self) -> bool {
        self.lock.as_ref().is_some_and(Lock::is_held)
    }

    /// Runs `action` under the lock, unless taking that would need a call.
    #[inline(always)]
    pub fn if_free<T>(&self, action: impl FnOnce() -> Option<T>) -> Option<T> {
        let held = match &self.lock {
            Some(lock) => {
                unlikely();
                Some(usually!(lock.lock_by_bias()))
            }
            None => None,
        };
        let Some(result) = action() else {
            give_up(held);
            return None;
        };
        if held.is_some() {
            unlikely();
            drop(held);
        }
        Some(result)
    }

    #[inline(always)]
    pub fn engine(&self) -> RefMut<'_, Engine> {
        self.engine.borrow_mut()
    }

    /// The engine, not marked as borrowed.
    ///
    /// # Safety
    /// While the result lives, no code of the program's may run, and nothing else may use the engine.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "it is in a cell")]
    pub unsafe fn engine_unmarked(&self) -> &mut Engine {
        debug_assert!(self.engine.try_borrow_mut().is_ok());
        // SAFETY: the caller's promise.
        unsafe { &mut *self.engine.as_ptr() }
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

    /// Copies one of the program's words, which may be on a GPU.
    ///
    /// # Safety
    /// Unless one is null, each must have `N` bytes.
    #[inline(always)]
    pub unsafe fn copy_word<const N: usize>(&self, target: Data, source: Data) -> Result {
        if target.0.is_null() || source.0.is_null() {
            return Err(invalid("an atomic's operand or reply buffer is NULL"));
        }
        // SAFETY: the caller's promise.
        unsafe {
            match &self.gpus {
                Some(context) => {
                    context.copy(Buffer::new(target.0, N), Buffer::new(source.0, N))?
                }
                None => target.0.copy_from(source.0, N),
            }
        }
        Ok(())
    }
}

/// A call, so that the compiler does not join the two ways out and then test which it was.
#[cold]
#[inline(never)]
fn give_up(_held: Option<BiasGuard>) {}

/// What an operation reports when it ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Only a status.
    Send,
    Tag,
    Length,
    Fetch32,
    Fetch64,
}

impl Kind {
    /// Stores what an atomic found, if that is what it is.
    ///
    /// # Safety
    /// For an atomic, `reply` must be null or host memory of its width.
    #[inline(always)]
    pub unsafe fn store_word(self, reply: Data, word: u64) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Fetch32 => reply.out().put_if_wanted(word as u32),
                Self::Fetch64 => reply.out().put_if_wanted(word),
                _ => {}
            }
        }
    }
}

pub struct State {
    /// Another thread may poll it, and free a request of its own as soon as it changes.
    status: AtomicI8,
    kind: Kind,
    released: Cell<bool>,
    /// Whether its end leaves nothing to unpack, and nothing to store on a GPU.
    is_plain: Cell<bool>,
    /// Whether its end is only to be recorded: it is plain, not released, and has no callback or reply.
    is_quiet: Cell<bool>,
    core: Handle<Core>,
    callback: Cell<Callback>,
    user_data: Opaque,
    /// Where an atomic's result goes.
    reply: Data,
    info: Cell<TagInfo>,
    staging: Cell<Option<Box<Staging>>>,
    operation: Cell<Option<Operation>>,
    next_free: Cell<Request>,
}

impl Returned for Request {
    fn failed(failure: Failure) -> Self {
        Self::ended(failure.0)
    }
}

impl Request {
    #[inline(always)]
    pub fn cookie(self) -> u64 {
        self.0.expose_provenance() as u64
    }

    /// A request's address is even, and every other cookie is odd.
    #[inline(always)]
    pub fn is_cookie(cookie: u64) -> bool {
        cookie.is_multiple_of(2)
    }

    /// # Safety
    /// The cookie must be that of a request whose operation has not been reported.
    #[inline(always)]
    pub unsafe fn from_cookie(cookie: u64) -> Self {
        Self(std::ptr::with_exposed_provenance_mut(cookie as usize))
    }

    #[inline(always)]
    fn place(self) -> *mut State {
        self.0.wrapping_sub(STATE_SIZE).cast()
    }

    /// Only for a request that has been set up.
    #[inline(always)]
    fn state(&self) -> &State {
        // SAFETY: a request stays valid until it has both ended and been freed.
        unsafe { &*self.place() }
    }

    #[inline(always)]
    fn checked(&self) -> Result<&State> {
        match self.as_status() {
            None => Ok(self.state()),
            Some(_) => Err(invalid("a status was passed in place of a request")),
        }
    }

    /// Sets up a request for an operation.
    #[inline(always)]
    pub fn begin(self, core: &Core, kind: Kind, params: Masked<RequestParams>) {
        let is_atomic = matches!(kind, Kind::Fetch32 | Kind::Fetch64);
        let reply = (params.reply_buffer().get().filter(|_| is_atomic)).unwrap_or(Data::NULL);
        let (callback, user_data) = match params.cb().get() {
            Some(callback) => (callback, params.user_data().or(Opaque(0))),
            None => (Callback::NONE, Opaque(0)),
        };
        let state = State {
            is_quiet: (!is_atomic && callback.0.is_null()).into(),
            status: UCS_INPROGRESS.into(),
            kind,
            released: false.into(),
            is_plain: (!is_atomic || (core.gpus.is_none() && !reply.0.is_null())).into(),
            core: Handle::of(core),
            callback: callback.into(),
            user_data,
            reply,
            info: Cell::new(TagInfo {
                sender_tag: 0,
                length: 0,
            }),
            staging: None.into(),
            operation: None.into(),
            next_free: Self::DONE.into(),
        };
        // SAFETY: it is from the pool, or the program left `STATE_SIZE` bytes before it.
        unsafe { self.place().write(state) }
    }

    #[inline(always)]
    pub fn wait_for(self, operation: Operation, staging: Option<Box<Staging>>) {
        if staging.is_some() {
            self.state().is_plain.set(false);
            self.state().is_quiet.set(false);
        }
        // Nothing is there to be dropped.
        std::mem::forget(self.state().staging.replace(staging));
        self.state().operation.set(Some(operation));
    }

    #[inline(always)]
    pub fn status(self) -> Code {
        self.state().status.load(Ordering::Acquire)
    }

    /// Has the program pack or unpack a piece of a generic datatype.
    pub fn on_piece(self, core: &Core, mut piece: Piece) {
        let mut staging = self.state().staging.take();
        let is_done = staging
            .as_mut()
            .is_some_and(|staging| staging.on_piece(&mut piece));
        self.state().staging.set(staging);
        match is_done {
            true => core.engine().return_piece(piece),
            false => core.engine().reject_piece(piece),
        }
    }

    /// Records the end of an operation that was pending, and tells the program.
    pub fn complete(self, core: &Core, completion: Completion) {
        let failure = completion.error.map(Failure::from);
        self.end(core, completion.outcome, failure, completion.buffer_lost);
    }

    /// The same, for one that succeeded.
    #[inline(always)]
    pub fn succeed(self, core: &Core, outcome: Outcome) {
        if !self.state().is_plain.get() {
            return self.end(core, outcome, None, false);
        }
        self.store_word(outcome);
        self.conclude(core, outcome.into());
    }

    #[inline(always)]
    fn store_word(self, outcome: Outcome) {
        let state = self.state();
        if !state.reply.0.is_null() {
            // SAFETY: the program keeps a reply buffer until the end, and a plain one is on the host.
            unsafe { state.kind.store_word(state.reply, outcome.value) }
        }
    }

    /// The same if it runs none of the program's code, and says whether it did.
    #[inline(always)]
    pub fn succeed_quietly(self, outcome: Outcome) -> bool {
        let is_quiet = self.state().is_quiet.get();
        if is_quiet {
            self.record(outcome.into());
        }
        is_quiet
    }

    #[inline(never)]
    fn end(self, core: &Core, outcome: Outcome, failure: Option<Failure>, buffer_lost: bool) {
        let state = self.state();
        let (kind, reply, staging) = (state.kind, state.reply, state.staging.take());
        let ending = Ending::of_parts(core, (outcome, failure, buffer_lost), kind, reply, staging);
        self.conclude(core, ending);
    }

    #[inline(always)]
    fn conclude(self, core: &Core, ending: Ending) {
        let released = self.state().released.get();
        self.announce(ending);
        if released {
            core.requests.give(self);
        }
    }

    /// Stores an ending for the program to poll.
    #[inline(always)]
    pub fn record(self, ending: Ending) {
        self.state().info.set(ending.info);
        self.state().status.store(ending.code, Ordering::Release);
    }

    /// Stores an ending and calls back. The program may free the request meanwhile.
    #[inline(always)]
    pub fn announce(self, ending: Ending) {
        let state = self.state();
        let (kind, Callback(callback), data) = (state.kind, state.callback.get(), state.user_data);
        self.record(ending);
        if callback.is_null() {
            return;
        }
        type Pointer = *const c_void;
        let Ending { code, mut info } = ending;
        // SAFETY: the program gave a callback of the type that goes with the call.
        unsafe {
            match kind {
                Kind::Tag => transmute::<Pointer, extern "C" fn(Self, Code, &mut TagInfo, Opaque)>(
                    callback,
                )(self, code, &mut info, data),
                Kind::Length => transmute::<Pointer, extern "C" fn(Self, Code, usize, Opaque)>(
                    callback,
                )(self, code, info.length, data),
                _ => transmute::<Pointer, extern "C" fn(Self, Code, Opaque)>(callback)(
                    self, code, data,
                ),
            }
        }
    }

    /// Gives a request back, now or when its operation ends.
    #[inline(always)]
    pub fn release(self, keep_callback: bool) -> Result {
        let state = self.checked()?;
        let core = state.core;
        let core = core.get()?;
        let _lock = core.lock();
        if state.released.replace(true) {
            return Err(invalid("a request was freed twice"));
        }
        state.is_quiet.set(false);
        if self.status() != UCS_INPROGRESS {
            core.requests.give(self);
        } else if !keep_callback {
            state.callback.set(Callback::NONE);
        }
        Ok(())
    }

    /// Gives back a request that has ended, and says whether it did.
    #[inline(always)]
    fn recycle(self) -> bool {
        if self.as_status().is_some() || self.status() == UCS_INPROGRESS {
            return false;
        }
        let state = self.state();
        let Some(core) = state.core.optional() else {
            return false;
        };
        let give = || (!state.released.replace(true)).then(|| core.requests.give(self));
        core.if_free(give).is_some()
    }

    /// For the calls that give no request: the operation goes on unwatched.
    #[inline(always)]
    pub fn detach(self) -> Result<Code> {
        match self.as_status() {
            Some(code) => Ok(code),
            None => self.release(false).map(|()| UCS_INPROGRESS),
        }
    }

    /// The status, and what was received if it has ended.
    #[inline(always)]
    fn test(self, report: impl FnOnce(&State)) -> Code {
        barrier(|| {
            let (state, code) = (self.checked()?, self.status());
            if code != UCS_INPROGRESS {
                report(state);
            }
            Ok(code)
        })
    }
}

/// How an operation ended, in UCP's terms.
#[derive(Clone, Copy)]
pub struct Ending {
    pub code: Code,
    pub info: TagInfo,
}

impl From<Outcome> for Ending {
    #[inline(always)]
    fn from(outcome: Outcome) -> Self {
        let info = TagInfo {
            sender_tag: outcome.value,
            length: outcome.length,
        };
        Self { code: UCS_OK, info }
    }
}

impl Ending {
    /// Also delivers what the engine could not: an atomic's result, or a generic datatype's bytes.
    #[inline(always)]
    pub fn new(
        core: &Core,
        completion: Completion,
        kind: Kind,
        reply: Data,
        staging: Option<Box<Staging>>,
    ) -> Self {
        let failure = completion.error.map(Failure::from);
        let parts = (completion.outcome, failure, completion.buffer_lost);
        Self::of_parts(core, parts, kind, reply, staging)
    }

    #[inline(always)]
    fn of_parts(
        core: &Core,
        (outcome, failure, buffer_lost): (Outcome, Option<Failure>, bool),
        kind: Kind,
        reply: Data,
        staging: Option<Box<Staging>>,
    ) -> Self {
        let (length, value) = (outcome.length, outcome.value);
        let mut code = failure.map_or(UCS_OK, |failure| failure.0);
        if let Some(staging) = staging {
            code = staging.end(code, length, buffer_lost);
        }
        if matches!(kind, Kind::Fetch32 | Kind::Fetch64) && code == UCS_OK {
            let (mut short, mut long) = (value as u32, value);
            // SAFETY: the program keeps a reply buffer of the atomic's width until it ends.
            let stored = unsafe {
                match kind {
                    Kind::Fetch32 => core.copy_word::<4>(reply, Data((&raw mut short).cast())),
                    _ => core.copy_word::<8>(reply, Data((&raw mut long).cast())),
                }
            };
            code = stored.map_or_else(|failure| failure.0, |()| UCS_OK);
        }
        let info = TagInfo {
            sender_tag: value,
            length,
        };
        Self { code, info }
    }
}

/// The program's part of each request.
#[derive(Clone, Copy)]
pub struct UserArea {
    pub size: usize,
    pub init: Option<RequestHook>,
    pub cleanup: Option<RequestHook>,
}

/// A worker's requests. The program's areas are set up once and kept, as Open MPI needs.
pub struct Pool {
    free: Cell<Request>,
    all: RefCell<Vec<Request>>,
    user_area: UserArea,
}

impl Pool {
    fn new(user_area: UserArea) -> Self {
        Self {
            free: Request::DONE.into(),
            all: RefCell::default(),
            user_area,
        }
    }

    /// The request that [`take`](Self::take) would give. Most operations end without needing it.
    #[inline(always)]
    pub fn peek(&self, core: &Core) -> Result<Request> {
        if self.free.get().0.is_null() {
            self.grow(core)?;
        }
        Ok(self.free.get())
    }

    /// The same, unless the pool would have to grow.
    #[inline(always)]
    pub fn first(&self) -> Option<Request> {
        Some(self.free.get()).filter(|request| !request.0.is_null())
    }

    /// Removes the request that [`peek`](Self::peek) has just given.
    #[inline(always)]
    pub fn take(&self, request: Request) {
        self.free.set(request.state().next_free.get());
    }

    #[inline(always)]
    fn give(&self, request: Request) {
        request.state().next_free.set(self.free.replace(request));
    }

    #[cold]
    fn grow(&self, core: &Core) -> Result {
        let block = match self.all.borrow_mut().try_reserve(1) {
            // SAFETY: any size may be asked for.
            Ok(()) => unsafe { libc::calloc(1, self.user_area.size.saturating_add(STATE_SIZE)) },
            Err(_) => std::ptr::null_mut(),
        };
        if block.is_null() {
            return Err(fail(UCS_ERR_NO_MEMORY, "out of memory for requests"));
        }
        let request = Request(block.cast::<u8>().wrapping_add(STATE_SIZE));
        request.begin(core, Kind::Send, Masked::NONE);
        self.all.borrow_mut().push(request);
        if let Some(init) = self.user_area.init {
            init(request);
        }
        self.give(request);
        Ok(())
    }
}

impl Request {
    /// A request of the pool's that stands for no operation.
    pub fn allocate(core: &Core) -> Result<Self> {
        let _lock = core.lock();
        let request = core.requests.peek(core)?;
        core.requests.take(request);
        request.begin(core, Kind::Send, Masked::NONE);
        request.state().status.store(UCS_OK, Ordering::Release);
        Ok(request)
    }

    pub fn cancel(self, core: &Core) -> Result {
        let state = self.checked()?;
        let _lock = core.lock();
        if self.status() == UCS_INPROGRESS
            && let Some(operation) = state.operation.get()
        {
            let (mut engine, cookie) = (core.engine(), self.cookie());
            let before = engine.events();
            engine.cancel(operation);
            let completion = (engine.events() > before)
                .then(|| engine.take_completion(cookie))
                .flatten();
            drop(engine);
            if let Some(completion) = completion {
                self.complete(core, completion);
            }
        }
        Ok(())
    }

    /// Lets go of what an operation holds, without telling the program.
    pub fn abandon(self, buffer_lost: bool) {
        if let Some(staging) = self.state().staging.take() {
            staging.end(UCS_ERR_CANCELED, 0, buffer_lost);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for request in self.all.take() {
            if let Some(cleanup) = self.user_area.cleanup {
                cleanup(request);
            }
            // SAFETY: it came from `grow`, and requests end with their worker.
            unsafe { libc::free(request.place().cast()) }
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_free(request: Request) {
    if !request.recycle() {
        free(request);
    }
}

#[inline(never)]
extern "C" fn free(request: Request) {
    barrier(|| request.release(false))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_release(request: Request) {
    barrier(|| request.release(true))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_check_status(request: Request) -> Code {
    #[cold]
    #[inline(never)]
    extern "C" fn refuse(request: Request) -> Code {
        request.test(|_| {})
    }
    match request.as_status() {
        None => request.status(),
        Some(_) => refuse(request),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_is_completed(request: Request) -> std::ffi::c_int {
    (request.test(|_| {}) != UCS_INPROGRESS).into()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_test(request: Request, info: Out<TagInfo>) -> Code {
    request.test(|state| {
        if state.kind == Kind::Tag {
            info.put_if_wanted(state.info.get());
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_request_test(request: Request, info: Out<TagInfo>) -> Code {
    request.test(|state| info.put_if_wanted(state.info.get()))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_request_test(request: Request, length: Out<usize>) -> Code {
    request.test(|state| length.put_if_wanted(state.info.get().length))
}

/// The text names only the kind of operation, and the memory type is always `HOST`.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_query(request: Request, attr: Masked<RequestAttr>) -> Code {
    status(|| {
        let text: &[u8] = match request.checked()?.kind {
            Kind::Send => b"send, one-sided or flush",
            Kind::Tag => b"tagged receive",
            Kind::Length => b"stream or message receive",
            Kind::Fetch32 | Kind::Fetch64 => b"fetching atomic",
        };
        attr.status().set(request.status());
        attr.mem_type().set(UCS_MEMORY_TYPE_HOST);
        if let Some(Data(target)) = attr.debug_string().get() {
            let room =
                (attr.debug_string_size()).required("UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE")?;
            if room > 0 && !target.is_null() {
                let length = text.len().min(room - 1);
                // SAFETY: the program gave `room` bytes.
                unsafe {
                    target.copy_from_nonoverlapping(text.as_ptr(), length);
                    target.add(length).write(0);
                }
            }
        }
        Ok(())
    })
}
