//! The memory that messages are sent from or received into. Nothing else touches its bytes.

use anyhow::Result;
use polyrail::{Context, Memory, Permissions};
use polyrail::{MemoryType, raw::Buffer};

use super::case::{Case, Layout, Placement};

/// Slots start on separate cache lines.
const ALIGNMENT: usize = 128;

/// The slots of one direction, and after them one word for signals.
pub struct Buffers {
    memory: Memory,
    memory_type: MemoryType,
    base: *const u8,
    size: usize,
    /// Each piece's offset in a slot, and its length.
    pieces: Vec<(usize, usize)>,
    /// The distance between slots: 0 when they are all the same memory.
    pitch: usize,
    signal: usize,
    registered: bool,
    /// Whether a message is one piece that is passed without its memory's handle.
    plain: bool,
}

impl Buffers {
    pub fn new(
        context: &Context,
        case: &Case,
        layout: Layout,
        placement: Placement,
    ) -> Result<Self> {
        let (mut extent, size) = (0, case.size());
        let place = |&length: &usize| {
            let offset = extent;
            extent += case.style.stride.unwrap_or(length).max(length);
            (offset, length)
        };
        let pieces = match layout {
            Layout::Iov => Vec::from_iter(case.pieces.iter().map(place)),
            Layout::Contig => Vec::from_iter([size].iter().map(place)),
        };
        let pitch = extent.next_multiple_of(ALIGNMENT);
        let signal = pitch * case.slots();
        let permissions = match case.test.is_one_sided() {
            true => Permissions::READ_WRITE,
            false => Permissions::NONE,
        };
        let memory_type = placement.memory_type();
        let memory = context.allocate_on(memory_type, None, signal + 8, permissions)?;
        let buffers = Self {
            base: memory.as_ptr(),
            memory,
            memory_type,
            size,
            plain: pieces.len() == 1 && !case.style.registered,
            pieces,
            pitch: if case.slots() > 1 { pitch } else { 0 },
            signal,
            registered: case.style.registered,
        };
        // Pages that were never written are all one page of zeros, which would flatter a copy.
        let zeros = [0; 1 << 16];
        for offset in (0..signal).step_by(zeros.len()) {
            buffers.write(offset, &zeros[..zeros.len().min(signal - offset)])?;
        }
        Ok(buffers)
    }

    /// The key with which the peer reaches this memory.
    pub fn key(&self) -> Vec<u8> {
        self.memory.packed_key()
    }

    #[inline(always)]
    pub fn offset(&self, slot: usize) -> usize {
        slot * self.pitch
    }

    /// The offset of the word for signals.
    pub fn signal(&self) -> usize {
        self.signal
    }

    /// One slot's message.
    ///
    /// # Safety
    /// `slot` must be below the case's window, and `self` must outlive the operation.
    #[inline(always)]
    pub unsafe fn lend(&self, slot: usize) -> Buffer {
        let start = self.base.wrapping_add(self.offset(slot));
        if self.plain {
            // SAFETY: the slot lies in the memory, which the caller keeps.
            return unsafe { Buffer::new(start, self.size) }.of_type(self.memory_type);
        }
        let pieces = self.pieces.iter();
        let pieces = pieces.map(|&(offset, length)| (start.wrapping_add(offset), length));
        // SAFETY: as above.
        let buffer = unsafe { Buffer::gather(pieces) }.of_type(self.memory_type);
        if self.registered {
            buffer.within(&self.memory)
        } else {
            buffer
        }
    }

    /// The first byte of the word for signals.
    ///
    /// # Safety
    /// `self` must outlive the operation.
    pub unsafe fn lend_signal(&self) -> Buffer {
        // SAFETY: the word lies in the memory, which the caller keeps.
        unsafe { Buffer::new(self.base.wrapping_add(self.signal), 1) }.of_type(self.memory_type)
    }

    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        Ok(self.memory.write(offset, bytes)?)
    }

    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        Ok(self.memory.read(offset, bytes)?)
    }

    /// Spreads a message over a slot's pieces.
    pub fn store(&self, slot: usize, mut message: &[u8]) -> Result<()> {
        for &(offset, length) in &self.pieces {
            let (piece, rest) = message.split_at(length);
            self.write(self.offset(slot) + offset, piece)?;
            message = rest;
        }
        Ok(())
    }

    /// Collects a message from a slot's pieces.
    pub fn load(&self, slot: usize, mut message: &mut [u8]) -> Result<()> {
        for &(offset, length) in &self.pieces {
            let (piece, rest) = message.split_at_mut(length);
            self.read(self.offset(slot) + offset, piece)?;
            message = rest;
        }
        Ok(())
    }
}
