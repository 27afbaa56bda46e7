//! Starting an operation as a `ucp_request_param_t` says.

use crate::abi::*;
use crate::call::Call;
use crate::datatype::{self, Elements, Staging};
use crate::pointer::{Data, Request};
use crate::request::{Core, Ending, Kind};
use crate::status::{Failure, Result};
use polyrail::ErrorKind;
use polyrail::raw::{Buffer, Completion, Engine, Operation, Started};

/// The longest send that is tried when it must end at once. Longer ones may wait for their receiver.
const MAX_IMMEDIATE: usize = 8 << 10;

/// What a call reports if its operation ends at once, other than the status.
pub trait Report: FnOnce(TagInfo) {}

impl<F: FnOnce(TagInfo)> Report for F {}

impl Core {
    /// Starts an operation that reads one of the program's buffers.
    #[inline(always)]
    pub fn send(
        &self,
        call: Call,
        data: Data,
        count: usize,
        begin: impl FnOnce(&mut Engine, Buffer, u64) -> Started,
    ) -> Result<Request> {
        self.transfer(
            call,
            Kind::Send,
            Elements::source(data, count),
            |_| {},
            begin,
        )
    }

    /// The same for a tagged or active message.
    #[inline(always)]
    pub fn send_message(
        &self,
        call: Call,
        data: Data,
        count: usize,
        begin: impl FnOnce(&mut Engine, Buffer, u64) -> Started,
    ) -> Result<Request> {
        self.transfer(
            call,
            Kind::Send,
            Elements::source(data, count).of_message(),
            |_| {},
            begin,
        )
    }

    /// Starts an operation on one of the program's buffers.
    #[inline(always)]
    pub fn transfer(
        &self,
        call: Call,
        kind: Kind,
        elements: Elements,
        report: impl Report,
        begin: impl FnOnce(&mut Engine, Buffer, u64) -> Started,
    ) -> Result<Request> {
        match datatype::plain(call, elements) {
            Some(buffer) => self.launch(call, kind, None, report, |engine, cookie| {
                begin(engine, buffer, cookie)
            }),
            None => self.transfer_any(call, kind, elements, report, begin),
        }
    }

    #[cold]
    #[inline(never)]
    fn transfer_any(
        &self,
        call: Call,
        kind: Kind,
        elements: Elements,
        report: impl Report,
        begin: impl FnOnce(&mut Engine, Buffer, u64) -> Started,
    ) -> Result<Request> {
        let (buffer, staging) = datatype::any(call, elements).inspect_err(|failure| {
            // Open MPI ignores what a receive returns, and polls its own request.
            if let Some(request) = call.request().get() {
                request.begin(self, kind, call);
                request.record(Ending {
                    code: failure.0,
                    info: TagInfo {
                        sender_tag: 0,
                        length: 0,
                    },
                });
            }
        })?;
        if call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
            && kind == Kind::Send
            && buffer.len() > MAX_IMMEDIATE
        {
            return Err(Failure(UCS_ERR_NO_RESOURCE));
        }
        self.launch(call, kind, staging, report, |engine, cookie| {
            begin(engine, buffer, cookie)
        })
    }

    /// Starts an operation that has no buffer.
    #[inline(always)]
    pub fn start(
        &self,
        call: Call,
        kind: Kind,
        begin: impl FnOnce(&mut Engine, u64) -> Started,
    ) -> Result<Request> {
        self.launch(call, kind, None, |_| {}, begin)
    }

    #[inline(always)]
    fn launch(
        &self,
        call: Call,
        kind: Kind,
        staging: Option<Box<Staging>>,
        report: impl Report,
        begin: impl FnOnce(&mut Engine, u64) -> Started,
    ) -> Result<Request> {
        let _lock = self.lock();
        let own = call.request().get();
        let request = match own {
            Some(request) => request,
            None => self.requests.peek(self)?,
        };
        let claim = || self.claim(request, kind, call);
        let started = begin(&mut self.engine(), request.cookie());
        let completion = match started {
            Started::Ended(completion) => completion,
            Started::Pending(operation) => {
                let hurried = call.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
                match hurried.then(|| self.end_now(operation, request)) {
                    Some(Err(failure)) => return Err(failure),
                    Some(Ok(Some(completion))) => completion,
                    _ => {
                        claim();
                        request.wait_for(operation, staging);
                        return Ok(request);
                    }
                }
            }
        };
        if call.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
            claim();
            let reply = call.reply_buffer().or(Data::NULL);
            request.announce(Ending::new(self, completion, kind, reply, staging));
            return Ok(request);
        }
        let ending = Ending::new(
            self,
            completion,
            kind,
            call.reply_buffer().or(Data::NULL),
            staging,
        );
        if own.is_some() && kind != Kind::Send {
            claim();
            request.record(ending);
        }
        report(ending.info);
        Ok(Request::ended(ending.code))
    }

    /// Sets up the call's own request, or else the pool's first, for an operation.
    #[inline(always)]
    pub fn claim(&self, request: Request, kind: Kind, call: Call) {
        if !call.request().is_present() {
            self.requests.take(request);
        }
        request.begin(self, kind, call);
    }

    /// Takes an operation back, or else gives it one chance to end. `None` if it is under way.
    #[cold]
    fn end_now(&self, operation: Operation, request: Request) -> Result<Option<Completion>> {
        let mut engine = self.engine();
        engine.cancel_unstarted(operation);
        let completion = engine.take_completion(request.cookie()).or_else(|| {
            engine.progress();
            engine.take_completion(request.cookie())
        });
        match completion.as_ref().and_then(|ended| ended.error.as_ref()) {
            Some(error) if error.kind() == ErrorKind::Cancelled => {
                Err(Failure(UCS_ERR_NO_RESOURCE))
            }
            _ => Ok(completion),
        }
    }
}
