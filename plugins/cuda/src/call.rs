//! Calling the driver, with its own words for a failure.

use cudarc::driver::sys::{self, CUresult};
use polyrail_plugin_api::{Error, Result, Status};
use std::ffi::{CStr, c_char};

/// Calls a driver function. It must stand in an `unsafe` block.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::call::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(crate) use call;

#[inline]
pub(crate) fn check(function: &str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        _ => Err(failure(function, result)),
    }
}

#[cold]
fn failure(function: &str, result: CUresult) -> Error {
    let ask = |describe: unsafe fn(CUresult, *mut *const c_char) -> CUresult| {
        let mut text = std::ptr::null();
        // SAFETY: the driver leaves the pointer null or points it at a static C string.
        unsafe {
            describe(result, &raw mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
        }
    };
    let message = ask(sys::cuGetErrorString).unwrap_or("failed".into());
    let name = ask(sys::cuGetErrorName).unwrap_or(format!("error {}", result as u32).into());
    let status = match result {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Status::EXHAUSTED,
        _ => Status::FAILED,
    };
    let function = function.trim_end_matches("_v2");
    Error::new(status, format!("{function}: {message} ({name})"))
}
