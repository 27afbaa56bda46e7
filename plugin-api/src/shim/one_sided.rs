//! Shims of put, get and atomics.

use super::{catch, interface::post, transport::Started};
use crate::abi::{
    self, AtomicInfo, AtomicTable, ErrorText, InterfaceState, OneSidedInfo, OneSidedTable,
    TransportState,
};
use crate::optional::{Atomic, Atomics, OneSided, Transfer};
use crate::{ConnectionId, Error, Result, Sent, Status};

pub(crate) fn table<T: OneSided>() -> OneSidedTable {
    OneSidedTable {
        describe: describe::<T>,
        put: transfer::<T, true>,
        get: transfer::<T, false>,
    }
}

unsafe extern "C" fn describe<T: OneSided>(
    state: *mut TransportState,
    device: u32,
) -> OneSidedInfo {
    // SAFETY: the state is live.
    let started = unsafe { Started::<T>::of(state) };
    catch(|| Ok(started.transport.one_sided_info(device as usize))).unwrap_or_default()
}

unsafe extern "C" fn transfer<T: OneSided, const PUT: bool>(
    state: *mut InterfaceState,
    connection: ConnectionId,
    raw: *const abi::Transfer,
    error: *mut ErrorText,
) -> Status {
    let operation = if PUT { T::put } else { T::get };
    // SAFETY: the host's promises are those that `start` needs.
    unsafe { start(state, connection, raw, error, operation) }
}

/// # Safety
/// `state` must be a live `Opened<I>`, and the other pointers valid during the call.
#[inline(always)]
pub(super) unsafe fn start<I>(
    state: *mut InterfaceState,
    connection: ConnectionId,
    raw: *const abi::Transfer,
    error: *mut ErrorText,
    operation: fn(&mut I, ConnectionId, Transfer<'_>) -> Result<Sent>,
) -> Status {
    // SAFETY: the state is live and the host's pointers are valid during the call.
    unsafe {
        let raw = &*raw;
        post(state, connection, error, |interface, deferral| {
            let transfer = Transfer {
                local: raw.local,
                length: raw.length,
                local_key: raw.local_key.as_slice(),
                remote_address: raw.remote_address,
                remote_key: raw.remote_key.as_slice(),
                token: raw.token,
                deferral,
            };
            operation(interface, connection, transfer)
        })
    }
}

pub(crate) fn atomic_table<T: Atomics>() -> AtomicTable {
    AtomicTable {
        describe: describe_atomics::<T>,
        atomic: atomic::<T>,
    }
}

unsafe extern "C" fn describe_atomics<T: Atomics>(
    state: *mut TransportState,
    device: u32,
) -> AtomicInfo {
    // SAFETY: the state is live.
    let started = unsafe { Started::<T>::of(state) };
    catch(|| Ok(started.transport.atomic_info(device as usize))).unwrap_or_default()
}

unsafe extern "C" fn atomic<T: Atomics>(
    state: *mut InterfaceState,
    connection: ConnectionId,
    raw: *const abi::Atomic,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live and the host's pointers are valid during the call.
    unsafe {
        let raw = &*raw;
        post(state, connection, error, |interface, deferral| {
            let atomic = Atomic {
                op: raw.op,
                width: raw.width as usize,
                operand: raw.operand,
                compare: raw.compare,
                remote_address: raw.remote_address,
                remote_key: raw.remote_key.as_slice(),
                token: raw.token,
                deferral,
            };
            match T::atomic(interface, connection, atomic)? {
                Sent::Taken if !deferral.was_taken() => {
                    Err(Error::failed("the plugin gave no result for an atomic"))
                }
                sent => Ok(sent),
            }
        })
    }
}
