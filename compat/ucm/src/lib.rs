//! `libucm.so.0`: what Open MPI imports to tell UCX of unmapped memory.
//!
//! Polyrail learns of that from the kernel, or keeps no registrations, so it needs no telling.

use std::ffi::{c_int, c_void};

/// `UCS_OK`: no stale registration can be used, which is what the caller asks about.
const SAFE: i8 = 0;

#[unsafe(no_mangle)]
extern "C" fn ucm_test_events(_events: c_int) -> i8 {
    SAFE
}

#[unsafe(no_mangle)]
extern "C" fn ucm_test_external_events(_events: c_int) -> i8 {
    SAFE
}

#[unsafe(no_mangle)]
extern "C" fn ucm_set_external_event(_events: c_int) {}

#[unsafe(no_mangle)]
extern "C" fn ucm_vm_munmap(_address: *mut c_void, _length: usize) {}
