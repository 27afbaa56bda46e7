//! Sealed memory files and their mappings.

use polyrail_plugin_api::{Context, Error, Result, ensure_room};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicU64;

/// A file of zeros that nobody can resize, so that touching its mapping cannot raise SIGBUS.
pub fn sealed_file(name: &str, length: usize, flags: MemfdFlags) -> Result<OwnedFd> {
    let flags = flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = fs::memfd_create(name, flags).context("cannot create shared memory")?;
    if length > file_size_limit() {
        return Err(Error::new(
            polyrail_plugin_api::Status::EXHAUSTED,
            format!(
                "{length} bytes of shared memory exceed the file size limit; raise `ulimit -f`"
            ),
        ));
    }
    fs::ftruncate(&file, length as u64).context("cannot size shared memory")?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
        .context("cannot seal shared memory")?;
    Ok(file)
}

/// Growing a file past this raises SIGXFSZ, which would end the process.
pub fn file_size_limit() -> usize {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    (limit.and_then(|limit| limit.try_into().ok())).unwrap_or(usize::MAX)
}

/// The size of the pages behind a memory file.
pub fn page_size_of(file: impl AsFd) -> Result<usize> {
    let system = fs::fstatfs(file).context("cannot examine shared memory")?;
    Ok(system.f_bsize as usize)
}

/// The length of a file, if it is sealed against shrinking.
pub fn sealed_length(file: impl AsFd) -> Option<usize> {
    let sealed = fs::fcntl_get_seals(&file).ok()?.contains(SealFlags::SHRINK);
    let length = fs::fstat(&file).ok()?.st_size.try_into().ok()?;
    sealed.then_some(length)
}

/// A shared, writable mapping of part of a sealed file.
pub struct Mapping {
    start: NonNull<u8>,
    length: usize,
}

// SAFETY: the mapping belongs to the process, and offers only pointers and atomics.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps a whole file, which may be a peer's, if it is sealed and has the expected length.
    pub fn whole(file: impl AsFd, length: usize) -> Result<Self> {
        if sealed_length(&file) != Some(length) {
            return Err(Error::invalid(
                "the peer's shared memory is unsealed or of the wrong size",
            ));
        }
        // SAFETY: the file cannot shrink, and no address is named.
        unsafe { Self::part(file, 0, length, None) }
    }

    /// Maps part of a file.
    ///
    /// # Safety
    /// The file must hold that part for good, and nothing may be using the memory at `address`.
    pub unsafe fn part(
        file: impl AsFd,
        offset: usize,
        length: usize,
        address: Option<NonNull<u8>>,
    ) -> Result<Self> {
        let (hint, flags) = match address {
            Some(address) => (address.as_ptr().cast(), MapFlags::SHARED | MapFlags::FIXED),
            None => (null_mut(), MapFlags::SHARED),
        };
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the caller's promise.
        let start = unsafe { mm::mmap(hint, length, access, flags, file, offset as u64) }
            .context(format_args!("cannot map {length} bytes"))?;
        let start = NonNull::new(start.cast()).expect("mmap never chooses address 0");
        let mapping = Self { start, length };
        // It may have taken the last of `ulimit -v`, which the next small allocation would die of.
        ensure_room(0).map(|()| mapping)
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub fn len(&self) -> usize {
        self.length
    }

    #[inline(always)]
    pub fn first_word(&self) -> &AtomicU64 {
        // SAFETY: a mapping has at least one page, and outlives the reference.
        unsafe { AtomicU64::from_ptr(self.start.as_ptr().cast()) }
    }

    /// The word at `index`, counted in words.
    #[inline(always)]
    pub fn word(&self, index: usize) -> &AtomicU64 {
        assert!(index < self.length / 8);
        // SAFETY: the word is aligned and inside the mapping, which outlives the reference.
        unsafe { AtomicU64::from_ptr(self.start.as_ptr().cast::<u64>().add(index)) }
    }

    /// Frees whole pages, which then read as zeros.
    pub fn discard(&self, offset: usize, length: usize) {
        self.advise(offset, length, Advice::LinuxRemove);
    }

    /// Asks for transparent huge pages.
    pub fn prefer_huge_pages(&self) {
        self.advise(0, self.length, Advice::LinuxHugepage);
    }

    fn advise(&self, offset: usize, length: usize, advice: Advice) {
        assert!(offset + length <= self.length);
        // SAFETY: the range is this mapping's, and stays mapped. A refusal costs only memory or speed.
        let _ = unsafe { mm::madvise(self.start.as_ptr().add(offset).cast(), length, advice) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `part` mapped, and every borrow of it has ended.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.length) };
    }
}
