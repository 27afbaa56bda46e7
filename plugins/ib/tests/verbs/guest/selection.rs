//! Which transports and devices the host chooses.

use super::rig::*;
use super::spy::{self, Count};
use super::{child, is_child, passes};
use polyrail_testkit::Limited;

#[test]
#[ignore = "runs in the VM"]
fn rc_is_preferred_and_both_devices_carry_a_large_message() {
    let sent = || {
        ["rxe0", "rxe1"].map(|device| {
            let counter = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/sent_pkts");
            let text = std::fs::read_to_string(counter).unwrap();
            text.trim().parse::<usize>().unwrap()
        })
    };
    let mut pair = Pair::new(&[]);
    pair.run("the second rail", |pair| pair.lanes().len() == 2);
    // Either may be the first, since a slow handshake is raced against the other device's.
    let mut lanes = pair.lanes();
    lanes.sort();
    assert_eq!(lanes, ["rc/rxe0:1", "rc/rxe1:1"]);
    let lanes = pair.near.engine.lanes(pair.to_far).unwrap();
    assert!(lanes.rejected.iter().any(|it| it.transport == "tcp"));
    pair.check(8);

    let before = sent();
    pair.check(16 * MIB);
    for (before, after) in before.into_iter().zip(sent()) {
        // A rail that is starved of the CPU gets no more than its first four pieces.
        assert!((after - before) * 4096 >= MIB, "{before} to {after}");
    }
}

#[test]
#[ignore = "runs in the VM"]
fn a_large_job_moves_to_ud_and_keeps_its_rdma() {
    for (peers, transport) in [("64", "rc/"), ("4096", "ud/")] {
        let mut pair = Pair::new(&[("peers.expected", peers)]);
        let [reads] = spy::during([Count::Reads], || pair.check(MIB));
        assert!(reads > 0);
        assert!(pair.lanes()[0].starts_with(transport), "{:?}", pair.lanes());
    }
}

#[test]
#[ignore = "runs in the VM"]
fn the_lanes_of_a_thousand_ranks_show_a_rendezvous_by_get() {
    let mut lanes = std::process::Command::new(super::mpi::prefix().join("bin/polyrail"));
    let said = lanes
        .args(["lanes", "--remote"])
        .env("UCX_NUM_EPS", "1000")
        .succeeds_within(300);
    let first = said.lines().nth(1).unwrap_or_default();
    assert!(
        first.starts_with("ud/") && said.contains("rendezvous-get"),
        "{said}"
    );
}

#[test]
#[ignore = "runs in the VM"]
fn excluding_the_module_gives_tcp() {
    if !is_child() {
        return drop(passes(child().env("POLYRAIL_MODULES", "^ib")));
    }
    let mut pair = Pair::new(&[]);
    pair.check(MIB);
    assert!(pair.lanes()[0].starts_with("tcp/"), "{:?}", pair.lanes());
    let mappings = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!(!mappings.contains("libibverbs"));
}
