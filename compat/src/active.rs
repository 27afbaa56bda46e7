//! Active messages.
//!
//! The engine keeps a payload at its sender whenever the receiver is short of room. UCP promises
//! whole messages to the older handlers and for `UCP_AM_SEND_FLAG_EAGER`, so those are fetched here
//! first, while that sender's later messages wait their turn.

pub mod state;

use crate::abi::*;
use crate::active::state::{Delivery, Due, Function, Handler, Payload, WHOLE};
use crate::attempt;
use crate::barrier::{attempt_or, barrier, status};
use crate::call::Call;
use crate::datatype::{Block, Elements};
use crate::hint::{require, unlikely, usually};
use crate::pointer::{Callback, Data, Handle, Masked, Opaque, Request};
use crate::request::Kind;
use crate::status::{Failure, Result, invalid};
use crate::worker::{Endpoint, Worker};
use polyrail::ActiveOptions;
use polyrail::raw::{Completion, EndpointId, Engine, MessageId, Started};

/// The longest message, with its header, that is copied straight from the transport for its handler.
const LONGEST_COPIED: usize = 8 << 10;

impl Worker {
    #[inline]
    pub fn on_message(&self, message: MessageId) {
        let mut active = self.active.borrow_mut();
        if !active.stalled.is_empty()
            && let Some(sender) = self.engine().held(message).map(|held| held.sender << 1 | 1)
            && let Some(stall) = active.stalled.get_mut(&sender)
        {
            stall.backlog.push_back(message);
            drop(active);
            return self.drain_backlog(sender);
        }
        drop(active);
        if let Some(sender) = self.open(message) {
            self.drain_backlog(sender);
        }
    }

    /// Runs the handler of the message that `Active::copy` took.
    #[inline(always)]
    pub fn deliver_copy(&self, due: Due) {
        let Due {
            handler,
            data,
            lengths: (length, header_length),
            reply,
        } = due;
        let header = (data.wrapping_add(length).cast_const(), header_length);
        let code = handler.call(
            header,
            (data, length),
            reply.map_or(Handle::NULL, |id| self.endpoint(id)).opaque(),
            false,
        );
        let copied = &mut self.active.borrow_mut().copied;
        (copied.is_running, copied.is_kept) = (false, copied.is_kept && code == UCS_INPROGRESS);
    }

    fn drain_backlog(&self, sender: u64) {
        loop {
            let mut active = self.active.borrow_mut();
            let Some(stall) = active
                .stalled
                .get_mut(&sender)
                .filter(|it| it.fetching.is_none())
            else {
                return;
            };
            let Some(message) = stall.backlog.pop_front() else {
                return drop(active.stalled.remove(&sender));
            };
            drop(active);
            self.open(message);
        }
    }

    /// Runs a message's handler, or first fetches its payload. Gives its sender if that has stalled.
    #[inline]
    fn open(&self, message: MessageId) -> Option<u64> {
        let (mut engine, mut active) = (self.engine(), self.active.borrow_mut());
        let held = engine.held(message)?;
        let Some(handler) = active.handler(held.id) else {
            engine.drop_unhandled(message);
            return None;
        };
        let mut header = std::mem::take(&mut active.spare_header);
        header.extend_from_slice(held.header);
        let (id, sender, wants_reply) = (held.id, held.sender << 1 | 1, held.wants_reply);
        let (data, length, waits) = (held.data.as_mut_ptr(), held.length, held.waits);
        let reply = wants_reply
            .then(|| engine.reply_endpoint(message))
            .flatten();
        let delivery = Delivery { id, header, reply };
        if !waits || (id < WHOLE && matches!(handler.function, Function::New(_))) {
            active
                .running
                .push((data.addr(), Some(Payload::Held(message))));
            drop((engine, active));
            self.deliver(handler, delivery, (data, length), waits);
            return None;
        }
        let Ok(block) = Block::new(length, active.alignment) else {
            engine.refuse(message, UCS_ERR_NO_MEMORY.into());
            return None;
        };
        // SAFETY: `fetching` keeps the block until the fetch ends.
        let started = engine.fetch(message, unsafe { block.buffer() }, sender);
        active.stalled.entry(sender).or_default().fetching = Some((delivery, block));
        drop((engine, active));
        if let Started::Ended(completion) = started {
            self.deliver_fetched(completion);
        }
        Some(sender)
    }

    pub fn on_fetched(&self, completion: Completion) {
        let sender = completion.cookie;
        self.deliver_fetched(completion);
        self.drain_backlog(sender);
    }

    fn deliver_fetched(&self, completion: Completion) {
        let mut active = self.active.borrow_mut();
        let stall = active.stalled.get_mut(&completion.cookie);
        let Some((mut delivery, block)) = stall.and_then(|it| it.fetching.take()) else {
            return;
        };
        // Meanwhile the program may have removed the handler, or closed the endpoint.
        let is_closed = |id: &mut EndpointId| {
            self.engine().status(*id).is_err() && !self.endpoints.borrow().contains_key(id)
        };
        delivery.reply.take_if(is_closed);
        match (completion.error, active.handler(delivery.id)) {
            (None, Some(handler)) => {
                let (data, length) = (block.data.as_ptr(), block.length);
                active
                    .running
                    .push((data.addr(), Some(Payload::Fetched(block))));
                drop(active);
                self.deliver(handler, delivery, (data, length), false);
            }
            (None, None) => {}
            (Some(_), _) if completion.buffer_lost => std::mem::forget(block),
            (Some(error), _) => polyrail_log::warn!("an active message was lost: {error}"),
        }
    }

    /// Runs a handler on the payload that is last among the running ones.
    #[inline(always)]
    fn deliver(
        &self,
        handler: Handler,
        delivery: Delivery,
        (data, length): (*mut u8, usize),
        waits: bool,
    ) {
        let (mut header, reply) = (
            delivery.header,
            delivery
                .reply
                .map_or(Handle::NULL, |id| self.endpoint(id))
                .opaque(),
        );
        let code = handler.call(
            (header.as_ptr(), header.len()),
            (data, length),
            reply,
            waits,
        );
        let mut active = self.active.borrow_mut();
        header.clear();
        active.spare_header = header;
        match active.running.pop() {
            Some((address, Some(payload))) if code == UCS_INPROGRESS => {
                active.kept.insert(address, payload);
            }
            Some((_, Some(Payload::Held(message)))) if code < 0 => {
                self.engine().refuse(message, code.into())
            }
            Some((_, Some(Payload::Held(message)))) => self.engine().release(message),
            _ => {}
        }
    }

    fn set_handler(&self, id: u32, handler: Option<Handler>) -> Result {
        let index = (id < WHOLE)
            .then_some(id as usize)
            .ok_or_else(|| too_high(id))?;
        let _lock = self.lock();
        let (mut engine, mut active) = (self.engine(), self.active.borrow_mut());
        for id in [id, id + WHOLE] {
            match handler {
                Some(_) => engine.accept_active(id, active.alignment)?,
                None => engine.ignore_active(id),
            }
        }
        if active.copied.room.is_none() {
            active.copied.room = Some(Block::new(LONGEST_COPIED, active.alignment)?);
        }
        if active.handlers.len() <= index {
            active.handlers.resize(index + 1, None);
        }
        active.handlers[index] = handler;
        Ok(())
    }
}

#[cold]
fn too_high(id: u32) -> Failure {
    invalid(format_args!("the active message id {id} is above 65535"))
}

/// Data can always be kept. An error returned for a rendezvous message is the status of its send.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_recv_handler(
    worker: Handle<Worker>,
    params: Masked<HandlerParams>,
) -> Code {
    status(|| {
        let id = params.id().required("UCP_AM_HANDLER_PARAM_FIELD_ID")?;
        let callback = params.cb().required("UCP_AM_HANDLER_PARAM_FIELD_CB")?;
        let handler = callback.map(|callback| Handler {
            function: Function::New(callback),
            arg: params.arg().or(Opaque(0)),
        });
        worker.get()?.set_handler(id, handler)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_handler(
    worker: Handle<Worker>,
    id: u16,
    callback: Option<OldActiveCallback>,
    arg: Opaque,
    _flags: u32,
) -> Code {
    let handler = callback.map(|callback| Handler {
        function: Function::Old(callback),
        arg,
    });
    status(|| worker.get()?.set_handler(id.into(), handler))
}

/// The header is always copied.
#[unsafe(no_mangle)]
extern "C" fn ucp_am_send_nbx(
    handle: Handle<Endpoint>,
    id: u32,
    header: Data,
    header_length: usize,
    data: Data,
    count: usize,
    call: Call,
) -> Request {
    attempt_or(
        #[inline(always)]
        move || {
            let (id, options) = usually!(on_the_wire(id, count, usually!(call.given())));
            require!(options != options.rendezvous());
            require!(header_length == 0 || !header.0.is_null());
            // SAFETY: the program gave that many bytes.
            let header = usually!(unsafe { header.slice(header_length) }.ok());
            attempt::send(
                &handle,
                (data, count),
                call,
                #[inline(always)]
                |engine, endpoint, buffer| {
                    engine.try_send_active(endpoint.id, id, header, buffer, options)
                },
            )
        },
        #[inline(always)]
        move || send(handle, id, header, header_length, data, count, call),
    )
}

/// The engine's id and options for a message, unless its id is too high.
#[inline(always)]
fn on_the_wire(id: u32, count: usize, call: Call) -> Option<(u32, ActiveOptions)> {
    const FORCING: u32 = UCP_AM_SEND_FLAG_RNDV | UCP_AM_SEND_FLAG_EAGER;
    let (flags, mut options) = (call.flags().or(0), ActiveOptions::default());
    require!(id < WHOLE);
    if flags & UCP_AM_SEND_FLAG_REPLY != 0 {
        options = options.with_reply();
    }
    if flags & FORCING == 0 && count > 0 {
        return Some((id, options));
    }
    unlikely();
    Some(match flags & UCP_AM_SEND_FLAG_RNDV {
        0 => (id + WHOLE, options.eager()),
        _ => (id, options.rendezvous()),
    })
}

#[inline(never)]
extern "C" fn send(
    handle: Handle<Endpoint>,
    id: u32,
    header: Data,
    header_length: usize,
    data: Data,
    count: usize,
    call: Call,
) -> Request {
    barrier(|| {
        let (id, options) = on_the_wire(id, count, call).ok_or_else(|| too_high(id))?;
        // SAFETY: the program gave that many bytes.
        let header = unsafe { header.slice(header_length)? };
        let attempt = |engine: &mut Engine, endpoint, buffer| {
            engine.try_send_active(endpoint, id, header, buffer, options)
        };
        if let Some(done) = attempt::send_joined(&handle, (data, count), call, attempt) {
            return Ok(done);
        }
        let (worker, endpoint) = handle.parts()?;
        worker.send_message(call, data, count, move |engine, buffer, cookie| {
            engine.send_active(endpoint, id, header, buffer, options, cookie)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_send_nb(
    endpoint: Handle<Endpoint>,
    id: u16,
    data: Data,
    count: usize,
    datatype: u64,
    callback: Callback,
    flags: u32,
) -> Request {
    let flags = flags & UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER;
    let mut params = RequestParams::old(datatype, callback, flags);
    let id = id.into();
    ucp_am_send_nbx(endpoint, id, Data::NULL, 0, data, count, params.masked())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_recv_data_nbx(
    worker: Handle<Worker>,
    descriptor: Data,
    data: Data,
    count: usize,
    call: Call,
) -> Request {
    barrier(|| {
        let worker = worker.get()?;
        let _lock = worker.lock();
        let payload = worker.active.borrow_mut().take(descriptor)?;
        let started = worker.transfer(
            call,
            Kind::Length,
            Elements::target(data, count).of_message(),
            |info: TagInfo| {
                // SAFETY: for this call, the field points to a length.
                unsafe { call.recv_info().or(Data::NULL).out() }.put_if_wanted(info.length)
            },
            |engine, buffer, cookie| match &payload {
                Payload::Held(message) => engine.fetch(*message, buffer, cookie),
                Payload::Copied => {
                    // SAFETY: the copy stays until the next progress call.
                    let bytes = unsafe { descriptor.slice(worker.active.borrow().copied.length) };
                    engine.receive_bytes(bytes.unwrap_or_default(), buffer, cookie)
                }
                Payload::Fetched(block) => {
                    // SAFETY: the fetch filled the block.
                    let bytes = unsafe { Data(block.data.as_ptr()).slice(block.length) };
                    engine.receive_bytes(bytes.unwrap_or_default(), buffer, cookie)
                }
            },
        );
        if let (Err(Failure(_)), Payload::Held(message)) = (started, payload) {
            worker.engine().release(message);
        }
        started
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_data_release(worker: Handle<Worker>, data: Data) {
    barrier(|| {
        let worker = worker.get()?;
        let _lock = worker.lock();
        if let Payload::Held(message) = worker.active.borrow_mut().take(data)? {
            worker.engine().release(message);
        }
        Ok(())
    })
}
