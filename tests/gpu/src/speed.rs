//! Transfers of 64 MiB between two processes, each beside the plain copies that limit it.

use crate::cuda::{self, cu};
use crate::gpu::pattern;
use crate::side::{Side, contents, whole};
use crate::{Check, Needs};
use polyrail::{Memory, MemoryType};
use std::{ptr::null_mut, time::Instant};

pub const CHECKS: &[Check] = &[
    ("speed.gpu_to_gpu", Needs::CudaHardware, gpu_to_gpu),
    ("speed.staged_shm", Needs::CudaHardware, |module| {
        staged(module, "shm")
    }),
    ("speed.staged_tcp", Needs::CudaHardware, |module| {
        staged(module, "tcp")
    }),
];

const LENGTH: usize = 64 << 20;
const ROUNDS: usize = 7;
/// Copies or transfers that are started together.
const WINDOW: usize = 16;

/// GB/s of `window`, which moves a window's bytes, once it is warm.
fn rate(mut window: impl FnMut()) -> f64 {
    window();
    let start = Instant::now();
    window();
    (LENGTH * WINDOW) as f64 / start.elapsed().as_nanos() as f64
}

/// The driver's own rates: within the GPU, to pinned host memory, and from it.
fn plain_copies() -> impl Fn() -> [f64; 3] {
    cuda::enter_primary();
    let [source, target] = [(); 2].map(|()| cuda::allocate(LENGTH) as u64);
    let (host, stream) = (
        cu!(cuMemAllocHost_v2(_ = null_mut(), LENGTH)),
        cuda::stream(),
    );
    move || {
        let copies: [&dyn Fn(); 3] = [
            &|| cu!(cuMemcpyDtoDAsync_v2(target, source, LENGTH, stream)),
            &|| cu!(cuMemcpyDtoHAsync_v2(host, source, LENGTH, stream)),
            &|| cu!(cuMemcpyHtoDAsync_v2(target, host, LENGTH, stream)),
        ];
        copies.map(|copy| {
            rate(|| {
                (0..WINDOW).for_each(|_| copy());
                cu!(cuStreamSynchronize(stream));
            })
        })
    }
}

fn transfers(side: &mut Side, memory: &Memory) -> f64 {
    side.meet();
    rate(|| {
        let start = |_| match side.leads() {
            true => side.send(whole(memory)),
            false => side.receive(whole(memory)),
        };
        for cookie in Vec::from_iter((0..WINDOW).map(start)) {
            side.wait(cookie).unwrap();
        }
    })
}

/// Alternates between the transfer of `types` and what `limit` measures, on the receiver.
fn compare(
    side: &mut Side,
    name: &str,
    types: [MemoryType; 2],
    mut limit: impl FnMut(&mut Side) -> f64,
) {
    let bytes = pattern(1, LENGTH);
    let memory = match side.leads() {
        true => side.memory(types[0], &bytes),
        false => side.memory(types[1], &vec![0; LENGTH]),
    };
    let mut rounds = Vec::from_iter((0..ROUNDS).map(|_| (limit(side), transfers(side, &memory))));
    assert!(contents(&memory) == bytes);
    rounds.sort_by(|a, b| (a.1 / a.0).total_cmp(&(b.1 / b.0)));
    let (limit, rate) = rounds[ROUNDS / 2];
    if side.serves() {
        let share = rate / limit * 100.0;
        eprintln!("      {name}: {rate:.1} GB/s, {share:.0}% of {limit:.1} GB/s");
    }
    side.meet();
}

/// The receiver measures while the sender waits.
fn alone<T: Default>(side: &mut Side, measure: impl FnOnce() -> T) -> T {
    side.meet();
    side.serves().then(measure).unwrap_or_default()
}

fn gpu_to_gpu(module: &str) {
    let (plain, mut side) = (plain_copies(), Side::in_process(module, "shm", &[]));
    let types = [side.device(); 2];
    compare(&mut side, "GPU to GPU", types, |side| {
        alone(side, &plain)[0]
    });
}

fn staged(module: &str, transport: &str) {
    let plain = plain_copies();
    let mut side = Side::in_process(module, transport, &[("cuda.ipc", "false")]);
    let (host, gpu) = (side.context.memory_types()[0], side.device());
    let on_host = side.memory(host, &pattern(2, LENGTH));
    for (name, types) in [
        ("GPU to GPU", [gpu, gpu]),
        ("GPU to host", [gpu, host]),
        ("host to GPU", [host, gpu]),
    ] {
        compare(
            &mut side,
            &format!("{name} over {transport}"),
            types,
            |side| {
                let [_, to_host, from_host] = alone(side, &plain);
                let stages = [(types[0] == gpu, to_host), (types[1] == gpu, from_host)];
                let used = stages
                    .into_iter()
                    .filter_map(|(used, rate)| used.then_some(rate));
                used.fold(transfers(side, &on_host), f64::min)
            },
        );
    }
}
