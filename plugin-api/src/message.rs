//! A message on its way out.

use crate::abi::{self, Bytes, MAX_PARTS, SendFlags};
use crate::call::Deferral;
use crate::{Call, Completion};

/// Whether an operation was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub enum Sent {
    /// It is done, or was deferred.
    Taken,
    /// There is no room, and nothing was taken. The host tries again after progress.
    WouldBlock,
}

/// A header and a payload to send.
pub struct Message<'a> {
    raw: &'a abi::Message,
    deferral: &'a Deferral<'a>,
}

impl<'a> Message<'a> {
    /// # Safety
    /// `raw` must keep the ABI's promises about its pointers.
    #[inline]
    pub(crate) unsafe fn new(raw: &'a abi::Message, deferral: &'a Deferral<'a>) -> Self {
        Self { raw, deferral }
    }

    /// What [`Held::parts`] asks for, so that earlier messages can leave with this one.
    #[inline]
    pub fn call(&self) -> Call<'a> {
        self.deferral.call
    }

    /// From 1 to [`MAX_HEADER`](crate::MAX_HEADER) bytes, to deliver apart from the payload.
    #[inline]
    pub fn header(&self) -> &[u8] {
        // SAFETY: the header is valid during the send call, which `self` cannot outlive.
        unsafe { self.raw.header.as_slice() }
    }

    /// The payload's length.
    #[inline]
    pub fn payload_len(&self) -> usize {
        self.raw.payload_length
    }

    /// The payload, in at most [`MAX_PARTS`] parts.
    #[inline]
    pub fn parts(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: each part is valid during the send call.
        self.raw_parts()
            .iter()
            .map(|part| unsafe { part.as_slice() })
    }

    /// Copies the payload to the start of `target`, which must have room.
    #[inline]
    pub fn copy_payload(&self, mut target: &mut [u8]) {
        for part in self.parts() {
            let (filled, rest) = target.split_at_mut(part.len());
            crate::copy::slice(filled, part);
            target = rest;
        }
    }

    /// Whether the message may be deferred until the next progress, or the next send on this
    /// connection that may not.
    #[inline]
    pub fn may_batch(&self) -> bool {
        self.raw.flags.contains(SendFlags::MAY_BATCH)
    }

    /// Leaves the send incomplete, having copied what is needed.
    #[inline]
    pub fn defer(self) -> Completion {
        self.deferral.take(self.raw.token)
    }

    /// Leaves the send incomplete and keeps the payload, without a copy. The header is not kept.
    #[inline]
    pub fn hold(self) -> Held {
        let mut parts = [Bytes::of(&[]); MAX_PARTS];
        let count = self.raw_parts().len();
        parts[..count].copy_from_slice(self.raw_parts());
        Held {
            parts,
            count,
            copy: None,
            completion: self.defer(),
        }
    }

    #[inline]
    fn raw_parts(&self) -> &[Bytes] {
        // SAFETY: the array is valid during the send call.
        unsafe { abi::array(self.raw.parts, self.raw.part_count) }
    }
}

/// The payload of an incomplete send. Give it to [`Events::complete`](crate::Events::complete).
#[derive(Debug)]
#[must_use = "the host waits for every held payload"]
pub struct Held {
    parts: [Bytes; MAX_PARTS],
    count: usize,
    /// What `parts` point into, once the host has recalled its memory.
    copy: Option<Vec<u8>>,
    completion: Completion,
}

// SAFETY: the payload is plain bytes that nobody writes while it is held.
unsafe impl Send for Held {}

impl Held {
    /// The payload's parts.
    ///
    /// A thread of the plugin's own cannot have them:
    ///
    /// ```compile_fail
    /// fn read(held: polyrail_plugin_api::Held) {
    ///     std::thread::spawn(move || held.parts().count());
    /// }
    /// ```
    ///
    /// # Panics
    /// If its connection has been disconnected, or `call` is on another interface.
    #[inline]
    pub fn parts<'a>(&'a self, call: Call<'a>) -> impl Iterator<Item = &'a [u8]> {
        call.check_lent(&self.completion);
        // SAFETY: the host cannot disconnect or close during the call, which the result cannot outlast.
        unsafe { self.parts_unchecked() }
    }

    /// As [`parts`](Self::parts), for a device or a thread that reads between calls.
    ///
    /// # Safety
    /// Every use of the bytes must end before the connection's `disconnect` or the interface's
    /// `close` returns, and before any call on the interface panics or gives
    /// [`Error::broken`](crate::Error::broken). It must also end before the payload is shown to a
    /// [`Search`](crate::optional::Search).
    #[inline]
    pub unsafe fn parts_unchecked(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: the caller's promise; and the token has not come back, as that consumes `self`.
        self.parts[..self.count]
            .iter()
            .map(|part| unsafe { part.as_slice() })
    }

    pub(crate) fn completion(&self) -> &Completion {
        &self.completion
    }

    /// Replaces the host's memory by a copy. `false` if there is no room for one.
    pub(crate) fn own_payload(&mut self, call: Call<'_>) -> bool {
        call.check_lent(&self.completion);
        if self.copy.is_some() {
            return true;
        }
        let parts = &mut self.parts[..self.count];
        let mut copy = Vec::new();
        let length = parts.iter().map(|part| part.length).sum();
        if copy.try_reserve_exact(length).is_err() {
            return false;
        }
        for part in &*parts {
            // SAFETY: the host lends it for the rest of the call, as checked above.
            copy.extend_from_slice(unsafe { part.as_slice() });
        }
        let mut rest = self.copy.insert(copy).as_slice();
        for part in parts {
            let (own, after) = rest.split_at(part.length);
            (*part, rest) = (Bytes::of(own), after);
        }
        true
    }
}

impl From<Held> for Completion {
    fn from(held: Held) -> Self {
        held.completion
    }
}
