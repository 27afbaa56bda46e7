//! Buffers for data that has no place yet, used again so that small messages allocate nothing.

use super::headroom::can_hold;
use crate::{Error, Result};
use polyrail_plugin_api::copy;
use std::ops::{Deref, DerefMut};

const SMALLEST: usize = 64;
const CLASSES: usize = 15;
/// The most memory that pooled buffers take, in use or not. Beyond it, buffers have exactly the
/// size asked for, so that a flood costs what the budget counts.
const POOLED_BYTES: usize = 8 << 20;
/// After this many fresh bytes, the pool checks that memory is not about to run out.
const CHECK_EVERY: usize = 1 << 20;

/// Bytes that stay at one address, however the block moves.
#[derive(Debug, Default)]
pub(crate) struct Block {
    /// Its length is a size class if the block is pooled, and 0 if it has no bytes.
    storage: Vec<u8>,
    length: usize,
    pooled: bool,
}

impl Block {
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.storage.len()
    }

    /// All the bytes of its capacity.
    #[inline(always)]
    pub fn whole(&self) -> &[u8] {
        &self.storage
    }

    #[inline(always)]
    pub fn whole_mut(&mut self) -> &mut [u8] {
        &mut self.storage
    }

    pub fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
    }
}

impl Deref for Block {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        &self.storage[..self.length]
    }
}

impl DerefMut for Block {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.storage[..self.length]
    }
}

#[derive(Default)]
pub(crate) struct Pool {
    free: [Vec<Vec<u8>>; CLASSES],
    bytes: usize,
    unchecked: usize,
}

#[inline(always)]
fn class(length: usize) -> usize {
    (usize::BITS - ((length - 1) / SMALLEST).leading_zeros()) as usize
}

impl Pool {
    /// The memory that pooled buffers take, in use or not.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A block of `length` bytes of no particular value.
    #[inline(always)]
    pub fn take(&mut self, length: usize) -> Result<Block> {
        if length == 0 {
            return Ok(Block::default());
        }
        match self.free.get_mut(class(length)).and_then(Vec::pop) {
            Some(storage) => Ok(Block {
                storage,
                length,
                pooled: true,
            }),
            None => self.allocate(length),
        }
    }

    #[inline(never)]
    fn allocate(&mut self, length: usize) -> Result<Block> {
        self.unchecked = self.unchecked.saturating_add(length.max(SMALLEST));
        if self.unchecked >= CHECK_EVERY {
            if !can_hold(length) {
                return Err(Error::out_of_memory());
            }
            self.unchecked = 0;
        }
        let class = class(length);
        let pooled = class < CLASSES && self.make_room(SMALLEST << class);
        let size = if pooled { SMALLEST << class } else { length };
        let storage = bytemuck::allocation::try_zeroed_vec(size);
        let storage = storage.map_err(|()| Error::out_of_memory())?;
        self.bytes += if pooled { size } else { 0 };
        Ok(Block {
            storage,
            length,
            pooled,
        })
    }

    /// A block that holds these parts, one after the other.
    #[inline]
    pub fn copy(&mut self, parts: &[&[u8]]) -> Result<Block> {
        let mut block = self.take(parts.iter().map(|part| part.len()).sum())?;
        let mut rest = &mut block[..];
        for part in parts {
            let (filled, tail) = rest.split_at_mut(part.len());
            copy::slice(filled, part);
            rest = tail;
        }
        Ok(block)
    }

    #[inline(always)]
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

    /// Whether `size` more bytes may be pooled, freeing idle buffers of other sizes if need be.
    fn make_room(&mut self, size: usize) -> bool {
        while self.bytes + size > POOLED_BYTES {
            match self.free.iter_mut().rev().find_map(Vec::pop) {
                Some(idle) => self.bytes -= idle.len(),
                None => return false,
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_used_again_for_any_length_of_its_class() {
        let mut pool = Pool::default();
        let block = pool.take(65).unwrap();
        let address = block.as_ptr();
        pool.give(block);
        assert_ne!(pool.take(64).unwrap().as_ptr(), address);
        assert_eq!(pool.take(128).unwrap().as_ptr(), address);
    }

    #[test]
    fn an_impossible_length_is_an_error() {
        assert!(Pool::default().take(usize::MAX / 4).is_err());
    }
}
