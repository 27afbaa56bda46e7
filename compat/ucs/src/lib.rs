//! `libucs.so.0`: what MPIs, UCXX, NIXL, JUCX, the Go bindings and `io_demo` import from it.

#[macro_use]
mod messages;

use messages::{fits, log, text_at};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

const UCS_OK: i8 = 0;
const UCS_ERR_INVALID_PARAM: i8 = -5;
const UCS_ERR_NO_ELEM: i8 = -12;

like_printf! {
    /// A program's own assertion has failed, and it counts on this not returning.
    fn ucs_fatal_error_format(file: *const c_char, line: u32, _function: *const c_char; text) {
        // SAFETY: the caller gives its file's name.
        unsafe { log("FATAL", file, line, &text) };
        std::process::abort()
    }
}

/// `ucs_global_opts_t`. Programs' logging macros read the level, and find the rest zero.
#[repr(C, align(8))]
struct GlobalOptions {
    log_level: AtomicU32,
    rest: [u8; 444],
}

const LOG_LEVELS: [&str; 12] = [
    "fatal", "error", "warn", "diag", "info", "debug", "trace", "req", "data", "async", "func",
    "poll",
];

#[unsafe(export_name = "ucs_global_opts")]
static OPTIONS: GlobalOptions = GlobalOptions {
    log_level: AtomicU32::new(2),
    rest: [0; 444],
};

/// Only the level of the program's own log lines is kept here.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_global_opts_set_value(name: *const c_char, value: *const c_char) -> i8 {
    // SAFETY: the caller gives C strings.
    let (name, value) = unsafe { (text_at(name), text_at(value)) };
    match LOG_LEVELS
        .iter()
        .position(|it| it.eq_ignore_ascii_case(&value))
    {
        _ if name != "LOG_LEVEL" => UCS_ERR_NO_ELEM,
        Some(level) => {
            OPTIONS.log_level.store(level as u32, Relaxed);
            UCS_OK
        }
        None => UCS_ERR_INVALID_PARAM,
    }
}

/// Polyrail handles no signals.
#[unsafe(no_mangle)]
extern "C" fn ucs_debug_disable_signals() {}

/// An entry of a C array of strings, which `None` ends.
type Name = Option<&'static u8>;

const fn name(text: &'static CStr) -> Name {
    text.to_bytes_with_nul().first()
}

#[rustfmt::skip]
#[unsafe(export_name = "ucs_memory_type_names")]
static MEMORY_TYPES: [Name; 12] = [
    name(c"host"), name(c"cuda"), name(c"cuda-managed"), name(c"rocm"), name(c"rocm-managed"), name(c"rdma"),
    name(c"ze-host"), name(c"ze-device"), name(c"ze-managed"), name(c"gaudi"), name(c"unknown"), None,
];

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_string_find_in_list(
    text: *const c_char,
    list: *const *const c_char,
    case_sensitive: c_int,
) -> isize {
    let compare = if case_sensitive != 0 {
        libc::strcmp
    } else {
        libc::strcasecmp
    };
    // SAFETY: the caller gives a C string, and a list of them that ends with null.
    unsafe {
        let mut entries = (0..)
            .map(|index| *list.add(index))
            .take_while(|it| !it.is_null());
        (entries.position(|entry| compare(entry, text) == 0)).map_or(-1, |index| index as isize)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucs_malloc(size: usize, _name: *const c_char) -> *mut c_void {
    // SAFETY: any size will do.
    unsafe { libc::malloc(size) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_free(block: *mut c_void) {
    // SAFETY: the caller gives up a block from `ucs_malloc`.
    unsafe { libc::free(block) }
}

/// Allocations are not tracked.
#[unsafe(no_mangle)]
extern "C" fn ucs_memtrack_allocated(_block: *mut c_void, _size: usize, _name: *const c_char) {}

#[unsafe(no_mangle)]
extern "C" fn ucs_memtrack_releasing(_block: *mut c_void) {}

/// Writes `address:port`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_sockaddr_str(
    address: *const libc::sockaddr,
    text: *mut c_char,
    room: usize,
) -> *const c_char {
    let (mut host, mut port) = ([0 as c_char; 64], [0 as c_char; 8]);
    let (host, port) = (host.as_mut_ptr(), port.as_mut_ptr());
    let length = size_of::<libc::sockaddr_in6>() as u32;
    let numeric = libc::NI_NUMERICHOST | libc::NI_NUMERICSERV;
    // SAFETY: the caller gives an address and `room` bytes. Only its family's bytes are read.
    unsafe {
        match libc::getnameinfo(address, length, host, 64, port, 8, numeric) {
            0 => libc::snprintf(text, room, c"%s:%s".as_ptr(), host, port),
            _ => libc::snprintf(text, room, c"<invalid address>".as_ptr()),
        };
    }
    text
}

/// Reads a size such as `64k`, `inf` or `auto`.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucs_str_to_memunits(text: *const c_char, size: *mut usize) -> i8 {
    // SAFETY: the caller gives a C string.
    let Some(bytes) = parse_size(&unsafe { text_at(text) }.to_lowercase()) else {
        return UCS_ERR_INVALID_PARAM;
    };
    // SAFETY: the caller gives a place for the result.
    unsafe { size.write(bytes) };
    UCS_OK
}

fn parse_size(text: &str) -> Option<usize> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = &text[digits.len()..];
    match (digits, unit) {
        ("", "inf") => Some(usize::MAX),
        ("", "auto") => Some(usize::MAX - 1),
        _ => {
            let unit = unit.strip_suffix('b').unwrap_or(unit);
            let power = ["", "k", "m", "g", "t"].iter().position(|it| *it == unit)?;
            digits
                .trim()
                .parse::<usize>()
                .ok()?
                .checked_mul(1 << (10 * power))
        }
    }
}
