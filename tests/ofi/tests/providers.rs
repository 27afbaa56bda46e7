//! The other real providers that need no hardware: shm, and those of libfabric 2.

use crate::{Fabric, survival, traffic};
use polyrail_testkit::{Limited, built};
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

/// conda-forge's libfabric 2, beside the build.
static SECOND: LazyLock<PathBuf> = LazyLock::new(|| {
    let prefix = built("polyrail").with_file_name("conda-libfabric");
    Command::new("micromamba")
        .args(["create", "--yes", "--quiet", "--prefix"])
        .arg(&prefix)
        .args([
            "--override-channels",
            "--channel=conda-forge",
            "libfabric=2",
        ])
        .succeeds_within(900);
    prefix
});

fn second(provider: &str) -> Fabric {
    Fabric::real(provider).with("LD_LIBRARY_PATH", SECOND.join("lib"))
}

fn passes(fabric: &Fabric) {
    traffic::conformance(fabric, false);
    traffic::every_operation(fabric);
    fabric.build_mpi_job();
    traffic::four_ranks(fabric);
    survival::deaths(fabric);
    survival::a_stopped_peer_is_not_dead(fabric);
    survival::the_process_is_left_as_it_was(fabric);
}

#[test]
#[ignore = "long: cargo xtask test ofi-providers"]
fn shm_of_the_systems_library() {
    passes(&Fabric::real("shm"));
}

#[test]
#[ignore = "long: cargo xtask test ofi-providers"]
fn shm_of_version_2() {
    passes(&second("shm"));
}

#[test]
#[ignore = "long: cargo xtask test ofi-providers"]
fn tcp_of_version_2() {
    passes(&second("tcp"));
    survival::a_silent_machine_is_noticed(&second("tcp"));
}
