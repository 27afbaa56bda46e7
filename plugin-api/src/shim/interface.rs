//! Shims of the calls on an interface.

use super::{catch, panicked, report};
use crate::abi::{
    self, Bytes, DeliveryTable, ErrorText, InterfaceState, ManagerTable, Position, ProgressFlags,
    RecallTable, SocketAddress, Token, WakeupTable,
};
use crate::call::{Deferral, Identity};
use crate::optional::{Delivery, Knock, Manager, Recall, Search, Wakeup};
use crate::unlikely;
use crate::{
    Call, ConnectionId, Error, Events, Interface, ListenerId, Message, Reach, Result, Sent, Status,
};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{any::Any, os::fd::AsRawFd};

/// What an `InterfaceState` pointer leads to.
pub(super) struct Opened<I> {
    /// Once set, `interface` is never touched again, not even to drop it.
    panic: Option<Error>,
    identity: Identity,
    interface: I,
    address: Vec<u8>,
}

impl<I: Interface> Opened<I> {
    pub(super) fn new(interface: I) -> Self {
        Self {
            panic: None,
            identity: Identity::new(),
            address: interface.address(),
            interface,
        }
    }

    /// As [`guard`], for a call that cannot report a failure. The next one that can, does.
    #[inline(always)]
    pub(super) fn quietly<R>(&mut self, call: impl FnOnce(&mut I) -> R) -> Option<R> {
        if self.panic.is_some() {
            unlikely();
            return None;
        }
        let result = catch_unwind(AssertUnwindSafe(|| call(&mut self.interface)));
        result.map_err(|payload| self.note_panic(payload)).ok()
    }

    #[cold]
    #[inline(never)]
    fn note_panic(&mut self, payload: Box<dyn Any + Send>) {
        self.panic = Some(panicked(payload));
    }
}

/// Runs plugin code on an interface, unless it has panicked before.
///
/// # Safety
/// `state` must be a live `Opened<I>` that no other call is using.
#[inline(always)]
unsafe fn guard<I, R>(
    state: *mut InterfaceState,
    call: impl FnOnce(&mut I, Call<'_>) -> Result<R>,
) -> Result<R> {
    // SAFETY: the caller's promise.
    let opened = unsafe { &mut *state.cast::<Opened<I>>() };
    if let Some(panic) = &opened.panic {
        return Err(panic.clone());
    }
    catch(|| call(&mut opened.interface, opened.identity.call())).inspect_err(|error| {
        if error.status() == Status::PANICKED {
            opened.panic = Some(error.clone());
        }
    })
}

/// As [`guard`], for a call that either works or fails.
///
/// # Safety
/// As for `guard`, and `error` must be writable.
unsafe fn attempt<I>(
    state: *mut InterfaceState,
    error: *mut ErrorText,
    call: impl FnOnce(&mut I) -> Result<()>,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        report(
            guard(state, |interface, _| call(interface).map(|()| Status::OK)),
            error,
        )
    }
}

/// As [`guard`], for a call that may keep its token. After `PANICKED` it may have done so too.
///
/// # Safety
/// As for `guard`, and `error` must be writable.
#[inline(always)]
pub(super) unsafe fn post<I>(
    state: *mut InterfaceState,
    connection: ConnectionId,
    error: *mut ErrorText,
    call: impl FnOnce(&mut I, &Deferral<'_>) -> Result<Sent>,
) -> Status {
    let call = |interface: &mut I, proof: Call<'_>| {
        let deferral = Deferral::new(proof, connection);
        match call(interface, &deferral) {
            Err(error) if error.status() == Status::PANICKED => Err(error),
            // Whatever else the plugin says, the host must keep a buffer whose token was taken.
            _ if deferral.was_taken() => Ok(Status::PENDING),
            sent => Ok(done_if(sent? == Sent::Taken)),
        }
    };
    // SAFETY: the caller's promise.
    unsafe { report(guard(state, call), error) }
}

pub(super) unsafe extern "C" fn close<I: Interface>(
    state: *mut InterfaceState,
    events: *const abi::Events,
) {
    // SAFETY: `open` boxed this state, and the host closes it once.
    let opened = unsafe { Box::from_raw(state.cast::<Opened<I>>()) };
    if opened.panic.is_some() {
        // Its invariants are broken, and a device may still use its memory.
        return std::mem::forget(opened);
    }
    let (identity, interface) = (opened.identity, opened.interface);
    // SAFETY: the callbacks are valid during the call.
    let mut events = unsafe { Events::new(&*events, identity.call()) };
    let _ = catch(|| {
        interface.close(&mut events);
        Ok(())
    });
}

pub(super) unsafe extern "C" fn address<I: Interface>(state: *mut InterfaceState) -> Bytes {
    // SAFETY: the state is live.
    Bytes::of(unsafe { &(*state.cast::<Opened<I>>()).address })
}

pub(super) unsafe extern "C" fn reach<I: Interface>(
    state: *mut InterfaceState,
    address: Bytes,
    reach: *mut Reach,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live and the host's pointers are valid during the call.
    unsafe {
        attempt(state, error, |interface: &mut I| {
            interface
                .reach(address.as_slice())
                .map(|found| *reach = found)
        })
    }
}

pub(super) unsafe extern "C" fn connect<I: Interface>(
    state: *mut InterfaceState,
    connection: ConnectionId,
    address: Bytes,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live and the host's pointers are valid during the call.
    unsafe {
        attempt(state, error, |interface: &mut I| {
            interface.connect(connection, address.as_slice())
        })
    }
}

pub(super) unsafe extern "C" fn disconnect<I: Interface>(
    state: *mut InterfaceState,
    connection: ConnectionId,
    events: *const abi::Events,
) {
    // SAFETY: the state is live and the callbacks are valid during the call.
    // A panic here is reported by the next progress call.
    let _ = unsafe {
        guard(state, |interface: &mut I, call| {
            interface.disconnect(connection, &mut Events::new(&*events, call));
            Ok(())
        })
    };
    // SAFETY: the state is live, and the call above has ended.
    let opened = unsafe { &mut *state.cast::<Opened<I>>() };
    if let Err(error) = opened.identity.revoke(connection) {
        opened.panic.get_or_insert(error);
    }
}

pub(super) unsafe extern "C" fn send<I: Interface>(
    state: *mut InterfaceState,
    connection: ConnectionId,
    message: *const abi::Message,
    error: *mut ErrorText,
) -> Status {
    // SAFETY: the state is live and the message keeps the ABI's promises.
    unsafe {
        post(state, connection, error, |interface: &mut I, deferral| {
            interface.send(connection, Message::new(&*message, deferral))
        })
    }
}

pub(super) unsafe extern "C" fn progress<I: Interface>(
    state: *mut InterfaceState,
    events: *const abi::Events,
    flags: ProgressFlags,
    error: *mut ErrorText,
) -> Status {
    let housekeeping = flags.contains(ProgressFlags::HOUSEKEEPING);
    // SAFETY: the state is live and the host's pointers are valid during the call.
    unsafe {
        let moved = guard(state, |interface: &mut I, call| {
            interface.progress(&mut Events::new(&*events, call), housekeeping)
        });
        report(moved.map(done_if), error)
    }
}

#[inline]
fn done_if(done: bool) -> Status {
    if done {
        Status::OK
    } else {
        Status::WOULD_BLOCK
    }
}

pub(crate) fn wakeup_table<I: Wakeup>() -> WakeupTable {
    unsafe extern "C" fn descriptor<I: Wakeup>(state: *mut InterfaceState) -> i32 {
        // SAFETY: the state is live.
        unsafe {
            guard(state, |interface: &mut I, _| {
                Ok(interface.descriptor().as_raw_fd())
            })
        }
        .unwrap_or(-1)
    }

    unsafe extern "C" fn arm<I: Wakeup>(
        state: *mut InterfaceState,
        error: *mut ErrorText,
    ) -> Status {
        // SAFETY: the state is live and `error` is valid during the call.
        unsafe {
            report(
                guard(state, |interface: &mut I, _| interface.arm().map(done_if)),
                error,
            )
        }
    }

    WakeupTable {
        descriptor: descriptor::<I>,
        arm: arm::<I>,
    }
}

pub(crate) fn delivery_table<I: Delivery>() -> DeliveryTable {
    unsafe extern "C" fn position<I: Delivery>(
        state: *mut InterfaceState,
        connection: ConnectionId,
    ) -> Position {
        /// Confirms no send, whether it was made before this answer or after.
        const UNKNOWN: Position = Position {
            sent: u64::MAX,
            delivered: 0,
        };
        // SAFETY: the state is live. A panic here is reported by the next progress call.
        unsafe { guard(state, |interface: &mut I, _| interface.delivery(connection)) }
            .unwrap_or(UNKNOWN)
    }

    DeliveryTable {
        position: position::<I>,
    }
}

pub(crate) fn knock_table<I: Knock>() -> abi::KnockTable {
    unsafe extern "C" fn knock<I: Knock>(state: *mut InterfaceState, connection: ConnectionId) {
        // SAFETY: the state is live. A panic here is reported by the next progress call.
        let opened = unsafe { &mut *state.cast::<Opened<I>>() };
        opened.quietly(|interface| interface.knock(connection));
    }

    unsafe extern "C" fn disarm<I: Knock>(state: *mut InterfaceState) {
        // SAFETY: as above.
        let opened = unsafe { &mut *state.cast::<Opened<I>>() };
        opened.quietly(I::disarm);
    }

    abi::KnockTable {
        knock: knock::<I>,
        disarm: disarm::<I>,
    }
}

pub(crate) fn recall_table<I: Recall>() -> RecallTable {
    unsafe extern "C" fn recall<I: Recall>(
        state: *mut InterfaceState,
        connection: ConnectionId,
        token: Token,
        target: *mut u8,
    ) -> Status {
        // SAFETY: the state is live, and the host lends `target` as the table says. A panic here is
        // reported by the next progress call.
        let recalled = unsafe {
            guard(state, |interface: &mut I, call| {
                let mut search = Search::new(call, token, target);
                interface.recall(connection, &mut search);
                Ok(search.is_over())
            })
        };
        done_if(recalled.unwrap_or(false))
    }

    RecallTable {
        recall: recall::<I>,
    }
}

pub(crate) fn manager_table<I: Manager>() -> ManagerTable {
    fn required(address: SocketAddress) -> Result<std::net::SocketAddr> {
        address
            .to_std()
            .ok_or_else(|| Error::invalid("the socket address is neither IPv4 nor IPv6"))
    }

    unsafe extern "C" fn listen<I: Manager>(
        state: *mut InterfaceState,
        listener: ListenerId,
        address: *mut SocketAddress,
        error: *mut ErrorText,
    ) -> Status {
        // SAFETY: the state is live and the host's pointers are valid during the call.
        unsafe {
            attempt(state, error, |interface: &mut I| {
                *address = interface.listen(listener, required(*address)?)?.into();
                Ok(())
            })
        }
    }

    unsafe extern "C" fn stop_listening<I: Manager>(
        state: *mut InterfaceState,
        listener: ListenerId,
    ) {
        // SAFETY: the state is live. A panic here is reported by the next progress call.
        let _ = unsafe {
            guard(state, |interface: &mut I, _| {
                interface.stop_listening(listener);
                Ok(())
            })
        };
    }

    unsafe extern "C" fn dial<I: Manager>(
        state: *mut InterfaceState,
        connection: ConnectionId,
        remote: *const SocketAddress,
        local: *const SocketAddress,
        error: *mut ErrorText,
    ) -> Status {
        // SAFETY: the state is live and the host's pointers are valid during the call.
        unsafe {
            attempt(state, error, |interface: &mut I| {
                interface.dial(connection, required(*remote)?, (*local).to_std())
            })
        }
    }

    unsafe extern "C" fn ends<I: Manager>(
        state: *mut InterfaceState,
        connection: ConnectionId,
        local: *mut SocketAddress,
        remote: *mut SocketAddress,
        error: *mut ErrorText,
    ) -> Status {
        // SAFETY: the state is live and the host's pointers are valid during the call.
        unsafe {
            attempt(state, error, |interface: &mut I| {
                let ends = interface.ends(connection)?;
                (*local, *remote) = (ends.0.into(), ends.1.into());
                Ok(())
            })
        }
    }

    ManagerTable {
        listen: listen::<I>,
        stop_listening: stop_listening::<I>,
        dial: dial::<I>,
        ends: ends::<I>,
    }
}
