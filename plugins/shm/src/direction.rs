//! The layout of a connection's segment, and checked access to one direction of it.
//!
//! ```text
//! 0        reports, gate, watch words and ring of the direction from the connector
//! 24 KiB   the same, from the acceptor
//! 64 KiB   the two windows, which have pages only while they are in use
//! ```

use crate::lookout::Lookout;
use crate::mapping::Mapping;
use crate::prefetch;
use polyrail_plugin_api::copy;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use crate::bypass::CAN_BYPASS;
pub use polyrail_plugin_api::MAX_HEADER;

/// The unit of the ring. Any size is correct; that of a cache line is fastest.
pub const LINE: usize = 64;
/// The lines of a ring.
pub const LINES: usize = 352;
/// The consumer reports its position after this many lines.
pub const REPORT_EVERY: u64 = 32;
/// While more lines than this are unread, payloads go in the window. So 256 of any length fit.
pub const INLINE_LINES: u64 = 96;
/// How often a producer looks for the consumer to come within that, which takes a few microseconds.
pub const PATIENCE: usize = 128;
/// The longest payload that travels in the ring, in eight lines. A longer one is faster in the window,
/// whose lines have left the consumer's cache by the time they are written again.
pub const INLINE_MAX: usize = 488;
/// The longest payload.
pub const MAX_PAYLOAD: usize = 32 << 10;
/// The window is handed out in chunks of this size. No payload lies in two.
pub const CHUNK: usize = MAX_PAYLOAD;
/// The chunks of a window, and those that a connection may always use.
pub const CHUNKS: usize = 66;
pub const FREE_CHUNKS: usize = 2;
const WINDOW: usize = CHUNKS * CHUNK;
/// The offset within a direction at which the window starts. The ring starts at 0.
pub const WINDOW_START: usize = WINDOWS;
/// The size of a segment.
pub const SEGMENT: usize = WINDOWS + 2 * WINDOW;

/// Reports change often and watch words seldom, so they are kept a prefetched pair of lines apart.
const WATCH_WORDS: usize = 128;
const GATE_WORDS: usize = 64;
const CONTROL: usize = 256;
const DIRECTION: usize = 24 << 10;
/// A multiple of every page size, so that a window's pages can be given back.
const WINDOWS: usize = 64 << 10;
/// The ring with its spare lines.
const RING: usize = DIRECTION - CONTROL;

const _: () = assert!((LINES - 1) * LINE + 8 + MAX_HEADER + INLINE_MAX <= RING);
const _: () = assert!(WINDOW.is_multiple_of(WINDOWS));

/// The words by which one direction's producer may write its consumer's memory.
pub struct GateWords {
    segment: Arc<Mapping>,
    first: usize,
}

impl GateWords {
    pub const COUNT: usize = (WATCH_WORDS - GATE_WORDS) / 8;

    /// Leads to a word and those after it.
    pub fn pointer(&self, index: usize) -> *const u64 {
        let words = self.segment.start().as_ptr().cast::<u64>();
        words.wrapping_add(self.first + index)
    }
}

impl std::ops::Index<usize> for GateWords {
    type Output = AtomicU64;

    fn index(&self, index: usize) -> &AtomicU64 {
        self.segment.word(self.first + index)
    }
}

/// One direction of a segment.
pub struct Direction {
    control: *mut u8,
    window: *mut u8,
    segment: Arc<Mapping>,
}

// SAFETY: the pointers lead into the mapping, which the direction keeps and any thread may use.
unsafe impl Send for Direction {}

impl Direction {
    /// The direction from the connector, and the one from the acceptor.
    pub fn pair(segment: Mapping) -> [Direction; 2] {
        assert_eq!(segment.len(), SEGMENT);
        let segment = Arc::new(segment);
        let base = segment.start().as_ptr();
        [0, 1].map(|side| Direction {
            control: base.wrapping_add(side * DIRECTION),
            window: base.wrapping_add(WINDOWS + side * WINDOW),
            segment: segment.clone(),
        })
    }

    #[inline(always)]
    fn atomic(&self, offset: usize) -> &AtomicU64 {
        assert!(offset < DIRECTION && offset.is_multiple_of(8));
        // SAFETY: the word is aligned and inside the mapping, which outlives the reference.
        unsafe { AtomicU64::from_ptr(self.control.add(offset).cast()) }
    }

    /// The consumer's count of lines read.
    #[inline(always)]
    pub fn consumed(&self) -> &AtomicU64 {
        self.atomic(0)
    }

    /// Where the consumer asks to be told of a message.
    #[inline(always)]
    pub fn data_watch(&self) -> &AtomicU64 {
        self.atomic(WATCH_WORDS)
    }

    /// Where the producer asks to be told of room.
    #[inline(always)]
    pub fn room_watch(&self) -> &AtomicU64 {
        self.atomic(WATCH_WORDS + 8)
    }

    pub fn gate(&self) -> GateWords {
        let offset = self.control.addr() - self.segment.start().addr().get();
        GateWords {
            segment: self.segment.clone(),
            first: (offset + GATE_WORDS) / 8,
        }
    }

    pub fn lookout(&self) -> Lookout {
        Lookout::new(self.segment.clone())
    }

    /// The first word of a line of the ring.
    #[inline(always)]
    pub fn word(&self, line: usize) -> &AtomicU64 {
        self.atomic(CONTROL + line * LINE)
    }

    /// Asks for so many lines of the ring to be brought to this core. It changes nothing.
    #[inline(always)]
    pub fn prepare_to_read(&self, first: usize, lines: usize) {
        prefetch::for_reading(self.control.wrapping_add(CONTROL + first * LINE), lines);
    }

    /// Asks for them to be taken from the other cores too.
    #[inline(always)]
    pub fn prepare_to_write(&self, first: usize, lines: usize) {
        prefetch::for_writing(self.control.wrapping_add(CONTROL + first * LINE), lines);
    }

    /// The same for a part of the window.
    #[inline(always)]
    pub fn prepare_window(&self, offset: usize, length: usize) {
        prefetch::for_writing(self.window.wrapping_add(offset), length.div_ceil(LINE));
    }

    /// The address of a range that lies wholly in the ring or wholly in the window.
    #[inline(always)]
    fn range(&self, offset: usize, length: usize) -> *mut u8 {
        if offset < RING {
            assert!(length <= RING - offset);
            self.control.wrapping_add(CONTROL + offset)
        } else {
            let offset = offset.wrapping_sub(WINDOW_START);
            assert!(offset <= WINDOW && length <= WINDOW - offset);
            self.window.wrapping_add(offset)
        }
    }

    #[inline(always)]
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: the range is inside the mapping, and `bytes` is not borrowed from this direction.
        unsafe { copy::raw(bytes.as_ptr(), self.range(offset, bytes.len()), bytes.len()) }
    }

    /// Writes two parts at their offsets from the start of a line, and gives that line's word.
    #[inline(always)]
    pub fn write_line(&mut self, line: usize, [a, b]: [(usize, &[u8]); 2]) -> &AtomicU64 {
        // Every address comes first. Where a CPU lets no load pass a store of unknown address, each
        // load between two stores would add its whole latency.
        let word = self.word(line);
        let to_a = self.range(line * LINE + a.0, a.1.len());
        let to_b = self.range(line * LINE + b.0, b.1.len());
        // SAFETY: as in `write`.
        unsafe {
            copy::raw(a.1.as_ptr(), to_a, a.1.len());
            copy::raw(b.1.as_ptr(), to_b, b.1.len());
        }
        word
    }

    /// As [`write`](Self::write), by stores that leave the caches out.
    pub fn write_past_cache(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: as in `write`.
        unsafe { crate::bypass::copy(bytes, self.range(offset, bytes.len())) }
    }

    #[inline(always)]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: the range is inside the mapping, to which no mutable slice ever points.
        unsafe {
            copy::raw(
                self.range(offset, bytes.len()),
                bytes.as_mut_ptr(),
                bytes.len(),
            )
        }
    }

    /// Reads two words one by one, as they were written. A wider load would stall until both stores
    /// had reached the cache, where the writer shares this core.
    #[inline(always)]
    pub fn read_pair(&self, offset: usize) -> [u8; 16] {
        let word = |at| self.atomic(CONTROL + at).load(Relaxed).to_ne_bytes();
        let mut bytes = [0; 16];
        bytes[..8].copy_from_slice(&word(offset));
        bytes[8..].copy_from_slice(&word(offset + 8));
        bytes
    }

    /// Published bytes, in place.
    #[inline(always)]
    pub fn bytes(&self, offset: usize, length: usize) -> &[u8] {
        // SAFETY: the range is inside a mapping that cannot shrink. A correct peer leaves it alone
        // until it is reported read; another can change only the values of these bytes.
        unsafe {
            let start = self.range(offset, length);
            std::hint::assert_unchecked(!start.is_null());
            std::slice::from_raw_parts(start, length)
        }
    }

    /// Gives the window's pages back to the kernel, in both processes.
    pub fn discard_window(&mut self) {
        let offset = self.window.addr() - self.segment.start().addr().get();
        self.segment.discard(offset, WINDOW);
    }
}
