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
    let filters = env::var("POLYRAIL_TEST_GUEST").unwrap_or("verbs::guest_".into());
    let status = Command::new(in_repository("tests/rdma-vm"))
        // On the host's clock, a guest that is short of CPU time misses its own deadlines.
        .envs([("RDMA_VM_TIMEOUT", "7200"), ("RDMA_VM_STEADY", "1")])
        .env(PREFIX, &fabric.folder)
        .arg(env::current_exe().unwrap())
        .args(["--ignored", "--nocapture", "--test-threads=1"])
        .args(filters.split_whitespace())
        .status();
    assert!(status.unwrap().success());
}

fn in_the_guest() -> Fabric {
    Fabric::installed_in(env::var_os(PREFIX).unwrap().into(), "verbs")
        .with("POLYRAIL_DEVICES", "rxe0")
        // libfabric sizes a completion queue by this, and Soft-RoCE's are short.
        .with("FI_UNIVERSE_SIZE", "16")
}

#[test]
#[ignore = "runs in the virtual machine"]
fn guest_conformance() {
    traffic::conformance(&in_the_guest(), true);
}

#[test]
#[ignore = "runs in the virtual machine"]
fn guest_four_ranks() {
    traffic::four_ranks(&in_the_guest());
}

#[test]
#[ignore = "runs in the virtual machine"]
fn guest_survival() {
    let fabric = in_the_guest();
    // A forked child cannot use this provider, and goes on over TCP.
    let beside_tcp = (fabric.with("POLYRAIL_TRANSPORTS", "ofi,tcp"))
        .with("POLYRAIL_DEVICES", "rxe0,eth0")
        .with("POLYRAIL_RAILS_MAX", "1");
    survival::deaths(&beside_tcp);
    survival::a_stopped_peer_is_not_dead(&fabric);
    survival::the_process_is_left_as_it_was(&fabric);
}
