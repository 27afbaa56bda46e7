//! Handing a new segment to a peer, which need not be running.
#![forbid(unsafe_code)]

use crate::address::{Address, path_socket};
use crate::direction::SEGMENT;
use crate::mapping::{Mapping, sealed_file};
use crate::packet;
use polyrail_plugin_api::{Context, Error, Result};
use polyrail_plugin_kit::Descriptor;
use rustix::{fs::MemfdFlags, io::Errno, net};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

/// A connection whose hello has not left.
pub struct Dial {
    peer: Address,
    path: Option<PathBuf>,
    segment: OwnedFd,
    socket: Option<Descriptor>,
}

impl Dial {
    pub fn new(peer: Address, directory: Option<&Path>) -> Result<Self> {
        Ok(Self {
            peer,
            path: peer.path(directory),
            segment: sealed_file("polyrail-connection", SEGMENT, MemfdFlags::empty())?,
            socket: None,
        })
    }

    /// Gives the socket and the segment once the hello has left, or `None` for "try again".
    pub fn attempt(&mut self, doorbell: BorrowedFd<'_>) -> Result<Option<(Descriptor, Mapping)>> {
        if self.socket.is_none() {
            self.socket = self.connect()?;
        }
        let Some(socket) = self.socket.take() else {
            return Ok(None);
        };
        let files = [self.segment.as_fd(), doorbell];
        match packet::send(&socket, packet::HELLO, &[], &files) {
            Ok(()) => Ok(Some((socket, Mapping::whole(&self.segment, SEGMENT)?))),
            // This user has more descriptors in flight than `ulimit -n`, until peers take some.
            Err(Errno::TOOMANYREFS | Errno::AGAIN) => {
                self.socket = Some(socket);
                Ok(None)
            }
            Err(Errno::PIPE | Errno::CONNRESET) => is_dismissed(&socket).map(|_| None),
            Err(error) => Err(error).context("cannot pass shared memory to the peer"),
        }
    }

    /// A peer that tires of a silent socket says so before it looks for the secret a last time.
    /// So if it has said nothing once the secret is sent, it will keep this socket.
    fn knock(&self, socket: Descriptor) -> Result<Option<Descriptor>> {
        let sent = packet::send(&socket, packet::KNOCK, &self.peer.secret.to_le_bytes(), &[]);
        if is_dismissed(&socket)? {
            return Ok(None);
        }
        sent.context("cannot write to the peer's socket")?;
        Ok(Some(socket))
    }

    /// `None` while the peer's backlog is full.
    fn connect(&self) -> Result<Option<Descriptor>> {
        let socket = packet::socket()?;
        let mut outcome = net::connect(&socket, &self.peer.abstract_socket());
        if let (Err(Errno::CONNREFUSED), Some(path)) = (outcome, &self.path) {
            outcome = net::connect(&socket, &path_socket(path)?);
            if outcome == Err(Errno::CONNREFUSED) {
                // Its owner was killed, and the name is never used again.
                let _ = std::fs::remove_file(path);
            }
        }
        match outcome {
            Ok(()) => self.knock(socket),
            Err(Errno::AGAIN) => Ok(None),
            Err(Errno::CONNREFUSED | Errno::NOENT) => Err(Error::unreachable(
                "nothing listens on the peer's socket: its worker has ended, or it shares neither this network namespace nor shm.directory",
            )),
            Err(error) => Err(error).context("cannot connect to the peer's socket"),
        }
    }
}

/// Whether the peer has given up on this socket. A refusal, which is final, is an error.
fn is_dismissed(socket: &Descriptor) -> Result<bool> {
    let mut buffer = [0; packet::MAX_PACKET];
    match packet::read(socket, &mut buffer, net::RecvFlags::empty()) {
        Err(Errno::AGAIN) => Ok(false),
        Ok([packet::REFUSAL, reason @ ..]) => Err(packet::refusal(reason)),
        _ => Ok(true),
    }
}
