//! Registration, put, get and atomics, checked as strictly as a NIC would.

use crate::dmabuf::Mapping;
use crate::interface::{Deferred, SimInterface};
use crate::network::{State, lock, unique};
use crate::transport::Sim;
use polyrail_plugin_api::optional::{
    Access, Atomic, AtomicInfo, AtomicOps, Atomics, MemoryKind, OneSided, OneSidedInfo, Region,
    Registrar, Registration, Transfer,
};
use polyrail_plugin_api::{Completion, ConnectionId, Error, Result, Sent, Status};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

/// Keys start with one of these, so neither kind passes for the other.
const LOCAL: u8 = b'L';
const REMOTE: u8 = b'R';
/// Local memory that a device of shared memory reaches with no key.
const KEYLESS: u8 = 0;

/// A live registration.
pub(crate) struct Grant {
    pub device: usize,
    region: Region,
    /// Where the bytes of GPU memory are.
    mapping: Option<Mapping>,
}

/// Under a lock of their own, since the host may deregister from inside an event.
pub(crate) type Grants = Arc<Mutex<BTreeMap<u64, Grant>>>;

pub(crate) struct Registered {
    grants: Grants,
    id: u64,
}

impl Registration for Registered {
    fn local_key(&self) -> Vec<u8> {
        [&[LOCAL], &self.id.to_le_bytes()[..]].concat()
    }

    fn remote_key(&self) -> Vec<u8> {
        [&[REMOTE], &self.id.to_le_bytes()[..]].concat()
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        lock(&self.grants)
            .remove(&self.id)
            .expect("it is registered");
    }
}

impl Registrar for Sim<true> {
    type Registration = Registered;

    fn register(&self, device: usize, &region: &Region) -> Result<Registered> {
        let by_dmabuf = region.length <= self.dmabuf && region.dmabuf >= 0;
        if region.length == 0 || (region.kind != MemoryKind::HOST && !by_dmabuf) {
            return Err(Error::invalid("the region is empty or not host memory"));
        }
        let mapping = by_dmabuf.then(|| Mapping::new(&region)).transpose()?;
        let (id, mut state) = (unique(), lock(&self.network));
        lock(&state.grants).insert(
            id,
            Grant {
                device,
                region,
                mapping,
            },
        );
        state.count(device).registrations += 1;
        let grants = state.grants.clone();
        Ok(Registered { grants, id })
    }
}

/// Memory that an operation names, with the right that it needs there.
pub(crate) struct Claim {
    kind: u8,
    key: Vec<u8>,
    address: usize,
    access: Access,
}

pub(crate) enum Action {
    BufferedPut(Vec<u8>),
    /// With the local address.
    BufferedGet(usize),
    Put(Claim),
    Get(Claim),
    Atomic(AtomicOps, u64, u64),
}

/// A put, get or atomic.
pub(crate) struct Request {
    pub device: usize,
    pub far_device: usize,
    pub length: usize,
    /// Whether the device claims an operation of this kind and length.
    pub supported: bool,
    pub remote: Claim,
    pub action: Action,
}

impl Request {
    /// Checks and does the operation. The lock on the grants keeps the regions registered meanwhile.
    pub fn perform(&self, state: &mut State) -> Result<u64> {
        let grants = state.grants.clone();
        let grants = lock(&grants);
        let checked = self.check(&grants);
        let counters = state.count(self.device);
        let (local, remote) = checked.map_err(|reason| {
            counters.violations += 1;
            Error::new(Status::DENIED, reason)
        })?;
        let (from, to, count) = match &self.action {
            Action::Put(_) | Action::BufferedPut(_) => (local, remote, &mut counters.puts),
            Action::Get(_) | Action::BufferedGet(_) => (remote, local, &mut counters.gets),
            &Action::Atomic(op, operand, compare) => {
                counters.atomics += 1;
                return Ok(self.update(remote, |word| match op {
                    AtomicOps::ADD => word.wrapping_add(operand),
                    AtomicOps::AND => word & operand,
                    AtomicOps::OR => word | operand,
                    AtomicOps::XOR => word ^ operand,
                    AtomicOps::COMPARE_SWAP if word != compare => word,
                    _ => operand,
                }));
            }
        };
        *count += 1;
        counters.one_sided_bytes += self.length as u64;
        // SAFETY: both ranges lie in registered regions that allow this access, or the local one is
        // the request's own or lent for it.
        unsafe { (to as *mut u8).copy_from(from as *const u8, self.length) };
        Ok(0)
    }

    /// Does at most the first `most` bytes, unless the whole is forbidden, and says how many.
    pub fn perform_front(&mut self, state: &mut State, most: usize) -> usize {
        let (whole, front) = (self.length, self.length.min(most));
        if front == 0 || self.check(&lock(&state.grants)).is_err() {
            return 0;
        }
        self.length = front;
        let done = self.perform(state).map_or(0, |_| front);
        self.length = whole;
        done
    }

    /// A put's local address, which is 0 if it is buffered, and its remote one.
    pub fn put_source(&self) -> Option<(usize, u64)> {
        let local = match &self.action {
            Action::Put(local) => local.address,
            Action::BufferedPut(_) => 0,
            _ => return None,
        };
        Some((local, self.remote.address as u64))
    }

    fn update(&self, address: usize, change: impl Fn(u64) -> u64) -> u64 {
        let earlier = if self.length == 4 {
            // SAFETY: the word is aligned, and registered for atomics.
            unsafe { AtomicU32::from_ptr(address as *mut u32) }
                .fetch_update(SeqCst, SeqCst, |word| Some(change(word.into()) as u32))
                .map(u64::from)
                .ok()
        } else {
            // SAFETY: as above.
            unsafe { AtomicU64::from_ptr(address as *mut u64) }
                .fetch_update(SeqCst, SeqCst, |word| Some(change(word)))
                .ok()
        };
        earlier.expect("the update never declines")
    }

    /// Where the local and the remote bytes are.
    fn check(&self, grants: &BTreeMap<u64, Grant>) -> Result<(usize, usize), &'static str> {
        if !self.supported {
            return Err("the device has no operation of this kind, length or alignment");
        }
        let local = match &self.action {
            Action::Put(local) | Action::Get(local) if local.kind == KEYLESS => local.address,
            Action::Put(local) | Action::Get(local) => self.check_claim(local, grants)?,
            Action::BufferedPut(bytes) => bytes.as_ptr() as usize,
            &Action::BufferedGet(address) => address,
            Action::Atomic(..) => 0,
        };
        Ok((local, self.check_claim(&self.remote, grants)?))
    }

    fn check_claim(
        &self,
        claim: &Claim,
        grants: &BTreeMap<u64, Grant>,
    ) -> Result<usize, &'static str> {
        let id = claim.key.strip_prefix(&[claim.kind]);
        let id = id.and_then(|id| id.try_into().ok()).map(u64::from_le_bytes);
        let grant = grants.get(&id.ok_or("a key is malformed")?);
        let Grant {
            device,
            region,
            mapping,
        } = grant.ok_or("a key is not, or no longer, registered")?;
        let offset = claim.address.checked_sub(region.address);
        let end = offset.and_then(|offset| offset.checked_add(self.length));
        if *device
            != if claim.kind == LOCAL {
                self.device
            } else {
                self.far_device
            }
        {
            Err("a key belongs to another device")
        } else if end.is_none_or(|end| end > region.length) {
            Err("the range is outside its registered region")
        } else if !region.access.contains(claim.access) {
            Err("the registration does not allow this access")
        } else {
            let start = mapping.as_ref().map_or(region.address, Mapping::start);
            Ok(start + (claim.address - region.address))
        }
    }
}

impl SimInterface {
    pub fn start(
        &mut self,
        id: ConnectionId,
        mut request: Request,
        defer: impl FnOnce() -> Completion,
    ) -> Result<Sent> {
        let connection = self.connections.get(id)?;
        let state = &mut *lock(&self.network);
        let wire = &state.wires[&connection.wire];
        if let Some(reason) = wire.ended {
            return Err(Error::unreachable(reason));
        }
        request.far_device = if wire.device == self.device {
            wire.far_device
        } else {
            wire.device
        };
        if connection.accesses.len() + connection.landing.len() >= self.behaviour.window
            || self.dice.hit(self.behaviour.would_block)
        {
            return Ok(Sent::WouldBlock);
        }
        if self.behaviour.is_local && !matches!(request.action, Action::Atomic(..)) {
            connection.land(state, usize::MAX);
            request.perform(state)?;
        } else if let Action::BufferedPut(_) = request.action {
            let checked = request.check(&lock(&state.grants));
            checked.map_err(|reason| Error::new(Status::DENIED, reason))?;
            connection.landing.push_back(request);
        } else if matches!(request.action, Action::Atomic(..))
            || state.stalled.contains(&self.device)
            || self.dice.hit(self.behaviour.defer)
        {
            let deferred = Deferred::OneSided(request, defer());
            connection.accesses.push(deferred);
        } else {
            connection.land(state, usize::MAX);
            request.perform(state)?;
        }
        Ok(Sent::Taken)
    }

    fn transfer(&mut self, id: ConnectionId, transfer: Transfer<'_>, put: bool) -> Result<Sent> {
        let is_keyless = self.behaviour.is_local && transfer.local_key.is_empty();
        let local = |access| Claim {
            kind: if is_keyless { KEYLESS } else { LOCAL },
            key: transfer.local_key.to_vec(),
            address: transfer.local as usize,
            access,
        };
        let limits = self.behaviour.one_sided;
        let (action, access, longest) = if put {
            let action = Action::Put(local(Access(0)));
            (action, Access::REMOTE_WRITE, limits.max_put)
        } else {
            let action = Action::Get(local(Access::LOCAL_WRITE));
            (action, Access::REMOTE_READ, limits.max_get)
        };
        let request = Request {
            device: self.device,
            far_device: self.device,
            length: transfer.length,
            supported: (1..=longest).contains(&transfer.length),
            remote: remote(transfer.remote_key, transfer.remote_address, access),
            action,
        };
        self.start(id, request, || transfer.defer())
    }
}

pub(crate) fn remote(key: &[u8], address: u64, access: Access) -> Claim {
    Claim {
        kind: REMOTE,
        key: key.to_vec(),
        address: address as usize,
        access,
    }
}

impl OneSided for Sim<true> {
    fn one_sided_info(&self, _: usize) -> OneSidedInfo {
        self.behaviour.one_sided
    }

    fn put(interface: &mut SimInterface, id: ConnectionId, transfer: Transfer<'_>) -> Result<Sent> {
        interface.transfer(id, transfer, true)
    }

    fn get(interface: &mut SimInterface, id: ConnectionId, transfer: Transfer<'_>) -> Result<Sent> {
        interface.transfer(id, transfer, false)
    }
}

impl Atomics for Sim<true> {
    fn atomic_info(&self, _: usize) -> AtomicInfo {
        self.behaviour.atomics
    }

    fn atomic(interface: &mut SimInterface, id: ConnectionId, atomic: Atomic<'_>) -> Result<Sent> {
        let (width, address) = (atomic.width, atomic.remote_address);
        let request = Request {
            device: interface.device,
            far_device: interface.device,
            length: width,
            supported: [4, 8].contains(&width)
                && address.is_multiple_of(width as u64)
                && atomic.op.0.is_power_of_two()
                && interface.behaviour.atomics.ops64.contains(atomic.op),
            remote: remote(atomic.remote_key, address, Access::REMOTE_ATOMIC),
            action: Action::Atomic(atomic.op, atomic.operand, atomic.compare),
        };
        interface.start(id, request, || atomic.defer())
    }
}
