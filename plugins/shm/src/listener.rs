//! Accepting connections, and keeping stray clients from costing much.
#![forbid(unsafe_code)]

use crate::address::{Address, path_socket};
use crate::doorbell::Doorbell;
use crate::lane::SEGMENT;
use crate::mapping::Mapping;
use crate::packet::{self, MAX_FILES, MAX_PACKET, SOCKET_FLAGS};
use crate::poller::{Polled, Poller, Source, is_readable};
use polyrail_plugin_api::{Context, Error, LogLevel, Result, log};
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::net::{self, RecvFlags, Shutdown, SocketAddrUnix};
use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// The most sockets kept that have not given the secret. A real peer that is dropped dials again.
const MAX_STRANGERS: usize = 32;
const STRANGER_PATIENCE: Duration = Duration::from_secs(5);
/// How long peers wait for this process to free a descriptor before they are refused.
const SHORTAGE_PATIENCE: Duration = Duration::from_secs(2);
/// The most sockets accepted from one listener in one call.
const BATCH: usize = 32;
const OUT_OF_DESCRIPTORS: &str = "it is out of file descriptors; raise `ulimit -n`";

/// A peer that presented the secret.
pub struct Arrival {
    pub socket: Polled,
    pub segment: Mapping,
    pub doorbell: Doorbell,
}

struct Stranger {
    serial: u32,
    socket: Polled,
    since: Instant,
}

pub struct Listener {
    poller: Poller,
    sockets: Vec<Polled>,
    path: Option<PathBuf>,
    secret: u128,
    strangers: VecDeque<Stranger>,
    /// Those that gave the secret, and whose hello may be held up by the limit on files in flight.
    trusted: Vec<Stranger>,
    serial: u32,
    /// Descriptors to give up, so that a hello's files can be received at the limit.
    spares: Vec<OwnedFd>,
    /// Since when accepting has failed for want of descriptors or memory.
    short_since: Option<Instant>,
    pub arrivals: Vec<Arrival>,
}

impl Listener {
    pub fn open(poller: &Poller, address: &Address, directory: Option<&Path>) -> Result<Self> {
        let mut listener = Self {
            poller: poller.clone(),
            sockets: Vec::new(),
            path: address.path(directory),
            secret: address.secret,
            strangers: VecDeque::new(),
            trusted: Vec::new(),
            serial: 0,
            spares: Vec::new(),
            short_since: None,
            arrivals: Vec::new(),
        };
        listener.listen(&address.abstract_socket(), "cannot listen on a Unix socket")?;
        if let Some(path) = listener.path.clone() {
            let action = format!("cannot listen on {} (see shm.directory)", path.display());
            listener.listen(&path_socket(&path)?, &action)?;
            // The folder's mode and the secret decide who may connect.
            std::fs::set_permissions(&path, PermissionsExt::from_mode(0o666)).context(action)?;
        }
        listener.restock();
        Ok(listener)
    }

    fn listen(&mut self, name: &SocketAddrUnix, action: &str) -> Result<()> {
        let socket = packet::socket()?;
        net::bind(&socket, name).context(action)?;
        net::listen(&socket, i32::MAX).context(action)?;
        self.sockets
            .push(self.poller.add(socket, Source::Listener)?);
        Ok(())
    }

    fn restock(&mut self) {
        let missing = MAX_FILES - self.spares.len();
        let spares = (0..missing).map_while(|_| fcntl_dupfd_cloexec(&self.poller, 0).ok());
        self.spares.extend(spares);
    }

    /// Takes waiting sockets. Those that have said hello join [`arrivals`](Self::arrivals).
    pub fn accept(&mut self) {
        let mut short = false;
        for index in 0..self.sockets.len() {
            for _ in 0..BATCH {
                match net::accept_with(&self.sockets[index], SOCKET_FLAGS) {
                    Ok(socket) => self.admit(socket),
                    Err(Errno::AGAIN) => break,
                    // At the limit, accept fails even if nobody is waiting.
                    Err(_) if !is_readable(&self.sockets[index]) => break,
                    Err(_) if self.evict() => {}
                    Err(_) => {
                        short = true;
                        if !self.refuse_overdue(index) {
                            break;
                        }
                    }
                }
            }
        }
        self.note_shortage(short);
    }

    /// While short, the listeners stay readable, so they are retried by the clock instead.
    fn note_shortage(&mut self, short: bool) {
        if short == self.short_since.is_some() {
            return;
        }
        if short {
            log(
                LogLevel::WARN,
                format_args!("shm: this process cannot accept a peer: {OUT_OF_DESCRIPTORS}"),
            );
        }
        self.short_since = short.then(Instant::now);
        for socket in &self.sockets {
            socket.report_as((!short).then_some(Source::Listener));
        }
    }

    fn refuse_overdue(&mut self, index: usize) -> bool {
        if self
            .short_since
            .is_none_or(|since| since.elapsed() < SHORTAGE_PATIENCE)
        {
            return false;
        }
        self.spares.clear();
        let refused = net::accept_with(&self.sockets[index], SOCKET_FLAGS)
            .map(|socket| refuse(socket, OUT_OF_DESCRIPTORS));
        self.restock();
        refused.is_ok()
    }

    fn admit(&mut self, socket: OwnedFd) {
        self.serial = self.serial.wrapping_add(1);
        let serial = self.serial;
        match self.poller.add(socket, Source::Stranger(serial)) {
            Ok(socket) => self.strangers.push_back(Stranger {
                serial,
                socket,
                since: Instant::now(),
            }),
            Err(error) => log(LogLevel::WARN, format_args!("shm: {error}")),
        }
        self.hear(serial);
        if self.strangers.len() > MAX_STRANGERS {
            self.evict();
        }
    }

    /// Reads what has come on a socket that is not yet a connection.
    pub fn hear(&mut self, serial: u32) {
        self.hear_knock(serial);
        self.hear_hello(serial);
    }

    fn hear_knock(&mut self, serial: u32) {
        let Some(index) = self
            .strangers
            .iter()
            .position(|known| known.serial == serial)
        else {
            return;
        };
        // A read with no room for files keeps a stray client's out of this process.
        let mut buffer = [0; MAX_PACKET];
        let read = rustix::io::read(&self.strangers[index].socket, &mut buffer);
        if read == Err(Errno::AGAIN) {
            return;
        }
        let stranger = self.strangers.remove(index).expect("it was just found");
        if let Ok([packet::KNOCK, secret @ ..]) = read.map(|length| &buffer[..length]) {
            if secret.try_into().map(u128::from_le_bytes).ok() == Some(self.secret) {
                self.trusted.push(stranger);
            } else {
                refuse(stranger.socket, "the address has the wrong secret");
            }
        }
    }

    fn hear_hello(&mut self, serial: u32) {
        let Some(index) = self.trusted.iter().position(|known| known.serial == serial) else {
            return;
        };
        let mut kind = [0];
        if net::recv(&self.trusted[index].socket, &mut kind, RecvFlags::PEEK) == Err(Errno::AGAIN) {
            return;
        }
        let Stranger { socket, .. } = self.trusted.swap_remove(index);
        if kind != [packet::HELLO] {
            return;
        }
        match self.take_files(&socket) {
            Ok((segment, doorbell)) => self.arrivals.push(Arrival {
                socket,
                segment,
                doorbell,
            }),
            Err(error) => {
                log(LogLevel::WARN, format_args!("shm: refused a peer: {error}"));
                refuse(socket, error.message());
            }
        }
        self.restock();
    }

    fn take_files(&mut self, socket: &Polled) -> Result<(Mapping, Doorbell)> {
        // A plain read would destroy the files that do not fit in the descriptor table.
        let peek =
            || packet::receive(socket, &mut [0], RecvFlags::PEEK).context("cannot read a hello");
        let mut hello = peek()?;
        if hello.truncated {
            hello.files.clear();
            self.spares.clear();
            hello = peek()?;
        }
        net::recv(socket, &mut [0], RecvFlags::empty()).context("cannot read a hello")?;
        match &hello.files[..] {
            [segment, doorbell] => {
                Ok((Mapping::whole(segment, SEGMENT)?, Doorbell::map(doorbell)?))
            }
            _ if hello.truncated => Err(Error::failed(OUT_OF_DESCRIPTORS)),
            _ => Err(Error::invalid("the hello came without shared memory")),
        }
    }

    /// Ends the oldest stranger's wait. False if there is none.
    fn evict(&mut self) -> bool {
        let Some(oldest) = self.strangers.front() else {
            return false;
        };
        // A peer whose secret is missed below will see this before it sends a hello.
        let _ = packet::send(&oldest.socket, packet::WAKE, &[], &[]);
        let serial = oldest.serial;
        self.hear(serial);
        self.strangers.retain(|known| known.serial != serial);
        true
    }

    /// Does what waits on the clock.
    pub fn tick(&mut self, now: Instant) {
        let overdue = |oldest: &Stranger| now - oldest.since > STRANGER_PATIENCE;
        while self.strangers.front().is_some_and(overdue) {
            self.evict();
        }
        if self.is_short() {
            self.accept();
        }
    }

    /// Whether a peer is waiting for [`tick`](Self::tick).
    pub fn is_short(&self) -> bool {
        self.short_since.is_some()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.poller.is_inherited() {
            return;
        }
        if let Some(path) = &self.path {
            let _ = std::fs::remove_file(path);
        }
        // A forked child's copy of the listener would keep the peers in its backlog waiting.
        for socket in &self.sockets {
            let _ = net::shutdown(socket, Shutdown::Both);
            while net::accept_with(socket, SOCKET_FLAGS).is_ok() {}
        }
    }
}

/// Tells the connector why, and closes the socket.
pub fn refuse(socket: impl AsFd, reason: &str) {
    let _ = packet::send(socket, packet::REFUSAL, reason.as_bytes(), &[]);
}
