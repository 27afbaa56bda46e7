//! An unmodified MPI program, through the drop-in libucp.

use polyrail_testkit::Limited;
use std::{env, path::PathBuf, process::Command};

pub fn prefix() -> PathBuf {
    env::var_os(crate::vm::PREFIX).unwrap().into()
}

/// A launcher that runs on Polyrail, to be given its program.
pub fn job(launcher: &str, transport: &str) -> Command {
    let mut job = Command::new(prefix().join("bin/polyrail"));
    job.args(["run", "--"]).args(launcher.split_whitespace());
    job.env_remove("POLYRAIL_PLUGIN_PATH");
    job.envs([("UCX_TLS", transport), ("UCX_LOG_LEVEL", "info")]);
    job
}

/// Checks that each rank ran on Polyrail, and that `transport` carried its frames.
pub fn assert_carried(log: &str, transport: &str, ranks: usize) {
    assert!(log.matches("libucp is Polyrail").count() >= ranks, "{log}");
    let is_busy =
        |line: &&str| line.contains(" frames and received ") && !line.contains(" sent 0 ");
    let is_its = |line: &&str| line.contains(&format!(" {transport}/"));
    assert!(
        log.lines().filter(is_busy).filter(is_its).count() >= ranks,
        "{log}"
    );
}

/// It has no other transport, which a rank that is starved of the CPU could be right to take.
#[test]
#[ignore = "runs in the VM"]
fn two_ranks_run_over_rc() {
    let mut job = job("mpiexec.mpich -launcher fork -hosts 127.0.0.1 -n 2", "rc");
    let log = job.arg(prefix().join("mpi_job")).succeeds_within(900);
    assert_carried(&log, "rc", 2);
}
