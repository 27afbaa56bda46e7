//! A direction small enough for a few messages to lap it, in which loom sees every access.

use crate::ring::SHORT_HEADER;
use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub const LINE: usize = 24;
pub const LINES: usize = 5;
pub const REPORT_EVERY: u64 = 1;
pub const INLINE_LINES: u64 = LINES as u64 - 1;
pub const PATIENCE: usize = 1;
pub const MAX_HEADER: usize = 8;
pub const INLINE_MAX: usize = 16;
pub const MAX_PAYLOAD: usize = 2 * LINE;
pub const CHUNK: usize = MAX_PAYLOAD;
pub const CHUNKS: usize = 2;
pub const FREE_CHUNKS: usize = CHUNKS;
pub const CAN_BYPASS: bool = false;
const WINDOW: usize = CHUNKS * CHUNK;
pub const WINDOW_START: usize = (LINES + 1) * LINE;

struct Memory {
    control: [AtomicU64; 3],
    words: [AtomicU64; LINES],
    /// Plain bytes, on which a race fails the model.
    bytes: Vec<UnsafeCell<u8>>,
}

#[derive(Clone)]
pub struct Direction(Arc<Memory>);

// SAFETY: loom runs one thread at a time, and checks the order of the accesses to each cell.
unsafe impl Sync for Memory {}

impl Direction {
    pub fn new() -> Self {
        Self(Arc::new(Memory {
            control: Default::default(),
            words: Default::default(),
            bytes: (0..WINDOW_START + WINDOW)
                .map(|_| UnsafeCell::new(0))
                .collect(),
        }))
    }

    pub fn consumed(&self) -> &AtomicU64 {
        &self.0.control[0]
    }

    pub fn data_watch(&self) -> &AtomicU64 {
        &self.0.control[1]
    }

    pub fn room_watch(&self) -> &AtomicU64 {
        &self.0.control[2]
    }

    pub fn word(&self, line: usize) -> &AtomicU64 {
        &self.0.words[line]
    }

    pub fn prepare_to_read(&self, _first: usize, _lines: usize) {}

    pub fn prepare_to_write(&self, _first: usize, _lines: usize) {}

    pub fn prepare_window(&self, _offset: usize, _length: usize) {}

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        for (index, &byte) in bytes.iter().enumerate() {
            let place = offset + index;
            // SAFETY: loom checks that no other access overlaps.
            self.0.bytes[place].with_mut(|cell| unsafe { *cell = byte });
            // Payload that runs over the start of a line lands on that line's word.
            if place.is_multiple_of(LINE) && place / LINE < LINES {
                let word = u64::from_le_bytes(*bytes[index..].first_chunk().unwrap());
                self.word(place / LINE).store(word, Relaxed);
            }
        }
    }

    pub fn write_line(&mut self, line: usize, parts: [(usize, &[u8]); 2]) -> &AtomicU64 {
        for (offset, bytes) in parts {
            self.write(line * LINE + offset, bytes);
        }
        self.word(line)
    }

    pub fn write_past_cache(&mut self, offset: usize, bytes: &[u8]) {
        self.write(offset, bytes);
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        for (byte, cell) in bytes.iter_mut().zip(&self.0.bytes[offset..]) {
            // SAFETY: loom checks that no write overlaps.
            *byte = cell.with(|cell| unsafe { *cell });
        }
    }

    pub fn read_pair(&self, offset: usize) -> [u8; SHORT_HEADER] {
        let mut bytes = [0; SHORT_HEADER];
        self.read(offset, &mut bytes);
        bytes
    }

    pub fn bytes(&self, offset: usize, length: usize) -> &[u8] {
        let mut copy = vec![0; length];
        self.read(offset, &mut copy);
        copy.leak()
    }

    pub fn discard_window(&mut self) {
        self.write(WINDOW_START, &[0; WINDOW]);
    }
}
