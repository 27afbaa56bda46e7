//! `polyrail perf --soak`: mixed, checked traffic while peers are killed and started again.

mod peer;

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use polyrail::{Context, ErrorKind, Worker};
use serde::Serialize;

use crate::output;
use peer::Peer;
pub use peer::serve;

const PEERS: usize = 3;
/// The share of operations during which the peer is killed.
const KILL_EVERY: u32 = 200;
const SAMPLES: u32 = 10;
/// What the allocator and the pools may still take after the first sample.
const MEMORY_SLACK: u64 = 32 << 20;
/// Connections to peers that have just died or started.
const DESCRIPTOR_SLACK: usize = 8 * PEERS;

#[derive(Clone, Copy, Default, Serialize)]
struct Sample {
    seconds: u64,
    operations: u64,
    kills: u64,
    resident_bytes: u64,
    descriptors: usize,
}

pub fn duration(text: &str) -> Result<Duration> {
    polyrail_config::parse_duration(text).context("expected a time such as 90s or 10min")
}

pub fn run(duration: Duration, json: bool) -> Result<()> {
    let worker = Worker::new(&Context::new()?)?;
    let mut random = fastrand::Rng::new();
    let mut peers: Vec<Peer> = (0..PEERS)
        .map(|_| Peer::start(&worker))
        .collect::<Result<_>>()?;
    let (start, mut now, mut samples) = (Instant::now(), Sample::default(), Vec::new());
    if !json {
        output::line(" SECONDS  OPERATIONS    KILLS  RESIDENT MiB  DESCRIPTORS")?;
    }
    for part in 1..=SAMPLES {
        while start.elapsed() < duration / SAMPLES * part {
            let peer = &mut peers[random.usize(..PEERS)];
            let doomed = random.u32(..KILL_EVERY) == 0;
            let outcome = peer.exercise(&worker, &mut random, doomed);
            now.operations += 1;
            if !doomed {
                outcome?;
                continue;
            }
            outcome.or_else(excuse_death)?;
            peer.await_failure(&worker)?;
            *peer = Peer::start(&worker)?;
            now.kills += 1;
        }
        now.seconds = start.elapsed().as_secs();
        (now.resident_bytes, now.descriptors) = usage()?;
        samples.push(now);
        if !json {
            let Sample {
                seconds,
                operations,
                kills,
                descriptors,
                ..
            } = now;
            let resident = now.resident_bytes as f64 / f64::from(1 << 20);
            output::line(format_args!(
                "{seconds:>8}{operations:>12}{kills:>9}{resident:>14.1}{descriptors:>13}"
            ))?;
        }
    }
    if json {
        output::json(&samples)?;
    }
    let first = samples[0];
    ensure!(
        now.resident_bytes <= first.resident_bytes + MEMORY_SLACK,
        "memory grew"
    );
    ensure!(
        now.descriptors <= first.descriptors + DESCRIPTOR_SLACK,
        "descriptors grew"
    );
    Ok(())
}

fn excuse_death(error: anyhow::Error) -> Result<()> {
    use ErrorKind::{AccessDenied, PeerFailed, Unreachable};
    match error.downcast_ref().map(polyrail::Error::kind) {
        // A dead peer's memory can also look released.
        Some(PeerFailed | Unreachable | AccessDenied) => Ok(()),
        _ => Err(error),
    }
}

fn usage() -> Result<(u64, usize)> {
    let pages = fs::read_to_string("/proc/self/statm")?;
    let resident: u64 = pages.split(' ').nth(1).unwrap_or_default().parse()?;
    let descriptors = fs::read_dir("/proc/self/fd")?.count();
    Ok((resident * rustix::param::page_size() as u64, descriptors))
}
