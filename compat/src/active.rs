//! Active messages.
//!
//! The engine keeps a payload at its sender whenever the receiver is short of room. UCP promises
//! whole messages to the older handlers and for `UCP_AM_SEND_FLAG_EAGER`, so those are fetched here
//! first, while that sender's later messages wait their turn.

use crate::abi::*;
use crate::barrier::{barrier, status};
use crate::datatype::Block;
use crate::endpoint::Endpoint;
use crate::operation::{Call, Elements};
use crate::pointer::{Data, Handle, Masked, Opaque};
use crate::request::{Callback, Kind, Request};
use crate::status::{Code, Failure, Result, invalid};
use crate::worker::Worker;
use polyrail::ActiveOptions;
use polyrail::raw::{Completion, MessageId, Started};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// Added to an id on the wire: the handler must get the whole message.
const WHOLE: u32 = 1 << 16;

#[derive(Clone, Copy)]
enum Handler {
    New(ActiveCallback, Opaque),
    Old(OldActiveCallback, Opaque),
}

/// What lies behind a data pointer that the program has.
enum Payload {
    Held(MessageId),
    Fetched(Block),
}

/// A message on its way to its handler.
struct Delivery {
    handler: Handler,
    /// A copy, since fetching the payload frees the engine's.
    header: Vec<u8>,
    reply: Handle<Endpoint>,
}

#[derive(Default)]
struct Stall {
    fetching: Option<(Delivery, Block)>,
    backlog: VecDeque<MessageId>,
}

#[derive(Default)]
pub struct Active {
    handlers: Vec<Option<Handler>>,
    alignment: usize,
    /// The payloads whose handlers are running, innermost last, until the program takes them.
    running: Vec<(usize, Option<Payload>)>,
    kept: FxHashMap<usize, Payload>,
    /// By sender, for those that have a message being fetched or others behind one.
    stalled: FxHashMap<u64, Stall>,
    spare_header: Vec<u8>,
}

impl Active {
    /// A fetch's cookie is odd, and has its sender in the other bits.
    pub fn is_cookie(cookie: u64) -> bool {
        !cookie.is_multiple_of(2)
    }

    pub fn new(alignment: usize) -> Result<Self> {
        if alignment > 1 << 16 || !alignment.max(1).is_power_of_two() {
            return Err(invalid(format_args!(
                "the am_alignment {alignment} is not a power of two up to 65536"
            )));
        }
        Ok(Self {
            alignment: alignment.max(16),
            ..Self::default()
        })
    }

    fn take(&mut self, data: Data) -> Result<Payload> {
        let address = data.0.addr();
        let mut running = self.running.iter_mut().filter(|entry| entry.0 == address);
        (running.find_map(|entry| entry.1.take()))
            .or_else(|| self.kept.remove(&address))
            .ok_or_else(|| invalid("the data is not that of an active message the program holds"))
    }
}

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
        self.open(message);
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

    fn open(&self, message: MessageId) {
        let (mut engine, mut active) = (self.engine(), self.active.borrow_mut());
        let reply = engine.reply_endpoint(message);
        let Some(held) = engine.held(message) else {
            return;
        };
        let Some(&Some(handler)) = active.handlers.get((held.id % WHOLE) as usize) else {
            return engine.drop_unhandled(message);
        };
        let mut header = std::mem::take(&mut active.spare_header);
        header.extend_from_slice(held.header);
        let delivery = Delivery {
            handler,
            header,
            reply: reply.map_or(Handle::NULL, |id| self.endpoint(id)),
        };
        let (data, length, waits) = (held.data.as_mut_ptr(), held.length, held.waits);
        if !waits || (held.id < WHOLE && matches!(handler, Handler::New(..))) {
            drop((engine, active));
            return self.deliver(delivery, Payload::Held(message), data, length, waits);
        }
        let sender = held.sender << 1 | 1;
        let Ok(block) = Block::new(length, active.alignment) else {
            return engine.refuse(message, UCS_ERR_NO_MEMORY.into());
        };
        // SAFETY: `fetching` keeps the block until the fetch ends.
        let started = engine.fetch(message, unsafe { block.buffer() }, sender);
        active.stalled.entry(sender).or_default().fetching = Some((delivery, block));
        drop((engine, active));
        if let Started::Ended(completion) = started {
            self.on_fetched(completion);
        }
    }

    pub fn on_fetched(&self, completion: Completion) {
        let sender = completion.cookie;
        self.deliver_fetched(completion);
        self.drain_backlog(sender);
    }

    fn deliver_fetched(&self, completion: Completion) {
        let fetching = self
            .active
            .borrow_mut()
            .stalled
            .get_mut(&completion.cookie)
            .and_then(|it| it.fetching.take());
        let Some((delivery, block)) = fetching else {
            return;
        };
        match completion.error {
            None => {
                let (data, length) = (block.data.as_ptr(), block.length);
                self.deliver(delivery, Payload::Fetched(block), data, length, false);
            }
            Some(_) if completion.buffer_lost => std::mem::forget(block),
            Some(error) => polyrail_log::warn!("an active message was lost: {error}"),
        }
    }

    fn deliver(
        &self,
        delivery: Delivery,
        payload: Payload,
        data: *mut u8,
        length: usize,
        waits: bool,
    ) {
        let Delivery {
            handler,
            mut header,
            reply,
        } = delivery;
        (self.active.borrow_mut().running).push((data.addr(), Some(payload)));
        let code = match handler {
            Handler::Old(callback, arg) => {
                callback(arg, data, length, reply, UCP_CB_PARAM_FLAG_DATA)
            }
            Handler::New(callback, arg) => {
                let mut params = ActiveParams {
                    recv_attr: match waits {
                        true => UCP_AM_RECV_ATTR_FLAG_RNDV,
                        false => UCP_AM_RECV_ATTR_FLAG_DATA,
                    },
                    reply_ep: reply,
                };
                if reply.optional().is_some() {
                    params.recv_attr |= UCP_AM_RECV_ATTR_FIELD_REPLY_EP;
                }
                callback(arg, header.as_ptr(), header.len(), data, length, &params)
            }
        };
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
        let index = checked_id(id)? as usize;
        let _lock = self.lock();
        let (mut engine, mut active) = (self.engine(), self.active.borrow_mut());
        for id in [id, id + WHOLE] {
            match handler {
                Some(_) => engine.accept_active(id, active.alignment)?,
                None => engine.ignore_active(id),
            }
        }
        if active.handlers.len() <= index {
            active.handlers.resize(index + 1, None);
        }
        active.handlers[index] = handler;
        Ok(())
    }
}

#[inline(always)]
fn checked_id(id: u32) -> Result<u32> {
    if id >= WHOLE {
        let cause = format_args!("the active message id {id} is above 65535");
        return Err(invalid(cause));
    }
    Ok(id)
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
        let handler = callback.map(|callback| Handler::New(callback, params.arg().or(Opaque(0))));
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
    let handler = callback.map(|callback| Handler::Old(callback, arg));
    status(|| worker.get()?.set_handler(id.into(), handler))
}

/// The header is always copied.
#[unsafe(no_mangle)]
extern "C" fn ucp_am_send_nbx(
    endpoint: Handle<Endpoint>,
    id: u32,
    header: Data,
    header_length: usize,
    data: Data,
    count: usize,
    call: Call,
) -> Request {
    barrier(|| {
        let ((worker, endpoint), mut id) = (endpoint.parts()?, checked_id(id)?);
        // SAFETY: the program gave that many bytes.
        let header = unsafe { header.slice(header_length)? };
        let (flags, mut options) = (call.flags().or(0), ActiveOptions::default());
        if flags & UCP_AM_SEND_FLAG_REPLY != 0 {
            options = options.with_reply();
        }
        if flags & UCP_AM_SEND_FLAG_RNDV != 0 {
            options = options.rendezvous();
        } else if flags & UCP_AM_SEND_FLAG_EAGER != 0 || count == 0 {
            (id, options) = (id + WHOLE, options.eager());
        }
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
