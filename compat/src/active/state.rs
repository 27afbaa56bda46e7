//! A worker's handlers of active messages, and the payloads that are on their way to them or kept.

use crate::abi::*;
use crate::datatype::Block;
use crate::hint::{require, unlikely, usually};
use crate::pointer::{Data, Opaque};
use crate::request::UNWATCHED;
use crate::status::{Result, invalid};
use polyrail::raw::{EndpointId, MessageId, Offered, copy};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;

/// Added to an id on the wire: the handler must get the whole message.
pub(super) const WHOLE: u32 = 1 << 16;

#[derive(Clone, Copy)]
pub(super) struct Handler {
    pub(super) function: Function,
    pub(super) arg: Opaque,
}

#[derive(Clone, Copy)]
pub(super) enum Function {
    New(ActiveCallback),
    Old(OldActiveCallback),
}

impl Handler {
    #[inline(always)]
    pub(super) fn call(
        self,
        header: (*const u8, usize),
        (data, length): (*mut u8, usize),
        reply: EndpointHandle,
        waits: bool,
    ) -> Code {
        let arg = self.arg;
        match self.function {
            Function::Old(callback) => {
                unlikely();
                callback(arg, data, length, reply, UCP_CB_PARAM_FLAG_DATA)
            }
            Function::New(callback) => {
                let mut params = ActiveParams {
                    recv_attr: match waits {
                        true => UCP_AM_RECV_ATTR_FLAG_RNDV,
                        false => UCP_AM_RECV_ATTR_FLAG_DATA,
                    },
                    reply_ep: reply,
                };
                if reply.0 != 0 {
                    params.recv_attr |= UCP_AM_RECV_ATTR_FIELD_REPLY_EP;
                }
                callback(arg, header.0, header.1, data, length, &params)
            }
        }
    }
}

/// What lies behind a data pointer that the program has.
pub(super) enum Payload {
    Held(MessageId),
    Fetched(Block),
    /// The one in [`Active::copied`].
    Copied,
}

/// A message on its way to its handler.
pub(super) struct Delivery {
    pub(super) id: u32,
    /// A copy, since fetching the payload frees the engine's.
    pub(super) header: Vec<u8>,
    pub(super) reply: Option<EndpointId>,
}

#[derive(Default)]
pub(super) struct Stall {
    pub(super) fetching: Option<(Delivery, Block)>,
    pub(super) backlog: VecDeque<MessageId>,
}

#[derive(Default)]
pub struct Active {
    pub(super) handlers: Vec<Option<Handler>>,
    pub(super) alignment: usize,
    /// The payloads whose handlers are running, innermost last, until the program takes them.
    pub(super) running: Vec<(usize, Option<Payload>)>,
    pub(super) kept: FxHashMap<usize, Payload>,
    /// By sender, for those that have a message being fetched or others behind one.
    pub(super) stalled: FxHashMap<u64, Stall>,
    pub(super) spare_header: Vec<u8>,
    pub(super) copied: Copied,
}

/// A short message that skips the engine's queues. While the program has it, the others go by them,
/// so that what it keeps counts against the budget.
#[derive(Default)]
pub(super) struct Copied {
    /// Its data, and after that its header.
    pub(super) room: Option<Block>,
    pub(super) length: usize,
    /// Whether its handler is running, and whether its data is the program's.
    pub(super) is_running: bool,
    pub(super) is_kept: bool,
}

/// What the handler of a [`Copied`] message is called with.
pub struct Due {
    pub(super) handler: Handler,
    pub(super) data: *mut u8,
    pub(super) lengths: (usize, usize),
    pub(super) reply: Option<EndpointId>,
}

impl Active {
    /// A fetch's cookie is odd, and has its sender in the other bits.
    pub fn is_cookie(cookie: u64) -> bool {
        !cookie.is_multiple_of(2) && cookie != UNWATCHED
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

    #[inline(always)]
    pub(super) fn handler(&self, id: u32) -> Option<Handler> {
        *self.handlers.get((id % WHOLE) as usize)?
    }

    /// Takes a message for `Worker::deliver_copy` and has `keep` note it, if nothing is in its way.
    #[inline(always)]
    pub fn copy(&mut self, message: Offered, keep: impl FnOnce(Due)) -> Option<()> {
        let (handler, copied) = (usually!(self.handler(message.id)), &mut self.copied);
        let (room, header, data) = (usually!(copied.room.as_ref()), message.header, message.data);
        require!(!copied.is_running && !copied.is_kept);
        require!(self.stalled.is_empty());
        require!(header.len() + data.len() <= room.length);
        let start = room.data.as_ptr();
        (copied.length, copied.is_running, copied.is_kept) = (data.len(), true, true);
        keep(Due {
            handler,
            data: start,
            lengths: (data.len(), header.len()),
            reply: message.reply,
        });
        // SAFETY: the block has room for both, and nobody else is using it.
        unsafe {
            if !header.is_empty() {
                copy::raw(header.as_ptr(), start.add(data.len()), header.len());
            }
            copy::raw(data.as_ptr(), start, data.len());
        }
        Some(())
    }

    pub(super) fn take(&mut self, data: Data) -> Result<Payload> {
        let address = data.0.addr();
        if self
            .copied
            .room
            .as_ref()
            .is_some_and(|it| it.data.as_ptr() == data.0)
            && std::mem::take(&mut self.copied.is_kept)
        {
            return Ok(Payload::Copied);
        }
        let mut running = self.running.iter_mut().filter(|entry| entry.0 == address);
        (running.find_map(|entry| entry.1.take()))
            .or_else(|| self.kept.remove(&address))
            .ok_or_else(|| invalid("the data is not that of an active message the program holds"))
    }
}
