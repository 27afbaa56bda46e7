//! Reading and writing a peer's registered memory by cross-memory attach.
//!
//! A reader fetches the owner's [record](record) of the registration after the data, in the same
//! call, and discards the data unless it matches. A writer must look first, under a [claim](gate).

mod gate;
mod record;

use crate::direction::GateWords;
use crate::{Shm, interface::ShmInterface, peer, poller::Polled};
use gate::{Claims, OpenGate};
use polyrail_plugin_api::optional::{Access, OneSided, OneSidedInfo, Transfer};
use polyrail_plugin_api::{ConnectionId, Context, Error, Result, Sent, Status};
use record::Record;
use rustix::process::{Pid, geteuid};
use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::Arc;

pub use gate::Gates;

/// A transfer runs inside the call, so this bounds how long it keeps the worker.
const LONGEST: usize = 4 << 20;

/// One connection's part in this.
pub struct Cma {
    pid: Pid,
    /// Only between processes of one user. Another user could steer a write into a program that it
    /// has started with more rights than its own.
    writing: Option<Writing>,
}

struct Writing {
    claims: Claims,
    /// The records that were found in place, and the owner's count of releases at that time.
    checked: (BTreeSet<Record>, u64),
    _gate: OpenGate,
}

impl Cma {
    /// `None` if the peer is in another PID namespace.
    pub fn new(
        gates: &Arc<Gates>,
        socket: &Arc<Polled>,
        [outgoing, incoming]: [GateWords; 2],
    ) -> Option<Self> {
        let (pid, user) = peer::identity(socket.as_fd())?;
        let open = || gates.open(incoming, pid, socket.clone());
        let gate = (user == geteuid().as_raw()).then(open).flatten();
        let writing = gate.map(|_gate| Writing {
            claims: Claims::new(outgoing),
            checked: Default::default(),
            _gate,
        });
        Some(Self { pid, writing })
    }

    fn put(&mut self, transfer: &Transfer<'_>) -> Result<()> {
        let (address, length) = (transfer.remote_address, transfer.length);
        let record = record::allowing(transfer.remote_key, address, length, Access::REMOTE_WRITE)?;
        let Writing {
            claims,
            checked: (known, known_at),
            ..
        } = (self.writing.as_mut()).ok_or_else(|| denied("the peer is another user's"))?;
        let (claim, epoch) = claims.make(address, length).ok_or_else(|| {
            denied("the peer has not accepted the connection, or has shm.cma off")
        })?;
        let [.., guard] = record;
        if guard != claim.guard() {
            return Err(denied(
                "the key is of another context in the peer's process",
            ));
        }
        if std::mem::replace(known_at, epoch) != epoch {
            known.clear();
        }
        if !known.contains(&record) {
            // SAFETY: the range is empty.
            unsafe { read(self.pid, range(0, 0), 0, &record) }?;
            known.insert(record);
        }
        let for_guard = 0_u8;
        let local = [
            range((&raw const for_guard).expose_provenance(), 1),
            range(transfer.local.expose_provenance(), length),
        ];
        let pid = self.pid.as_raw_nonzero().get();
        // SAFETY: the call only reads this process's memory, and the claim keeps its ranges mapped.
        let count =
            unsafe { libc::process_vm_writev(pid, local.as_ptr(), 2, claim.ranges(), 2, 0) };
        match counted(count)? == 1 + length {
            true => Ok(()),
            false => Err(Error::unavailable(
                "the peer is releasing memory, or has not mapped this for writing",
            )),
        }
    }

    fn get(&mut self, transfer: &Transfer<'_>) -> Result<()> {
        let (address, length) = (transfer.remote_address, transfer.length);
        let record = record::allowing(transfer.remote_key, address, length, Access::REMOTE_READ)?;
        let local = range(transfer.local.expose_provenance(), length);
        // SAFETY: the host lends the local memory for the transfer.
        unsafe { read(self.pid, local, address, &record) }
    }
}

fn range(address: usize, iov_len: usize) -> libc::iovec {
    libc::iovec {
        iov_base: std::ptr::with_exposed_provenance_mut(address),
        iov_len,
    }
}

/// Fills `local` from the peer's `address`, and then checks that it still has the record.
///
/// # Safety
/// `local` must be free to be written.
unsafe fn read(pid: Pid, local: libc::iovec, address: u64, expected: &Record) -> Result<()> {
    let (mut found, size) = (Record::default(), size_of::<Record>());
    let remote = [
        range(address as usize, local.iov_len),
        range(expected[0] as usize, size),
    ];
    let local = [local, range(found.as_mut_ptr().expose_provenance(), size)];
    let pid = pid.as_raw_nonzero().get();
    // SAFETY: the caller's promise, and `found` is ours.
    counted(unsafe { libc::process_vm_readv(pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) })?;
    // All zeros are what an erased record and a failed read leave.
    match found == *expected && found != Record::default() {
        true => Ok(()),
        false => Err(denied(
            "the peer's memory is not registered under that key, or not mapped",
        )),
    }
}

/// The bytes that the last system call moved. It stops at memory that is not mapped.
fn counted(result: isize) -> Result<usize> {
    let error = std::io::Error::last_os_error();
    match (usize::try_from(result), error.raw_os_error()) {
        (Ok(count), _) => Ok(count),
        (_, Some(libc::EFAULT)) => Ok(0),
        (_, Some(libc::ESRCH)) => Err(Error::unreachable("the peer's process ended")),
        (_, Some(libc::EPERM | libc::EACCES | libc::ENOSYS)) => Err(denied(
            "the kernel forbids access to the peer's memory (another user, kernel.yama.ptrace_scope or a sandbox)",
        )),
        _ => Err(error).context("cannot reach the peer's memory"),
    }
}

fn denied(reason: &str) -> Error {
    Error::new(Status::DENIED, reason)
}

fn transfer(
    interface: &mut ShmInterface,
    id: ConnectionId,
    run: impl FnOnce(&mut Cma) -> Result<()>,
) -> Result<Sent> {
    if interface.gates.is_none() {
        return Err(denied("shm.cma is off"));
    }
    let Some(connection) = interface.live_connection(id)? else {
        return Ok(Sent::WouldBlock);
    };
    let cma = (connection.cma()).ok_or_else(|| denied("the peer is in another PID namespace"))?;
    run(cma).map(|()| Sent::Taken)
}

impl OneSided for Shm {
    fn one_sided_info(&self, _: usize) -> OneSidedInfo {
        if self.gates.is_none() {
            return OneSidedInfo::default();
        }
        OneSidedInfo {
            max_put: LONGEST,
            max_get: LONGEST,
            latency_ns: self.cma_cost.0,
            bandwidth: self.cma_cost.1,
            ..OneSidedInfo::default()
        }
    }

    fn put(interface: &mut ShmInterface, id: ConnectionId, put: Transfer<'_>) -> Result<Sent> {
        transfer(interface, id, |cma| cma.put(&put))
    }

    fn get(interface: &mut ShmInterface, id: ConnectionId, get: Transfer<'_>) -> Result<Sent> {
        transfer(interface, id, |cma| cma.get(&get))
    }
}
