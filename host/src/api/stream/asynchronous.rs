//! `AsyncRead` and `AsyncWrite`.
//!
//! These traits lend their bytes only for one call. So a call moves what it can at once, and
//! whatever has to wait does so in a buffer of the stream's own.

use super::{ByteReader, ByteStream, ByteWriter, unless_closed};
use crate::api::fairness::fairly;
use crate::{Endpoint, Mode};
use std::task::{Context, Poll, ready};
use std::{io, pin::Pin};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// The buffer of a reader that waits. More bytes than this wait in the engine.
const LANDING: usize = 4 << 10;
/// What a writer offers a transport at once without a copy.
const DIRECT: usize = 16 << 10;
/// The longest copy that a writer makes, and the bytes of them at which it waits.
const PIECE: usize = 128 << 10;
const BACKLOG: usize = 512 << 10;
/// What the shortest copy counts for, which bounds their number.
const LEAST_WEIGHT: usize = 1 << 10;

impl<M: Mode> ByteReader<M> {
    fn poll_fill(
        &mut self,
        context: &mut Context<'_>,
        room: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = room.remaining();
        loop {
            if let Some(request) = &mut self.waiting {
                let ended = ready!(request.poll_end(context));
                self.waiting = None;
                match ended {
                    Ok(done) => (self.landing, self.unread) = (done.buffer, 0..done.length),
                    Err(failed) => return Poll::Ready(self.end(failed.error)),
                }
            }
            room.put_slice(self.take_unread(room.remaining()));
            let Endpoint { core, id, .. } = &*self.endpoint;
            if room.remaining() > 0 {
                core.with(|core| {
                    (core.engine).read_stream(*id, room.remaining(), |it| room.put_slice(it));
                });
            }
            if room.remaining() < before || before == 0 {
                return Poll::Ready(Ok(()));
            }
            let mut landing = std::mem::take(&mut self.landing);
            landing.resize(LANDING, 0);
            self.unread = 0..0;
            self.waiting = Some(self.endpoint.receive_stream(landing));
        }
    }
}

impl<M: Mode> ByteWriter<M> {
    /// Waits until at most `limit` is under way.
    fn poll_backlog(&mut self, context: &mut Context<'_>, limit: usize) -> Poll<io::Result<()>> {
        while let Some((send, weight)) = self.sends.front_mut() {
            if self.backlog <= limit && !send.is_done() {
                break;
            }
            let ended = ready!(send.poll_end(context));
            self.backlog -= *weight;
            self.sends.pop_front();
            let buffer = ended?.buffer;
            // An idle stream keeps no more than one piece's worth.
            let kept: usize = self.spare.iter().map(Vec::capacity).sum();
            if kept + buffer.capacity() <= PIECE && self.spare.len() < 64 {
                self.spare.push(buffer);
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_send(&mut self, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_backlog(context, BACKLOG - 1))?;
        let Endpoint { core, id, .. } = &*self.endpoint;
        if self.sends.is_empty() {
            let sent = core.with(|core| {
                let pieces = bytes.chunks(DIRECT);
                let taken = pieces.take_while(|it| core.engine.try_write_stream(*id, it));
                taken.map(<[u8]>::len).sum()
            });
            if sent > 0 || bytes.is_empty() {
                return Poll::Ready(Ok(sent));
            }
        }
        let (mut copy, length) = (self.spare.pop().unwrap_or_default(), bytes.len().min(PIECE));
        copy.clear();
        copy.extend_from_slice(&bytes[..length]);
        let (send, weight) = (self.endpoint.send_stream(copy), length.max(LEAST_WEIGHT));
        if let Some(error) = send.known_failure() {
            return Poll::Ready(Err(error.into()));
        }
        self.sends.push_back((send, weight));
        self.backlog += weight;
        Poll::Ready(Ok(length))
    }
}

// None of them pins anything.
impl<M: Mode> Unpin for ByteReader<M> {}
impl<M: Mode> Unpin for ByteWriter<M> {}

impl<M: Mode> AsyncRead for ByteReader<M> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        room: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        fairly(context, |context| self.poll_fill(context, room))
    }
}

impl<M: Mode> AsyncWrite for ByteWriter<M> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        fairly(context, |context| self.poll_send(context, bytes))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_backlog(context, 0)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.shut();
        ready!(self.poll_backlog(context, 0))?;
        if let Some(ending) = &mut self.ending {
            let ended = ready!(ending.poll_end(context));
            self.ending = None;
            ended.map(drop).or_else(unless_closed)?;
        }
        Poll::Ready(Ok(()))
    }
}

impl<M: Mode> AsyncRead for ByteStream<M> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        room: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.reader).poll_read(context, room)
    }
}

impl<M: Mode> AsyncWrite for ByteStream<M> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.writer).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.writer).poll_shutdown(context)
    }
}
