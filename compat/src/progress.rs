//! The progress call, which hands each of the engine's events to its owner and so runs the
//! program's callbacks, and the waits that are made of it.

use crate::abi::*;
use crate::active::state::{Active, Due};
use crate::barrier::barrier;
use crate::hint::unlikely;
use crate::pointer::{Handle, Request};
use crate::status::{Failure, Result};
use crate::worker::{Endpoint, Worker};
use polyrail::raw::{Engine, Event, Offered, Outcome, Progress, Taker};
use std::cell::RefMut;

/// The first thing in a progress call that runs the program's code waits here until the engine is
/// free. Later ones become events.
struct First<'a> {
    worker: &'a Worker,
    taken: Taken,
}

#[repr(u8)]
enum Taken {
    Nothing,
    Success(Request, Outcome),
    Message(Due),
}

impl Taker for First<'_> {
    #[inline(always)]
    fn succeeded(&mut self, cookie: u64, outcome: Outcome) -> bool {
        if !matches!(self.taken, Taken::Nothing) || !Request::is_cookie(cookie) {
            unlikely();
            return false;
        }
        // SAFETY: such a cookie is a request's, and is reported once.
        let request = unsafe { Request::from_cookie(cookie) };
        if !request.succeed_quietly(outcome) {
            self.taken = Taken::Success(request, outcome);
        }
        true
    }

    #[inline(always)]
    fn active(&mut self, message: Offered) -> bool {
        let is_first = matches!(self.taken, Taken::Nothing);
        let keep = |due| self.taken = Taken::Message(due);
        is_first && (self.worker.active.borrow_mut().copy(message, keep)).is_some()
    }
}

impl Worker {
    /// Takes the lock if there is one, and gives 1 if anything happened.
    #[inline(never)]
    extern "C" fn progress_under_lock(&self) -> u32 {
        match self.if_free(|| Some(self.progress_alone())) {
            Some(1) => 1,
            found => self.progress_or_pause(found),
        }
    }

    /// Makes the progress call unless it has been made and `found` this, then takes a pause that is due.
    #[inline(never)]
    fn progress_or_pause(&self, found: Option<u32>) -> u32 {
        barrier(|| {
            let lock = self.lock();
            let found = found.unwrap_or_else(|| self.progress_alone());
            let pause = self.engine().due_pause();
            drop(lock);
            // A call from within a callback still has the lock.
            if let Some(pause) = pause.filter(|_| !self.is_locked()) {
                pause.take();
            }
            Ok(found)
        })
    }

    /// Gives 1 if anything happened, for a caller that has the worker to itself.
    #[inline(never)]
    extern "C" fn progress_alone(&self) -> u32 {
        barrier(
            #[inline(always)]
            || Ok(self.progress().into()),
        )
    }

    #[inline(always)]
    fn progress(&self) -> bool {
        let mut first = First {
            worker: self,
            taken: Taken::Nothing,
        };
        // SAFETY: the taker leaves the program's code for later.
        let found = unsafe { self.engine_unmarked() }.progress_taking(&mut first);
        match first.taken {
            Taken::Nothing => {}
            Taken::Success(request, outcome) => request.succeed(self, outcome),
            Taken::Message(due) => self.deliver_copy(due),
        }
        if found == Progress::Events {
            unlikely();
            self.report_events();
        }
        found != Progress::Idle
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
                // SAFETY: as in `report_events`.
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
}

impl Handle<Worker> {
    /// For the blocking calls: the status of one of this worker's operations, once it has ended.
    #[inline(always)]
    pub fn wait(self, request: Request) -> Result<Code> {
        if let Some(code) = request.as_status() {
            return Ok(code);
        }
        while request.status() == UCS_INPROGRESS {
            self.get()?.progress_under_lock();
        }
        let code = request.status();
        request.release(false).map(|()| code)
    }
}

impl Handle<Endpoint> {
    /// The same for an operation on this endpoint.
    #[inline(always)]
    pub fn wait(self, request: Request) -> Result<Code> {
        match request.as_status() {
            Some(code) => Ok(code),
            None => self.get()?.worker.wait(request),
        }
    }
}

/// Gives 1 if anything happened, not a count.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_progress(worker: Handle<Worker>) -> u32 {
    match worker.optional() {
        Some(worker) if !worker.is_shared() => worker.progress_alone(),
        Some(worker) => worker.progress_under_lock(),
        None => refuse(worker),
    }
}

#[cold]
#[inline(never)]
extern "C" fn refuse(worker: Handle<Worker>) -> u32 {
    barrier(|| worker.get().map(|_| 0))
}
