//! A file of rows that this process updates in place and others may read at any moment.
//!
//! A row is 16 words: its serial number and kind (0 while it is free), its parent's serial number,
//! and its values. The first row is the heading.

use super::figures::{FORMAT, Kind};
use rustix::fs::{self, MemfdFlags, Mode, SealFlags};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::process::{Resource, getrlimit};
use std::os::fd::OwnedFd;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub(super) const FILE_NAME: &str = "polyrail-stat";
pub(super) const ROW_WORDS: usize = 16;
/// The words before a row's values.
pub(super) const PREFIX: usize = 2;
/// The heading's words after the format: the owner, and the changes of shape begun and ended.
pub(super) const PROCESS: usize = 1;
pub(super) const BEGUN: usize = 2;
pub(super) const ENDED: usize = 3;
/// The file grows by this, which is a multiple of every page size.
const CHUNK: usize = 64 << 10;
const CHUNK_ROWS: usize = CHUNK / size_of::<Words>();
const TEXT_PIECE: usize = (ROW_WORDS - PREFIX - 1) * 8;
/// Longer text is cut.
const MAX_TEXT: usize = 8 * TEXT_PIECE;

type Words = [AtomicU64; ROW_WORDS];

/// A row's words, in a mapping or a box that its holder keeps alive.
#[derive(Clone, Copy)]
struct Place(NonNull<Words>);

// SAFETY: the words are atomics.
unsafe impl Send for Place {}
// SAFETY: as for `Send`.
unsafe impl Sync for Place {}

impl std::ops::Deref for Place {
    type Target = Words;

    #[inline(always)]
    fn deref(&self) -> &Words {
        // SAFETY: each `Place` is a private field, beside what keeps its memory.
        unsafe { self.0.as_ref() }
    }
}

/// Part of the file, mapped.
struct Chunk(Place);

impl Chunk {
    fn append(file: &OwnedFd, index: usize) -> rustix::io::Result<Self> {
        let (offset, end) = ((index * CHUNK) as u64, ((index + 1) * CHUNK) as u64);
        // Growing a file past this limit raises SIGXFSZ.
        if getrlimit(Resource::Fsize)
            .current
            .is_some_and(|limit| limit < end)
        {
            return Err(rustix::io::Errno::FBIG);
        }
        fs::ftruncate(file, end)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks unused space, and the file is sealed against shrinking.
        let start = unsafe { mmap(null_mut(), CHUNK, access, MapFlags::SHARED, file, offset) }?;
        let start = NonNull::new(start.cast()).ok_or(rustix::io::Errno::NOMEM)?;
        Ok(Self(Place(start)))
    }

    fn row(&self, index: usize) -> Place {
        assert!(index < CHUNK_ROWS);
        // SAFETY: the row is inside the mapping.
        Place(unsafe { self.0.0.add(index) })
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // SAFETY: every row keeps the file's chunks alive, so none is left.
        let _ = unsafe { munmap(self.0.0.as_ptr().cast(), CHUNK) };
    }
}

struct File {
    file: OwnedFd,
    heading: Place,
    process: u32,
    space: Mutex<Space>,
}

struct Space {
    chunks: Vec<Chunk>,
    /// The rows that have ever been handed out, the heading included.
    used: usize,
    free: Vec<Place>,
    last_serial: u64,
}

impl File {
    fn new() -> rustix::io::Result<Self> {
        let file = fs::memfd_create(FILE_NAME, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::fchmod(&file, Mode::RUSR)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        let first = Chunk::append(&file, 0)?;
        let (heading, process) = (first.row(0), std::process::id());
        heading[PROCESS].store(process.into(), Ordering::Relaxed);
        heading[0].store(FORMAT, Ordering::Release);
        let space = Mutex::new(Space {
            chunks: vec![first],
            used: 1,
            free: Vec::new(),
            last_serial: 0,
        });
        Ok(Self {
            file,
            heading,
            process,
            space,
        })
    }

    /// A forked child shares the mapping, and must leave it alone.
    fn is_ours(&self) -> bool {
        self.process == std::process::id()
    }

    fn space(&self) -> MutexGuard<'_, Space> {
        self.space.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take(&self) -> Option<(Place, u64)> {
        let space = &mut *self.space();
        space.last_serial += 1;
        if let Some(place) = space.free.pop() {
            return Some((place, space.last_serial));
        }
        let (chunk, row) = (space.used / CHUNK_ROWS, space.used % CHUNK_ROWS);
        if chunk == space.chunks.len() {
            space.chunks.push(Chunk::append(&self.file, chunk).ok()?);
        }
        space.used += 1;
        Some((space.chunks[chunk].row(row), space.last_serial))
    }

    fn change(&self, change: impl FnOnce()) {
        self.heading[BEGUN].fetch_add(1, Ordering::SeqCst);
        change();
        self.heading[ENDED].fetch_add(1, Ordering::SeqCst);
    }
}

/// Makes rows. Where the file cannot be made or grown they still work, and nobody sees them.
#[derive(Clone)]
pub(crate) struct Sheet(Option<Arc<File>>);

impl Sheet {
    pub fn new() -> Self {
        let file = File::new().inspect_err(|error| {
            polyrail_log::info!("`polyrail stat` will not see this context: {error}")
        });
        Self(file.ok().map(Arc::new))
    }

    fn own_file(&self) -> Option<&Arc<File>> {
        self.0.as_ref().filter(|file| file.is_ours())
    }

    /// A new row, whose values after `values` are 0.
    pub fn row(&self, kind: Kind, parent: Option<&Row>, values: &[u64]) -> Row {
        let taken = self.own_file().and_then(|file| Some((file, file.take()?)));
        let Some((file, (place, serial))) = taken else {
            let words = Arc::<Words>::default();
            return Row {
                place: Place(NonNull::from(&*words)),
                home: Home::Private(words),
                text: Vec::new(),
            };
        };
        let row = Row {
            place,
            home: Home::File(file.clone()),
            text: Vec::new(),
        };
        file.change(|| {
            place[1].store(parent.map_or(0, Row::serial), Ordering::Relaxed);
            row.set(0, &[0; ROW_WORDS - PREFIX]);
            row.set(0, values);
            place[0].store(serial << 8 | kind as u64, Ordering::Release);
        });
        row
    }

    /// Makes changes that a reader should see all or none of.
    pub fn change(&self, change: impl FnOnce()) {
        if let Some(file) = self.own_file() {
            file.change(change);
        }
    }
}

enum Home {
    File(Arc<File>),
    Private(#[expect(dead_code, reason = "held to be freed")] Arc<Words>),
}

/// One row, which is freed when this is dropped.
pub(crate) struct Row {
    place: Place,
    home: Home,
    text: Vec<Row>,
}

/// Where a row's values are.
pub(super) struct Values<'a>(&'a Words);

impl Values<'_> {
    /// Adds amounts to the values at these indexes, which only one thread writes.
    #[inline(always)]
    pub fn add<const N: usize>(self, amounts: [(usize, u64); N]) {
        for (index, amount) in amounts {
            let word = &self.0[PREFIX + index];
            let sum = word.load(Ordering::Relaxed).wrapping_add(amount);
            word.store(sum, Ordering::Relaxed);
        }
    }
}

impl Row {
    pub fn serial(&self) -> u64 {
        self.place[0].load(Ordering::Relaxed) >> 8
    }

    #[inline(always)]
    pub fn values_in_place(&self) -> Values<'_> {
        Values(&self.place)
    }

    /// Adds to, or takes from, values that any thread may write.
    pub fn adjust(&self, amounts: &[u64], adds: bool) {
        if matches!(&self.home, Home::File(file) if file.is_ours()) {
            for (word, &amount) in self.place[PREFIX..].iter().zip(amounts) {
                let amount = if adds { amount } else { amount.wrapping_neg() };
                word.fetch_add(amount, Ordering::Relaxed);
            }
        }
    }

    #[inline]
    pub fn set(&self, first: usize, values: &[u64]) {
        for (word, &value) in self.place[PREFIX + first..][..values.len()]
            .iter()
            .zip(values)
        {
            word.store(value, Ordering::Relaxed);
        }
    }

    pub fn values(&self, first: usize) -> impl Iterator<Item = u64> {
        self.place[PREFIX + first..]
            .iter()
            .map(|word| word.load(Ordering::Relaxed))
    }

    /// Gives the row its text, unless it has some.
    pub fn label(&mut self, text: &str) {
        let (Home::File(file), true) = (&self.home, self.text.is_empty()) else {
            return;
        };
        let sheet = Sheet(Some(file.clone()));
        sheet.change(|| {
            for piece in text.as_bytes()[..text.len().min(MAX_TEXT)].chunks(TEXT_PIECE) {
                let word = |bytes: &[u8]| {
                    bytes
                        .iter()
                        .rfold(0, |word, &byte| word << 8 | u64::from(byte))
                };
                let mut values = vec![piece.len() as u64];
                values.extend(piece.chunks(8).map(word));
                self.text.push(sheet.row(Kind::Text, Some(self), &values));
            }
        });
    }

    pub fn labelled(mut self, text: &str) -> Self {
        self.label(text);
        self
    }
}

impl Drop for Row {
    fn drop(&mut self) {
        if let Home::File(file) = &self.home
            && file.is_ours()
        {
            file.change(|| self.place[0].store(0, Ordering::Release));
            file.space().free.push(self.place);
        }
    }
}
