//! What takes minutes under emulation.

use super::faults::cut_the_wire;
use super::mpi::{assert_carried, job};
use super::rig::Pair;
use super::{away, outages};
use polyrail_testkit::Limited;
use std::{env, process::Command, time::Duration};

#[test]
#[ignore = "runs in the VM"]
fn an_outage_of_twenty_seconds_loses_nothing() {
    let pairs = || Vec::from(["rc", "rc", "ud", "ud"].map(|it| Pair::across(it, &[])));
    outages::survive(Duration::from_secs(20), pairs, cut_the_wire);
}

#[test]
#[ignore = "runs in the VM"]
fn a_first_send_waits_for_forty_seconds() {
    away::a_first_send_waits(Duration::from_secs(40), &[]);
}

#[test]
#[ignore = "runs in the VM"]
fn the_documented_check_passes() {
    let mut check = Command::new(super::mpi::prefix().join("bin/polyrail"));
    let said = check
        .args(["check", "ib"])
        .env_remove("LD_PRELOAD")
        .succeeds_within(3000);
    for target in [
        "rc/rxe0:1",
        "rc/rxe1:1",
        "ud/rxe0:1",
        "ud/rxe1:1",
        "rdmacm/rdmacm",
    ] {
        let is_pass = |line: &&str| line.starts_with("ok") && line.contains(target);
        assert!(said.lines().filter(is_pass).count() > 30, "{said}");
    }
    eprintln!("{}", said.lines().last().unwrap());
}

#[test]
#[ignore = "runs in the VM"]
fn ud_conforms_with_five_percent_lost() {
    super::spy::with_loss(super::conformance::ud_passes);
}

fn crowd(transport: &str, pattern: &str, variables: &[(&str, &str)]) -> String {
    let mut job = job(
        "mpiexec.mpich -launcher fork -hosts 127.0.0.1 -n 32",
        transport,
    );
    job.arg(super::mpi::prefix().join("crowd")).arg(pattern);
    job.envs([("MPIR_CVAR_NOLOCAL", "1"), ("POLYRAIL_TEST_REPORT", "1")]);
    // Each rank has a small share of one emulated CPU.
    job.envs([
        ("POLYRAIL_IB_TIMEOUT", "600s"),
        ("UCX_NET_DEVICES", "rxe0:1"),
    ]);
    let log = job.envs(variables.iter().copied()).succeeds_within(1500);
    assert_carried(&log, transport, 32);
    log
}

/// The sum of one of the counts that the spy prints for each process.
fn total(log: &str, name: &str) -> u64 {
    let words = log
        .lines()
        .filter(|it| it.starts_with("spy:"))
        .flat_map(|it| it.split(' '));
    words
        .filter_map(|it| {
            it.strip_prefix(name)?
                .strip_prefix('=')?
                .parse::<u64>()
                .ok()
        })
        .sum()
}

#[test]
#[ignore = "runs in the VM"]
fn thirty_two_ranks_all_to_all() {
    for transport in ["rc", "ud"] {
        let log = crowd(transport, "all", &[("POLYRAIL_IB_PAIRS", "8")]);
        let [reads, pairs] = ["reads", "pairs"].map(|it| total(&log, it));
        eprintln!("{transport}: {reads} reads, {pairs} queue pairs made");
        assert!(reads >= 32 * 31);
    }
}

#[test]
#[ignore = "runs in the VM"]
fn thirty_one_ranks_flood_one_with_a_datagram_in_a_hundred_lost() {
    let log = crowd("ud", "one", &[("POLYRAIL_TEST_LOSS", "1")]);
    let [sent, lost] = ["datagrams", "lost"].map(|it| total(&log, it));
    eprintln!("6200 messages took {sent} datagrams, of which {lost} were dropped");
    assert!(lost >= 31 && sent < 3 * 6200);
}

#[test]
#[ignore = "runs in the VM"]
fn mpi4pys_point_to_point_and_one_sided_tests() {
    let launcher = "mpiexec.openmpi --allow-run-as-root --oversubscribe -n 2 \
        --mca pml ucx --mca osc ucx --mca pml_ucx_tls any --mca pml_ucx_devices any";
    let tests = std::path::PathBuf::from(env::var_os(crate::vm::MPI4PY).unwrap());
    for transport in ["rc", "ud"] {
        let mut job = job(launcher, transport);
        job.arg("/usr/bin/python3")
            .arg(tests.join("test/runtests.py"));
        let log = job
            .args(["--no-builddir", "-i", "test_p2p|test_rma"])
            .succeeds_within(2400);
        assert_carried(&log, transport, 2);
        let ran = log
            .lines()
            .find_map(|it| it.strip_prefix("Ran ")?.split(' ').next()?.parse().ok());
        eprintln!("{transport}: {ran:?} tests");
        assert_eq!(ran, Some(186), "{log}");
    }
}
