//! The memory that an operation reads or writes.

use super::{Memory, shared};
use crate::hint::{require, unlikely};
use crate::memory::device::Staged;
use crate::{Error, Result};
use polyrail_loader::abi::{Bytes, MAX_PARTS};
use polyrail_plugin_api::copy;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

/// Where a buffer lives. GPU memory carries the name of its module, such as `"cuda"` or `"rocm"`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryType {
    /// Not stated: the loaded modules are asked.
    #[default]
    Unknown,
    /// Ordinary memory, pinned or not.
    Host,
    /// A GPU's own memory, which the CPU may not touch.
    Device(&'static str),
    /// Memory that migrates between the CPU and a GPU.
    Managed(&'static str),
}

/// What is known of a buffer's place, in an order that lets one comparison pass host memory.
// A whole word, so that a buffer has no padding to copy.
#[repr(usize)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Place {
    Host,
    Unknown,
    /// A GPU's, as the extras say.
    Gpu,
    /// Nowhere: the caller packs or unpacks the bytes piece by piece.
    Streamed,
}

/// Contiguous bytes whose owner has promised that they stay valid.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub data: *mut u8,
    pub length: usize,
}

// SAFETY: a span is only an address; whoever made it vouches for its use on any thread.
unsafe impl Send for Span {}

impl Span {
    pub const EMPTY: Span = Span {
        data: NonNull::dangling().as_ptr(),
        length: 0,
    };

    #[inline(always)]
    pub fn new(data: *mut u8, length: usize) -> Self {
        Self { data, length }
    }

    /// At most `length` bytes from `offset`.
    #[inline(always)]
    fn window(self, offset: usize, length: usize) -> Span {
        let offset = offset.min(self.length);
        Span {
            data: self.data.wrapping_add(offset),
            length: length.min(self.length - offset),
        }
    }
}

/// Gives `bytes` a length that a user chose, filling with zeros.
pub(crate) fn resize(bytes: &mut Vec<u8>, length: usize) -> Result<()> {
    (bytes.try_reserve_exact(length.saturating_sub(bytes.len())))
        .map_err(|error| Error::system(&format!("cannot allocate {length} bytes"), error))?;
    bytes.resize(length, 0);
    Ok(())
}

/// The gather list of one frame.
#[derive(Clone)]
pub(crate) struct Parts {
    /// The first `count` are set.
    parts: [MaybeUninit<Bytes>; MAX_PARTS],
    count: usize,
    length: usize,
}

// SAFETY: as for `Span`.
unsafe impl Send for Parts {}

impl Parts {
    /// The caller keeps the bytes in place until the frame has been sent.
    #[inline(always)]
    pub fn of(bytes: &[u8]) -> Self {
        let mut parts = Self::new();
        parts.push(Bytes::of(bytes));
        parts
    }

    /// All its bytes, unless they are in several places.
    #[inline(always)]
    pub fn as_one(&self) -> Option<Span> {
        match self.as_slice() {
            [] => Some(Span::EMPTY),
            [only] => Some(Span::new(only.data.cast_mut(), only.length)),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn new() -> Self {
        Self {
            parts: [MaybeUninit::uninit(); MAX_PARTS],
            count: 0,
            length: 0,
        }
    }

    /// Adds bytes that their owner keeps in place until the frame has been sent.
    #[inline(always)]
    pub fn push(&mut self, part: Bytes) {
        if part.length > 0 {
            self.parts[self.count].write(part);
            self.count += 1;
            self.length += part.length;
        }
    }

    #[inline(always)]
    pub fn as_slice(&self) -> &[Bytes] {
        // SAFETY: that many are set.
        unsafe { std::slice::from_raw_parts(self.parts.as_ptr().cast(), self.count) }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.length
    }

    /// `target` must be as long as the parts.
    pub fn copy_to(&self, mut target: &mut [u8]) {
        for part in self.as_slice() {
            let (place, rest) = target.split_at_mut(part.length);
            // SAFETY: the part's owner keeps it in place, and `place` has its length.
            unsafe { copy::raw(part.data, place.as_mut_ptr(), part.length) };
            target = rest;
        }
    }
}

/// What most buffers lack, kept apart so that they stay small.
#[derive(Debug, Default)]
struct Extras {
    /// Each piece of a gather list, after its offset in the whole.
    pieces: Vec<(usize, Span)>,
    /// Stands in for GPU memory, which the CPU may not touch. Its copies end before `memory` does.
    staged: Option<Box<Staged>>,
    memory: Option<Memory>,
    stated: MemoryType,
    /// The length of a buffer that has no place.
    streamed: usize,
}

/// The memory of one operation: contiguous, or a gather list.
#[derive(Debug)]
pub struct Buffer {
    /// For a gather list, only the length counts.
    whole: Span,
    extras: Option<Box<Extras>>,
    place: Place,
}

impl Buffer {
    /// No bytes.
    #[inline]
    pub fn empty() -> Self {
        Self {
            whole: Span::EMPTY,
            extras: None,
            place: Place::Host,
        }
    }

    /// Host memory of the engine's own.
    #[inline(always)]
    pub(crate) fn of_span(whole: Span) -> Self {
        Self {
            whole,
            extras: None,
            place: Place::Host,
        }
    }

    /// `length` bytes at `data`, which may be null if there are none.
    ///
    /// # Safety
    /// Until the operation given this buffer ends, the bytes must stay readable and unchanged if it
    /// reads them, or writable and otherwise untouched if it writes them.
    #[inline]
    pub unsafe fn new(data: *const u8, length: usize) -> Self {
        Self {
            whole: Span {
                data: data.cast_mut(),
                length,
            },
            extras: None,
            place: Place::Unknown,
        }
    }

    /// As [`new`](Self::new), for bytes that are known to be in host memory.
    ///
    /// # Safety
    /// As for `new`.
    #[inline(always)]
    pub unsafe fn on_host(data: *const u8, length: usize) -> Self {
        Self::of_span(Span::new(data.cast_mut(), length))
    }

    /// Several pieces, each a pointer and a length, that count as one run of bytes.
    ///
    /// # Safety
    /// As for [`new`](Self::new), for each piece. The list itself is copied.
    ///
    /// # Panics
    /// Where [`try_gather`](Self::try_gather) fails.
    pub unsafe fn gather(pieces: impl IntoIterator<Item = (*const u8, usize)>) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self::try_gather(pieces) }.unwrap_or_else(|error| panic!("{error}"))
    }

    /// As [`gather`](Self::gather), but fails if there is no memory for the list, or if the lengths
    /// add up to more than any buffer has.
    ///
    /// # Safety
    /// As for `gather`.
    pub unsafe fn try_gather(list: impl IntoIterator<Item = (*const u8, usize)>) -> Result<Self> {
        let (mut whole, mut pieces) = (Span::EMPTY, Vec::new());
        for (data, length) in list.into_iter().filter(|piece| piece.1 > 0) {
            (pieces.try_reserve(1))
                .map_err(|error| Error::system("cannot copy a list of pieces", error))?;
            pieces.push((whole.length, Span::new(data.cast_mut(), length)));
            whole.length = (whole.length.checked_add(length))
                .ok_or_else(|| Error::invalid("the lengths of the pieces overflow"))?;
        }
        let (whole, extras) = match pieces[..] {
            [] => (whole, None),
            [(_, only)] => (only, None),
            _ => (
                whole,
                Some(Box::new(Extras {
                    pieces,
                    ..Extras::default()
                })),
            ),
        };
        Ok(Self {
            whole,
            extras,
            place: Place::Unknown,
        })
    }

    /// A message of `length` bytes, or room for one, that is never whole in memory. The caller packs
    /// or unpacks it in the pieces that [`Event::Piece`](crate::raw::Event::Piece) brings. Such a
    /// send always waits for its receive.
    pub fn streamed(length: usize) -> Self {
        Self {
            whole: Span::EMPTY,
            extras: Some(Box::new(Extras {
                streamed: length,
                ..Extras::default()
            })),
            place: Place::Streamed,
        }
    }

    #[inline(always)]
    pub(crate) fn streamed_length(&self) -> Option<usize> {
        Some(
            self.extras
                .as_ref()
                .filter(|_| self.place == Place::Streamed)?
                .streamed,
        )
    }

    /// States where the bytes live, which saves asking.
    #[inline(always)]
    pub fn of_type(mut self, memory_type: MemoryType) -> Self {
        self.place = match memory_type {
            _ if self.place == Place::Streamed => Place::Streamed,
            MemoryType::Host => Place::Host,
            MemoryType::Unknown => Place::Unknown,
            _ => {
                self.extras.get_or_insert_default().stated = memory_type;
                Place::Gpu
            }
        };
        self
    }

    /// States that the bytes lie in `memory`, which saves registering them.
    pub fn within(mut self, memory: &Memory) -> Self {
        if memory.is_registered() {
            self.extras.get_or_insert_default().memory = Some(memory.clone());
        }
        self.of_type(memory.memory_type())
    }

    /// The number of bytes in memory.
    #[inline]
    pub fn len(&self) -> usize {
        self.whole.length
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn memory(&self) -> Option<&Memory> {
        self.extras.as_ref()?.memory.as_ref()
    }

    #[inline(always)]
    pub(crate) fn place(&self) -> Place {
        self.place
    }

    pub(crate) fn stated(&self) -> MemoryType {
        match (self.place, &self.extras) {
            (Place::Host, _) => MemoryType::Host,
            (Place::Gpu, Some(extras)) => extras.stated,
            _ => MemoryType::Unknown,
        }
    }

    /// Records where the bytes were found to be: on a GPU, or with `None` in host memory.
    pub(crate) fn settle(&mut self, staged: Option<Staged>) {
        self.place = staged.as_ref().map_or(Place::Host, |_| Place::Gpu);
        if let Some(staged) = staged {
            self.extras.get_or_insert_default().staged = Some(Box::new(staged));
        }
    }

    /// What moves the bytes, if they are a GPU's.
    #[inline(always)]
    pub(crate) fn staged(&self) -> Option<&Staged> {
        self.extras.as_ref()?.staged.as_deref()
    }

    /// Each piece that has bytes, after its offset in the whole.
    pub(crate) fn spans(&self) -> impl Iterator<Item = (usize, Span)> {
        let only = (self.pieces().is_none() && !self.is_empty()).then_some((0, self.whole));
        self.pieces().into_iter().flatten().copied().chain(only)
    }

    #[inline(always)]
    fn pieces(&self) -> Option<&[(usize, Span)]> {
        self.extras
            .as_ref()
            .map(|extras| &extras.pieces[..])
            .filter(|pieces| !pieces.is_empty())
    }

    /// The whole buffer, if a plugin can use it as one piece.
    #[inline(always)]
    pub(crate) fn contiguous(&self) -> Option<Span> {
        (self.pieces().is_none() && self.staged().is_none()).then_some(self.whole)
    }

    /// The contiguous run at `offset`, of at most `length` bytes; empty past the end.
    #[inline(always)]
    fn run(&self, offset: usize, length: usize) -> Span {
        let Some(pieces) = self.pieces() else {
            return self.whole.window(offset, length);
        };
        let (start, piece) = pieces[pieces.partition_point(|piece| piece.0 <= offset) - 1];
        piece.window(offset - start, length)
    }

    /// The place for as much of `length` bytes at `offset` as fits, if that is one piece.
    pub(crate) fn span(&self, offset: usize, length: usize) -> Option<Span> {
        match self.staged() {
            Some(staged) => Some(staged.place(offset, length)),
            None => self.own_span(offset, length),
        }
    }

    /// The same in the buffer itself, even on a GPU, for a device that holds a lease on it.
    pub(crate) fn own_span(&self, offset: usize, length: usize) -> Option<Span> {
        let run = self.run(offset, length);
        (run.length == length.min(self.len().saturating_sub(offset))).then_some(run)
    }

    /// Adds at most `length` bytes from `offset` to a frame, as far as its gather list has room.
    #[inline]
    pub(crate) fn lend(&self, mut offset: usize, mut length: usize, parts: &mut Parts) {
        if let Some(staged) = self.staged() {
            return staged.lend_loaded(offset, length, parts);
        }
        while length > 0 && parts.count < MAX_PARTS {
            let run = self.run(offset, length);
            if run.length == 0 {
                break;
            }
            parts.push(Bytes {
                data: run.data,
                length: run.length,
            });
            offset += run.length;
            length -= run.length;
        }
    }

    /// Copies in as much of `bytes` as fits at `offset`.
    #[inline]
    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        if let Some(staged) = self.staged() {
            return staged.write(offset, bytes);
        }
        self.each_run(offset, bytes.len(), |done, run| {
            // SAFETY: the run lies in the buffer, which its maker lent for writing, and
            // `done + run.length` is within `bytes`.
            unsafe { copy::raw(bytes.as_ptr().add(done), run.data, run.length) }
        });
    }

    /// Whether it is one piece of host memory, and no more.
    #[inline(always)]
    pub(crate) fn is_bare(&self) -> bool {
        self.extras.is_none()
    }

    /// The same buffer again, if it owns nothing.
    #[inline(always)]
    pub(crate) fn copy_if_bare(&self) -> Option<Self> {
        require!(self.is_bare());
        Some(Self {
            whole: self.whole,
            extras: None,
            place: self.place,
        })
    }

    /// Copies as much of `bytes` as fits to the start of the buffer.
    #[inline(always)]
    pub(crate) fn fill(&self, bytes: &[u8]) {
        if !self.is_bare() {
            unlikely();
            return self.write(0, bytes);
        }
        // SAFETY: the buffer's maker lent its bytes for writing, and `bytes` are the engine's.
        unsafe { copy::raw(bytes.as_ptr(), self.whole.data, bytes.len().min(self.len())) }
    }

    /// Copies the buffer's first bytes to `target`, as far as both go.
    #[inline(always)]
    pub(crate) fn read(&self, target: &mut [u8]) {
        if let Some(staged) = self.staged() {
            return staged.read(target);
        }
        self.each_run(0, target.len(), |done, run| {
            // SAFETY: the run lies in the buffer, and `done + run.length` is within `target`.
            unsafe { copy::raw(run.data, target.as_mut_ptr().add(done), run.length) }
        });
    }

    /// A prefix and all the bytes of a host buffer as a frame's gather list, if they fit one.
    #[inline(always)]
    pub(crate) fn as_parts_after(&self, prefix: &[u8]) -> Option<Parts> {
        let mut parts = Parts::of(prefix);
        (self.place <= Place::Unknown).then(|| self.lend(0, self.len(), &mut parts))?;
        (parts.len() == prefix.len() + self.len()).then_some(parts)
    }

    /// Fills the buffer from `source`.
    ///
    /// # Safety
    /// `source` must be readable for the buffer's length.
    #[inline(always)]
    pub(crate) unsafe fn copy_from(&self, source: *const u8) {
        if let Some(staged) = self.staged() {
            // SAFETY: the caller's promise.
            return unsafe { staged.copy_from(source) };
        }
        // SAFETY: the caller's promise, and that of the buffer's maker.
        self.each_run(0, self.len(), |done, run| unsafe {
            shared::copy(source.add(done), run.data, run.length)
        });
    }

    /// Copies the buffer to `target`.
    ///
    /// # Safety
    /// `target` must be writable for the buffer's length.
    #[inline(always)]
    pub(crate) unsafe fn copy_to(&self, target: *mut u8) {
        if let Some(staged) = self.staged() {
            // SAFETY: the caller's promise.
            return unsafe { staged.copy_to(target) };
        }
        // SAFETY: the caller's promise, and that of the buffer's maker.
        self.each_run(0, self.len(), |done, run| unsafe {
            shared::copy(run.data, target.add(done), run.length)
        });
    }

    #[inline(always)]
    fn each_run(&self, offset: usize, length: usize, mut visit: impl FnMut(usize, Span)) {
        if self.is_bare() {
            return visit(0, self.whole.window(offset, length));
        }
        let mut done = 0;
        while done < length {
            let run = self.run(offset + done, length - done);
            if run.length == 0 {
                break;
            }
            visit(done, run);
            done += run.length;
        }
    }
}
