//! What travels on a connection's socket. Each packet starts with its kind.
#![forbid(unsafe_code)]

use polyrail_plugin_api::{Context, Error, Result};
use polyrail_plugin_kit::Descriptor;
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// From the connector, first: the acceptor's secret. It has no files, so it never has to wait.
pub const KNOCK: u8 = 1;
/// From the connector, second: the segment and the connector's doorbell.
pub const HELLO: u8 = 2;
/// From the acceptor: its doorbell.
pub const WELCOME: u8 = 3;
/// From either: look at the segment. Before the hello: this socket may be closed, so dial again.
pub const WAKE: u8 = 4;
/// From the acceptor, in place of the welcome: why it is closing the socket.
pub const REFUSAL: u8 = 5;

/// Longer packets are cut to this.
pub const MAX_PACKET: usize = 256;
/// The most files in a packet.
pub const MAX_FILES: usize = 2;
const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const CONTROL: usize = rustix::cmsg_space!(ScmRights(MAX_FILES));

pub fn socket() -> Result<Descriptor> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    Descriptor::new(|| net::socket_with(family, kind, SOCKET_FLAGS, None))
        .context("cannot open a Unix socket")
}

pub fn accept(listener: impl AsFd) -> Result<Descriptor, Errno> {
    Descriptor::new(|| net::accept_with(listener, SOCKET_FLAGS))
}

/// A peer that closes with input unread causes one reset, which the kernel reports ahead of the
/// packets that are still queued. Those may be a whole connection, so every read goes past it.
fn past_reset<T>(mut read: impl FnMut() -> Result<T, Errno>) -> Result<T, Errno> {
    match read() {
        Err(Errno::CONNRESET) => read(),
        other => other,
    }
}

/// Reads a packet with no room for files, which keeps a stray client's out of this process.
pub fn read(socket: impl AsFd, buffer: &mut [u8], flags: RecvFlags) -> Result<&[u8], Errno> {
    let (length, _) = past_reset(|| net::recv(&socket, &mut *buffer, flags))?;
    Ok(&buffer[..length])
}

pub fn send(socket: impl AsFd, kind: u8, body: &[u8], files: &[BorrowedFd]) -> Result<(), Errno> {
    let mut space = [MaybeUninit::uninit(); CONTROL];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(files));
    }
    let kind = [kind];
    let parts = [IoSlice::new(&kind), IoSlice::new(body)];
    net::sendmsg(socket, &parts, &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// The error that a [`REFUSAL`] stands for.
pub fn refusal(reason: &[u8]) -> Error {
    let reason = String::from_utf8_lossy(reason).replace(char::is_control, " ");
    Error::unreachable(format_args!("the peer refused the connection: {reason}"))
}

pub struct Received {
    /// 0 at the end of the connection.
    pub length: usize,
    pub files: Vec<OwnedFd>,
    /// Some files did not fit in this process's descriptor table, or in the packet's limit.
    pub truncated: bool,
}

pub fn receive(socket: impl AsFd, buffer: &mut [u8], flags: RecvFlags) -> Result<Received, Errno> {
    let mut space = [MaybeUninit::uninit(); CONTROL];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = flags | RecvFlags::CMSG_CLOEXEC;
    let message =
        past_reset(|| net::recvmsg(&socket, &mut [IoSliceMut::new(buffer)], &mut control, flags))?;
    let mut files = Vec::new();
    for item in control.drain() {
        if let RecvAncillaryMessage::ScmRights(passed) = item {
            files.extend(passed);
        }
    }
    Ok(Received {
        length: message.bytes,
        files,
        truncated: message.flags.contains(ReturnFlags::CTRUNC),
    })
}
