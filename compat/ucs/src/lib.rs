//! `libucs.so.0`: the one function of it that MPICH and Open MPI import.

use std::ffi::c_char;

#[unsafe(no_mangle)]
extern "C" fn ucs_status_string(status: i8) -> *const c_char {
    let text = match status {
        0 => c"Success",
        1 => c"Still under way",
        -1 => c"No message is waiting",
        -2 => c"Cannot be done at once",
        -3 => c"A device, a plugin or the system failed",
        -4 => c"Memory or another resource ran out",
        -5 => c"An argument or setting is wrong",
        -6 => c"The peer cannot be reached",
        -7 => c"The address or key is wrong",
        -8 => c"Not implemented",
        -9 => c"The message was truncated",
        -10 => c"Nothing moved",
        -11 => c"The buffer is too small",
        -12 => c"Not found",
        -13 => c"Some connections failed",
        -14 => c"No usable device",
        -15 => c"Busy",
        -16 => c"Cancelled",
        -17 => c"Shared memory failed",
        -18 => c"It exists already",
        -19 => c"Out of range",
        -20 => c"Timed out",
        -21 => c"A limit was exceeded",
        -22 => c"Not supported",
        -23 => c"The peer rejected it",
        -24 => c"Not connected",
        -25 => c"The peer failed or closed",
        -59..=-40 => c"A link failed",
        -89..=-60 => c"An endpoint failed",
        _ => c"Unknown status",
    };
    text.as_ptr()
}
