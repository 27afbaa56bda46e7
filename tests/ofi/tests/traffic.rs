//! Checks of what a fabric carries.

use crate::Fabric;
use polyrail_testkit::Limited;

/// `puts` says whether the provider is trusted with them.
pub fn conformance(fabric: &Fabric, puts: bool) {
    let report = fabric
        .polyrail("check ofi --timeout 240")
        .succeeds_within(3000);
    let passed = |case| {
        report
            .lines()
            .any(|it| it.starts_with("ok") && it.contains(case))
    };
    let cases = [
        "send.order",
        "get.many",
        "registration.revoked",
        "wakeup.room",
    ];
    assert!(cases.into_iter().all(passed), "{report}");
    assert_eq!(passed("put.many"), puts, "{report}");
    println!("{}", report.lines().last().unwrap());
}

pub fn every_operation(fabric: &Fabric) {
    let sweeps = ["tag_bw", "ucp_am_bw", "stream_bw", "ucp_put_bw", "ucp_get"];
    let sweeps = sweeps.map(|test| format!("{test} -s 1..1M --step 9"));
    for test in sweeps.iter().map(String::as_str).chain(["ucp_fadd -s 8"]) {
        let mut perf = fabric.polyrail(&format!("perf --local -X --verify -n 6 -w 1 -t {test}"));
        let report = perf.succeeds_within(600);
        assert!(
            report.contains("Lanes: ofi/") && report.contains("verified"),
            "{report}"
        );
    }
}

/// The job must have been built.
pub fn four_ranks(fabric: &Fabric) {
    let mut job = fabric.polyrail("run -- mpiexec.mpich -launcher fork -hosts 127.0.0.1 -n 4");
    job.arg(fabric.folder.join("mpi_job"));
    // Or MPICH would keep what stays within a machine to itself.
    job.envs([("MPIR_CVAR_NOLOCAL", "1"), ("UCX_LOG_LEVEL", "info")]);
    let log = job.succeeds_within(1500);
    assert_eq!(log.matches("libucp is Polyrail").count(), 4, "{log}");
    let is_busy = |line: &&str| {
        line.contains(" ofi/")
            && line.contains(" frames and received ")
            && !line.contains(" sent 0 ")
    };
    assert!(log.lines().filter(is_busy).count() >= 4, "{log}");
}
