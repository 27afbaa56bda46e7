//! The tcp provider of the system's libfabric.

use crate::{Fabric, survival, traffic};

#[test]
#[ignore = "needs root and libfabric: cargo xtask test ofi"]
fn conformance() {
    // So that the real library's puts are tried too.
    traffic::conformance(
        &Fabric::real("tcp").with("POLYRAIL_OFI_EMULATED_PUT", "on"),
        true,
    );
}

#[test]
#[ignore = "needs root, libfabric and MPICH: cargo xtask test ofi"]
fn every_operation_and_four_ranks() {
    let fabric = Fabric::real("tcp");
    traffic::every_operation(&fabric);
    fabric.build_mpi_job();
    traffic::four_ranks(&fabric);
}

#[test]
#[ignore = "needs root and libfabric: cargo xtask test ofi"]
fn deaths_and_stops() {
    let fabric = Fabric::real("tcp");
    survival::deaths(&fabric);
    survival::a_stopped_peer_is_not_dead(&fabric);
    survival::the_process_is_left_as_it_was(&fabric);
}

#[test]
#[ignore = "needs root and libfabric: cargo xtask test ofi"]
fn a_silent_machine() {
    survival::a_silent_machine_is_noticed(&Fabric::real("tcp"));
}
