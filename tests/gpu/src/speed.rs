//! Long transfers between two processes, each beside the plain copies that limit it.

use crate::cuda::{self, cu};
use crate::double::Double;
use crate::gpu::pattern;
use crate::side::{Side, contents, whole};
use crate::{Check, Needs};
use polyrail::{Memory, MemoryType};
use std::{ptr::null_mut, time::Instant};

#[rustfmt::skip]
pub const CHECKS: &[Check] = &[
    ("speed.gpu_to_gpu", Needs::CudaTiming, gpu_to_gpu),
    ("speed.staged_shm", Needs::CudaTiming, |module| staged(module, "shm")),
    ("speed.staged_tcp", Needs::CudaTiming, |module| staged(module, "tcp")),
];

/// Says whether a goal was met. A missed one is a finding, and fails nothing.
pub fn judge(goal: &str, is_met: bool) {
    let verdict = match Double::of("cuda") {
        Some(_) => "not judged, as a double has no speed",
        None if is_met => "met",
        None => "MISSED",
    };
    eprintln!("goal  {goal}: {verdict}");
}

/// How much is measured. Against a double, it is only enough to show that each step works.
#[derive(Clone, Copy)]
struct Load {
    length: usize,
    /// Copies or transfers that are started together.
    window: usize,
    rounds: usize,
}

impl Load {
    fn new(module: &str, length: usize, window: usize) -> Self {
        let (window, rounds) = Double::of(module).map_or((window, 5), |_| (1, 1));
        Self {
            length,
            window,
            rounds,
        }
    }

    /// GB/s of `window`, which moves a window's bytes, once it is warm.
    fn rate(self, mut window: impl FnMut()) -> f64 {
        window();
        let start = Instant::now();
        window();
        (self.length * self.window) as f64 / start.elapsed().as_nanos() as f64
    }
}

/// The driver's own rates: within the GPU, to pinned host memory, and from it.
fn plain_copies(load: Load) -> impl Fn(usize) -> f64 {
    cu!(cuInit(0));
    cuda::enter_primary();
    let (length, stream) = (load.length, cuda::stream());
    let [source, target] = [(); 2].map(|()| cuda::allocate(length) as u64);
    let host = cu!(cuMemAllocHost_v2(_ = null_mut(), length));
    move |direction| {
        load.rate(|| {
            for _ in 0..load.window {
                match direction {
                    0 => cu!(cuMemcpyDtoDAsync_v2(target, source, length, stream)),
                    1 => cu!(cuMemcpyDtoHAsync_v2(host, source, length, stream)),
                    _ => cu!(cuMemcpyHtoDAsync_v2(target, host, length, stream)),
                }
            }
            cu!(cuStreamSynchronize(stream));
        })
    }
}

fn transfers(side: &mut Side, load: Load, memory: &Memory) -> f64 {
    side.meet();
    load.rate(|| {
        let start = |_| match side.leads() {
            true => side.send(whole(memory)),
            false => side.receive(whole(memory)),
        };
        for cookie in Vec::from_iter((0..load.window).map(start)) {
            side.wait(cookie).unwrap();
        }
    })
}

/// Alternates between the transfer of `types` and what `limit` measures, which the receiver does
/// while the sender waits. Gives the round with the median ratio: its rate, and its limit.
fn compare(
    side: &mut Side,
    load: Load,
    types: [MemoryType; 2],
    limit: impl Fn() -> f64,
) -> (f64, f64) {
    let bytes = pattern(1, load.length);
    let memory = match side.leads() {
        true => side.memory(types[0], &bytes),
        false => side.memory(types[1], &vec![0; load.length]),
    };
    let mut rounds = Vec::from_iter((0..load.rounds).map(|_| {
        side.meet();
        let limit = if side.serves() { limit() } else { 1.0 };
        (transfers(side, load, &memory), limit)
    }));
    assert!(contents(&memory) == bytes);
    side.meet();
    rounds.sort_by(|a, b| (a.0 / a.1).total_cmp(&(b.0 / b.1)));
    rounds[load.rounds / 2]
}

fn report(side: &Side, name: &str, (rate, limit): (f64, f64), goal: Option<f64>) {
    let share = rate / limit * 100.0;
    let line = format!("{name}: {rate:.1} GB/s, {share:.0}% of {limit:.1} GB/s");
    match goal {
        _ if side.leads() => {}
        Some(goal) => judge(&format!("{line}; {goal}% wanted"), share >= goal),
        None => eprintln!("      {line}"),
    }
}

fn gpu_to_gpu(module: &str) {
    let mut side = Side::in_process(module, "shm", &[]);
    for mebibytes in [16, 64, 256] {
        let (load, types) = (Load::new(module, mebibytes << 20, 32), [side.device(); 2]);
        let plain = plain_copies(load);
        let found = compare(&mut side, load, types, || plain(0));
        report(
            &side,
            &format!("GPU to GPU, {mebibytes} MiB"),
            found,
            Some(90.0),
        );
    }
}

/// The goal is for shared memory. A transport that is slower than the pinned copies cannot meet it,
/// so its own rate is shown too.
fn staged(module: &str, transport: &str) {
    let load = Load::new(module, 64 << 20, 4);
    let plain = plain_copies(load);
    let mut side = Side::in_process(module, transport, &[("cuda.ipc", "false")]);
    let (host, gpu) = (MemoryType::Host, side.device());
    for (name, types, directions) in [
        ("GPU to GPU", [gpu, gpu], &[1, 2][..]),
        ("GPU to host", [gpu, host], &[1]),
        ("host to GPU", [host, gpu], &[2]),
        ("host to host", [host, host], &[1, 2]),
    ] {
        let slowest = || {
            directions
                .iter()
                .map(|&it| plain(it))
                .fold(f64::MAX, f64::min)
        };
        let found = compare(&mut side, load, types, slowest);
        let goal = (transport == "shm" && types != [host, host]).then_some(80.0);
        report(
            &side,
            &format!("{name}, staged over {transport}"),
            found,
            goal,
        );
    }
}
