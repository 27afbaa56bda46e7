//! An endpoint's stream behind the I/O traits of the standard library and of tokio.

#[cfg(feature = "tokio")]
mod asynchronous;

use super::calls::{ReceiveStream, SendStream};
use super::core::DETACHED;
use super::mode::{Local, Mode};
use super::{Endpoint, Request};
use crate::raw::copy;
use crate::{Error, ErrorKind, Result};
use std::{collections::VecDeque, fmt, io, ops::Range, sync::Arc};

/// An endpoint as a pipe of bytes, like a `TcpStream`. It is `Read` and `Write`, and with the feature
/// `tokio` also `AsyncRead` and `AsyncWrite`.
///
/// ```
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
///
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// let worker = polyrail::Worker::on_tokio()?;
/// let listener = worker.bind("127.0.0.1:0")?;
/// let (client, server) = tokio::try_join!(worker.dial(listener.address()), listener.accept())?;
/// let (mut client, mut server) = (client.into_stream(), server.into_stream());
///
/// client.write_all(b"hello").await?;
/// client.shutdown().await?;
/// let mut text = String::new();
/// server.read_to_string(&mut text).await?;
/// assert_eq!(text, "hello");
/// # Ok(()) }
/// ```
///
/// A read gives 0 bytes once the peer has shut its stream down, dropped it or closed, and an
/// error if the peer has died. Bytes that a write has taken leave with no flush. A read or write that
/// is dropped while it waits has moved no bytes. Dropping the stream closes its endpoint in order.
/// Dropping its worker discards what is still under way, so flush or shut it down before that.
#[derive(Debug)]
pub struct ByteStream<M: Mode = Local> {
    reader: ByteReader<M>,
    writer: ByteWriter<M>,
}

/// The reading half of a [`ByteStream`], from [`into_split`](ByteStream::into_split), which has an
/// example.
pub struct ByteReader<M: Mode = Local> {
    /// The receive by which a task waits.
    waiting: Option<Request<Vec<u8>, M>>,
    /// Its buffer between times, and the part of that which has not been read.
    landing: Vec<u8>,
    unread: Range<usize>,
    endpoint: Arc<Endpoint<M>>,
}

/// The writing half of a [`ByteStream`], from [`into_split`](ByteStream::into_split), which has an
/// example. Dropping it shuts the stream down.
pub struct ByteWriter<M: Mode = Local> {
    /// The sends that have not been seen to end, with what each counts for, and the sum of that.
    sends: VecDeque<(Request<Vec<u8>, M>, usize)>,
    backlog: usize,
    /// Their buffers, to be used again.
    #[cfg(feature = "tokio")]
    spare: Vec<Vec<u8>>,
    is_shut: bool,
    /// The request that tells the peer so, until it has been seen to end.
    ending: Option<Request<(), M>>,
    endpoint: Arc<Endpoint<M>>,
}

impl<M: Mode> Endpoint<M> {
    /// Puts its stream behind the I/O traits.
    pub fn into_stream(self) -> ByteStream<M> {
        self.core.with(|core| core.engine.watch(self.id));
        let endpoint = Arc::new(self);
        ByteStream {
            reader: ByteReader {
                waiting: None,
                landing: Vec::new(),
                unread: 0..0,
                endpoint: endpoint.clone(),
            },
            writer: ByteWriter {
                sends: VecDeque::new(),
                backlog: 0,
                #[cfg(feature = "tokio")]
                spare: Vec::new(),
                is_shut: false,
                ending: None,
                endpoint,
            },
        }
    }
}

impl<M: Mode> ByteStream<M> {
    /// Its endpoint, for every other kind of operation.
    pub fn endpoint(&self) -> &Endpoint<M> {
        self.reader.endpoint()
    }

    /// Makes two halves that can go to different tasks. The endpoint closes when both have gone.
    ///
    /// ```
    /// use std::io::{Read, Write};
    ///
    /// let worker = polyrail::Worker::new(&polyrail::Context::new()?)?;
    /// let (mut reader, mut writer) = worker.connect(worker.address())?.into_stream().into_split();
    /// writer.write_all(b"to myself")?;
    /// drop(writer);
    /// assert_eq!(std::io::read_to_string(&mut reader)?, "to myself");
    /// # Ok::<(), std::io::Error>(())
    /// ```
    pub fn into_split(self) -> (ByteReader<M>, ByteWriter<M>) {
        (self.reader, self.writer)
    }

    /// As [`ByteWriter::shutdown_blocking`].
    pub fn shutdown_blocking(&mut self) -> Result<()> {
        self.writer.shutdown_blocking()
    }
}

impl<M: Mode> ByteReader<M> {
    /// Its endpoint, for every other kind of operation.
    pub fn endpoint(&self) -> &Endpoint<M> {
        &self.endpoint
    }

    /// The peer's orderly end is the end of the file, but that of this worker is not.
    fn end(&self, error: Error) -> io::Result<()> {
        match error.kind() == ErrorKind::Closed && !self.endpoint.core.peek(|core| core.closed) {
            true => Ok(()),
            false => Err(error.into()),
        }
    }

    fn take_unread(&mut self, room: usize) -> &[u8] {
        let start = self.unread.start;
        self.unread.start += room.min(self.unread.len());
        &self.landing[start..self.unread.start]
    }
}

impl<M: Mode> ByteWriter<M> {
    /// Its endpoint, for every other kind of operation.
    pub fn endpoint(&self) -> &Endpoint<M> {
        &self.endpoint
    }

    /// Ends the stream in this direction, and waits until that has been sent. The peer reads all that
    /// was written and then the end of the file, and can go on writing.
    pub fn shutdown_blocking(&mut self) -> Result<()> {
        self.shut();
        self.flush_blocking()?;
        let ending = self.ending.take();
        ending.map_or(Ok(()), |it| it.wait().map(drop).or_else(unless_closed))
    }

    fn shut(&mut self) {
        if !std::mem::replace(&mut self.is_shut, true) {
            let Endpoint { core, id, .. } = &*self.endpoint;
            self.ending = Some(core.start_with(|engine, cookie| engine.end_stream(*id, cookie)));
        }
    }

    fn flush_blocking(&mut self) -> Result<()> {
        while let Some((send, weight)) = self.sends.pop_front() {
            self.backlog -= weight;
            send.wait()?;
        }
        Ok(())
    }
}

/// A peer that has closed needs no word that the stream has ended.
fn unless_closed(failed: super::Failed<()>) -> Result<()> {
    match failed.error.kind() {
        ErrorKind::Closed => Ok(()),
        _ => Err(failed.error),
    }
}

impl<M: Mode> Drop for ByteWriter<M> {
    fn drop(&mut self) {
        if !self.is_shut {
            let Endpoint { core, id, .. } = &*self.endpoint;
            core.with(|core| drop(core.engine.end_stream(*id, DETACHED)));
        }
    }
}

impl<M: Mode> io::Read for ByteReader<M> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let unread = self.take_unread(bytes.len());
        if !unread.is_empty() || bytes.is_empty() {
            copy::slice(&mut bytes[..unread.len()], unread);
            return Ok(unread.len());
        }
        // What it had got is read again.
        self.waiting = None;
        let Endpoint { core, id, .. } = &*self.endpoint;
        let (endpoint, wait_all) = (*id, false);
        let received = core.run_into(bytes, ReceiveStream { endpoint, wait_all });
        received.map_or_else(|error| self.end(error).map(|()| 0), |it| Ok(it.length))
    }
}

impl<M: Mode> io::Write for ByteWriter<M> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Endpoint { core, id, .. } = &*self.endpoint;
        core.run_from(bytes, SendStream(*id))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(self.flush_blocking()?)
    }
}

impl<M: Mode> io::Read for ByteStream<M> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.reader.read(bytes)
    }
}

impl<M: Mode> io::Write for ByteStream<M> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

impl<M: Mode> fmt::Debug for ByteReader<M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "ByteReader({:?})", self.endpoint)
    }
}

impl<M: Mode> fmt::Debug for ByteWriter<M> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "ByteWriter({:?})", self.endpoint)
    }
}
