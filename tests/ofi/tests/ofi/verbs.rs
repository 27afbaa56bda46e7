//! The verbs provider, on Soft-RoCE in a virtual machine.

use crate::{Fabric, survival, traffic};
use polyrail_testkit::in_repository;
use std::{env, process::Command};

const PREFIX: &str = "POLYRAIL_TEST_PREFIX";

#[test]
#[ignore = "long: cargo xtask test ofi-verbs"]
fn boot() {
    let fabric = Fabric::real("verbs");
    fabric.build_mpi_job();
    let status = Command::new(in_repository("tests/rdma-vm"))
        .env("RDMA_VM_TIMEOUT", "3600")
        .env(PREFIX, &fabric.folder)
        .arg(env::current_exe().unwrap())
        .args(["--ignored", "--nocapture", "--exact", "verbs::in_the_guest"])
        .status();
    assert!(status.unwrap().success());
}

#[test]
#[ignore = "runs in the virtual machine"]
fn in_the_guest() {
    let fabric = Fabric::installed_in(env::var_os(PREFIX).unwrap().into(), "verbs");
    let fabric = fabric
        .with("POLYRAIL_DEVICES", "rxe0")
        .with("FI_UNIVERSE_SIZE", "16");
    survival::the_process_is_left_as_it_was(&fabric);
    traffic::conformance(&fabric, true);
    traffic::four_ranks(&fabric);
    survival::deaths(&fabric);
    survival::a_stopped_peer_is_not_dead(&fabric);
}
