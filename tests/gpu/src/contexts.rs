//! The cuda plugin as a guest in an application's contexts.

use crate::cuda::{self, GRANULE, Handle, cu};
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

/// Pooled and virtual memory belong to no context, and outlive any.
fn without_context(module: &str) {
    const LENGTH: usize = 2 * GRANULE;
    let gpu = Gpu::start(module, &[]);
    let context = cu!(cuCtxCreate_v2(_ = null_mut(), 0, cuda::device()));
    let addresses = [
        cuda::allocate_pooled(None, LENGTH),
        cuda::allocate_virtual(1, LENGTH, Handle::None),
    ];
    addresses.iter().for_each(|&it| gpu.exercise(it, LENGTH));
    cu!(cuCtxDestroy_v2(context));
    for address in addresses {
        let extent = gpu.extent(address + 5);
        assert_eq!(
            (extent.kind, extent.base, extent.length),
            (MemoryKind::DEVICE, address, LENGTH)
        );
        gpu.exercise(address, LENGTH);
        gpu.memory.export(&extent).unwrap_err();
        assert!(cuda::current().is_null());
    }
    let unmapped = gpu.memory.classify(addresses[1] + LENGTH, MemoryKind::HOST);
    assert!(unmapped.unwrap_err().message().contains("none is mapped"));
}
