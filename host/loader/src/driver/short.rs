//! An interface's calls for short messages.

use crate::abi::{
    Bytes, ConnectionId, InterfaceState, MAX_RUN, SHORT_HEADER, ShortHeader, ShortMessage,
    ShortRun, ShortTable, Status,
};
use std::{mem::MaybeUninit, num::NonZeroU32, slice::from_raw_parts};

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
        room: &'a mut MaybeUninit<ShortRun>,
        most: RunLength,
    ) -> Result<Run<'a>, NoRun> {
        // SAFETY: the caller's promise.
        match unsafe { (self.table.take)(self.state, room.as_mut_ptr(), most.0.get()) } {
            Status::OK => Ok(Run(room)),
            status => Err(NoRun(status)),
        }
    }
}

/// A number of messages from 1 to [`MAX_RUN`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RunLength(NonZeroU32);

impl RunLength {
    /// The least.
    pub const ONE: Self = Self(NonZeroU32::MIN);
    /// The most.
    pub const MAX: Self = Self(NonZeroU32::new(MAX_RUN as u32).unwrap());

    /// The nearest to `count`.
    #[inline(always)]
    pub fn nearest(count: usize) -> Self {
        NonZeroU32::new(count.min(MAX_RUN) as u32).map_or(Self::ONE, Self)
    }
}

/// Why [`ShortCalls::take`] gave no messages.
#[derive(Clone, Copy, Debug)]
pub struct NoRun(Status);

impl NoRun {
    /// Whether a progress call without housekeeping would do nothing. Otherwise one is due.
    #[inline(always)]
    pub fn is_idle(self) -> bool {
        self.0 == Status::WOULD_BLOCK
    }
}

/// A run that a plugin has filled in, up to its count. Its parts are read only where they are used.
#[derive(Clone, Copy)]
pub struct Run<'a>(&'a MaybeUninit<ShortRun>);

impl<'a> Run<'a> {
    /// Where the messages came from.
    #[inline(always)]
    pub fn connection(self) -> ConnectionId {
        // SAFETY: it is filled in.
        unsafe { (*self.0.as_ptr()).connection }
    }

    #[inline(always)]
    fn count(self) -> u32 {
        // SAFETY: it is filled in.
        unsafe { (*self.0.as_ptr()).count }
    }

    /// Its message, if it has only one.
    #[inline(always)]
    pub fn only(self) -> Option<Arrival<'a>> {
        (self.count() <= 1).then_some(self.first())
    }

    /// Its first message.
    #[inline(always)]
    pub fn first(self) -> Arrival<'a> {
        // SAFETY: that is always filled in.
        Arrival(unsafe { &(*self.0.as_ptr()).messages[0] })
    }

    /// Its messages, in order.
    #[inline(always)]
    pub fn messages(self) -> impl Iterator<Item = Arrival<'a>> {
        let count = (self.count() as usize).clamp(1, MAX_RUN);
        // SAFETY: so many are filled in.
        let all = unsafe { from_raw_parts((&raw const (*self.0.as_ptr()).messages).cast(), count) };
        all.iter().map(Arrival)
    }
}

/// One message of a [`Run`].
#[derive(Clone, Copy)]
pub struct Arrival<'a>(&'a ShortMessage);

impl<'a> Arrival<'a> {
    /// Its header.
    #[inline(always)]
    pub fn header(self) -> &'a [u8; SHORT_HEADER] {
        &self.0.header.bytes
    }

    /// Its payload.
    #[inline(always)]
    pub fn payload(self) -> &'a [u8] {
        // SAFETY: it is valid until the next call on the interface, which `take` rules out.
        unsafe { from_raw_parts(self.0.payload.data, self.0.payload.length) }
    }
}
