//! A module's device memory, used as an application would use its vendor's library.

use polyrail_config::Config;
use polyrail_loader::Modules;
use polyrail_loader::abi::{DeviceCopy, Direction, Extent, MemoryKind, Token};
use polyrail_loader::driver::{CopyQueue, DeviceLease, DeviceMemory, Result};
use std::{cell::RefCell, sync::Arc};

pub fn pattern(seed: usize, length: usize) -> Vec<u8> {
    // A prime period, so that displaced bytes never match; repeated, to be quick in a debug build.
    let mut period = vec![0; length.min(4099)];
    fastrand::Rng::with_seed(seed as u64).fill(&mut period);
    let mut bytes = period.repeat(length.div_ceil(4099));
    bytes.truncate(length);
    bytes
}

/// The settings of the environment, with only this module and the given changes.
pub fn config(module: &str, changes: &[(&str, &str)]) -> Config {
    let mut config = Config::load().unwrap();
    config.note_module("sim");
    config.set("modules", &format!("shm,tcp,{module}")).unwrap();
    config.set("devices", "lo").unwrap();
    for (key, value) in changes {
        config.set(key, value).unwrap();
    }
    config
}

pub fn modules(module: &str, changes: &[(&str, &str)]) -> Modules {
    let changes = [
        &[("modules.required", module), ("transports", module)],
        changes,
    ]
    .concat();
    Modules::load(&mut config(module, &changes), &[]).unwrap_or_else(|error| panic!("{error}"))
}

pub struct Gpu {
    queue: RefCell<CopyQueue>,
    pub memory: Arc<DeviceMemory>,
}

impl Gpu {
    pub fn start(module: &str, changes: &[(&str, &str)]) -> Self {
        let memory = modules(module, changes).device_memory()[0].clone();
        Self {
            queue: memory.open_queue().unwrap().into(),
            memory,
        }
    }

    pub fn allocate(&self, length: usize) -> DeviceLease {
        self.memory.allocate(MemoryKind::DEVICE, 0, length).unwrap()
    }

    pub fn extent(&self, address: usize) -> Extent {
        self.memory.classify(address, MemoryKind::DEVICE).unwrap()
    }

    /// # Safety
    /// Both ranges must be valid during the call.
    pub unsafe fn copy(
        &self,
        direction: Direction,
        destination: usize,
        source: usize,
        length: usize,
    ) -> Result<()> {
        let extent = self.extent(if direction == Direction::TO_HOST {
            source
        } else {
            destination
        });
        let copy = DeviceCopy {
            destination,
            source,
            length,
            direction,
            extent,
            token: Token(0),
        };
        let mut queue = self.queue.borrow_mut();
        // SAFETY: the caller's promise, and the copy is waited for.
        unsafe { queue.copy(&copy) }?;
        loop {
            if let Some((_, outcome)) = queue.poll()? {
                return outcome;
            }
        }
    }

    pub fn write(&self, address: usize, bytes: &[u8]) {
        // SAFETY: the slice outlives the call, and the driver checks the other range.
        unsafe {
            self.copy(
                Direction::FROM_HOST,
                address,
                bytes.as_ptr() as usize,
                bytes.len(),
            )
        }
        .unwrap();
    }

    pub fn read(&self, address: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        // SAFETY: as in `write`.
        unsafe {
            self.copy(
                Direction::TO_HOST,
                bytes.as_mut_ptr() as usize,
                address,
                length,
            )
        }
        .unwrap();
        bytes
    }

    /// Checks that bytes written to an address can be read back.
    pub fn exercise(&self, address: usize, length: usize) {
        let bytes = pattern(address, length);
        self.write(address, &bytes);
        assert!(self.read(address, length) == bytes);
    }
}
