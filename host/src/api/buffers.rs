//! What an operation can own while it runs. Moving any of these leaves its bytes in place.

use crate::memory::{Buffer, MemoryType, Reservation, Use, overlap, resize};
use crate::{Error, Memory, RemoteKey, Result};
use std::{ops::Range, sync::Arc};

/// Bytes to send: `Vec<u8>`, `String`, `Arc<[u8]>`, `&'static [u8]`, `&'static str`, a gather list
/// `Vec<Vec<u8>>`, a [`Window`] or a [`Packed`].
pub trait Source: Readable + Send + 'static {}
impl<T: Readable + Send + 'static> Source for T {}

/// Room to receive into: `Vec<u8>` up to its length, a scatter list `Vec<Vec<u8>>`, a [`Window`]
/// or a [`Packed`].
pub trait Sink: Writable + Send + 'static {}
impl<T: Writable + Send + 'static> Sink for T {}

/// An operation's bytes, and for a window what keeps the memory's other users off them.
pub type Lent = (Buffer, Option<Reservation>);

pub trait Readable {
    /// # Safety
    /// `self` must live, and not be used, until the buffer's operation ends. So must the reservation.
    unsafe fn lend(&mut self) -> Result<Lent>;

    #[inline(always)]
    fn as_window(&self) -> Option<&Window> {
        None
    }
}

pub trait Writable {
    /// # Safety
    /// As for [`Readable::lend`].
    unsafe fn lend_mut(&mut self) -> Result<Lent>;

    fn filled(&mut self, _length: usize) {}

    #[inline(always)]
    fn as_window(&self) -> Option<&Window> {
        None
    }
}

/// # Safety
/// As for [`Buffer::new`].
#[inline]
pub(super) unsafe fn host(data: *const u8, length: usize) -> Buffer {
    // SAFETY: the caller's promise.
    unsafe { Buffer::new(data, length) }.of_type(MemoryType::Host)
}

macro_rules! readable {
    ($($owner:ty),*) => {$(
        impl Readable for $owner {
            #[inline]
            unsafe fn lend(&mut self) -> Result<Lent> {
                // SAFETY: the caller keeps the owner, which keeps the bytes unchanged.
                Ok((unsafe { host(self.as_ptr(), self.len()) }, None))
            }
        }
    )*};
}

readable!(Vec<u8>, String, Arc<[u8]>, &'static [u8], &'static str);

impl Writable for Vec<u8> {
    #[inline]
    unsafe fn lend_mut(&mut self) -> Result<Lent> {
        // SAFETY: the caller keeps the vector, the bytes' only owner.
        Ok((unsafe { host(self.as_mut_ptr(), self.len()) }, None))
    }
}

impl Readable for Vec<Vec<u8>> {
    unsafe fn lend(&mut self) -> Result<Lent> {
        // SAFETY: the caller's promise.
        unsafe { self.lend_mut() }
    }
}

impl Writable for Vec<Vec<u8>> {
    unsafe fn lend_mut(&mut self) -> Result<Lent> {
        let pieces = self
            .iter_mut()
            .map(|piece| (piece.as_mut_ptr().cast_const(), piece.len()));
        // SAFETY: the caller keeps the list, the pieces' only owner.
        let buffer = unsafe { Buffer::try_gather(pieces) }?;
        Ok((buffer.of_type(MemoryType::Host), None))
    }
}

/// A part of a [`Memory`] as the buffer of an operation, which then needs no registration.
///
/// Any number of requests may read the same bytes at once. One that writes them needs them to itself
/// from its start to its end, and a request that would break this rule fails at once.
#[derive(Clone, Debug)]
pub struct Window {
    memory: Memory,
    offset: usize,
    length: usize,
}

impl Memory {
    /// `length` bytes from `offset`, to send from or receive into.
    pub fn window(&self, offset: usize, length: usize) -> Result<Window> {
        self.locate(offset, length, Use::Read)?;
        Ok(Window {
            memory: self.clone(),
            offset,
            length,
        })
    }
}

impl Window {
    fn bytes(&self) -> Range<usize> {
        self.offset..self.offset + self.length
    }

    /// # Safety
    /// As for [`Readable::lend`].
    unsafe fn reserve(&self, access: Use) -> Result<Lent> {
        let reservation = self.memory.reserve(self.bytes(), access)?;
        let data = self.memory.as_ptr().wrapping_add(self.offset);
        // SAFETY: the range was checked, and the caller keeps the memory and the reservation.
        let buffer = unsafe { Buffer::new(data, self.length) };
        Ok((buffer.within(&self.memory), Some(reservation)))
    }

    /// Refuses a put or get between this window and some of its own bytes.
    pub(super) fn check_apart(&self, key: &RemoteKey, offset: usize) -> Result<()> {
        let remote = offset..offset.saturating_add(self.length);
        if key.region_id() == self.memory.region_id() && overlap(&self.bytes(), &remote) {
            return Err(Error::invalid(
                "the source and the target are overlapping parts of one memory; copy through another buffer",
            ));
        }
        Ok(())
    }
}

impl Readable for Window {
    fn as_window(&self) -> Option<&Window> {
        Some(self)
    }

    unsafe fn lend(&mut self) -> Result<Lent> {
        // SAFETY: the caller's promise.
        unsafe { self.reserve(Use::Read) }
    }
}

impl Writable for Window {
    fn as_window(&self) -> Option<&Window> {
        Some(self)
    }

    unsafe fn lend_mut(&mut self) -> Result<Lent> {
        // SAFETY: the caller's promise.
        unsafe { self.reserve(Use::Write) }
    }
}

/// A value that can be sent in a [`Packed`].
pub trait Pack {
    /// Appends the value's bytes.
    fn pack(&self, bytes: &mut Vec<u8>);
}

/// A value that can be received into in a [`Packed`].
pub trait Unpack {
    /// The most bytes that it takes.
    fn capacity(&self) -> usize;
    /// Takes the bytes of a receive that succeeded.
    fn unpack(&mut self, bytes: &[u8]);
}

/// A value with its own wire form. It is packed whole when its operation starts, or unpacked when
/// the result is taken.
#[derive(Debug)]
pub struct Packed<T> {
    value: T,
    bytes: Vec<u8>,
}

impl<T> Packed<T> {
    /// Wraps a value.
    pub fn new(value: T) -> Self {
        Self {
            value,
            bytes: Vec::new(),
        }
    }

    /// Gives the value back.
    pub fn into_inner(self) -> T {
        self.value
    }
}

impl<T: Pack> Readable for Packed<T> {
    unsafe fn lend(&mut self) -> Result<Lent> {
        self.bytes.clear();
        self.value.pack(&mut self.bytes);
        // SAFETY: the caller's promise.
        unsafe { self.bytes.lend() }
    }
}

impl<T: Unpack> Writable for Packed<T> {
    unsafe fn lend_mut(&mut self) -> Result<Lent> {
        resize(&mut self.bytes, self.value.capacity())?;
        // SAFETY: the caller's promise.
        unsafe { self.bytes.lend_mut() }
    }

    fn filled(&mut self, length: usize) {
        self.value.unpack(&self.bytes[..length]);
    }
}
