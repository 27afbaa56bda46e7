//! Accepting connections, and keeping stray clients from costing much.
//!
//! A peer sends as soon as its hello has left, and may exit long before it is accepted. So a hello
//! with the right secret is never thrown away. If this process lacks the descriptors or the memory to
//! keep the connection, it refuses the peer, which stops its sends, and still delivers the earlier ones.
#![forbid(unsafe_code)]

use crate::address::{Address, path_socket};
use crate::connection::Contact;
use crate::direction::SEGMENT;
use crate::doorbell::Doorbell;
use crate::mapping::Mapping;
use crate::packet::{self, MAX_FILES, MAX_PACKET};
use crate::poller::{Polled, Poller, Source, is_readable};
use polyrail_plugin_api::{Context, Error, LogLevel, Result, Status, log};
use polyrail_plugin_kit::Descriptor;
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::net::{self, RecvFlags, Shutdown, SocketAddrUnix};
use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// The most sockets kept that have not given the secret. A real peer that is dropped dials again.
const MAX_UNAUTHENTICATED: usize = 32;
const NEWCOMER_PATIENCE: Duration = Duration::from_secs(5);
/// How long peers wait for this process to free a descriptor before they are refused.
const SHORTAGE_PATIENCE: Duration = Duration::from_secs(2);
/// The most sockets accepted from one listener in one call.
const BATCH: usize = 32;
const OUT_OF_DESCRIPTORS: &str = "it is out of file descriptors; raise `ulimit -n`";

/// A peer that presented the secret.
pub struct Arrival {
    /// Or why the peer was refused.
    pub contact: Result<Contact>,
    pub segment: Mapping,
}

struct Newcomer {
    serial: u32,
    socket: Polled,
    since: Instant,
    /// What the peer was told, if it has been refused.
    refusal: Option<Error>,
}

impl Newcomer {
    /// Afterwards the peer can send nothing more, and what it has sent can still be read.
    fn refuse(&mut self, cause: Error) {
        if self.refusal.is_none() {
            log(LogLevel::WARN, format_args!("shm: refused a peer: {cause}"));
            refuse(&self.socket, cause.message());
            let _ = net::shutdown(&self.socket, Shutdown::Both);
            self.refusal = Some(cause);
        }
    }
}

pub struct Listener {
    poller: Poller,
    sockets: Vec<Polled>,
    path: Option<PathBuf>,
    secret: u128,
    unauthenticated: VecDeque<Newcomer>,
    /// Those that gave the secret, and whose hello may be held up by the limit on files in flight.
    trusted: Vec<Newcomer>,
    /// Those whose hello has come, and waits for a descriptor or memory.
    starved: Vec<Newcomer>,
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
            unauthenticated: VecDeque::new(),
            trusted: Vec::new(),
            starved: Vec::new(),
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
                match packet::accept(&self.sockets[index]) {
                    Ok(socket) => self.admit(socket, None),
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
        let refused = packet::accept(&self.sockets[index])
            .map(|socket| self.admit(socket, Some(out_of_descriptors())));
        self.restock();
        refused.is_ok()
    }

    fn admit(&mut self, socket: Descriptor, refusal: Option<Error>) {
        self.serial = self.serial.wrapping_add(1);
        let serial = self.serial;
        let mut newcomer = Newcomer {
            serial,
            socket: self.poller.adopt(socket),
            since: Instant::now(),
            refusal: None,
        };
        let watch = || newcomer.socket.watch(Source::Newcomer(serial)).err();
        if let Some(cause) = refusal.or_else(watch) {
            newcomer.refuse(cause);
        }
        self.unauthenticated.push_back(newcomer);
        self.hear(serial);
        if self.unauthenticated.len() > MAX_UNAUTHENTICATED {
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
            .unauthenticated
            .iter()
            .position(|known| known.serial == serial)
        else {
            return;
        };
        let mut buffer = [0; MAX_PACKET];
        let read = packet::read(
            &self.unauthenticated[index].socket,
            &mut buffer,
            RecvFlags::empty(),
        );
        if read == Err(Errno::AGAIN) {
            return;
        }
        let newcomer = self
            .unauthenticated
            .remove(index)
            .expect("it was just found");
        if let Ok([packet::KNOCK, secret @ ..]) = read {
            if secret.try_into().map(u128::from_le_bytes).ok() == Some(self.secret) {
                self.trusted.push(newcomer);
            } else {
                refuse(newcomer.socket, "the address has the wrong secret");
            }
        }
    }

    fn hear_hello(&mut self, serial: u32) {
        let Some(index) = self.trusted.iter().position(|known| known.serial == serial) else {
            return;
        };
        let mut kind = [0];
        match packet::read(&self.trusted[index].socket, &mut kind, RecvFlags::PEEK) {
            Err(Errno::AGAIN) => {}
            Ok([packet::HELLO]) => {
                let mut peer = self.trusted.swap_remove(index);
                peer.since = Instant::now();
                // If the hello has to wait, the socket stays readable, so it is retried by the clock.
                peer.socket.report_as(None);
                self.take_hello(peer);
            }
            _ => drop(self.trusted.swap_remove(index)),
        }
    }

    fn take_hello(&mut self, mut peer: Newcomer) {
        match self.take_files(&peer.socket) {
            Ok((segment, doorbell)) => {
                let socket = peer.socket;
                let contact = peer
                    .refusal
                    .map_or(Ok(Contact { socket, doorbell }), |cause| {
                        Err(Error::new(
                            cause.status(),
                            format_args!("this process refused the connection: {cause}"),
                        ))
                    });
                self.arrivals.push(Arrival { contact, segment });
            }
            Err(error) if error.status() == Status::EXHAUSTED => {
                if peer.since.elapsed() >= SHORTAGE_PATIENCE {
                    peer.refuse(error);
                }
                self.starved.push(peer);
            }
            Err(error) => peer.refuse(error),
        }
        self.restock();
    }

    /// The hello stays in the socket unless this succeeds.
    fn take_files(&mut self, socket: &Polled) -> Result<(Mapping, Option<Doorbell>)> {
        // A plain read would destroy the files that do not fit in the descriptor table.
        let peek =
            || packet::receive(socket, &mut [0], RecvFlags::PEEK).context("cannot read a hello");
        let mut hello = peek()?;
        if hello.truncated {
            hello.files.clear();
            self.spares.clear();
            hello = peek()?;
        }
        let segment = match hello.files.first() {
            Some(file) => Mapping::whole(file, SEGMENT)?,
            None if hello.truncated => return Err(out_of_descriptors()),
            None => return Err(Error::invalid("the hello came without shared memory")),
        };
        packet::read(socket, &mut [0], RecvFlags::empty()).context("cannot read a hello")?;
        // Without the doorbell, calls use the socket.
        let doorbell = hello.files.get(1).and_then(|file| Doorbell::map(file).ok());
        Ok((segment, doorbell))
    }

    /// Ends the oldest newcomer's wait. False if there is none.
    fn evict(&mut self) -> bool {
        let Some(oldest) = self.unauthenticated.front() else {
            return false;
        };
        // A peer whose secret is missed below will see this before it sends a hello.
        let _ = packet::send(&oldest.socket, packet::WAKE, &[], &[]);
        let serial = oldest.serial;
        self.hear(serial);
        self.unauthenticated.retain(|known| known.serial != serial);
        true
    }

    /// Does what waits on the clock.
    pub fn tick(&mut self, now: Instant) {
        let overdue = |oldest: &Newcomer| now - oldest.since > NEWCOMER_PATIENCE;
        while self.unauthenticated.front().is_some_and(overdue) {
            self.evict();
        }
        for peer in std::mem::take(&mut self.starved) {
            self.take_hello(peer);
        }
        if self.short_since.is_some() {
            self.accept();
        }
        // Another thread may have taken their numbers while they were given up.
        self.restock();
    }

    /// Whether a peer is waiting for [`tick`](Self::tick).
    pub fn is_short(&self) -> bool {
        self.short_since.is_some() || !self.starved.is_empty()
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
            while packet::accept(socket).is_ok() {}
        }
    }
}

fn out_of_descriptors() -> Error {
    Error::new(Status::EXHAUSTED, OUT_OF_DESCRIPTORS)
}

/// Tells the connector why its socket is about to close.
pub fn refuse(socket: impl AsFd, reason: &str) {
    let _ = packet::send(socket, packet::REFUSAL, reason.as_bytes(), &[]);
}
