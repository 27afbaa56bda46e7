//! An unmodified MPI program, through the drop-in libucp.

use polyrail_testkit::Limited;
use std::{env, path::PathBuf, process::Command};

#[test]
#[ignore = "runs in the VM"]
fn two_ranks_run_over_rc() {
    let prefix = PathBuf::from(env::var_os(crate::vm::PREFIX).unwrap());
    let mut job = Command::new(prefix.join("bin/polyrail"));
    job.args("run -- mpiexec.mpich -launcher fork -hosts 127.0.0.1 -n 2".split(' '));
    job.arg(prefix.join("mpi_job"))
        .env_remove("POLYRAIL_PLUGIN_PATH");
    let log = job
        .envs([("UCX_TLS", "rc,tcp"), ("UCX_LOG_LEVEL", "info")])
        .succeeds_within(900);
    assert_eq!(log.matches("libucp is Polyrail").count(), 2, "{log}");
    let carried = |transport: &str| {
        let is_busy =
            |line: &&str| line.contains(" frames and received ") && !line.contains(" sent 0 ");
        log.lines()
            .filter(is_busy)
            .filter(|line| line.contains(transport))
            .count()
    };
    assert!(carried(" rc/") >= 2 && carried(" tcp/") == 0, "{log}");
}
