//! The verbs that came after rdma-core 28. They are looked up by name, so that the plugin also loads
//! with an older library.

use ibverbs_sys::{IBV_FORK_UNNEEDED, ibv_context, ibv_fork_init, ibv_fork_status};
use ibverbs_sys::{ibv_gid_entry, ibv_mr, ibv_pd};
use polyrail_plugin_api::{LogLevel, log};
use std::ffi::{CStr, c_int};
use std::sync::Once;

/// # Safety
/// `F` must be the type of a pointer to the function of that name.
unsafe fn find<F>(name: &CStr) -> Option<F> {
    // SAFETY: the caller's promise; a null pointer is `None`. The search covers the libraries that
    // this plugin links.
    unsafe { std::mem::transmute_copy(&libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr())) }
}

/// `ibv_query_gid_ex`, if the library has it.
///
/// # Safety
/// The context must be live.
pub unsafe fn query_gid(
    context: *mut ibv_context,
    port: u8,
    index: u8,
    entry: &mut ibv_gid_entry,
) -> Option<c_int> {
    type Query =
        unsafe extern "C" fn(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
    let size = size_of::<ibv_gid_entry>();
    // SAFETY: that is its type, `entry` has the size given, and the caller's promise.
    unsafe {
        Some(find::<Query>(c"_ibv_query_gid_ex")?(
            context,
            port.into(),
            index.into(),
            entry,
            0,
            size,
        ))
    }
}

/// `ibv_reg_dmabuf_mr`, which fails with `EOPNOTSUPP` if the library lacks it.
///
/// # Safety
/// The domain must be live.
pub unsafe fn register_dmabuf(
    domain: *mut ibv_pd,
    offset: u64,
    length: usize,
    address: u64,
    file: c_int,
    access: c_int,
) -> *mut ibv_mr {
    type Register = unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
    // SAFETY: that is its type, `errno` is this thread's, and the caller's promise.
    unsafe {
        let Some(register) = find::<Register>(c"ibv_reg_dmabuf_mr") else {
            *libc::__errno_location() = libc::EOPNOTSUPP;
            return std::ptr::null_mut();
        };
        register(domain, offset, length, address, file, access)
    }
}

/// Before Linux 5.12, a fork can leave a registration on pages that the process no longer has. There
/// the library is asked to keep registered pages from children.
pub fn protect_from_forks() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        type Ask = unsafe extern "C" fn() -> ibv_fork_status;
        // SAFETY: that is its type, and neither call takes anything.
        let is_safe = unsafe {
            let status = find::<Ask>(c"ibv_is_fork_initialized").map(|ask| ask());
            status == Some(IBV_FORK_UNNEEDED) || ibv_fork_init() == 0
        };
        if !is_safe {
            let text = "on this kernel a fork can corrupt RDMA transfers, and another library \
                has registered memory before that could be prevented; set RDMAV_FORK_SAFE=1";
            log(LogLevel::WARN, format_args!("{text}"));
        }
    });
}
