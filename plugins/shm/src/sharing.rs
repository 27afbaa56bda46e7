//! Memory that peers map without the owner's help.
//!
//! Each region is its own sealed file, never reused, so a stale pointer reaches only dead pages.
//! The file's last page says whether the region is alive and holds the secret that keys repeat.

use crate::mapping::{Mapping, sealed_file, sealed_length};
use crate::{Shm, address::random};
use polyrail_plugin_api::optional::{Allocation, Attachment, Sharing};
use polyrail_plugin_api::{Context, Error, LogLevel, Result, Status, log};
use rustix::fs::{self, MemfdFlags, Mode, OFlags};
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};

const NAME: &str = "polyrail-region";
/// Words of the last page.
const ALIVE: usize = 0;
const SECRET: usize = 1;
/// Explicit huge pages are tried from this length, where one more for the last page is little.
const HUGE_FROM: usize = 16 << 20;

/// A region's two mappings.
pub struct Mapped {
    data: Mapping,
    last_page: Mapping,
}

/// The size of the pages behind a memory file.
fn page_size(file: &OwnedFd) -> Result<usize> {
    Ok(fs::fstatfs(file)
        .context("cannot examine shared memory")?
        .f_bsize as usize)
}

impl Mapped {
    /// # Safety
    /// Nothing may be using the memory at `address`.
    unsafe fn new(file: &OwnedFd, address: Option<NonNull<u8>>) -> Result<Self> {
        let page = page_size(file)?;
        let length = sealed_length(file)
            .filter(|&length| length > page && length.is_multiple_of(page))
            .ok_or_else(stale_key)?
            - page;
        // SAFETY: the file cannot shrink, and the caller's promise.
        let (last_page, data) = unsafe {
            (
                Mapping::part(file, length, page, None)?,
                Mapping::part(file, 0, length, address)?,
            )
        };
        data.prefer_huge_pages();
        Ok(Self { data, last_page })
    }
}

pub struct Region {
    mapped: Mapped,
    /// Kept open, since peers find the region by its number.
    file: OwnedFd,
    key: Key,
}

impl Region {
    /// # Safety
    /// Nothing may be using the memory at `address`.
    unsafe fn new(address: Option<NonNull<u8>>, length: usize, flags: MemfdFlags) -> Result<Self> {
        let page = if flags.is_empty() {
            rustix::param::page_size()
        } else {
            page_size(
                &fs::memfd_create(NAME, flags | MemfdFlags::CLOEXEC).context("no huge pages")?,
            )?
        };
        if !flags.is_empty() && length / page < 8 {
            return Err(Error::unavailable("huge pages would waste too much"));
        }
        let total = (length.div_ceil(page) + 1)
            .checked_mul(page)
            .filter(|&total| isize::try_from(total).is_ok())
            .ok_or_else(|| {
                Error::new(Status::EXHAUSTED, format!("cannot allocate {length} bytes"))
            })?;
        let file = sealed_file(NAME, total, flags)?;
        // Files start open to all; the mode is what an attacher's open is checked against.
        fs::fchmod(&file, Mode::RUSR | Mode::WUSR).context("cannot protect shared memory")?;
        let key = Key {
            pid: std::process::id(),
            descriptor: file.as_raw_fd() as u32,
            inode: fs::fstat(&file)
                .context("cannot examine shared memory")?
                .st_ino,
            secret: random()? as u64,
        };
        // SAFETY: the caller's promise.
        let mapped = unsafe { Mapped::new(&file, address) }?;
        mapped
            .last_page
            .word(SECRET)
            .store(key.secret, Ordering::Relaxed);
        mapped.last_page.word(ALIVE).store(1, Ordering::Release);
        Ok(Self { mapped, file, key })
    }

    /// Regions use up descriptors, which a program does not expect of memory.
    fn warn_if_near_the_limit(&self) {
        static WARNED: Once = Once::new();
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        if let Some(limit) = limit.filter(|limit| self.file.as_raw_fd() as u64 >= limit / 4 * 3) {
            WARNED.call_once(|| {
                log(
                    LogLevel::WARN,
                    format_args!(
                        "shm: each allocated region keeps a file descriptor, and three quarters of this process's {limit} are in use; raise `ulimit -n` or allocate fewer, larger regions"
                    ),
                );
            });
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // A forked child's copy ends nothing.
        if self.key.pid == std::process::id() {
            self.mapped.last_page.word(ALIVE).store(0, Ordering::SeqCst);
        }
    }
}

// SAFETY: the mapping is fresh pages of a sealed file, at least as long as asked.
unsafe impl Allocation for Region {
    fn data(&self) -> NonNull<u8> {
        self.mapped.data.start()
    }

    fn key(&self) -> Vec<u8> {
        self.key.to_bytes()
    }
}

// SAFETY: both mappings are of a file that cannot shrink, and last until the drop.
unsafe impl Attachment for Mapped {
    fn data(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.data.start(), self.data.len())
    }

    fn alive(&self) -> &AtomicU64 {
        self.last_page.word(ALIVE)
    }
}

impl Sharing for Shm {
    type Allocation = Region;
    type Attachment = Mapped;

    unsafe fn allocate(&self, address: Option<NonNull<u8>>, length: usize) -> Result<Region> {
        // Rounding up to huge pages at a fixed address would replace more than was given up.
        if address.is_none() && length >= HUGE_FROM {
            // SAFETY: no address is named. Mapping reserves the pages, so a shortage shows here.
            if let Ok(region) = unsafe { Region::new(None, length, MemfdFlags::HUGETLB) } {
                return Ok(region);
            }
        }
        // SAFETY: the caller's promise.
        unsafe { Region::new(address, length, MemfdFlags::empty()) }
            .inspect(Region::warn_if_near_the_limit)
    }

    fn attach(&self, key: &[u8]) -> Result<Mapped> {
        let key = Key::parse(key).ok_or_else(|| Error::invalid("the memory key is damaged"))?;
        // SAFETY: no address is named.
        let mapped = unsafe { Mapped::new(&key.open()?, None) }?;
        let secret = mapped.last_page.word(SECRET).load(Ordering::Relaxed);
        if secret != key.secret || mapped.alive().load(Ordering::Acquire) == 0 {
            return Err(stale_key());
        }
        Ok(mapped)
    }
}

fn stale_key() -> Error {
    Error::unreachable(
        "the key names no region here: it was released, or its owner is in another PID namespace",
    )
}

struct Key {
    pid: u32,
    descriptor: u32,
    inode: u64,
    secret: u64,
}

impl Key {
    fn to_bytes(&self) -> Vec<u8> {
        let place = u64::from(self.pid) << 32 | u64::from(self.descriptor);
        [place, self.inode, self.secret]
            .map(u64::to_le_bytes)
            .concat()
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let ([place, inode, secret], []) = bytes.as_chunks() else {
            return None;
        };
        let [place, inode, secret] = [place, inode, secret].map(|word| u64::from_le_bytes(*word));
        Some(Self {
            pid: (place >> 32) as u32,
            descriptor: place as u32,
            inode,
            secret,
        })
    }

    /// The number may by now be a device or a pipe, where opening has effects. So the file is
    /// first pinned without being opened, and examined.
    fn open(&self) -> Result<OwnedFd> {
        let path = format!("/proc/{}/fd/{}", self.pid, self.descriptor);
        let action = format!("cannot open {path}");
        let pinned = match fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
            Err(rustix::io::Errno::NOENT) => return Err(stale_key()),
            opened => opened.context(&action)?,
        };
        let own_path = format!("/proc/thread-self/fd/{}", pinned.as_raw_fd());
        let target = std::fs::read_link(&own_path).context(&action)?;
        let status = fs::fstat(&pinned).context(&action)?;
        if target.as_os_str() != format!("/memfd:{NAME} (deleted)").as_str()
            || status.st_ino != self.inode
        {
            return Err(stale_key());
        }
        fs::open(own_path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).context(action)
    }
}
