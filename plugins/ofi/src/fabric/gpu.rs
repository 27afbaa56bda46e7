//! Finding out whose GPU a pointer belongs to, which libfabric must be told.

use super::sys::{FI_HMEM_CUDA, FI_HMEM_ROCR};
use libloading::os::unix::{Library, RTLD_LAZY};
use polyrail_plugin_api::{Error, Result};
use std::ffi::{c_int, c_void};
use std::path::Path;

const CUDA: &str = "libcuda.so.1";
const ROCR: &str = "libhsa-runtime64.so.1";

/// A GPU as libfabric names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gpu {
    pub interface: c_int,
    pub ordinal: c_int,
}

/// A library that the process has loaded already.
fn loaded(name: &str) -> Option<Library> {
    // SAFETY: with this flag no code runs.
    unsafe { Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()
}

/// Providers are slower when asked to take GPU memory, so they are asked only where there is some.
pub fn has_gpu_driver() -> bool {
    let exists = |node| Path::new(node).exists();
    exists("/dev/nvidiactl") || exists("/dev/kfd") || loaded(CUDA).is_some()
}

impl Gpu {
    /// The owner of `address`, which is device memory.
    pub fn of(address: usize) -> Result<Self> {
        let (interface, ordinal) = match cuda_ordinal(address) {
            Some(ordinal) => (FI_HMEM_CUDA, ordinal),
            // Providers find an AMD GPU from the address.
            None if loaded(ROCR).is_some() => (FI_HMEM_ROCR, 0),
            None => return Err(Error::invalid("the memory is neither CUDA's nor ROCm's")),
        };
        Ok(Self { interface, ordinal })
    }
}

fn cuda_ordinal(address: usize) -> Option<c_int> {
    const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_int = 9;
    type Query = unsafe extern "C" fn(*mut c_void, c_int, u64) -> c_int;
    let (driver, mut ordinal) = (loaded(CUDA)?, -1);
    // SAFETY: the function has this type, takes any address, and writes an `int` for this attribute.
    let result = unsafe {
        let query = driver.get::<Query>(b"cuPointerGetAttribute").ok()?;
        let attribute = CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
        query((&raw mut ordinal).cast(), attribute, address as u64)
    };
    (result == 0 && ordinal >= 0).then_some(ordinal)
}
