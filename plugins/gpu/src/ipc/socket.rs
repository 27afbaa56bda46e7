//! What processes that share GPU memory say to each other, in datagrams of 64-bit words.
//!
//! Virtual memory and pools are imported by descriptors, which only a socket passes on without the
//! right to trace the owner. The same socket tells importers what has been freed.
#![forbid(unsafe_code)]

use crate::{IPC_HANDLE, Shareable};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, recvmsg, sendmsg_addr,
};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

/// The most tickets in one message.
pub(super) const MOST_TICKETS: usize = 4096;

pub(super) enum Message {
    /// Asks for the shareable handle of a ticket.
    Open(u64),
    Opened(Result<Shareable, String>),
    /// Asks which of these tickets name memory that is gone.
    Check(Vec<u64>),
    Gone(Vec<u64>),
}

mod kind {
    pub const OPEN: u64 = 1;
    pub const FILE: u64 = 2;
    pub const FABRIC: u64 = 3;
    pub const REFUSED: u64 = 4;
    pub const CHECK: u64 = 5;
    pub const GONE: u64 = 6;
}

pub(super) struct Socket {
    socket: UnixDatagram,
    pub name: u64,
}

fn path(name: u64) -> String {
    format!("polyrail-gpu-{name:016x}")
}

impl Socket {
    pub fn bind(name: u64) -> io::Result<Self> {
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(path(name))?)?;
        Ok(Self { socket, name })
    }

    /// Waits for room at the receiver only if `patience` is given.
    pub fn send(&self, to: u64, message: &Message, patience: Option<Duration>) -> io::Result<()> {
        let words = |words: &[u64]| Vec::from_iter(words.iter().flat_map(|it| it.to_le_bytes()));
        let (kind, body, file) = match message {
            Message::Open(ticket) => (kind::OPEN, words(&[*ticket]), None),
            Message::Opened(Ok(Shareable::File(file))) => (kind::FILE, vec![], Some(file.as_fd())),
            Message::Opened(Ok(Shareable::Fabric(bytes))) => (kind::FABRIC, bytes.to_vec(), None),
            Message::Opened(Err(why)) => (kind::REFUSED, why.clone().into_bytes(), None),
            Message::Check(tickets) => (kind::CHECK, words(tickets), None),
            Message::Gone(tickets) => (kind::GONE, words(tickets), None),
        };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        let mut flags = SendFlags::NOSIGNAL;
        match patience {
            Some(_) => set_socket_timeout(&self.socket, Timeout::Send, patience)?,
            None => flags |= SendFlags::DONTWAIT,
        }
        let address = SocketAddrUnix::new_abstract_name(path(to).as_bytes())?;
        let head = words(&[kind, self.name]);
        let parts = [IoSlice::new(&head), IoSlice::new(&body)];
        let send = || sendmsg_addr(&self.socket, &address, &parts, &mut control, flags);
        rustix::io::retry_on_intr(send)?;
        Ok(())
    }

    /// The next message after its sender's name, unless none comes in time or it is malformed.
    pub fn receive(&self, patience: Duration) -> Option<(u64, Message)> {
        self.socket.set_read_timeout(Some(patience)).ok()?;
        let mut bytes = vec![0; 16 + 8 * MOST_TICKETS];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let (parts, flags) = (&mut [IoSliceMut::new(&mut bytes)], RecvFlags::CMSG_CLOEXEC);
        let receive = || recvmsg(&self.socket, parts, &mut control, flags);
        let length = rustix::io::retry_on_intr(receive).ok()?.bytes;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        decode(bytes.get(..length)?, file)
    }

    /// Ends a `receive` on another thread.
    pub fn interrupt(&self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Read);
    }
}

fn decode(bytes: &[u8], file: Option<OwnedFd>) -> Option<(u64, Message)> {
    let (kind, rest) = bytes.split_first_chunk()?;
    let (sender, body) = rest.split_first_chunk()?;
    let words = || Vec::from_iter(body.as_chunks().0.iter().copied().map(u64::from_le_bytes));
    let message = match u64::from_le_bytes(*kind) {
        kind::OPEN => Message::Open(*words().first()?),
        kind::FILE => Message::Opened(
            file.map(Shareable::File)
                .ok_or_else(|| "this process has too many open files".to_owned()),
        ),
        kind::FABRIC => {
            let bytes = <[u8; IPC_HANDLE]>::try_from(body).ok()?;
            Message::Opened(Ok(Shareable::Fabric(bytes)))
        }
        kind::REFUSED => Message::Opened(Err(String::from_utf8_lossy(body).into_owned())),
        kind::CHECK => Message::Check(words()),
        kind::GONE => Message::Gone(words()),
        _ => return None,
    };
    Some((u64::from_le_bytes(*sender), message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn malformed_messages_are_dropped() {
        for kind in 0..8u64 {
            let bytes = [&kind.to_le_bytes()[..], &[7; 8 + IPC_HANDLE]].concat();
            for length in 0..=bytes.len() {
                let is_sound = match kind {
                    kind::OPEN => length >= 24,
                    kind::FABRIC => length == bytes.len(),
                    kind::FILE | kind::REFUSED | kind::CHECK | kind::GONE => length >= 16,
                    _ => false,
                };
                assert_eq!(decode(&bytes[..length], None).is_some(), is_sound);
            }
        }
    }
}
