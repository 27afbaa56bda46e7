//! One connection's TLS session, between the frames and the socket.
//!
//! Records are sealed and opened in a buffer that the interface's connections share. A connection
//! keeps only a record that has partly arrived, and what a full socket did not take.

use crate::{causes, certificates};
use parking_lot::Mutex;
use polyrail_plugin_api::{LogLevel, Result, copy, log};
use polyrail_tcp_transport::tunnel::{Received, Tunnel};
use rustix::io::{self, Errno};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use rustls::client::{ClientConnectionData, UnbufferedClientConnection};
use rustls::server::{ServerConnectionData, UnbufferedServerConnection};
use rustls::unbuffered::{ConnectionState, EncodeError, UnbufferedStatus, WriteTraffic};
use rustls::{CommonState, unbuffered::EncodeTlsData};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{io::IoSlice, net::SocketAddr, os::fd::BorrowedFd, sync::Arc};

/// The most that one record holds, and more than it adds.
const RECORD: usize = 16 << 10;
const OVERHEAD: usize = 512;
/// The bytes that are sealed for one write. The peer opens them while the next are sealed.
const BURST: usize = 8 * RECORD;
/// A shorter part of a write shares a record with its neighbours, at the price of a copy.
const LEAST_ALONE: usize = RECORD / 2;
/// What a read asks for, at the least and at the most.
const READS: (usize, usize) = (5 * RECORD, 16 * RECORD);
/// The most that may wait for its end: a message of the handshake, which rustls holds to 64 KiB.
const MOST_PARTIAL: usize = 6 * RECORD;
/// A stranger must not fill the log, so later refusals are not warnings.
const MOST_WARNINGS: u32 = 8;

/// What an interface's sessions share. Calls on an interface come one at a time, so nobody waits.
#[derive(Default)]
pub struct Shared {
    buffers: Mutex<Buffers>,
    warnings: AtomicU32,
}

#[derive(Default)]
struct Buffers {
    records: Vec<u8>,
    gathered: Vec<u8>,
}

/// A client or a server, which rustls gives no trait in common.
pub trait Side: Send {
    type Data;

    fn state(&self) -> &CommonState;

    fn process<'c, 'i>(&'c mut self, input: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, Self::Data>;
}

macro_rules! sides {
    ($($side:ty => $data:ty),*) => {$(
        impl Side for $side {
            type Data = $data;

            fn state(&self) -> &CommonState {
                self
            }

            fn process<'c, 'i>(&'c mut self, input: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, $data> {
                self.process_tls_records(input)
            }
        }
    )*};
}

sides!(UnbufferedClientConnection => ClientConnectionData, UnbufferedServerConnection => ServerConnectionData);

pub struct Session<S> {
    tls: S,
    /// Where an accepted connection came from. Nobody else hears why its handshake failed.
    caller: Option<SocketAddr>,
    shared: Arc<Shared>,
    /// Input that rustls has seen and cannot use yet. It must be shown again in every call.
    partial: Vec<u8>,
    /// Records that the socket has yet to take, from the offset `taken`.
    unsent: Vec<u8>,
    taken: usize,
    /// The bytes of frames in those records, which the next write begins with.
    sealed: usize,
    is_open: bool,
    name: String,
    fault: Option<String>,
}

impl<S: Side> Session<S> {
    pub fn new(tls: S, caller: Option<SocketAddr>, shared: &Arc<Shared>) -> Result<Self> {
        let records = &mut shared.buffers.lock().records;
        records.try_reserve_exact(MOST_PARTIAL + READS.1 - records.len())?;
        records.resize(MOST_PARTIAL + READS.1, 0);
        let mut session = Self {
            tls,
            caller,
            shared: shared.clone(),
            partial: Vec::new(),
            unsent: Vec::new(),
            taken: 0,
            sealed: 0,
            is_open: false,
            name: String::new(),
            fault: None,
        };
        // This makes a client's first message.
        session.digest(&mut [], &mut |_| {});
        Ok(session)
    }

    /// Gives rustls all that it can use of `input`, and keeps the rest.
    fn digest(&mut self, mut input: &mut [u8], deliver: &mut impl FnMut(&[u8])) {
        loop {
            let UnbufferedStatus { mut discard, state } = self.tls.process(input);
            let outcome = match state {
                Ok(ConnectionState::ReadTraffic(mut traffic)) => {
                    while let Some(Ok(record)) = traffic.next_record() {
                        discard += record.discard;
                        deliver(record.payload);
                    }
                    Ok(true)
                }
                Ok(ConnectionState::EncodeTlsData(message)) => {
                    append(message, &mut self.unsent);
                    Ok(true)
                }
                Ok(ConnectionState::TransmitTlsData(queued)) => {
                    queued.done();
                    Ok(true)
                }
                Ok(ConnectionState::BlockedHandshake | ConnectionState::WriteTraffic(_)) => {
                    Ok(false)
                }
                Ok(_) => Err("the peer closed it".to_owned()),
                Err(error) => Err(causes::explain(&error)),
            };
            input = &mut input[discard..];
            match outcome {
                Ok(true) => {}
                Ok(false) if input.len() <= MOST_PARTIAL => break,
                Ok(false) => return self.fail("its handshake is too long".to_owned()),
                Err(cause) => return self.fail(cause),
            }
        }
        // An idle connection holds no buffer.
        match input.is_empty() {
            true => self.partial = Vec::new(),
            false => (*input).clone_into(&mut self.partial),
        }
        if !self.is_open && !self.tls.state().is_handshaking() {
            self.is_open = true;
            self.name = (self.certificate().and_then(certificates::name_in)).unwrap_or_default();
        }
    }

    fn certificate(&self) -> Option<&[u8]> {
        Some(self.tls.state().peer_certificates()?.first()?)
    }

    #[cold]
    fn fail(&mut self, cause: String) {
        // An alert tells the peer why. rustls hands it over before it looks at any input.
        while self.tls.state().wants_write()
            && let Ok(ConnectionState::EncodeTlsData(alert)) = self.tls.process(&mut []).state
        {
            append(alert, &mut self.unsent);
        }
        if let Some(caller) = self.caller {
            let is_early = self.shared.warnings.fetch_add(1, Relaxed) < MOST_WARNINGS;
            let level = if is_early {
                LogLevel::WARN
            } else {
                LogLevel::INFO
            };
            log(
                level,
                format_args!("tls: dropped the connection from {caller}: {cause}"),
            );
        }
        self.fault = Some(cause);
    }

    /// Seals about a [`BURST`] from the front of `parts`. Gives how many bytes, and how long their
    /// records are.
    fn seal(&mut self, parts: &mut Parts<'_>, buffers: &mut Buffers) -> io::Result<(usize, usize)> {
        let status = self.tls.process(&mut self.partial);
        let sealed = match (status.discard, status.state) {
            (0, Ok(ConnectionState::WriteTraffic(traffic))) => seal_burst(traffic, parts, buffers),
            _ => None,
        };
        sealed.ok_or_else(|| {
            self.fail("its session can encrypt no more".to_owned());
            Errno::PROTO
        })
    }
}

fn append<Data>(mut message: EncodeTlsData<'_, Data>, unsent: &mut Vec<u8>) {
    let start = unsent.len();
    while let Err(EncodeError::InsufficientSize(need)) = message.encode(&mut unsent[start..]) {
        unsent.resize(start + need.required_size, 0);
    }
}

/// What is left of a write.
struct Parts<'a> {
    first: &'a [u8],
    rest: &'a [IoSlice<'a>],
}

impl<'a> Parts<'a> {
    /// The length of the first part that is not empty, or 0 at the end.
    fn peek(&mut self) -> usize {
        while let ([], [next, rest @ ..]) = (self.first, self.rest) {
            (self.first, self.rest) = (next, rest);
        }
        self.first.len()
    }

    /// Up to `most` bytes of that part.
    fn take(&mut self, most: usize) -> &'a [u8] {
        let length = self.peek().min(most);
        self.first.split_off(..length).unwrap_or_default()
    }
}

fn seal_burst<Data>(
    mut traffic: WriteTraffic<'_, Data>,
    parts: &mut Parts<'_>,
    Buffers { records, gathered }: &mut Buffers,
) -> Option<(usize, usize)> {
    let (mut sealed, mut length) = (0, 0);
    while sealed < BURST && parts.peek() > 0 {
        let bytes = if parts.peek() >= LEAST_ALONE || parts.rest.is_empty() {
            parts.take((BURST - sealed).next_multiple_of(RECORD))
        } else {
            gathered.clear();
            while (1..LEAST_ALONE).contains(&parts.peek()) && gathered.len() < RECORD {
                gathered.extend_from_slice(parts.take(RECORD - gathered.len()));
            }
            &gathered[..]
        };
        length += traffic.encrypt(bytes, &mut records[length..]).ok()?;
        sealed += bytes.len();
    }
    Some((sealed, length))
}

impl<S: Side> Tunnel for Session<S> {
    fn is_open(&self) -> bool {
        self.is_open
    }

    fn longest_record(&self) -> usize {
        RECORD
    }

    fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    fn flush(&mut self, socket: BorrowedFd) -> io::Result<()> {
        if self.has_unsent() {
            self.taken += send(socket, &self.unsent[self.taken..], SendFlags::NOSIGNAL)?;
            if self.taken < self.unsent.len() {
                return Err(Errno::AGAIN);
            }
            (self.unsent, self.taken) = (Vec::new(), 0);
        }
        Ok(())
    }

    fn write(&mut self, socket: BorrowedFd, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.flush(socket)?;
        let (mut written, mut parts) = (
            0,
            Parts {
                first: &[],
                rest: parts,
            },
        );
        let sealed = std::mem::take(&mut self.sealed);
        while written < sealed && parts.peek() > 0 {
            written += parts.take(sealed - written).len();
        }
        let shared = self.shared.clone();
        let buffers = &mut *shared.buffers.lock();
        while parts.peek() > 0 {
            let (sealed, length) = self.seal(&mut parts, buffers)?;
            let records = &buffers.records[..length];
            let count = match send(socket, records, SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN | Errno::INTR) => 0,
                count => count?,
            };
            if count < length {
                (self.unsent.try_reserve_exact(length - count)).map_err(|_| Errno::NOMEM)?;
                self.unsent.extend_from_slice(&records[count..]);
                self.sealed = sealed;
                break;
            }
            written += sealed;
        }
        Ok(written)
    }

    fn read(
        &mut self,
        socket: BorrowedFd,
        room: &mut [u8],
        spill: &mut [u8],
    ) -> io::Result<Option<Received>> {
        if self.fault.is_some() {
            return Err(Errno::PROTO);
        }
        let shared = self.shared.clone();
        let records = &mut shared.buffers.lock().records;
        // What lies beyond the room is copied once more. A record that had begun to arrive must fit too.
        let wanted = (room.len() + OVERHEAD).clamp(READS.0, READS.1);
        let wanted = wanted.min(room.len() + spill.len() - RECORD - OVERHEAD);
        let target = &mut records[MOST_PARTIAL..][..wanted];
        let count = match recv(socket, target, RecvFlags::empty()) {
            // A greeting that is still unsent shows that it never connected, for the socket's own reason.
            Ok((0, _)) | Err(Errno::CONNRESET)
                if !self.is_open && self.caller.is_none() && !self.has_unsent() =>
            {
                let cause = "the peer closed it during the handshake; it has exited, or uses tcp in place of tls";
                self.fail(cause.to_owned());
                return Err(Errno::PROTO);
            }
            Ok((0, _)) => return Ok(None),
            read => read?.0,
        };
        let input = &mut records[MOST_PARTIAL - self.partial.len()..MOST_PARTIAL + count];
        input[..self.partial.len()].copy_from_slice(&self.partial);
        let mut length = 0;
        self.digest(input, &mut |bytes| {
            let free = room.len().saturating_sub(length);
            let (placed, rest) = bytes.split_at(bytes.len().min(free));
            let start = room.len() - free;
            copy::slice(&mut room[start..][..placed.len()], placed);
            copy::slice(&mut spill[length - start..][..rest.len()], rest);
            length += bytes.len();
        });
        // The handshake's next flight, or an alert, leaves now. The connection retries it if need be.
        if self.sealed == 0 || self.fault.is_some() {
            let _ = self.flush(socket);
        }
        let has_more = count == wanted;
        Ok(Some(Received { length, has_more }))
    }

    fn fault(&self) -> Option<&str> {
        self.fault.as_deref()
    }

    fn identity(&self) -> Option<(&str, &[u8])> {
        Some((&self.name, self.certificate().filter(|_| self.is_open)?))
    }
}
