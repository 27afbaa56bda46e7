//! The plugin on the kernel's own RDMA stack.
//!
//! `vm::` boots a guest with two Soft-RoCE devices, and runs this same program's `guest::` tests
//! there. `POLYRAIL_TEST_GUEST` narrows them to those whose names contain it.

mod guest;
mod vm;

use std::path::PathBuf;

/// The plugin, which Cargo leaves beside this program.
fn library() -> PathBuf {
    std::env::current_exe()
        .unwrap()
        .with_file_name("libpolyrail_ib.so")
}
