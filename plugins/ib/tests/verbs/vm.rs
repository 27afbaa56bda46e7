//! Boots the guest.

use polyrail_testkit::Prefix;
use std::{env, path::Path, process::Command};

/// Tells the guest's tests that they may reconfigure the machine.
pub const MARK: &str = "POLYRAIL_TEST_IN_VM";
/// Names an installation that also holds an MPI program.
pub const PREFIX: &str = "POLYRAIL_TEST_PREFIX";
/// Names mpi4py's source.
pub const MPI4PY: &str = "POLYRAIL_TEST_MPI4PY";

#[test]
#[ignore = "needs QEMU and Debian's kernel package"]
fn the_guests_tests_pass() {
    boot(&["guest::", "--skip=guest::long::"], &[], 1500);
}

#[test]
#[ignore = "long: cargo xtask test rdma-jobs"]
fn the_long_tests_pass() {
    let tests = polyrail_testkit::mpi4py_tests(env!("CARGO_TARGET_TMPDIR").as_ref(), "3.1.4");
    boot(&["guest::long::"], &[(MPI4PY, &tests)], 10_000);
}

fn boot(filters: &[&str], variables: &[(&str, &Path)], seconds: u32) {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    let scratch = tempfile::tempdir().unwrap();
    let spy = scratch.path().join("spy.so");
    let mut compile = Command::new("cc");
    compile
        .args(["-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-o"])
        .arg(&spy);
    assert!(
        compile
            .arg(here.join("tests/verbs/spy.c"))
            .status()
            .unwrap()
            .success()
    );

    // In a folder of its own, so that the host finds no other plugin.
    std::fs::copy(crate::library(), scratch.path().join("libpolyrail_ib.so")).unwrap();

    let prefix = Prefix::with(&["ib"]);
    prefix.compile("mpicc.mpich", "compat/tests/c/mpi_job.c");

    prefix.compile("mpicc.mpich", "plugins/ib/tests/verbs/crowd.c");

    let filters = env::var("POLYRAIL_TEST_GUEST").unwrap_or(filters.join(" "));
    let status = Command::new(here.join("../../tests/rdma-vm"))
        .env("RDMA_VM_TIMEOUT", seconds.to_string())
        .envs(variables.iter().copied())
        .env(PREFIX, prefix.path(""))
        .env("POLYRAIL_PLUGIN_PATH", scratch.path())
        .args([
            "env",
            &format!("{MARK}=1"),
            &format!("LD_PRELOAD={}", spy.display()),
        ])
        .arg(env::current_exe().unwrap())
        // One at a time, as they count the whole machine's work and take its links down.
        .args([
            "--ignored",
            "--test-threads=1",
            "--nocapture",
            "--skip=vm::",
        ])
        .args(filters.split_whitespace())
        .status();
    assert!(status.unwrap().success());
}
