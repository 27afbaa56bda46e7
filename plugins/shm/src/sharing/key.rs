//! How a peer finds a region.
#![forbid(unsafe_code)]

use polyrail_plugin_api::{Context, Error, Result};
use rustix::fs::{self, Mode, OFlags};
use std::os::fd::{AsRawFd, OwnedFd};

pub const FILE_NAME: &str = "polyrail-region";

pub fn stale_key() -> Error {
    Error::unreachable(
        "the key names no region here: it was released, or its owner is in another PID namespace",
    )
}

/// A slab: the owner's descriptor of its file, and the range of its data there.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Place {
    pub pid: u32,
    pub descriptor: u32,
    pub inode: u64,
    pub offset: usize,
    pub length: usize,
}

impl Place {
    /// The number may by now be a device or a pipe, where opening has effects. So the file is
    /// first pinned without being opened, and examined.
    pub fn open(&self) -> Result<OwnedFd> {
        let path = format!("/proc/{}/fd/{}", self.pid, self.descriptor);
        let action = format!("cannot open {path}");
        let pinned = match fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
            Err(rustix::io::Errno::NOENT) => return Err(stale_key()),
            opened => opened.context(&action)?,
        };
        let own_path = format!("/proc/thread-self/fd/{}", pinned.as_raw_fd());
        let target = std::fs::read_link(&own_path).context(&action)?;
        let status = fs::fstat(&pinned).context(&action)?;
        if target.as_os_str() != format!("/memfd:{FILE_NAME} (deleted)").as_str()
            || status.st_ino != self.inode
        {
            return Err(stale_key());
        }
        fs::open(own_path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).context(action)
    }
}

/// A region: a range inside a slab's data.
pub struct Key {
    pub slab: Place,
    pub start: usize,
    pub length: usize,
    pub secret: u64,
}

impl Key {
    fn words(&self) -> [u64; 7] {
        let slab = &self.slab;
        [
            u64::from(slab.pid) << 32 | u64::from(slab.descriptor),
            slab.inode,
            slab.offset as u64,
            slab.length as u64,
            self.start as u64,
            self.length as u64,
            self.secret,
        ]
    }

    /// What the slab's table holds while the region lives. It is never 0, and it depends on every
    /// field, so that a damaged key cannot pass for another part of the file.
    pub fn mark(&self) -> u64 {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        let mix = |mark: u64, word: u64| (mark.rotate_left(29) ^ word).wrapping_mul(ODD);
        self.words().into_iter().fold(0, mix).max(1)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.words().map(u64::to_le_bytes).concat()
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (words, []) = bytes.as_chunks() else {
            return None;
        };
        let words = <[_; 7]>::try_from(words).ok()?.map(u64::from_le_bytes);
        let [file, inode, offset, slab_length, start, length, secret] = words;
        (start.checked_add(length)? <= slab_length).then_some(Self {
            slab: Place {
                pid: (file >> 32) as u32,
                descriptor: file as u32,
                inode,
                offset: offset.try_into().ok()?,
                length: slab_length.try_into().ok()?,
            },
            start: start as usize,
            length: length as usize,
            secret,
        })
    }
}
