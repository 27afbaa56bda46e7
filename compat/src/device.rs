//! The calls for operations that a GPU starts. They exist so that programs which import them load.

use crate::abi::Code;
use crate::barrier::{barrier, status};
use crate::status::{Result, unsupported};

fn refuse<T>() -> Result<T> {
    Err(unsupported("operations started by a GPU"))
}

/// Gives `UCS_ERR_UNSUPPORTED`.
#[unsafe(no_mangle)]
extern "C" fn ucp_device_local_mem_list_create() -> Code {
    status(refuse)
}

/// Gives `UCS_ERR_UNSUPPORTED`.
#[unsafe(no_mangle)]
extern "C" fn ucp_device_remote_mem_list_create() -> Code {
    status(refuse)
}

/// Gives `UCS_ERR_UNSUPPORTED`.
#[unsafe(no_mangle)]
extern "C" fn ucp_device_counter_init() -> Code {
    status(refuse)
}

/// Logs an error and gives 0, as no counter can be made.
#[unsafe(no_mangle)]
extern "C" fn ucp_device_counter_read() -> u64 {
    barrier(refuse)
}

/// Logs an error and gives 0, as no list can be made.
#[unsafe(no_mangle)]
extern "C" fn ucp_device_get_mem_list_length() -> u32 {
    barrier(refuse)
}

/// Does nothing, as no list can be made.
#[unsafe(no_mangle)]
extern "C" fn ucp_device_mem_list_release() {}
