//! Reading a peer's registered memory by cross-memory attach.
//!
//! The kernel knows nothing of registrations. So the owner keeps a record of each, a key is a copy
//! of that record, and a reader fetches the record after the data, in the same call. If it still
//! matches, the data was read from the right process while it was registered. A write could not be
//! taken back in this way, so there is no put.

use crate::{Shm, interface::ShmInterface};
use polyrail_plugin_api::optional::{
    Access, MemoryKind, OneSided, OneSidedInfo, Region, Registrar, Registration, Transfer,
};
use polyrail_plugin_api::{ConnectionId, Context, Error, Result, Sent, Status};
use std::sync::atomic::{AtomicU64, Ordering, fence};

/// A get runs inside the call, so this bounds how long it keeps the worker.
const MAX_GET: usize = 4 << 20;
/// The record's own address, a number that no other record has, and the start and length of what may be read.
type Record = [u64; 4];

pub struct Registered(Box<[AtomicU64; 4]>);

impl Registrar for Shm {
    type Registration = Registered;

    fn register(&self, _: usize, region: &Region) -> Result<Registered> {
        if region.kind == MemoryKind::DEVICE {
            return Err(Error::invalid(
                "shm cannot register an accelerator's memory",
            ));
        }
        let record = Box::<[AtomicU64; 4]>::default();
        if region.access.contains(Access::REMOTE_READ) {
            let place = record.as_ptr().expose_provenance() as u64;
            let values = [
                place,
                self.next_record.fetch_add(1, Ordering::Relaxed),
                region.address as u64,
                region.length as u64,
            ];
            for (word, value) in record.iter().zip(values) {
                word.store(value, Ordering::Release);
            }
        }
        Ok(Registered(record))
    }
}

impl Registration for Registered {
    fn local_key(&self) -> Vec<u8> {
        Vec::new()
    }

    fn remote_key(&self) -> Vec<u8> {
        let words = self.0.each_ref().map(|word| word.load(Ordering::Relaxed));
        words.map(u64::to_le_bytes).as_flattened().to_vec()
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        for word in self.0.iter() {
            // SAFETY: the word is ours. Volatile, as the compiler cannot know that others read it.
            unsafe { word.as_ptr().write_volatile(0) };
        }
        fence(Ordering::SeqCst);
    }
}

impl OneSided for Shm {
    fn one_sided_info(&self, _: usize) -> OneSidedInfo {
        if !self.cma {
            return OneSidedInfo::default();
        }
        OneSidedInfo {
            max_get: MAX_GET,
            latency_ns: self.cma_cost.0,
            bandwidth: self.cma_cost.1,
            ..OneSidedInfo::default()
        }
    }

    fn put(_: &mut ShmInterface, _: ConnectionId, _: Transfer<'_>) -> Result<Sent> {
        Err(Error::unavailable("shm has no put"))
    }

    fn get(
        interface: &mut ShmInterface,
        connection: ConnectionId,
        transfer: Transfer<'_>,
    ) -> Result<Sent> {
        if !interface.cma {
            return Err(denied("shm.cma is off"));
        }
        let Some(link) = interface.live_link(connection)? else {
            return Ok(Sent::WouldBlock);
        };
        let pid = link
            .pid
            .ok_or_else(|| denied("the peer is in another PID namespace"))?;
        let expected = parse_key(transfer.remote_key)
            .ok_or_else(|| Error::invalid("the remote key is damaged"))?;
        let [place, _, start, length] = expected;
        let offset = transfer.remote_address.checked_sub(start);
        let end = offset.and_then(|offset| offset.checked_add(transfer.length as u64));
        if end.is_none_or(|end| end > length) {
            return Err(denied("the remote key does not allow reading that range"));
        }

        let mut found = Record::default();
        let range = |address: usize, iov_len| libc::iovec {
            iov_base: std::ptr::with_exposed_provenance_mut(address),
            iov_len,
        };
        let ranges = |data, record| {
            [
                range(data, transfer.length),
                range(record, size_of::<Record>()),
            ]
        };
        let local = ranges(
            transfer.local.expose_provenance(),
            found.as_mut_ptr().expose_provenance(),
        );
        let remote = ranges(transfer.remote_address as usize, place as usize);
        // SAFETY: the host lends the local memory for the transfer, and `found` is ours.
        let read = unsafe {
            libc::process_vm_readv(
                pid.as_raw_nonzero().get(),
                local.as_ptr(),
                2,
                remote.as_ptr(),
                2,
                0,
            )
        };
        if read < 0 {
            let error = std::io::Error::last_os_error();
            match error.raw_os_error() {
                Some(libc::EFAULT) => {}
                Some(libc::ESRCH) => return Err(Error::unreachable("the peer's process ended")),
                Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => {
                    return Err(denied(
                        "the kernel forbids reading the peer's memory (another user, kernel.yama.ptrace_scope or a sandbox)",
                    ));
                }
                _ => return Err(error).context("cannot read the peer's memory"),
            }
        }
        if found != expected {
            return Err(denied(
                "the peer's memory is not registered under that key, or not mapped",
            ));
        }
        Ok(Sent::Taken)
    }
}

fn parse_key(key: &[u8]) -> Option<Record> {
    let ([place, number, start, length], []) = key.as_chunks() else {
        return None;
    };
    Some([place, number, start, length].map(|word| u64::from_le_bytes(*word)))
}

fn denied(reason: &str) -> Error {
    Error::new(Status::DENIED, reason)
}
