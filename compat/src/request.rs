//! Requests. A program holds the address of its own area, and this library's state lies just before.

use crate::abi::*;
use crate::barrier::{Returned, barrier, status};
use crate::datatype::Staging;
use crate::pointer::{Data, Handle, Masked, Opaque, Out};
use crate::status::{Code, Failure, Result, fail, invalid};
use crate::worker::Worker;
use polyrail::raw::{Completion, Operation, Outcome, Piece};
use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::mem::transmute;
use std::sync::atomic::{AtomicI8, Ordering};

/// Keeps the program's area aligned as `malloc` would.
pub const STATE_SIZE: usize = size_of::<State>().next_multiple_of(16);
/// The cookie of an operation that nobody waits for.
pub const UNWATCHED: u64 = 0;
/// The room that `ucp_request_query` needs for its text.
pub const INFO_SIZE: usize = 32;

/// `ucs_status_ptr_t`: null for success, a status, or a request.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Request(*mut u8);

/// A completion callback of the type that its [`Kind`] says, or null.
///
/// The older calls' callbacks lack the last argument. They get it anyway, which every C calling
/// convention that UCX supports allows.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Callback(*const c_void);

impl Callback {
    pub const NONE: Self = Self(std::ptr::null());
}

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

pub struct State {
    /// Another thread may poll it, and free a request of its own as soon as it changes.
    status: AtomicI8,
    kind: Kind,
    released: Cell<bool>,
    /// Whether its end leaves nothing to unpack or store.
    is_plain: Cell<bool>,
    worker: Handle<Worker>,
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
    pub const DONE: Self = Self::ended(UCS_OK);

    #[inline(always)]
    pub const fn ended(code: Code) -> Self {
        Self(std::ptr::without_provenance_mut(code as usize))
    }

    /// The status that this is, unless it is a request.
    #[inline(always)]
    pub fn as_status(self) -> Option<Code> {
        let number = self.0.addr();
        (number.wrapping_neg() <= UCS_ERR_LAST.unsigned_abs().into()).then_some(number as Code)
    }

    #[inline(always)]
    pub fn cookie(self) -> u64 {
        self.0.expose_provenance() as u64
    }

    /// A request's address is even, and 0 is the cookie of an operation that nobody waits for.
    #[inline(always)]
    pub fn is_cookie(cookie: u64) -> bool {
        cookie != UNWATCHED && cookie.is_multiple_of(2)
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
    pub fn begin(self, worker: &Worker, kind: Kind, params: Masked<RequestParams>) {
        let state = State {
            status: UCS_INPROGRESS.into(),
            kind,
            released: false.into(),
            is_plain: (!matches!(kind, Kind::Fetch32 | Kind::Fetch64)).into(),
            worker: Handle::of(worker),
            callback: params.cb().or(Callback::NONE).into(),
            user_data: params.user_data().or(Opaque(0)),
            reply: match kind {
                Kind::Fetch32 | Kind::Fetch64 => params.reply_buffer().or(Data::NULL),
                _ => Data::NULL,
            },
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
    pub fn on_piece(self, worker: &Worker, mut piece: Piece) {
        let mut staging = self.state().staging.take();
        let is_done = staging
            .as_mut()
            .is_some_and(|staging| staging.on_piece(&mut piece));
        self.state().staging.set(staging);
        match is_done {
            true => worker.engine().return_piece(piece),
            false => worker.engine().reject_piece(piece),
        }
    }

    /// Records the end of an operation that was pending, and tells the program.
    pub fn complete(self, worker: &Worker, completion: Completion) {
        let failure = completion.error.map(Failure::from);
        self.end(worker, completion.outcome, failure, completion.buffer_lost);
    }

    /// The same, for one that succeeded.
    #[inline(always)]
    pub fn succeed(self, worker: &Worker, outcome: Outcome) {
        if !self.state().is_plain.get() {
            return self.end(worker, outcome, None, false);
        }
        self.conclude(worker, outcome.into());
    }

    /// The same if it runs none of the program's code, and says whether it did.
    #[inline(always)]
    pub fn succeed_quietly(self, outcome: Outcome) -> bool {
        let state = self.state();
        if !state.is_plain.get() || state.released.get() || !state.callback.get().0.is_null() {
            return false;
        }
        self.record(outcome.into());
        true
    }

    #[inline(never)]
    fn end(self, worker: &Worker, outcome: Outcome, failure: Option<Failure>, buffer_lost: bool) {
        let state = self.state();
        let (kind, reply, staging) = (state.kind, state.reply, state.staging.take());
        let ending = Ending::of_parts(
            worker,
            (outcome, failure, buffer_lost),
            kind,
            reply,
            staging,
        );
        self.conclude(worker, ending);
    }

    #[inline(always)]
    fn conclude(self, worker: &Worker, ending: Ending) {
        let released = self.state().released.get();
        self.announce(ending);
        if released {
            worker.requests.give(self);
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
        let worker = state.worker;
        let worker = worker.get()?;
        let _lock = worker.lock();
        if state.released.replace(true) {
            return Err(invalid("a request was freed twice"));
        }
        if self.status() != UCS_INPROGRESS {
            worker.requests.give(self);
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
        let Some(worker) = state.worker.optional() else {
            return false;
        };
        let _lock = worker.lock();
        let is_first = !state.released.replace(true);
        if is_first {
            worker.requests.give(self);
        }
        is_first
    }

    /// For the calls that give no request: the operation goes on unwatched.
    #[inline(always)]
    pub fn detach(self) -> Result<Code> {
        match self.as_status() {
            Some(code) => Ok(code),
            None => self.release(false).map(|()| UCS_INPROGRESS),
        }
    }

    /// For the blocking calls.
    #[inline(always)]
    pub fn block(self) -> Result<Code> {
        if let Some(code) = self.as_status() {
            return Ok(code);
        }
        while self.status() == UCS_INPROGRESS {
            self.state().worker.get()?.progress_under_lock();
        }
        let code = self.status();
        self.release(false).map(|()| code)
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
        worker: &Worker,
        completion: Completion,
        kind: Kind,
        reply: Data,
        staging: Option<Box<Staging>>,
    ) -> Self {
        let failure = completion.error.map(Failure::from);
        let parts = (completion.outcome, failure, completion.buffer_lost);
        Self::of_parts(worker, parts, kind, reply, staging)
    }

    #[inline(always)]
    fn of_parts(
        worker: &Worker,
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
                    Kind::Fetch32 => worker.copy_word::<4>(reply, Data((&raw mut short).cast())),
                    _ => worker.copy_word::<8>(reply, Data((&raw mut long).cast())),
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
    pub fn new(user_area: UserArea) -> Self {
        Self {
            free: Request::DONE.into(),
            all: RefCell::default(),
            user_area,
        }
    }

    /// The request that [`take`](Self::take) would give. Most operations end without needing it.
    #[inline(always)]
    pub fn peek(&self, worker: &Worker) -> Result<Request> {
        if self.free.get().0.is_null() {
            self.grow(worker)?;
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
    fn grow(&self, worker: &Worker) -> Result {
        let block = match self.all.borrow_mut().try_reserve(1) {
            // SAFETY: any size may be asked for.
            Ok(()) => unsafe { libc::calloc(1, self.user_area.size.saturating_add(STATE_SIZE)) },
            Err(_) => std::ptr::null_mut(),
        };
        if block.is_null() {
            return Err(fail(UCS_ERR_NO_MEMORY, "out of memory for requests"));
        }
        let request = Request(block.cast::<u8>().wrapping_add(STATE_SIZE));
        request.begin(worker, Kind::Send, Masked::NONE);
        self.all.borrow_mut().push(request);
        if let Some(init) = self.user_area.init {
            init(request);
        }
        self.give(request);
        Ok(())
    }
}

impl Request {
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
extern "C" fn ucp_request_alloc(worker: Handle<Worker>) -> usize {
    barrier(|| {
        let worker = worker.get()?;
        let _lock = worker.lock();
        let request = worker.requests.peek(worker)?;
        worker.requests.take(request);
        request.begin(worker, Kind::Send, Masked::NONE);
        request.state().status.store(UCS_OK, Ordering::Release);
        Ok(request.0.expose_provenance())
    })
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

/// Receives, gets and flushes end at once, and what a receive had matched goes to the next. A send ends if its payload has not left, and no receive or probe has found it.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_cancel(worker: Handle<Worker>, request: Request) {
    barrier(|| {
        let (worker, state) = (worker.get()?, request.checked()?);
        let _lock = worker.lock();
        if request.status() == UCS_INPROGRESS
            && let Some(operation) = state.operation.get()
        {
            let (mut engine, cookie) = (worker.engine(), request.cookie());
            let before = engine.events();
            engine.cancel(operation);
            let completion = (engine.events() > before)
                .then(|| engine.take_completion(cookie))
                .flatten();
            drop(engine);
            if let Some(completion) = completion {
                request.complete(worker, completion);
            }
        }
        Ok(())
    })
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
