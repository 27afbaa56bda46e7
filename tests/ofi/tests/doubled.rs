//! The providers that need hardware, as the double plays them.

use crate::actor::Actor;
use crate::{Fabric, survival, traffic};
use polyrail_testkit::{Limited, built, in_repository};
use std::process::Command;
use std::time::Instant;

fn passes(profile: &str, puts: bool) {
    let fabric = Fabric::doubled(profile);
    traffic::conformance(&fabric, puts);
    traffic::every_operation(&fabric);
    survival::deaths(&fabric);
    survival::the_process_is_left_as_it_was(&fabric);
}

#[test]
#[ignore = "needs root and libfabric's headers: cargo xtask test ofi"]
fn efa() {
    passes("efa", true);
}

#[test]
#[ignore = "needs root and libfabric's headers: cargo xtask test ofi"]
fn cxi() {
    passes("cxi", true);
}

#[test]
#[ignore = "needs root and libfabric's headers: cargo xtask test ofi"]
fn opx() {
    passes("opx", false);
}

#[test]
#[ignore = "needs root and libfabric's headers: cargo xtask test ofi"]
fn every_mode_of_registration_at_once() {
    let fabric = Fabric::doubled("strict").with("POLYRAIL_OFI_EMULATED_PUT", "on");
    traffic::conformance(&fabric, true);
}

#[test]
#[ignore = "needs root, libfabric's headers and MPICH: cargo xtask test ofi"]
fn four_ranks() {
    let fabric = Fabric::doubled("efa");
    fabric.build_mpi_job();
    traffic::four_ranks(&fabric);
}

#[test]
#[ignore = "needs root and libfabric's headers: cargo xtask test ofi"]
fn a_cut_fabric_is_told_from_a_stopped_peer() {
    let fabric = Fabric::doubled("cxi").with("POLYRAIL_OFI_TIMEOUT", "3s");
    survival::a_stopped_peer_is_not_dead(&fabric);

    let [sender, putter, receiver] = [(); 3].map(|()| Actor::on(&fabric));
    sender.meets("peer", &receiver);
    putter.meets("peer", &receiver);
    let put = format!("put-and-get peer {}", receiver.ask("register 100000"));
    putter.does(&put);
    std::fs::write(fabric.folder.join("cut"), "").unwrap();
    let start = Instant::now();
    sender.tell("send peer 1 1 1000000");
    for error in [putter.ask(&put), sender.answer()] {
        println!("a cut fabric had failed after {:.1?}", start.elapsed());
        assert!(error.contains("the fabric carried nothing"), "{error}");
    }
}

#[test]
#[ignore = "needs root and libfabric's headers: cargo xtask test ofi"]
fn a_gpus_memory_moves_directly_where_the_provider_takes_it() {
    for (profile, is_direct) in [("efa", true), ("cxi", true), ("opx", false)] {
        let fabric = Fabric::doubled(profile)
            .with("POLYRAIL_TRANSPORTS", "ofi,cuda")
            .with("POLYRAIL_CUDA_IPC", "off")
            .with("POLYRAIL_GPU_DIRECT_WITHIN", "any");
        let (prefix, plugin) = (fabric.prefix.as_ref().unwrap(), "libpolyrail_cuda.so");
        prefix.install(&built(plugin), &format!("lib/polyrail/{plugin}"));
        let mut build = Command::new(in_repository("tests/gpu/doubles/build"));
        build
            .arg("cuda")
            .arg(prefix.path("lib"))
            .succeeds_within(300);
        let mut perf =
            fabric.polyrail("perf --local -X --verify -n 3 -w 1 -t tag_bw -s 1M -m cuda");
        let report = perf.succeeds_within(600);
        assert!(
            report.contains("Lanes: ofi/") && report.contains("verified"),
            "{report}"
        );
        assert_eq!(
            report.contains("reached a GPU's memory"),
            is_direct,
            "{report}"
        );
    }
}
