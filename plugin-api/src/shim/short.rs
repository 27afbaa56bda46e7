//! Shims of the calls for short messages.

use super::interface::Opened;
use crate::abi::{Bytes, InterfaceState, ShortHeader, ShortMessage, ShortRun, ShortTable};
use crate::optional::{Arrived, Next, Short};
use crate::{ConnectionId, Status, unlikely};

pub(crate) fn table<I: Short>() -> ShortTable {
    ShortTable {
        send: send::<I>,
        take: take::<I>,
    }
}

unsafe extern "C" fn send<I: Short>(
    state: *mut InterfaceState,
    connection: ConnectionId,
    header: ShortHeader,
    payload: Bytes,
) -> Status {
    // SAFETY: the state is live and the payload is valid during the call.
    unsafe {
        let bytes = std::slice::from_raw_parts(payload.data, payload.length);
        let opened = &mut *state.cast::<Opened<I>>();
        match opened.quietly(|it| it.try_send_short(connection, header.bytes, bytes)) {
            Some(Some(true)) => Status::OK,
            Some(Some(false)) => Status::WOULD_BLOCK,
            _ => {
                unlikely();
                send_any::<I>(state, connection, header, payload)
            }
        }
    }
}

#[inline(never)]
unsafe extern "C" fn send_any<I: Short>(
    state: *mut InterfaceState,
    connection: ConnectionId,
    header: ShortHeader,
    payload: Bytes,
) -> Status {
    // SAFETY: as in `send`.
    let (opened, payload) = unsafe {
        (
            &mut *state.cast::<Opened<I>>(),
            std::slice::from_raw_parts(payload.data, payload.length),
        )
    };
    match opened.quietly(|interface| interface.send_short(connection, header.bytes, payload)) {
        Some(true) => Status::OK,
        _ => Status::WOULD_BLOCK,
    }
}

unsafe extern "C" fn take<I: Short>(
    state: *mut InterfaceState,
    run: *mut ShortRun,
    most: u32,
) -> Status {
    // SAFETY: the state is live.
    let opened = unsafe { &mut *state.cast::<Opened<I>>() };
    let taken = opened.quietly(|interface| {
        let Some((connection, message)) = interface.try_take_short(most > 1)? else {
            return Some(Status::WOULD_BLOCK);
        };
        // SAFETY: the host gave a whole run.
        unsafe {
            (*run).connection = connection;
            add(run, 0, message);
        }
        Some(Status::OK)
    });
    if let Some(Some(status)) = taken {
        return status;
    }
    unlikely();
    // SAFETY: the caller's promise.
    unsafe { take_any::<I>(state, run, most) }
}

#[inline(never)]
unsafe extern "C" fn take_any<I: Short>(
    state: *mut InterfaceState,
    run: *mut ShortRun,
    most: u32,
) -> Status {
    // SAFETY: the state is live.
    let opened = unsafe { &mut *state.cast::<Opened<I>>() };
    let taken = opened.quietly(|interface| {
        let (connection, first, rest) = match interface.take_short() {
            Next::Nothing => return Status::WOULD_BLOCK,
            Next::Other => return Status::PENDING,
            Next::Messages(connection, first, rest) => (connection, first, rest),
        };
        // SAFETY: the host gave a whole run, and `most` is from 1 to its length.
        unsafe {
            (*run).connection = connection;
            add(run, 0, first);
            (1..most)
                .zip(rest)
                .for_each(|(index, message)| add(run, index, message));
        }
        Status::OK
    });
    taken.unwrap_or(Status::PENDING)
}

/// # Safety
/// `run` must be writable, with room for a message at `index`.
#[inline(always)]
unsafe fn add(run: *mut ShortRun, index: u32, (bytes, payload): Arrived<'_>) {
    let (header, payload) = (ShortHeader { bytes }, Bytes::of(payload));
    // SAFETY: the caller's promise.
    unsafe {
        let messages = (&raw mut (*run).messages).cast::<ShortMessage>();
        (messages.add(index as usize)).write(ShortMessage { header, payload });
        (*run).count = index + 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Events, Interface, Message, Reach, Result, Sent};
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
    use std::{iter::Empty, mem::MaybeUninit, ptr};

    /// Counts its short calls, each of which panics.
    struct Panicky(&'static AtomicU32);

    impl Panicky {
        fn fail(&self) -> bool {
            self.0.fetch_add(1, Relaxed);
            panic!("a fault")
        }
    }

    impl Interface for Panicky {
        fn address(&self) -> Vec<u8> {
            Vec::new()
        }
        fn reach(&self, _: &[u8]) -> Result<Reach> {
            Ok(Reach::DIRECT)
        }
        fn connect(&mut self, _: ConnectionId, _: &[u8]) -> Result<()> {
            Ok(())
        }
        fn disconnect(&mut self, _: ConnectionId, _: &mut Events<'_>) {}
        fn send(&mut self, _: ConnectionId, _: Message<'_>) -> Result<Sent> {
            Ok(Sent::Taken)
        }
        fn progress(&mut self, _: &mut Events<'_>, _: bool) -> Result<bool> {
            Ok(false)
        }
        fn close(self, _: &mut Events<'_>) {}
    }

    impl Short for Panicky {
        fn send_short(&mut self, _: ConnectionId, _: [u8; 16], _: &[u8]) -> bool {
            self.fail()
        }
        fn take_short(&mut self) -> Next<impl Iterator<Item = Arrived<'_>>> {
            self.fail();
            Next::<Empty<_>>::Nothing
        }
    }

    #[test]
    fn a_panic_declines_every_short_call_and_fails_the_next_other() {
        for sends_first in [true, false] {
            let calls: &AtomicU32 = Box::leak(Box::default());
            let mut opened = Opened::new(Panicky(calls));
            let state = ptr::from_mut(&mut opened).cast();
            let (id, header) = (ConnectionId(0), ShortHeader { bytes: [0; 16] });
            let (mut run, mut error) = (MaybeUninit::uninit(), crate::abi::ErrorText::default());
            // SAFETY: the state is live, and the pointers outlive each call.
            unsafe {
                for sends in [sends_first, !sends_first] {
                    match sends {
                        true => assert_eq!(
                            send::<Panicky>(state, id, header, Bytes::of(&[])),
                            Status::WOULD_BLOCK
                        ),
                        false => {
                            assert_eq!(take::<Panicky>(state, run.as_mut_ptr(), 1), Status::PENDING)
                        }
                    }
                }
                let status = crate::shim::interface::connect::<Panicky>(
                    state,
                    id,
                    Bytes::of(&[]),
                    &raw mut error,
                );
                assert_eq!(status, Status::PANICKED);
            }
            assert!(error.take().contains("a fault"));
            assert_eq!(calls.load(Relaxed), 1);
        }
    }
}
