//! The seam at which another module puts encryption between the frames and the socket.

use polyrail_plugin_api::{ListenerId, Result};
use rustix::io;
use rustix::net::{SendAncillaryBuffer, SendFlags, send, sendmsg};
use std::{io::IoSlice, net::SocketAddr, os::fd::BorrowedFd};

/// Makes the tunnels of one interface.
pub trait Keeper: Send {
    /// What proves this interface to its peers. It ends the address, and its length never varies.
    fn proof(&self) -> &[u8];

    /// For a connection to the interface that has this proof.
    fn connect(&mut self, proof: &[u8]) -> Result<Box<dyn Tunnel>>;

    /// For a connection to a socket address.
    fn dial(&mut self, server: SocketAddr) -> Result<Box<dyn Tunnel>>;

    /// Fails unless it can serve connections to a socket address.
    fn prepare_to_listen(&mut self) -> Result<()>;

    /// For a connection that came to a listener or, with `ListenerId::NONE`, to the interface.
    fn accept(&mut self, listener: ListenerId, peer: SocketAddr) -> Result<Box<dyn Tunnel>>;
}

/// What one read of a tunnel gave.
pub struct Received {
    /// The bytes of frames, which may be none.
    pub length: usize,
    /// Whether the socket probably has more.
    pub has_more: bool,
}

/// One connection's encryption. No call blocks.
pub trait Tunnel: Send {
    /// Whether the handshake has come so far that frames may be written.
    fn is_open(&self) -> bool;

    /// The most bytes of frames in one record, of which the peer can open none until it has all.
    fn longest_record(&self) -> usize;

    /// Whether it has bytes that the socket has yet to take.
    fn has_unsent(&self) -> bool;

    /// Writes those, or fails with `AGAIN`.
    fn flush(&mut self, socket: BorrowedFd) -> io::Result<()>;

    /// Gives how many of the bytes the kernel now has. If that is not all, the socket is full, and
    /// the next call must begin with the rest: some of it is already encrypted.
    fn write(&mut self, socket: BorrowedFd, parts: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Reads once, filling `room` and then `spill`, which has 64 KiB or more. `None` at the end of
    /// the stream. Nothing that could be delivered stays behind in the tunnel.
    fn read(
        &mut self,
        socket: BorrowedFd,
        room: &mut [u8],
        spill: &mut [u8],
    ) -> io::Result<Option<Received>>;

    /// Why it is broken. A read may give the last good bytes and set this too.
    fn fault(&self) -> Option<&str>;

    /// The name and the certificate that the peer has proved to be its own.
    fn identity(&self) -> Option<(&str, &[u8])>;
}

/// Where a connection's frames are written.
pub(crate) struct Pipe<'a> {
    pub socket: BorrowedFd<'a>,
    pub tunnel: &'a mut Option<Box<dyn Tunnel>>,
}

impl Pipe<'_> {
    #[inline]
    pub fn write(self, bytes: &[u8]) -> io::Result<usize> {
        match self.tunnel {
            None => send(self.socket, bytes, SendFlags::NOSIGNAL),
            Some(tunnel) => tunnel.write(self.socket, &[IoSlice::new(bytes)]),
        }
    }

    #[inline]
    pub fn write_all_of(self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut control = SendAncillaryBuffer::default();
        match self.tunnel {
            None => sendmsg(self.socket, parts, &mut control, SendFlags::NOSIGNAL),
            Some(tunnel) => tunnel.write(self.socket, parts),
        }
    }
}
