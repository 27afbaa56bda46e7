//! What is particular to ROCm.

use crate::application::{Application, Kind, call};
use crate::double::Counter;
use crate::gpu::{Gpu, pattern};
use crate::group::Group;
use crate::side::{Side, at};
use crate::{Check, Needs};

pub const CHECKS: &[Check] = &[
    ("hip.foreign_copies", Needs::HipDouble, foreign_copies),
    ("hip.foreign_direct", Needs::HipDouble, foreign_direct),
    ("hip.kernel_waits", Needs::HipDouble, |module| {
        crate::ordering::freed_beside_kernel(module, Kind::Plain)
    }),
];

const LENGTH: usize = 1 << 20;

/// Memory straight from HSA, as OpenMP's offload allocates it.
fn allocate_foreign(application: &Application, gpu: usize) -> usize {
    let mut address = 0usize;
    let arguments = [gpu, LENGTH, 0, (&raw mut address) as usize];
    assert_eq!(
        call(
            application.library,
            "hsa_amd_memory_pool_allocate",
            &arguments
        ),
        0
    );
    address
}

/// It is found on its own GPU, is shared, and is told from what had its address before.
fn foreign_copies(module: &str) {
    let (application, gpu) = (Application::start(module), Gpu::start(module, &[]));
    let mut side = Side::in_process(module, "shm", &[]);
    for round in 0..3 {
        let block = allocate_foreign(&application, 2);
        let extent = gpu.extent(block + 5);
        assert_eq!(
            (extent.device, extent.base, extent.length),
            (2, block, LENGTH)
        );
        gpu.write(block, &pattern(round + usize::from(side.serves()), LENGTH));
        let double = application.double.as_ref().unwrap();
        let copied = double.during(Counter::BYTES, || {
            _ = side.transfer(at(block, LENGTH)).unwrap()
        });
        assert_eq!(copied, [0, 0, usize::from(side.serves()) * LENGTH]);
        assert!(gpu.read(block, LENGTH) == pattern(round, LENGTH));
        side.meet();
        assert_eq!(
            call(application.library, "hsa_amd_memory_pool_free", &[block]),
            0
        );
    }
}

fn foreign_direct(module: &str) {
    let (application, gpu) = (Application::start(module), Gpu::start(module, &[]));
    let mut group = Group::new(module, 2, &[1], &[]);
    let [source, target] = [(); 2].map(|()| allocate_foreign(&application, 1));
    gpu.write(source, &pattern(0, LENGTH));
    let endpoint = group.connect(0, 1);
    let send =
        |group: &mut Group| group.send((0, 1), endpoint, at(source, LENGTH), at(target, LENGTH));
    assert_eq!(group.moved_directly(send), LENGTH);
    assert!(gpu.read(target, LENGTH) == pattern(0, LENGTH));
}
