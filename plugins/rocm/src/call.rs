//! Calling the runtime, with its own words for a failure.

use hip_runtime_sys::{self as sys, hipError_t};
use polyrail_plugin_api::{Error, Result, Status};
use std::ffi::{CStr, c_char};
use std::mem::transmute;

/// Calls a runtime function for its code. It must stand in an `unsafe` block.
///
/// The bindings return an enum, and later runtimes have codes that it lacks. So the function is
/// called as one that returns the enum's integer.
macro_rules! code {
    (@any $argument:expr) => { _ };
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let typed: unsafe extern "C" fn($($crate::call::code!(@any $argument)),*) -> _ =
            hip_runtime_sys::$function;
        $crate::call::Untyped::untyped(typed)($($argument),*)
    }};
}

/// Calls a runtime function that should succeed. It must stand in an `unsafe` block.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::call::check(stringify!($function), $crate::call::code!($function($($argument),*)))
    };
}
pub(crate) use {call, code};

/// A runtime function, as one that returns an integer.
pub(crate) trait Untyped {
    type Function;

    fn untyped(self) -> Self::Function;
}

macro_rules! untyped {
    ($(($($parameter:ident),*))*) => {$(
        impl<$($parameter),*> Untyped for unsafe extern "C" fn($($parameter),*) -> hipError_t {
            type Function = unsafe extern "C" fn($($parameter),*) -> u32;

            fn untyped(self) -> Self::Function {
                // SAFETY: `hipError_t` is `repr(u32)`, and the C function returns a plain integer.
                unsafe { transmute::<Self, Self::Function>(self) }
            }
        }
    )*};
}

untyped!(()(A)(A, B)(A, B, C)(A, B, C, D)(A, B, C, D, E));

#[inline]
pub(crate) fn check(function: &str, code: u32) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(failure(function, code)),
    }
}

/// Keeps a code that this plugin has dealt with from the application's `hipGetLastError`.
pub(crate) fn forget_last_error() {
    // SAFETY: it only resets the thread's last error.
    unsafe { code!(hipGetLastError()) };
}

#[cold]
fn failure(function: &str, code: u32) -> Error {
    type Describe<Code> = unsafe extern "C" fn(Code) -> *const c_char;
    forget_last_error();
    // SAFETY: the functions take any integer, and give null or a static C string.
    let ask = |describe| unsafe {
        let text = transmute::<Describe<hipError_t>, Describe<u32>>(describe)(code);
        (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
    };
    let name = ask(sys::hipGetErrorName).unwrap_or(format!("error {code}").into());
    let status = match code == hipError_t::hipErrorOutOfMemory as u32 {
        true => Status::EXHAUSTED,
        false => Status::FAILED,
    };
    // Early runtimes give the name for both.
    match ask(sys::hipGetErrorString).filter(|message| *message != name) {
        Some(message) => Error::new(status, format!("{function}: {message} ({name})")),
        None => Error::new(status, format!("{function}: {name}")),
    }
}
