//! An accelerator under test, and copies that are waited for.

use super::{Rig, pattern};
use crate::Target;
use crate::case::{Must, Step, Stop, ensure, explained};
use polyrail_loader::abi::{DeviceCopy, Direction, Extent, MemoryKind, Token};
use polyrail_loader::driver::{CopyQueue, DeviceLease, DeviceMemory};
use std::time::{Duration, Instant};
use std::{collections::HashSet, sync::Arc, thread};

pub(crate) struct Gpu {
    pub memory: Arc<DeviceMemory>,
    pub device: u32,
    patience: Duration,
}

/// Pinned host memory.
pub(crate) struct Pinned {
    lease: DeviceLease,
    room: Vec<u8>,
    length: usize,
}

impl Pinned {
    pub fn address(&self) -> usize {
        self.lease.address
    }

    pub fn bytes(&self) -> &[u8] {
        &self.room[self.address() - self.room.as_ptr().addr()..][..self.length]
    }
}

/// A queue, and the tokens that it owes.
pub(crate) struct Copies {
    queue: CopyQueue,
    owed: HashSet<Token>,
}

impl Copies {
    /// # Safety
    /// Both ranges must stay valid until `wait` succeeds or this is dropped.
    pub unsafe fn start(
        &mut self,
        extent: &Extent,
        direction: Direction,
        destination: usize,
        source: usize,
        length: usize,
    ) -> Step {
        let token = Token(u64::MAX - self.owed.len() as u64);
        self.owed.insert(token);
        let copy = DeviceCopy {
            destination,
            source,
            length,
            direction,
            extent: *extent,
            token,
        };
        // SAFETY: the caller's promise.
        unsafe { self.queue.copy(&copy) }.must("copy")
    }

    pub fn wait(&mut self, gpu: &Gpu) -> Step {
        let start = Instant::now();
        loop {
            match self.queue.poll().must("poll")? {
                Some((token, outcome)) => {
                    ensure!(
                        self.owed.remove(&token),
                        "poll gave {token:?}, which it did not hold"
                    );
                    outcome.must("a copy")?;
                }
                None if self.owed.is_empty() => return Ok(()),
                None => thread::yield_now(),
            }
            ensure!(
                start.elapsed() < gpu.patience,
                "{} copies never ended",
                self.owed.len()
            );
        }
    }
}

impl Gpu {
    /// Starts the module's device memory, and finds the target's accelerator.
    pub fn start(rig: &Rig) -> Step<Self> {
        let subject = &rig.subject;
        let Target::Accelerator { index, .. } = subject.target else {
            return Err(Stop::NotApplicable("it is not an accelerator".to_owned()));
        };
        let memory = subject
            .plugin
            .start_device_memory(&subject.values)
            .must("start")?;
        Ok(Self {
            memory: memory
                .ok_or("the module has no device memory")
                .must("start")?,
            device: index,
            patience: subject.patience,
        })
    }

    pub fn allocate(&self, kind: MemoryKind, length: usize) -> Step<(DeviceLease, Extent)> {
        let block = self
            .memory
            .allocate(kind, self.device, length)
            .must("allocate")?;
        let extent = self
            .memory
            .classify(block.address, MemoryKind::HOST)
            .must("classify")?;
        Ok((block, extent))
    }

    pub fn pinned(&self, beside: &Extent, bytes: &[u8]) -> Step<Pinned> {
        let page = rustix::param::page_size();
        let whole = bytes.len().next_multiple_of(page);
        let mut room = vec![0; whole + page];
        let skip = room.as_ptr().align_offset(page);
        room[skip..][..bytes.len()].copy_from_slice(bytes);
        let start = room.as_mut_ptr() as usize + skip;
        // SAFETY: the pages are in `room`, which is dropped after the lease.
        let lease = unsafe { self.memory.pin(beside, start..start + whole) }.must("pin")?;
        Ok(Pinned {
            lease,
            room,
            length: bytes.len(),
        })
    }

    pub fn copies(&self) -> Step<Copies> {
        Ok(Copies {
            queue: self.memory.open_queue().must("open_queue")?,
            owed: HashSet::new(),
        })
    }

    /// # Safety
    /// Both ranges must be valid during the call.
    pub unsafe fn copy(
        &self,
        extent: &Extent,
        direction: Direction,
        to: usize,
        from: usize,
        length: usize,
    ) -> Step {
        let mut copies = self.copies()?;
        // SAFETY: the caller's promise; the queue ends here.
        unsafe { copies.start(extent, direction, to, from, length) }?;
        copies.wait(self)
    }

    /// Writes into a live allocation.
    pub fn write(&self, extent: &Extent, address: usize, bytes: &[u8]) -> Step {
        // SAFETY: the slice outlives the call, and the CPU never touches the other range.
        unsafe {
            self.copy(
                extent,
                Direction::FROM_HOST,
                address,
                bytes.as_ptr() as usize,
                bytes.len(),
            )
        }
    }

    /// Checks the content of a live allocation.
    pub fn holds(&self, extent: &Extent, address: usize, expected: &[u8]) -> Step {
        let mut found = vec![0u8; expected.len()];
        // SAFETY: as in `write`.
        unsafe {
            self.copy(
                extent,
                Direction::TO_HOST,
                found.as_mut_ptr() as usize,
                address,
                found.len(),
            )
        }?;
        let wrong = pattern::first_difference(&found, expected);
        ensure!(
            wrong.is_none(),
            "byte {wrong:?} of {} is wrong",
            found.len()
        );
        Ok(())
    }

    /// Moves bytes to one block, then into the middle of another, and reads all of that back.
    pub fn round_trip(&self, kind: MemoryKind, length: usize) -> Step {
        let (bytes, mut whole) = (
            pattern::bytes(length, length),
            pattern::bytes(0, length + 8),
        );
        let (first, first_extent) = self.allocate(MemoryKind::DEVICE, length + 1)?;
        let (second, extent) = self.allocate(kind, whole.len())?;
        self.write(&first_extent, first.address + 1, &bytes)?;
        self.write(&extent, second.address, &whole)?;
        // SAFETY: both ranges are in blocks that outlive the call.
        unsafe {
            self.copy(
                &extent,
                Direction::ON_DEVICE,
                second.address + 3,
                first.address + 1,
                length,
            )
        }?;
        whole[3..][..length].copy_from_slice(&bytes);
        self.holds(&extent, second.address, &whole)
    }

    /// Checks that an address does not pass for device memory.
    pub fn refuses(&self, address: usize) -> Step {
        match self.memory.classify(address, MemoryKind::DEVICE) {
            Ok(extent) => Err(Stop::Failed(format!(
                "{address:#x} is no device memory, but gave {extent:x?}"
            ))),
            Err(error) => explained("classify", &error),
        }
    }
}
