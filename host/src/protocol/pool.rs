//! Buffers for data that has no place yet, used again so that small messages allocate nothing.

use std::ops::{Deref, DerefMut};

const SMALLEST: usize = 64;
const CLASSES: usize = 15;
/// The most memory that pooled buffers take, in use or not. Beyond it, buffers have exactly the
/// size asked for, so that a flood costs what the budget counts.
const POOLED_BYTES: usize = 8 << 20;

/// Bytes that stay at one address, however the block moves.
#[derive(Debug, Default)]
pub(crate) struct Block {
    storage: Vec<u8>,
    length: usize,
    pooled: bool,
}

impl Deref for Block {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.storage[..self.length]
    }
}

impl DerefMut for Block {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.storage[..self.length]
    }
}

#[derive(Default)]
pub(crate) struct Pool {
    free: [Vec<Vec<u8>>; CLASSES],
    bytes: usize,
}

fn class(length: usize) -> usize {
    length
        .div_ceil(SMALLEST)
        .next_power_of_two()
        .trailing_zeros() as usize
}

impl Pool {
    /// The memory that pooled buffers take, in use or not.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A block of `length` bytes of no particular value.
    #[inline]
    pub fn take(&mut self, length: usize) -> Block {
        if length == 0 {
            return Block::default();
        }
        let class = class(length);
        if let Some(storage) = self.free.get_mut(class).and_then(Vec::pop) {
            return Block {
                storage,
                length,
                pooled: true,
            };
        }
        let pooled = class < CLASSES && self.make_room(SMALLEST << class);
        Block {
            storage: vec![0; if pooled { SMALLEST << class } else { length }],
            length,
            pooled,
        }
    }

    /// A block that holds these parts, one after the other.
    pub fn copy(&mut self, parts: &[&[u8]]) -> Block {
        let mut block = self.take(parts.iter().map(|part| part.len()).sum());
        let mut rest = &mut block[..];
        for part in parts {
            let (filled, tail) = rest.split_at_mut(part.len());
            filled.copy_from_slice(part);
            rest = tail;
        }
        block
    }

    #[inline]
    pub fn give(&mut self, block: Block) {
        if block.pooled {
            self.free[class(block.storage.len())].push(block.storage);
        }
    }

    /// Lets a block leave the pool for good.
    pub fn give_away(&mut self, mut block: Block) -> Vec<u8> {
        if block.pooled {
            self.bytes -= block.storage.len();
        }
        block.storage.truncate(block.length);
        block.storage
    }

    /// Counts `size` more pooled bytes, freeing idle buffers of other sizes if need be.
    fn make_room(&mut self, size: usize) -> bool {
        while self.bytes + size > POOLED_BYTES {
            match self.free.iter_mut().rev().find_map(Vec::pop) {
                Some(idle) => self.bytes -= idle.len(),
                None => return false,
            }
        }
        self.bytes += size;
        true
    }
}
