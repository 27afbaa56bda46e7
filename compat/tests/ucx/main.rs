//! Real programs on an installed libucp.

mod jobs;
mod manual;
mod programs;
mod suites;
mod wheels;

use polyrail_testkit::{Host, Limited, Prefix};
use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

/// Forces Open MPI's messages and windows through UCP, where `polyrail run` only allows the latter.
const OPEN_MPI: &str = "--oversubscribe --bind-to none --mca osc ucx";

/// A prefix, and a network that no packet can leave.
struct Site {
    prefix: Prefix,
    host: Host,
    /// A launcher refuses to start with only loopback.
    other: Host,
}

impl Site {
    fn new() -> Self {
        Self::with(&[])
    }

    /// With these modules besides shm and tcp.
    fn with(modules: &[&str]) -> Self {
        let (host, other) = (Host::machine(), Host::machine());
        host.join(&other, 0);
        for (side, last) in [(&host, 1), (&other, 2)] {
            side.sh(&format!(
                "names=$(mktemp); printf '127.0.0.1 localhost\\n10.0.0.{last} %s\\n' $(hostname) >$names
                mount --bind $names /etc/hosts; rm $names"
            ));
        }
        Self {
            prefix: Prefix::with(modules),
            host,
            other,
        }
    }

    /// `polyrail run -- PROGRAM`, with only this transport, and a log that says what it carried.
    fn run(&self, transport: &str, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.host.command(self.prefix.path("bin/polyrail"));
        command.args(["run", "--"]).arg(program);
        command.envs([("UCX_TLS", transport), ("UCX_LOG_LEVEL", "info")]);
        command
    }
}

/// How many workers of Polyrail's say that they both sent and received by `transport`.
fn carriers(log: &str, transport: &str) -> usize {
    let counts = |line: &str| {
        let (_, rest) = line.split_once(&format!(" {transport}/"))?;
        let (sent, received) = rest
            .split_once(" sent ")?
            .1
            .split_once(" frames and received ")?;
        Some((sent.parse::<u64>().ok()?, received.parse::<u64>().ok()?))
    };
    log.lines()
        .filter_map(counts)
        .filter(|&(sent, received)| sent > 0 && received > 0)
        .count()
}

#[track_caller]
fn assert_carried(log: &str, transport: &str, ranks: usize) {
    assert!(log.matches("libucp is Polyrail").count() >= ranks, "{log}");
    assert!(carriers(log, transport) >= ranks, "{log}");
}

/// A folder under `target` that `fill` prepares once.
fn cached(name: &str, fill: impl FnOnce(&Path)) -> std::path::PathBuf {
    polyrail_testkit::cached(env!("CARGO_TARGET_TMPDIR").as_ref(), name, fill)
}

/// An environment of conda-forge's packages.
fn conda(name: &str, packages: &str) -> std::path::PathBuf {
    cached(name, |folder| {
        Command::new("micromamba")
            .args(
                "create --yes --quiet --override-channels --channel=conda-forge --prefix"
                    .split(' '),
            )
            .arg(folder)
            .args(packages.split(' '))
            .succeeds_within(1800);
    })
}
