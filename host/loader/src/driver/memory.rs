//! Registered, allocated and attached memory, each ended when it is dropped.

use super::{Device, Error, Result, Transport, checked, required};
use crate::abi::{self, Bytes, Key, MemoryState, Region, TransportState};
use std::ptr::{NonNull, null, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// A plugin's state for some memory, and the call that ends it.
#[derive(Debug)]
struct Lease {
    transport: Arc<Transport>,
    state: *mut MemoryState,
    end: unsafe extern "C" fn(*mut TransportState, *mut MemoryState),
}

// SAFETY: ending a lease is a call on the transport, which any thread may make.
unsafe impl Send for Lease {}
// SAFETY: a shared lease offers nothing.
unsafe impl Sync for Lease {}

impl Drop for Lease {
    fn drop(&mut self) {
        // SAFETY: the transport is live, and this is the only end of the state.
        unsafe { (self.end)(self.transport.state, self.state) }
    }
}

/// Memory registered with one device.
#[derive(Debug)]
pub struct Registration {
    _lease: Lease,
    /// The key for local puts and gets.
    pub local_key: Key,
    /// The key for peers.
    pub remote_key: Key,
}

impl Registration {
    /// Registers a region.
    ///
    /// # Safety
    /// Until this is dropped, the device and peers may touch the region as its access allows.
    pub unsafe fn new(
        transport: &Arc<Transport>,
        device: &Device,
        region: &Region,
    ) -> Result<Self> {
        let table = required(transport.registration, "memory registration")?;
        let mut raw = abi::Registration {
            state: null_mut(),
            local_key: Key::EMPTY,
            remote_key: Key::EMPTY,
        };
        // SAFETY: the transport is live, the pointers outlive the call, and the caller's promise.
        checked(|error| unsafe {
            (table.register_memory)(transport.state, device.index, region, &raw mut raw, error)
        })?;
        let _lease = Lease {
            transport: transport.clone(),
            state: raw.state,
            end: table.deregister_memory,
        };
        Ok(Self {
            _lease,
            local_key: raw.local_key,
            remote_key: raw.remote_key,
        })
    }
}

/// Zeroed memory that local peers can map.
#[derive(Debug)]
pub struct Allocation {
    _lease: Lease,
    /// The address of its first byte.
    pub address: usize,
    /// The key for a peer's [`Attachment`].
    pub key: Key,
}

impl Allocation {
    /// Allocates `length` bytes, which is not 0.
    ///
    /// # Safety
    /// The allocation replaces whatever is mapped at `address`, which nothing may be using.
    pub unsafe fn new(
        transport: &Arc<Transport>,
        address: Option<NonNull<u8>>,
        length: usize,
    ) -> Result<Self> {
        let table = required(transport.sharing, "shared memory")?;
        let address = address.map_or(0, |address| address.as_ptr() as usize);
        let mut raw = abi::Allocation {
            state: null_mut(),
            data: null_mut(),
            key: Key::EMPTY,
        };
        // SAFETY: the transport is live, the pointers outlive the call, and the caller's promise.
        checked(|error| unsafe {
            (table.allocate)(transport.state, address, length, &raw mut raw, error)
        })?;
        let _lease = Lease {
            transport: transport.clone(),
            state: raw.state,
            end: table.release,
        };
        Ok(Self {
            _lease,
            address: raw.data as usize,
            key: raw.key,
        })
    }
}

/// A peer's allocation, mapped here.
#[derive(Debug)]
pub struct Attachment {
    _lease: Lease,
    address: usize,
    length: usize,
    alive: usize,
}

impl Attachment {
    /// Maps the allocation that `key` names.
    pub fn new(transport: &Arc<Transport>, key: &[u8]) -> Result<Self> {
        let table = required(transport.sharing, "shared memory")?;
        let mut raw = abi::Attachment {
            state: null_mut(),
            data: null_mut(),
            length: 0,
            alive: null(),
        };
        // SAFETY: the transport is live and the pointers outlive the call.
        checked(|error| unsafe {
            (table.attach)(transport.state, Bytes::of(key), &raw mut raw, error)
        })?;
        let _lease = Lease {
            transport: transport.clone(),
            state: raw.state,
            end: table.detach,
        };
        if raw.data.is_null() || raw.alive.is_null() {
            return Err(Error::invalid(
                "the plugin attached memory at a null address",
            ));
        }
        Ok(Self {
            _lease,
            address: raw.data as usize,
            length: raw.length,
            alive: raw.alive as usize,
        })
    }

    /// The mapping, valid until this is dropped.
    #[inline]
    pub fn data(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.address as *mut u8, self.length)
    }

    /// Whether the owner still has the memory.
    #[inline]
    pub fn is_alive(&self) -> bool {
        // SAFETY: the word is aligned and stays mapped until `detach`.
        unsafe { AtomicU64::from_ptr(self.alive as *mut u64) }.load(Ordering::Acquire) != 0
    }
}
