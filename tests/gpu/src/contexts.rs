//! The cuda plugin as a guest in an application's contexts.

use crate::cuda::{self, cu};
use crate::double::Double;
use crate::gpu::Gpu;
use crate::{Check, Needs};
use polyrail_loader::abi::MemoryKind;
use std::ptr::null_mut;

pub const CHECKS: &[Check] = &[
    ("context.borrowed", Needs::Cuda, borrowed),
    ("context.destroyed", Needs::Cuda, destroyed),
    ("context.restarted", Needs::Cuda, restarted),
    ("context.none", Needs::Cuda, without_context),
];

/// It works in the memory's own context, whichever is current, and makes no other.
fn borrowed(module: &str) {
    let gpu = Gpu::start(module, &[]);
    gpu.memory
        .classify(module.as_ptr().addr(), MemoryKind::HOST)
        .unwrap();
    let first = cu!(cuCtxCreate_v2(_ = null_mut(), 0, cuda::device()));
    let address = cuda::allocate(5000);
    let second = cu!(cuCtxCreate_v2(_ = null_mut(), 0, cuda::device()));
    for expected in [second, first, null_mut()] {
        gpu.exercise(address, 5000);
        assert_eq!(cuda::current(), expected);
        if !expected.is_null() {
            cu!(cuCtxPopCurrent_v2(_ = null_mut()));
        }
    }
    assert!(!cuda::primary_is_active());
}

/// Applications end their contexts before they end Polyrail.
fn destroyed(module: &str) {
    let gpu = Gpu::start(module, &[]);
    for _ in 0..3 {
        let context = cu!(cuCtxCreate_v2(_ = null_mut(), 0, cuda::device()));
        let block = gpu.allocate(5000);
        gpu.exercise(block.address, 5000);
        cu!(cuCtxDestroy_v2(context));
    }
}

/// The primary context ends with its last user, and starts again under the same handle.
fn restarted(module: &str) {
    let gpu = Gpu::start(module, &[]);
    for _ in 0..2 {
        cuda::enter_primary();
        gpu.exercise(cuda::allocate(5000), 5000);
        cu!(cuCtxPopCurrent_v2(_ = null_mut()));
        cu!(cuDevicePrimaryCtxRelease_v2(cuda::device()));
    }
}

/// Pooled and virtual memory belong to no context, and cannot be exported.
fn without_context(module: &str) {
    const LENGTH: usize = 4 << 20;
    let gpu = Gpu::start(module, &[]);
    cuda::enter_primary();
    let mut addresses = vec![cuda::allocate_pooled(LENGTH)];
    if Double::of(module).is_none() {
        addresses.push(cuda::allocate_virtual(LENGTH));
    }
    cu!(cuCtxPopCurrent_v2(_ = null_mut()));
    for address in addresses {
        let extent = gpu.extent(address);
        assert_eq!(extent.kind, MemoryKind::DEVICE);
        assert!(
            extent.base + extent.length >= address + LENGTH,
            "{extent:x?}"
        );
        gpu.exercise(address, LENGTH);
        gpu.memory.export(&extent).unwrap_err();
        assert!(cuda::current().is_null());
    }
}
