//! Turning a connection's bytes into messages.
//!
//! Reads go to a buffer that the whole interface shares. A payload that one read does not finish
//! is placed, so all that a connection keeps between reads is a part of one frame's head.

use crate::frame::{self, MAX_HEAD};
use crate::tunnel::Tunnel;
use polyrail_plugin_api::optional::Search;
use polyrail_plugin_api::{Call, ConnectionId, Error, Events, Flow, Placement};
use rustix::net::{RecvFlags, recv};
use std::{io::IoSliceMut, os::fd::BorrowedFd};

/// What a read asks for amid a flood of small messages.
const WIDE: usize = 256 << 10;
/// What it asks for usually. The start of a longer payload is copied, and the rest takes another read.
const NARROW: usize = (16 << 10) + MAX_HEAD;
/// From this size a payload is worth a read of its own.
const LARGE: usize = 24 << 10;
/// The size of the shared buffer.
pub const BUFFER: usize = MAX_HEAD + WIDE;

struct Arriving {
    placement: Placement,
    received: usize,
    length: usize,
}

impl Arriving {
    /// What is left of the host's buffer, which may end before the payload does.
    fn room<'a>(&'a mut self, call: Call<'a>) -> &'a mut [u8] {
        let buffer = self.placement.buffer(call);
        let end = buffer.len().min(self.length);
        &mut buffer[self.received.min(end)..end]
    }
}

pub struct Inbox {
    head: [u8; MAX_HEAD],
    head_len: usize,
    arriving: Option<Arriving>,
    /// The last read got all it asked for.
    filled: bool,
}

impl Inbox {
    pub fn new() -> Self {
        Self {
            head: [0; MAX_HEAD],
            head_len: 0,
            arriving: None,
            filled: false,
        }
    }

    /// Whether another read would probably find something.
    pub fn expects_more(&self) -> bool {
        self.filled
    }

    /// Reads once. Gives how many bytes of `buffer` to [`deliver`](Self::deliver), which must follow
    /// even for none, or `None` at the end of the stream.
    #[inline]
    pub fn read(
        &mut self,
        socket: BorrowedFd,
        buffer: &mut [u8],
        call: Call<'_>,
    ) -> rustix::io::Result<Option<usize>> {
        let filled = std::mem::take(&mut self.filled);
        let mut window = if filled { WIDE } else { NARROW };
        let Some(arriving) = &mut self.arriving else {
            let target = &mut buffer[self.head_len..][..window];
            let (count, _) = recv(socket, target, RecvFlags::empty())?;
            self.filled = count == window;
            let carried = std::mem::take(&mut self.head_len);
            buffer[..carried].copy_from_slice(&self.head[..carried]);
            return Ok((count > 0).then_some(carried + count));
        };
        let left = arriving.length - arriving.received;
        let room = arriving.room(call).len();
        if arriving.length >= LARGE && room == left {
            // The next payload is likely to be large too, so take only its head.
            window = MAX_HEAD;
        }
        let mut targets = [arriving.room(call), &mut buffer[..window]].map(IoSliceMut::new);
        let count = rustix::io::readv(socket, &mut targets)?;
        self.filled = count == room + window;
        arriving.received += count.min(room);
        Ok((count > 0).then_some(count.saturating_sub(room)))
    }

    /// As [`read`](Self::read), through a tunnel.
    pub fn read_through(
        &mut self,
        (tunnel, socket): (&mut dyn Tunnel, BorrowedFd),
        buffer: &mut [u8],
        call: Call<'_>,
    ) -> rustix::io::Result<Option<usize>> {
        self.filled = false;
        let room = self
            .arriving
            .as_mut()
            .map_or(&mut [][..], |it| it.room(call));
        let Some(received) = tunnel.read(socket, room, &mut buffer[self.head_len..])? else {
            return Ok(None);
        };
        let placed = received.length.min(room.len());
        self.arriving
            .iter_mut()
            .for_each(|it| it.received += placed);
        self.filled = received.has_more;
        let carried = std::mem::take(&mut self.head_len);
        buffer[..carried].copy_from_slice(&self.head[..carried]);
        Ok(Some(carried + received.length - placed))
    }

    /// Delivers messages from the front of `bytes` until they end or the host has had enough.
    #[inline]
    pub fn deliver(
        &mut self,
        id: ConnectionId,
        bytes: &mut &[u8],
        events: &mut Events<'_>,
    ) -> Result<Flow, &'static str> {
        self.continue_payload(bytes, events);
        while !bytes.is_empty() {
            let Some(head) = frame::read_head(bytes)? else {
                self.head_len = bytes.len();
                self.head[..bytes.len()].copy_from_slice(bytes);
                *bytes = &[];
                break;
            };
            if let Some((payload, rest)) = head.rest.split_at_checked(head.payload_len) {
                *bytes = rest;
                if events.message(id, head.header, payload) == Flow::ENOUGH {
                    return Ok(Flow::ENOUGH);
                }
            } else {
                *bytes = head.rest;
                self.arriving = Some(Arriving {
                    placement: events.place(id, head.header, head.payload_len),
                    received: 0,
                    length: head.payload_len,
                });
                self.continue_payload(bytes, events);
            }
        }
        Ok(Flow::MORE)
    }

    fn continue_payload(&mut self, bytes: &mut &[u8], events: &mut Events<'_>) {
        let Some(arriving) = &mut self.arriving else {
            return;
        };
        let (part, rest) = bytes.split_at(bytes.len().min(arriving.length - arriving.received));
        let room = arriving.room(events.call());
        let kept = room.len().min(part.len());
        polyrail_plugin_api::copy::slice(&mut room[..kept], &part[..kept]);
        arriving.received += part.len();
        *bytes = rest;
        if let Some(whole) = self.arriving.take_if(|it| it.received == it.length) {
            events.complete(whole.placement);
        }
    }

    pub fn recall(&mut self, search: &mut Search<'_>) {
        if let Some(arriving) = &mut self.arriving {
            search.placement(&mut arriving.placement);
        }
    }

    /// Hands back the buffer of a payload that will never be whole.
    pub fn abandon(self, error: &Error, events: &mut Events<'_>) {
        if let Some(arriving) = self.arriving {
            events.fail(arriving.placement, error);
        }
    }
}
