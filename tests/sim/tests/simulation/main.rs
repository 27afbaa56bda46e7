//! Several workers on one thread do random operations under random faults, and a model checks each
//! result. The seed decides everything: settings, operations, faults and the clock.
//!
//! `POLYRAIL_TEST_SEEDS=1000..9000` runs other seeds, and `POLYRAIL_TEST_SEEDS=1234` replays one,
//! printing each step. `POLYRAIL_LOG=debug` adds the workers' own account.

mod clock;
mod faults;
mod memory;
mod messages;
mod scenes;
mod setup;
mod streams;
mod world;

use setup::Setup;
use std::ops::Range;
use std::panic::{catch_unwind, resume_unwind};
use world::World;

const SEEDS: Range<u64> = 0..150;

/// Gives a digest of all that happened. A thread remembers what it has learnt of its core, so each
/// run gets a new one.
fn run(seed: u64, verbose: bool) -> u64 {
    let thread = std::thread::spawn(move || run_here(seed, verbose));
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

fn run_here(seed: u64, verbose: bool) -> u64 {
    let mut world = World::new(Setup::random(seed));
    world.verbose = verbose;
    world.note(|world| format!("{:?}", world.setup));
    if world.rng.u8(..3) > 0 {
        world.open_rails();
    }
    for _ in 0..world.rng.usize(50..900) {
        world.step();
    }
    world.finish()
}

fn chosen_seeds() -> Range<u64> {
    let Ok(text) = std::env::var("POLYRAIL_TEST_SEEDS") else {
        return SEEDS;
    };
    let number = |text: &str| text.trim().parse::<u64>().expect("N or FIRST..END");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

#[test]
fn random_seeds_agree_with_the_model() {
    let seeds = chosen_seeds();
    let verbose = seeds.end - seeds.start == 1;
    let failed = seeds.filter(|&seed| {
        let failed = catch_unwind(|| run(seed, verbose)).is_err();
        if failed {
            eprintln!("replay that with POLYRAIL_TEST_SEEDS={seed}");
        }
        failed
    });
    assert_eq!(Vec::from_iter(failed.take(10)), [0; 0], "these seeds fail");
}

/// These found rare faults. A later change can alter what a seed does, but never excuses its failure.
#[test]
fn seeds_that_once_failed_pass() {
    for seed in [388, 1803, 4739, 4747, 5971, 8756, 10776, 11277] {
        run(seed, false);
    }
}

#[test]
fn a_seed_replays_exactly() {
    let digests = || Vec::from_iter((0..12).map(|seed| run(seed, false)));
    let first = digests();
    assert_eq!(first, digests());
    assert_ne!(first[0], first[1]);
}
