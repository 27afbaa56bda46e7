//! Shims of buffered puts and gets, and of stalls.

use super::interface::{Opened, post};
use super::{catch, one_sided::start, transport::Started};
use crate::abi::{
    self, BufferedInfo, BufferedTable, ErrorText, InterfaceState, StallsTable, Token,
    TransportState,
};
use crate::optional::{Buffered, Flush, Stalls};
use crate::{ConnectionId, Status};

pub(crate) fn table<T: Buffered>() -> BufferedTable {
    BufferedTable {
        describe: describe::<T>,
        put: put::<T>,
        get: get::<T>,
        flush: flush::<T>,
    }
}

unsafe extern "C" fn describe<T: Buffered>(
    state: *mut TransportState,
    device: u32,
) -> BufferedInfo {
    // SAFETY: the state is live.
    let started = unsafe { Started::<T>::of(state) };
    catch(|| Ok(started.transport.buffered_info(device as usize))).unwrap_or_default()
}

unsafe extern "C" fn put<T: Buffered>(
    state: *mut InterfaceState,
    connection: ConnectionId,
    raw: *const abi::Transfer,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live, and the host's pointers and bytes are valid during the call.
    unsafe {
        let raw = &*raw;
        let (bytes, key) = (abi::array(raw.local, raw.length), raw.remote_key.as_slice());
        post(state, connection, error, |interface, _| {
            T::put_buffered(interface, connection, bytes, raw.remote_address, key)
        })
    }
}

unsafe extern "C" fn get<T: Buffered>(
    state: *mut InterfaceState,
    connection: ConnectionId,
    raw: *const abi::Transfer,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the host's promises are those that `start` needs.
    unsafe { start(state, connection, raw, error, T::get_buffered) }
}

unsafe extern "C" fn flush<T: Buffered>(
    state: *mut InterfaceState,
    connection: ConnectionId,
    token: Token,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live and `error` is writable.
    unsafe {
        post(state, connection, error, |interface, deferral| {
            T::flush(interface, connection, Flush { token, deferral })
        })
    }
}

pub(crate) fn stalls_table<I: Stalls>() -> StallsTable {
    unsafe extern "C" fn list<I: Stalls>(
        state: *mut InterfaceState,
        connections: *mut ConnectionId,
        room: usize,
    ) -> usize {
        let mut count = 0;
        let note = |id| {
            if count < room {
                // SAFETY: the host's array has that many places.
                unsafe { connections.add(count).write(id) };
            }
            count += 1;
        };
        // SAFETY: the state is live. A panic here is reported by the next progress call.
        unsafe { &mut *state.cast::<Opened<I>>() }.quietly(|interface| interface.stalled(note));
        count
    }

    unsafe extern "C" fn give_up<I: Stalls>(state: *mut InterfaceState, connection: ConnectionId) {
        // SAFETY: as above.
        unsafe { &mut *state.cast::<Opened<I>>() }
            .quietly(|interface| interface.give_up(connection));
    }

    StallsTable {
        list: list::<I>,
        give_up: give_up::<I>,
    }
}
