//! Status texts and a program's own log lines.
//!
//! libucp has these too: UCXX links only libucp, and counts on finding them behind it. To depend on
//! libucs instead would load a second one beside a wheel's own.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::Write;

/// Gives UCX's own words, since programs match them.
#[unsafe(no_mangle)]
extern "C" fn ucs_status_string(status: i8) -> *const c_char {
    let text = match status {
        0 => c"Success",
        1 => c"Operation in progress",
        -1 => c"No pending message",
        -2 => c"No resources are available to initiate the operation",
        -3 => c"Input/output error",
        -4 => c"Out of memory",
        -5 => c"Invalid parameter",
        -6 => c"Destination is unreachable",
        -7 => c"Address not valid",
        -8 => c"Function not implemented",
        -9 => c"Message truncated",
        -10 => c"No progress",
        -11 => c"Provided buffer is too small",
        -12 => c"No such element",
        -13 => c"Failed to connect some of the requested endpoints",
        -14 => c"No such device",
        -15 => c"Device is busy",
        -16 => c"Request canceled",
        -17 => c"Shared memory error",
        -18 => c"Element already exists",
        -19 => c"Index out of range",
        -20 => c"Operation timed out",
        -21 => c"User-defined limit was reached",
        -22 => c"Unsupported operation",
        -23 => c"Operation rejected by remote peer",
        -24 => c"Endpoint is not connected",
        -25 => c"Connection reset by remote peer",
        -80 => c"Endpoint timeout",
        _ => c"Unknown error",
    };
    text.as_ptr()
}

/// Defines a C function that ends in `format, ...`, and gives its body the formatted text.
///
/// Stable Rust cannot define a variadic function. On 64-bit Linux, variadic arguments travel where
/// named ones would, so this names enough of each kind and hands them all to `snprintf`, which reads
/// only those that the format mentions.
macro_rules! like_printf {
    ($(#[$meta:meta])* fn $name:ident($($argument:ident: $kind:ty),*; $text:ident) $body:block) => {
        like_printf!($(#[$meta])* fn $name($($argument: $kind),*; $text) $body
            [w0 w1 w2 w3 w4 w5 w6 w7 w8 w9 w10 w11 w12 w13 w14 w15] [r0 r1 r2 r3 r4 r5 r6 r7]);
    };
    ($(#[$meta:meta])* fn $name:ident($($argument:ident: $kind:ty),*; $text:ident) $body:block
        [$($word:ident)*] [$($real:ident)*]) => {
        $(#[$meta])*
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            $($argument: $kind,)*
            format: *const c_char,
            $($word: usize,)*
            $($real: f64,)*
        ) {
            let mut line = [0_u8; 2048];
            // SAFETY: the caller gives a format and its arguments, which `fits` says are all here.
            let $text = unsafe {
                match text_at(format) {
                    plain if !plain.contains('%') || !fits(&plain) => plain,
                    _ => {
                        let room = line.as_mut_ptr().cast();
                        libc::snprintf(room, line.len(), format, $($word,)* $($real,)*);
                        text_at(room)
                    }
                }
            };
            $body
        }
    };
}

/// Whether a format takes at most 16 arguments, of which at most 8 are `double` and none longer.
pub(crate) fn fits(format: &str) -> bool {
    let (mut words, mut reals) = (0, 0);
    for conversion in format.replace("%%", "").split('%').skip(1) {
        let is_last = |c: char| c.is_ascii_alphabetic() && !"hlqjzt".contains(c);
        let (flags, rest) = conversion.split_at(conversion.find(is_last).unwrap_or(0));
        if rest.starts_with('L') {
            return false;
        }
        words += 1 + flags.matches('*').count();
        reals += usize::from(rest.starts_with(|c| "aAeEfFgG".contains(c)));
    }
    words <= 16 && reals <= 8
}

/// # Safety
/// It must be null or a C string.
pub(crate) unsafe fn text_at(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
    text.unwrap_or_default().to_string_lossy().into_owned()
}

/// # Safety
/// `file` must be null or a C string.
pub(crate) unsafe fn log(level: &str, file: *const c_char, line: u32, text: &str) {
    // SAFETY: the caller's promise.
    let file = unsafe { text_at(file) };
    let file = file.rsplit('/').next().unwrap_or_default();
    let line = format!("{level:>5} {file}:{line}: {text}\n");
    let _ = std::io::stderr().write_all(line.as_bytes());
}

like_printf! {
    /// The caller has checked the level already.
    fn ucs_log_dispatch(
        file: *const c_char, line: u32, _function: *const c_char, level: c_int, _component: *const c_void;
        text
    ) {
        let levels = ["FATAL", "ERROR", "WARN", "DIAG", "INFO", "DEBUG"];
        // SAFETY: the caller gives its file's name.
        unsafe { log(levels.get(level as usize).unwrap_or(&"TRACE"), file, line, &text) }
    }
}
