//! Shims of the required table.

use super::interface::{self, Opened};
use super::{catch, free, greet, report};
use crate::abi::{
    Bytes, Capabilities, CapabilitiesTable, DeviceInfo, ErrorText, InterfaceState, Startup,
    TransportState, TransportTable,
};
use crate::{Device, Error, Status, Transport};

/// What a `TransportState` pointer leads to.
pub(super) struct Started<T> {
    pub(super) transport: T,
    devices: Vec<Device>,
}

impl<T> Started<T> {
    /// # Safety
    /// `state` must come from `start::<T>` and not be stopped during `'a`.
    pub(super) unsafe fn of<'a>(state: *mut TransportState) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*state.cast() }
    }
}

pub(crate) fn table<T: Transport>() -> TransportTable {
    TransportTable {
        start: start::<T>,
        stop: stop::<T>,
        device_count: device_count::<T>,
        describe: describe::<T>,
        open: open::<T>,
        close: interface::close::<T::Interface>,
        address: interface::address::<T::Interface>,
        reach: interface::reach::<T::Interface>,
        connect: interface::connect::<T::Interface>,
        disconnect: interface::disconnect::<T::Interface>,
        send: interface::send::<T::Interface>,
        progress: interface::progress::<T::Interface>,
    }
}

pub(crate) fn capabilities_table<T: Transport>() -> CapabilitiesTable {
    unsafe extern "C" fn describe<T>(state: *mut TransportState, device: u32) -> Capabilities {
        // SAFETY: the state is live.
        let devices = &unsafe { Started::<T>::of(state) }.devices;
        (devices.get(device as usize)).map_or_else(Capabilities::default, |it| it.capabilities)
    }

    CapabilitiesTable {
        describe: describe::<T>,
    }
}

unsafe extern "C" fn start<T: Transport>(
    startup: *const Startup,
    state: *mut *mut TransportState,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the host's pointers are valid during the call.
    unsafe {
        let result = catch(|| {
            let transport = T::start(&greet(startup))?;
            let devices = transport.devices();
            *state = Box::into_raw(Box::new(Started { transport, devices })).cast();
            Ok(Status::OK)
        });
        report(result, error)
    }
}

unsafe extern "C" fn stop<T: Transport>(state: *mut TransportState) {
    // SAFETY: `start` boxed this state, and the host stops it once.
    unsafe { free(state.cast::<Started<T>>()) }
}

unsafe extern "C" fn device_count<T: Transport>(state: *mut TransportState) -> u32 {
    // SAFETY: the state is live.
    unsafe { Started::<T>::of(state) }.devices.len() as u32
}

unsafe extern "C" fn describe<T: Transport>(
    state: *mut TransportState,
    device: u32,
    info: *mut DeviceInfo,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live and the host's pointers are valid during the call.
    unsafe {
        let result = catch(|| {
            let device = &Started::<T>::of(state).devices[device as usize];
            *info = DeviceInfo {
                name: Bytes::of(device.name.as_bytes()),
                pci_bus_id: Bytes::of(device.pci_bus_id.as_bytes()),
                flags: device.flags,
                max_payload: device.max_payload,
                costs: device.costs,
            };
            device
                .unusable
                .as_ref()
                .map_or(Ok(Status::OK), |reason| Err(Error::unavailable(reason)))
        });
        report(result, error)
    }
}

unsafe extern "C" fn open<T: Transport>(
    state: *mut TransportState,
    device: u32,
    interface: *mut *mut InterfaceState,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live and the host's pointers are valid during the call.
    unsafe {
        let result = catch(|| {
            let opened = Opened::new(Started::<T>::of(state).transport.open(device as usize)?);
            *interface = Box::into_raw(Box::new(opened)).cast();
            Ok(Status::OK)
        });
        report(result, error)
    }
}
