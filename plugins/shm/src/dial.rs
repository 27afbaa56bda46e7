//! Handing a new segment to a peer, which need not be running.
#![forbid(unsafe_code)]

use crate::address::{Address, path_socket};
use crate::lane::SEGMENT;
use crate::mapping::{Mapping, sealed_file};
use crate::packet;
use polyrail_plugin_api::{Context, Error, Result};
use rustix::{fs::MemfdFlags, io::Errno, net};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

/// A connection whose hello has not left.
pub struct Dial {
    peer: Address,
    path: Option<PathBuf>,
    segment: OwnedFd,
    socket: Option<OwnedFd>,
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
    pub fn attempt(&mut self, doorbell: BorrowedFd<'_>) -> Result<Option<(OwnedFd, Mapping)>> {
        if self.socket.is_none() {
            self.socket = self.connect()?;
        }
        let Some(socket) = self.socket.take() else {
            return Ok(None);
        };
        let (secret, files) = (
            self.peer.secret.to_le_bytes(),
            [self.segment.as_fd(), doorbell],
        );
        match packet::send(&socket, packet::HELLO, &secret, &files) {
            Ok(()) => Ok(Some((socket, Mapping::whole(&self.segment, SEGMENT)?))),
            // This user has more descriptors in flight than `ulimit -n`, until peers take some.
            Err(Errno::TOOMANYREFS | Errno::AGAIN) => {
                self.socket = Some(socket);
                Ok(None)
            }
            // The peer took our silence for a stray client's.
            Err(Errno::PIPE | Errno::CONNRESET) => Ok(None),
            Err(error) => Err(error).context("cannot pass shared memory to the peer"),
        }
    }

    /// `None` while the peer's backlog is full.
    fn connect(&self) -> Result<Option<OwnedFd>> {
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
            Ok(()) => Ok(Some(socket)),
            Err(Errno::AGAIN) => Ok(None),
            Err(Errno::CONNREFUSED | Errno::NOENT) => Err(Error::unreachable(
                "nothing listens on the peer's socket: its worker has ended, or it shares neither this network namespace nor shm.directory",
            )),
            Err(error) => Err(error).context("cannot connect to the peer's socket"),
        }
    }
}
