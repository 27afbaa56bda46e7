//! Tagged messages, active messages and streams.

use super::{Buffer, Completion, EndpointId, Engine, Held, MessageId, Operation, Probed, Started};
use crate::event::Waiting;
use crate::proto::{am, message, stream, tag};
use crate::{ActiveOptions, Result, StreamChunk};
use std::ops::Deref;

impl Engine {
    /// Sends a tagged message. It ends when the buffer may be used again.
    #[inline(always)]
    pub fn send(&mut self, endpoint: EndpointId, tag: u64, buffer: Buffer, cookie: u64) -> Started {
        match self.send_at_once(endpoint, tag, &buffer) {
            true => Started::done(cookie),
            false => self.send_tagged(endpoint, (tag, false), buffer, cookie),
        }
    }

    /// One copy serves every caller, and its result fits a register.
    #[inline(never)]
    fn send_at_once(&mut self, endpoint: EndpointId, tag: u64, buffer: &Buffer) -> bool {
        self.first_step(
            #[inline(always)]
            |worker| tag::try_send(&mut worker.tx(), endpoint, tag, buffer),
        )
        .is_some()
    }

    /// Sends a short tagged message if there is room for it now, and says whether it did.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        endpoint: EndpointId,
        tag: u64,
        buffer: impl Deref<Target = Buffer>,
    ) -> bool {
        self.at_once(
            #[inline(always)]
            |worker| tag::try_send(&mut worker.tx(), endpoint, tag, &buffer),
        )
        .is_some()
    }

    /// Sends a tagged message, and ends only once a receive has matched it.
    pub fn send_sync(
        &mut self,
        endpoint: EndpointId,
        tag: u64,
        buffer: Buffer,
        cookie: u64,
    ) -> Started {
        self.first_step(
            #[inline(always)]
            |worker| tag::try_send_sync(&mut worker.tx(), endpoint, tag, &buffer, cookie),
        )
        .unwrap_or_else(|| self.send_tagged(endpoint, (tag, true), buffer, cookie))
    }

    /// Starts a short synchronous send if there is room for it now.
    #[inline(always)]
    pub fn try_send_sync(
        &mut self,
        endpoint: EndpointId,
        tag: u64,
        buffer: &Buffer,
        cookie: u64,
    ) -> Option<Started> {
        self.at_once(
            #[inline(always)]
            |worker| tag::try_send_sync(&mut worker.tx(), endpoint, tag, buffer, cookie),
        )
    }

    #[inline(never)]
    fn send_tagged(
        &mut self,
        endpoint: EndpointId,
        how: (u64, bool),
        buffer: Buffer,
        cookie: u64,
    ) -> Started {
        self.start(cookie, |tx| tag::send(tx, endpoint, how, buffer, cookie))
    }

    /// Receives the oldest message, from any peer, whose tag equals `tag` in the bits of `mask`.
    #[inline(always)]
    pub fn receive(&mut self, tag: u64, mask: u64, buffer: Buffer, cookie: u64) -> Started {
        match self.post_at_once(tag, mask, &buffer, cookie) {
            Some(order) => Started::Pending(Operation(Waiting::Receive { order, tag, mask })),
            None => self.receive_any([tag, mask], buffer, cookie),
        }
    }

    /// As [`send_at_once`](Self::send_at_once). Gives the receive's place in the order of posting.
    #[inline(never)]
    fn post_at_once(&mut self, tag: u64, mask: u64, buffer: &Buffer, cookie: u64) -> Option<u64> {
        self.look(
            #[inline(always)]
            |worker| tag::try_post(&mut worker.rx, [tag, mask], buffer, cookie),
            |_| None,
        )
    }

    /// Posts a receive if no message is waiting, or ends it with the oldest if that is whole and fits.
    #[inline(always)]
    pub fn try_receive(
        &mut self,
        tag: u64,
        mask: u64,
        buffer: &Buffer,
        cookie: u64,
    ) -> Option<Started> {
        self.at_once(
            #[inline(always)]
            |worker| {
                if let Some(order) = tag::try_post(&mut worker.rx, [tag, mask], buffer, cookie) {
                    let waiting = Waiting::Receive { order, tag, mask };
                    return Some(Started::Pending(Operation(waiting)));
                }
                let outcome = tag::try_take(&mut worker.rx, [tag, mask], buffer)?;
                worker.finish_call();
                Some(Started::with(cookie, outcome))
            },
        )
    }

    #[inline(never)]
    fn receive_any(&mut self, pattern: [u64; 2], buffer: Buffer, cookie: u64) -> Started {
        match self.call(
            #[inline(always)]
            |worker| tag::try_take(&mut worker.rx, pattern, &buffer),
        ) {
            Some(outcome) => Started::with(cookie, outcome),
            None => self.start(cookie, |tx| tag::receive(tx.rx, pattern, buffer, cookie)),
        }
    }

    /// Undoes a tagged receive that has ended: the message that it put in `buffer` matches again, in
    /// its old place among the others. One that did not fit stays truncated.
    pub fn give_back(&mut self, ended: &Completion, buffer: Buffer) -> Result<()> {
        self.attempt(|worker| tag::give_back(&mut worker.rx, ended, buffer))
    }

    /// Finds the message that [`receive`](Self::receive) would. With `remove`, no receive or probe
    /// matches it again, and it must be fetched or released.
    #[inline(always)]
    pub fn probe(&mut self, tag: u64, mask: u64, remove: bool) -> Option<Probed> {
        self.look(
            #[inline(always)]
            |worker| tag::probe(&mut worker.rx, tag, mask, remove),
            |_| None,
        )
    }

    /// Does a whole probe if no message waits, or the oldest matches.
    #[inline(always)]
    pub fn try_probe(&mut self, tag: u64, mask: u64, remove: bool) -> Option<Option<Probed>> {
        self.at_once(
            #[inline(always)]
            |worker| tag::try_probe(&mut worker.rx, tag, mask, remove),
        )
    }

    /// Receives the payload of an active message, or of a tagged one that a probe removed.
    pub fn fetch(&mut self, message: MessageId, buffer: Buffer, cookie: u64) -> Started {
        self.start(cookie, |tx| message::fetch(tx.rx, message, buffer, cookie))
    }

    /// Receives such a message if it is whole and fits.
    #[inline(always)]
    pub fn try_fetch(
        &mut self,
        message: MessageId,
        buffer: &Buffer,
        cookie: u64,
    ) -> Option<Started> {
        self.at_once(
            #[inline(always)]
            |worker| {
                let outcome = message::try_fetch(&mut worker.rx, message, buffer)?;
                worker.finish_call();
                Some(Started::with(cookie, outcome))
            },
        )
    }

    /// Fills a buffer of any kind with `bytes`, and ends as a receive of them would.
    pub fn receive_bytes(&mut self, bytes: &[u8], buffer: Buffer, cookie: u64) -> Started {
        self.start(cookie, |tx| {
            message::receive_bytes(tx.rx, bytes, buffer, cookie)
        })
    }

    /// Lets go of an active message, or of a tagged one that a probe removed.
    #[inline]
    pub fn release(&mut self, message: MessageId) {
        self.call(|worker| message::release(&mut worker.rx, message, None));
    }

    /// The same, and a send that waits for the payload to be fetched fails with `status` as its
    /// error's [`refusal`](crate::Error::refusal).
    pub fn refuse(&mut self, message: MessageId, status: i32) {
        self.call(|worker| message::release(&mut worker.rx, message, Some(status)));
    }

    /// Lets go of an active message whose handler has gone, and counts it as unhandled.
    pub fn drop_unhandled(&mut self, message: MessageId) {
        self.call(|worker| am::drop_unhandled(&mut worker.rx, message));
    }

    /// Reports active messages with this id as events, their data aligned to a power of two.
    /// A message whose id is not accepted by the time of its event is counted and dropped.
    pub fn accept_active(&mut self, id: u32, alignment: usize) -> Result<()> {
        self.attempt(|worker| am::accept(&mut worker.rx, id, alignment))
    }

    /// Undoes [`accept_active`](Self::accept_active).
    pub fn ignore_active(&mut self, id: u32) {
        self.call(|worker| am::ignore(&mut worker.rx, id));
    }

    /// Sends an active message. The header, of at most
    /// [`MAX_ACTIVE_HEADER`](crate::MAX_ACTIVE_HEADER) bytes, is copied.
    #[inline]
    pub fn send_active(
        &mut self,
        endpoint: EndpointId,
        id: u32,
        header: &[u8],
        buffer: Buffer,
        options: ActiveOptions,
        cookie: u64,
    ) -> Started {
        let sent = self.first_step(
            #[inline(always)]
            |worker| am::try_send(&mut worker.tx(), endpoint, (id, options), (header, &buffer)),
        );
        if sent.is_some() {
            return Started::done(cookie);
        }
        self.start(cookie, |tx| {
            am::send(tx, endpoint, (id, options), (header, buffer), cookie)
        })
    }

    /// Sends a short active message if there is room for it now, and says whether it did.
    #[inline(always)]
    pub fn try_send_active(
        &mut self,
        endpoint: EndpointId,
        id: u32,
        header: &[u8],
        buffer: impl Deref<Target = Buffer>,
        options: ActiveOptions,
    ) -> bool {
        self.at_once(
            #[inline(always)]
            |worker| am::try_send(&mut worker.tx(), endpoint, (id, options), (header, &buffer)),
        )
        .is_some()
    }

    /// Looks at a held active message.
    #[inline(always)]
    pub fn held(&mut self, message: MessageId) -> Option<Held<'_>> {
        self.look(
            |worker| {
                let held = am::held(&mut worker.rx, message)?;
                // SAFETY: a message that the program was given keeps its bytes in place, and
                // untouched by the background thread, until a call that needs `self` again.
                Some(unsafe { std::mem::transmute::<Held<'_>, Held<'_>>(held) })
            },
            |_| None,
        )
    }

    /// The endpoint to answer an active message on, if its sender asked for replies. It pairs with
    /// the sender's, so it may be one that [`connect`](Self::connect) or [`accept`](Self::accept)
    /// gave or will give. If the sender has gone, it is that endpoint, which has failed, or none.
    #[inline]
    pub fn reply_endpoint(&mut self, message: MessageId) -> Option<EndpointId> {
        self.look(
            |worker| am::reply_endpoint(&mut worker.rx, message),
            |_| None,
        )
    }

    /// Appends to the endpoint's stream. Streams pair the nth endpoint that each side made to the other.
    #[inline]
    pub fn send_stream(&mut self, endpoint: EndpointId, buffer: Buffer, cookie: u64) -> Started {
        match self.first_step(
            #[inline(always)]
            |worker| stream::try_send(&mut worker.tx(), endpoint, &buffer),
        ) {
            Some(()) => Started::done(cookie),
            None => self.start(cookie, |tx| stream::send(tx, endpoint, buffer, cookie)),
        }
    }

    /// Appends a few bytes to a stream if there is room for them now, and says whether it did.
    #[inline(always)]
    pub fn try_send_stream(
        &mut self,
        endpoint: EndpointId,
        buffer: impl Deref<Target = Buffer>,
    ) -> bool {
        self.at_once(
            #[inline(always)]
            |worker| stream::try_send(&mut worker.tx(), endpoint, &buffer),
        )
        .is_some()
    }

    /// As [`try_send_stream`](Self::try_send_stream), for borrowed bytes.
    #[inline(always)]
    pub fn try_write_stream(&mut self, endpoint: EndpointId, bytes: &[u8]) -> bool {
        // SAFETY: a send that is tried has ended, or not begun, when the call returns.
        let buffer = unsafe { Buffer::on_host(bytes.as_ptr(), bytes.len()) };
        self.try_send_stream(endpoint, &buffer)
    }

    /// Ends the endpoint's stream in this direction. Once the peer has read all that was sent before,
    /// its receives fail with [`Closed`](crate::ErrorKind::Closed), as later sends do here.
    pub fn end_stream(&mut self, endpoint: EndpointId, cookie: u64) -> Started {
        self.start(cookie, |tx| stream::end(tx, endpoint, cookie))
    }

    /// Hands `take` what is here of the endpoint's stream, in runs of at most `limit` bytes in all.
    /// It gets nothing while a receive is pending.
    #[inline]
    pub fn read_stream(&mut self, endpoint: EndpointId, limit: usize, take: impl FnMut(&[u8])) {
        self.call(|worker| stream::read_now(&mut worker.rx, endpoint, limit, take));
    }

    /// Reads the endpoint's stream: until the buffer is full with `wait_all`, or else whatever whole
    /// units of `unit` bytes there are, once there is one.
    #[inline]
    pub fn receive_stream(
        &mut self,
        endpoint: EndpointId,
        buffer: Buffer,
        wait_all: bool,
        unit: usize,
        cookie: u64,
    ) -> Started {
        let posted = self.first_step(
            #[inline(always)]
            |worker| {
                (unit == 1).then_some(())?;
                stream::try_post(&mut worker.rx, endpoint, &buffer, wait_all, cookie)
            },
        );
        posted.unwrap_or_else(|| {
            self.start(cookie, |tx| {
                stream::receive(tx.rx, endpoint, buffer, (wait_all, unit), cookie)
            })
        })
    }

    /// Posts a receive from a stream, in units of one byte, if none of its bytes are here.
    #[inline(always)]
    pub fn try_receive_stream(
        &mut self,
        endpoint: EndpointId,
        buffer: &Buffer,
        wait_all: bool,
        cookie: u64,
    ) -> Option<Started> {
        self.at_once(
            #[inline(always)]
            |worker| stream::try_post(&mut worker.rx, endpoint, buffer, wait_all, cookie),
        )
    }

    /// Undoes a receive from a stream that has ended: the bytes that it put in `buffer` are read again.
    pub fn give_back_stream(
        &mut self,
        endpoint: EndpointId,
        ended: &Completion,
        buffer: Buffer,
    ) -> Result<()> {
        self.attempt(|worker| stream::give_back(&mut worker.rx, endpoint, ended, buffer))
    }

    /// Takes the next bytes of the endpoint's stream without a copy, if any are here.
    pub fn take_stream_chunk(&mut self, endpoint: EndpointId) -> Result<Option<StreamChunk>> {
        self.attempt(|worker| stream::take_chunk(&mut worker.rx, endpoint))
    }

    /// An endpoint whose stream has bytes to read. It is reported again when more arrive.
    pub fn next_ready_stream(&mut self) -> Option<EndpointId> {
        self.enter(|worker| stream::next_ready(&mut worker.rx), |_| None)
    }
}
