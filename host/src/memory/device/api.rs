//! What a context offers for GPU memory.

use crate::memory::{Backing, Buffer, MemoryType, resize};
use crate::{Context, Error, Memory, Permissions, Result};
use polyrail_loader::abi::CURRENT_ACCELERATOR;

/// The most host memory that clearing new GPU memory takes.
const ZEROS: usize = 4 << 20;

impl Context {
    /// Host memory, then the types of each loaded GPU module.
    pub fn memory_types(&self) -> Vec<MemoryType> {
        let names = self.vendors().iter().map(|vendor| vendor.name);
        let types = names.flat_map(|name| [MemoryType::Device(name), MemoryType::Managed(name)]);
        [MemoryType::Host].into_iter().chain(types).collect()
    }

    /// Where an address lives, as far as the loaded modules know. Freed GPU memory is an error.
    pub fn memory_type(&self, address: *const u8) -> Result<MemoryType> {
        let found = self.locate(address.addr(), MemoryType::Unknown)?;
        Ok(found.map_or(MemoryType::Host, |(vendor, extent)| {
            vendor.memory_type(&extent)
        }))
    }

    /// As [`allocate`](Self::allocate), for memory of any type. `gpu` is the vendor's number for
    /// one; without it, the memory is on the calling thread's current GPU, or else the first.
    pub fn allocate_on(
        &self,
        memory_type: MemoryType,
        gpu: Option<u32>,
        length: usize,
        permissions: Permissions,
    ) -> Result<Memory> {
        let Some((vendor, kind)) = self.vendor_of(memory_type)? else {
            return self.allocate(length, permissions);
        };
        let lease = vendor
            .module
            .allocate(kind, gpu.unwrap_or(CURRENT_ACCELERATOR), length.max(1))
            .map_err(|cause| vendor.error(&cause))?;
        let (address, backing) = (lease.address, Backing::Gpu(lease));
        // SAFETY: the backing owns the bytes.
        let memory = unsafe { Memory::new(self, address, length, permissions, backing, "") }?;
        let mut zeros = Vec::new();
        resize(&mut zeros, length.min(ZEROS))?;
        for offset in (0..length).step_by(ZEROS) {
            memory.write(offset, &zeros[..ZEROS.min(length - offset)])?;
        }
        Ok(memory)
    }

    /// Copies between buffers of the same length in memory of any types, and waits.
    pub fn copy(&self, mut target: Buffer, mut source: Buffer) -> Result<()> {
        if target.len() != source.len() {
            let (from, to) = (source.len(), target.len());
            let text = format!("cannot copy {from} bytes to a buffer of {to}");
            return Err(Error::invalid(text));
        }
        for buffer in [&mut target, &mut source] {
            self.classify(buffer, |vendor| vendor.copier.clone())?;
        }
        let status = |buffer: &Buffer| buffer.staged().map_or(Ok(()), |staged| staged.status());
        // SAFETY: the buffers' makers vouch for them, and all the lengths are equal.
        unsafe {
            match (target.contiguous(), source.contiguous()) {
                (Some(host), _) => source.copy_to(host.data),
                (_, Some(host)) => target.copy_from(host.data),
                _ => {
                    let mut bytes = Vec::new();
                    resize(&mut bytes, source.len())?;
                    source.copy_to(bytes.as_mut_ptr());
                    status(&source)?;
                    target.copy_from(bytes.as_ptr());
                }
            }
        }
        status(&source).and(status(&target))
    }
}
