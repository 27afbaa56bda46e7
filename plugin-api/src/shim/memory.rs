//! Shims of registration and sharing.

use super::{catch, free, report, transport::Started};
use crate::abi::{
    self, Bytes, ErrorText, Key, MAX_KEY, MemoryState, Region, RegistrationTable, SharingTable,
    TransportState,
};
use crate::optional::{Allocation, Attachment, Registrar, Registration, Sharing};
use crate::{Error, Result, Status};
use std::ptr::NonNull;

pub(crate) fn registration_table<T: Registrar>() -> RegistrationTable {
    RegistrationTable {
        register_memory: register::<T>,
        deregister_memory: drop_state::<T::Registration>,
    }
}

pub(crate) fn sharing_table<T: Sharing>() -> SharingTable {
    SharingTable {
        allocate: allocate::<T>,
        release: drop_state::<T::Allocation>,
        attach: attach::<T>,
        detach: drop_state::<T::Attachment>,
    }
}

fn key(bytes: &[u8]) -> Result<Key> {
    Key::new(bytes)
        .ok_or_else(|| Error::invalid(format!("the plugin made a key of over {MAX_KEY} bytes")))
}

unsafe extern "C" fn drop_state<S>(_: *mut TransportState, state: *mut MemoryState) {
    // SAFETY: the matching shim boxed this state, and the host ends it once.
    unsafe { free(state.cast::<S>()) }
}

unsafe extern "C" fn register<T: Registrar>(
    state: *mut TransportState,
    device: u32,
    region: *const Region,
    out: *mut abi::Registration,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live and the host's pointers are valid during the call.
    unsafe {
        let result = catch(|| {
            let registration = Started::<T>::of(state)
                .transport
                .register(device as usize, &*region)?;
            *out = abi::Registration {
                local_key: key(&registration.local_key())?,
                remote_key: key(&registration.remote_key())?,
                state: Box::into_raw(Box::new(registration)).cast(),
            };
            Ok(Status::OK)
        });
        report(result, error)
    }
}

unsafe extern "C" fn allocate<T: Sharing>(
    state: *mut TransportState,
    address: usize,
    length: usize,
    out: *mut abi::Allocation,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live, the host's pointers are valid during the call, and the host names
    // an address only when its caller has given that range up.
    unsafe {
        let result = catch(|| {
            let allocation = Started::<T>::of(state)
                .transport
                .allocate(NonNull::new(address as *mut u8), length)?;
            *out = abi::Allocation {
                data: allocation.data().as_ptr(),
                key: key(&allocation.key())?,
                state: Box::into_raw(Box::new(allocation)).cast(),
            };
            Ok(Status::OK)
        });
        report(result, error)
    }
}

unsafe extern "C" fn attach<T: Sharing>(
    state: *mut TransportState,
    key: Bytes,
    out: *mut abi::Attachment,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live and the host's pointers are valid during the call.
    unsafe {
        let result = catch(|| {
            // Boxed first, since `alive` may point into the attachment itself.
            let attachment = Box::into_raw(Box::new(
                Started::<T>::of(state).transport.attach(key.as_slice())?,
            ));
            let data = (*attachment).data();
            *out = abi::Attachment {
                data: data.as_ptr().cast(),
                length: data.len(),
                alive: (*attachment).alive().as_ptr(),
                state: attachment.cast(),
            };
            Ok(Status::OK)
        });
        report(result, error)
    }
}
