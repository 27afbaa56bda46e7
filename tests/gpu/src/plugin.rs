//! The plugin alone, without the host's protocols.

use crate::double::{Counter, Double};
use crate::gpu::{Gpu, modules, pattern};
use crate::partner::Partner;
use crate::{Check, Needs};
use polyrail_loader::abi::{Direction, MemoryKind, PeerLink};
use std::time::{Duration, Instant};

pub const CHECKS: &[Check] = &[
    ("plugin.conformance", Needs::Nothing, conformance),
    ("plugin.ipc", Needs::Nothing, ipc),
    ("plugin.ipc_cache_limit", Needs::Double, cache_limit),
    ("plugin.freed_pointer", Needs::Nothing, freed_pointer),
    ("plugin.links", Needs::Double, links),
    ("plugin.thread_state", Needs::Double, thread_state),
];

fn conformance(module: &str) {
    let plugin = modules(module, &[]).plugins()[0].clone();
    polyrail_conformance::Suite::loaded(plugin).assert();
    if let Some(double) = Double::of(module) {
        assert_eq!(double.count(Counter::LiveObjects), 0, "something leaked");
    }
}

/// Shares an allocation of the first process, from which the second copies `times` times.
fn share(gpu: &Gpu, partner: &mut Partner, address: usize, expected: &[u8], times: usize) {
    let extent = gpu.extent(address);
    if partner.is_first() {
        gpu.write(address, expected);
        assert_eq!(extent.base, address);
        partner.swap(&gpu.memory.export(&extent).unwrap());
    } else {
        let handle = partner.swap(&[]);
        for _ in 0..times {
            let mapping = gpu.memory.import(&extent, &handle).unwrap();
            // SAFETY: both ranges are in live allocations.
            unsafe {
                gpu.copy(
                    Direction::ON_DEVICE,
                    address,
                    mapping.address,
                    expected.len(),
                )
            }
            .unwrap();
            assert!(
                gpu.read(address, expected.len()) == expected,
                "stale or wrong bytes"
            );
        }
    }
    partner.swap(&[]);
}

/// Each allocation is freed and made again, as a rule at the same address.
fn ipc(module: &str) {
    let (gpu, mut partner) = (Gpu::start(module, &[]), Partner::meet());
    // Drivers carve small allocations from one block, so the second is not at the block's start.
    let _neighbour = gpu.allocate(512);
    let lengths = [1000, 1000, 4 << 20, 4 << 20, 6 << 20, 1000];
    for (round, length) in lengths.into_iter().enumerate() {
        let block = gpu.allocate(length);
        share(
            &gpu,
            &mut partner,
            block.address,
            &pattern(round, length),
            3,
        );
    }
    if let Some(double) = Double::of(module).filter(|_| !partner.is_first()) {
        assert_eq!(
            double.count(Counter::Imports),
            lengths.len() as u64,
            "mappings were not kept"
        );
    }
}

fn cache_limit(module: &str) {
    let gpu = Gpu::start(module, &[(&format!("{module}.ipc_cache"), "8 KiB")]);
    let mut partner = Partner::meet();
    let blocks = [(); 3].map(|()| gpu.allocate(4096));
    let double = Double::of(module).unwrap();
    let mut share_each = |indices: &[usize]| {
        for &index in indices {
            let bytes = pattern(index, 4096);
            share(&gpu, &mut partner, blocks[index].address, &bytes, 1);
        }
    };
    // Two fit, so only the last use of block 1 misses.
    share_each(&[0, 1, 0]);
    let with_two = double.count(Counter::LiveObjects);
    share_each(&[2]);
    // A thread unmaps block 1, and until then the driver would hand out the same mapping again.
    let start = Instant::now();
    while double.count(Counter::LiveObjects) > with_two {
        assert!(start.elapsed() < Duration::from_secs(60), "it stays mapped");
        std::thread::sleep(Duration::from_millis(1));
    }
    share_each(&[0, 1]);
    let imports = double.count(Counter::Imports);
    assert_eq!(imports, if partner.is_first() { 0 } else { 4 });
}

/// Even with no type stated, it must not pass for host memory.
fn freed_pointer(module: &str) {
    let gpu = Gpu::start(module, &[]);
    let (_keeps_context, block) = (gpu.allocate(1), gpu.allocate(8 << 20));
    let address = gpu.extent(block.address).base;
    drop(block);
    let error = gpu
        .memory
        .classify(address + 5, MemoryKind::HOST)
        .unwrap_err();
    assert!(error.message().contains("or was freed: "), "{error}");
}

fn links(module: &str) {
    let gpu = Gpu::start(module, &[]);
    let links = [(0, 1), (0, 2), (1, 2)].map(|(device, peer)| gpu.memory.link(device, peer));
    assert_eq!(links, [PeerLink::DEDICATED, PeerLink::PCI, PeerLink::NONE]);
    assert_eq!(gpu.memory.devices()[1].pci_bus_id, "0000:3c:00.0");
}

fn thread_state(module: &str) {
    let (gpu, double) = (Gpu::start(module, &[]), Double::of(module).unwrap());
    gpu.memory
        .classify(module.as_ptr().addr(), MemoryKind::HOST)
        .unwrap();
    assert_eq!(double.count(Counter::Contexts), 0);
    let block = gpu.memory.allocate(MemoryKind::DEVICE, 2, 100).unwrap();
    gpu.exercise(block.address, 100);
    assert_eq!(double.count(Counter::Contexts), 1);
    match module {
        "cuda" => assert!(crate::cuda::current().is_null()),
        _ => assert_eq!(double.hip_thread_state(), [0, 0]),
    }
}
