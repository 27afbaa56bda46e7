//! The HSA runtime beneath HIP, for what HIP lacks: dma-bufs before HIP 7, and the memory that
//! others, such as OpenMP's offload, allocate from HSA itself.
//!
//! HIP has loaded and started that library, so its functions are only looked up.

use polyrail_gpu::IPC_HANDLE;
use polyrail_plugin_api::device_memory::{Extent, MemoryKind};
use polyrail_plugin_api::{Error, Result};
use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, PoisonError};

/// `Extent::context` of memory that only HSA knows.
pub(crate) const FOREIGN: u64 = 1;

/// `HSA_EXT_POINTER_TYPE_` `UNKNOWN` and `LOCKED`, which are host memory.
const HOST_TYPES: [u32; 2] = [0, 2];
/// `HSA_AGENT_INFO_DEVICE`, and its value for a GPU.
const DEVICE_TYPE: (u32, u32) = (17, 1);
const BDF_ID: u32 = 0xa006;
const DOMAIN: u32 = 0xa00f;
/// Marks the user data that this plugin sets. No pointer has this bit.
const OURS: u64 = 1 << 63;

/// `hsa_amd_pointer_info_t`.
#[repr(C)]
#[derive(Default)]
struct PointerInfo {
    size: u32,
    kind: u32,
    agent_base: usize,
    host_base: usize,
    length: usize,
    user_data: u64,
    owner: u64,
    flags: u32,
}

/// The address of a function in the libraries that this plugin has loaded, or 0.
pub(crate) fn find(name: &CStr) -> usize {
    // SAFETY: the name is a C string.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) as usize }
}

/// Calls a function that has these types in AMD's header. It must stand in an `unsafe` block.
macro_rules! hsa {
    ($name:literal($($argument:expr => $parameter:ty),*)) => {{
        type Function = unsafe extern "C" fn($($parameter),*) -> u32;
        static ADDRESS: OnceLock<usize> = OnceLock::new();
        let address = *ADDRESS.get_or_init(|| find($name));
        let function = std::mem::transmute::<usize, Option<Function>>(address);
        outcome($name, function.map(|function| function($($argument),*)))
    }};
}

fn outcome(name: &CStr, status: Option<u32>) -> Result<()> {
    let name = name.to_string_lossy();
    match status {
        Some(0) => Ok(()),
        Some(status) => Err(Error::failed(format!("{name}: HSA's status {status:#x}"))),
        None => Err(Error::unavailable(format!("this ROCm lacks {name}"))),
    }
}

fn info(address: usize) -> Result<PointerInfo> {
    let mut info = PointerInfo {
        size: size_of::<PointerInfo>() as u32,
        ..PointerInfo::default()
    };
    // SAFETY: the struct states its size, no list is asked for, and the address is only looked up.
    unsafe {
        hsa!(c"hsa_amd_pointer_info"(
            address => usize, &raw mut info => *mut PointerInfo, 0 => usize, 0 => usize, 0 => usize
        ))
    }?;
    Ok(info)
}

fn ask(agent: u64, name: u32) -> Result<u32> {
    let mut value = 0;
    // SAFETY: each attribute asked for has 32 bits.
    unsafe { hsa!(c"hsa_agent_get_info"(agent => u64, name => u32, &raw mut value => *mut u32)) }?;
    Ok(value)
}

/// HSA has no identity for an allocation, but gives each a word of user data, which starts as 0.
/// Where the application uses that word, each look gives a new identity, so that nothing is cached.
fn identity(base: usize) -> Result<u64> {
    static LAST: AtomicU64 = AtomicU64::new(0);
    static MARKING: Mutex<()> = Mutex::new(());
    let _alone = MARKING.lock().unwrap_or_else(PoisonError::into_inner);
    let known = info(base)?.user_data;
    if known & OURS != 0 {
        return Ok(known);
    }
    let new = OURS | (LAST.fetch_add(1, Relaxed) + 1);
    if known == 0 {
        // SAFETY: the word is only stored.
        let _ = unsafe { hsa!(c"hsa_amd_pointer_info_set_userdata"(base => usize, new => u64)) };
    }
    Ok(new)
}

/// The allocation on a GPU that holds an address. `buses` has the PCI bus id of each of HIP's GPUs.
pub(crate) fn locate(address: usize, buses: &[String]) -> Result<Option<Extent>> {
    let found = info(address)?;
    if HOST_TYPES.contains(&found.kind) || ask(found.owner, DEVICE_TYPE.0)? != DEVICE_TYPE.1 {
        return Ok(None);
    }
    let (domain, bdf) = (ask(found.owner, DOMAIN)?, ask(found.owner, BDF_ID)?);
    let bus = format!(
        "{domain:04x}:{:02x}:{:02x}.",
        bdf >> 8 & 0xff,
        bdf >> 3 & 0x1f
    );
    // Partitions of one GPU differ only in the function, which older runtimes give as 0.
    let position = |start: &str| buses.iter().position(|it| it.starts_with(start));
    let device = position(&format!("{bus}{}", bdf & 7)).or_else(|| position(&bus));
    let device = device.ok_or_else(|| {
        Error::invalid(format!(
            "{address:#x} is on the GPU at {bus}0, which HIP does not see; see HIP_VISIBLE_DEVICES"
        ))
    })?;
    Ok(Some(Extent {
        kind: MemoryKind::DEVICE,
        device: device as u32,
        base: found.agent_base,
        length: found.length,
        identity: identity(found.agent_base)?,
        context: FOREIGN,
    }))
}

/// HSA's handle is eight 32-bit words.
#[repr(C, align(4))]
struct Handle([u8; IPC_HANDLE]);

pub(crate) fn export(extent: &Extent) -> Result<[u8; IPC_HANDLE]> {
    let mut handle = Handle([0; IPC_HANDLE]);
    // SAFETY: the handle has room, and the runtime checks the range.
    unsafe {
        hsa!(c"hsa_amd_ipc_memory_create"(
            extent.base => usize, extent.length => usize, &raw mut handle => *mut Handle
        ))
    }?;
    Ok(handle.0)
}

/// Maps another process's allocation for every GPU.
pub(crate) fn import(handle: [u8; IPC_HANDLE], length: usize) -> Result<usize> {
    let (handle, mut address) = (Handle(handle), 0);
    // SAFETY: the pointers outlive the call, and the runtime checks the handle.
    unsafe {
        hsa!(c"hsa_amd_ipc_memory_attach"(
            &raw const handle => *const Handle, length => usize, 0 => u32,
            std::ptr::null() => *const c_void, &raw mut address => *mut usize
        ))
    }?;
    Ok(address)
}

/// # Safety
/// `import` must have given the address, which no copy uses any more.
pub(crate) unsafe fn unmap(address: usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { hsa!(c"hsa_amd_ipc_memory_detach"(address => usize)) }
}

pub(crate) fn dmabuf(range: &Range<usize>) -> Result<(OwnedFd, u64)> {
    let (mut file, mut offset) = (-1, 0);
    // SAFETY: the pointers outlive the call, which gives a new descriptor that the caller owns.
    unsafe {
        hsa!(c"hsa_amd_portable_export_dmabuf"(
            range.start => usize, range.len() => usize,
            &raw mut file => *mut i32, &raw mut offset => *mut u64
        ))?;
        Ok((OwnedFd::from_raw_fd(file), offset))
    }
}
