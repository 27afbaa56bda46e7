//! An interface's calls for short messages.

use super::Next;
use crate::abi::{
    Bytes, ConnectionId, InterfaceState, MAX_RUN, SHORT_HEADER, ShortHeader, ShortMessage,
    ShortRun, ShortTable, Status,
};
use std::{mem::MaybeUninit, slice::from_raw_parts};

/// They are kept apart from their interface, so that a call need not look for them.
///
/// Each counts as a call on that interface, which must still be open.
#[derive(Debug)]
pub struct ShortCalls {
    state: *mut InterfaceState,
    table: ShortTable,
}

// SAFETY: the ABI allows calls on an interface from any thread, one at a time.
unsafe impl Send for ShortCalls {}

impl Default for ShortCalls {
    /// Those of no interface: they send nothing and find nothing.
    fn default() -> Self {
        type State = *mut InterfaceState;
        extern "C" fn send(_: State, _: ConnectionId, _: ShortHeader, _: Bytes) -> Status {
            Status::WOULD_BLOCK
        }
        extern "C" fn take(_: State, _: *mut ShortRun, _: u32) -> Status {
            Status::WOULD_BLOCK
        }
        Self::new(std::ptr::null_mut(), &ShortTable { send, take })
    }
}

impl ShortCalls {
    pub(super) fn new(state: *mut InterfaceState, &ShortTable { send, take }: &ShortTable) -> Self {
        let table = ShortTable { send, take };
        Self { state, table }
    }

    /// The interface's state and its table, for a caller that trusts none of their answers.
    pub fn raw(&self) -> (*mut InterfaceState, &ShortTable) {
        (self.state, &self.table)
    }

    /// Completes a short send, or takes nothing and gives `false`.
    ///
    /// # Safety
    /// The interface must be open and in no other call. The payload must be readable and not null.
    #[inline(always)]
    pub unsafe fn send(
        &self,
        connection: ConnectionId,
        bytes: [u8; SHORT_HEADER],
        payload: Bytes,
    ) -> bool {
        let header = ShortHeader { bytes };
        // SAFETY: the caller's promise.
        unsafe { (self.table.send)(self.state, connection, header, payload) == Status::OK }
    }

    /// Takes from 1 to `most` messages of one connection, if they are short.
    ///
    /// # Safety
    /// The interface must be open, and get no other call while the result lives.
    #[inline(always)]
    pub unsafe fn take<'a>(
        &self,
        run: &'a mut MaybeUninit<ShortRun>,
        most: usize,
    ) -> Next<impl Iterator<Item = (&'a [u8; SHORT_HEADER], &'a [u8])> + use<'a>> {
        let (run, most) = (run.as_mut_ptr(), most.clamp(1, MAX_RUN));
        // SAFETY: the caller's promise. `OK` fills in the run, up to its count.
        unsafe {
            match (self.table.take)(self.state, run, most as u32) {
                Status::WOULD_BLOCK => Next::Nothing,
                Status::OK => {
                    let first = (&raw const (*run).messages).cast::<ShortMessage>();
                    let rest =
                        from_raw_parts(first.add(1), ((*run).count as usize).clamp(1, most) - 1);
                    let parts = |ShortMessage { header, payload }: &'a ShortMessage| {
                        (&header.bytes, from_raw_parts(payload.data, payload.length))
                    };
                    Next::Messages((*run).connection, parts(&*first), rest.iter().map(parts))
                }
                _ => Next::Other,
            }
        }
    }
}
