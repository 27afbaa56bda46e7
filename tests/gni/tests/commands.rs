//! What the command says and does with the plugin.

use super::*;

#[test]
#[ignore = "needs the plugins built: cargo xtask test gni"]
fn both_generations_pass_the_conformance_suite() {
    for device in ["aries", "gemini"] {
        let report = Cray::new(device)
            .polyrail("check gni --timeout 240")
            .succeeds_within(900);
        let passed = |case| {
            report
                .lines()
                .any(|it| it.starts_with("ok") && it.contains(case))
        };
        assert!(
            passed("send.order") && passed("atomic.results_64"),
            "{report}"
        );
        for case in ["delivery.unaided", "delivery.lost", "recall.send"] {
            assert!(passed(case), "{report}");
        }
        assert_eq!(passed("atomic.results_32"), device == "aries", "{report}");
    }
}

#[test]
#[ignore = "needs the plugins built: cargo xtask test gni"]
fn two_processes_move_checked_data_with_every_operation() {
    let cray = Cray::new("aries");
    let sweeps = [
        "tag_bw",
        "tag_sync_lat",
        "ucp_am_bw",
        "stream_bw",
        "ucp_put_bw",
        "ucp_get",
    ];
    let sweeps = sweeps.map(|test| format!("{test} -s 1..3M --step 7"));
    let words = ["ucp_fadd -s 4", "ucp_cswap -s 8"].map(String::from);
    for test in sweeps.iter().chain(&words) {
        let mut perf = cray.polyrail(&format!("perf --local -X --verify -n 6 -w 1 -t {test}"));
        let report = perf
            .env("POLYRAIL_ATOMICS_DOMAIN", "device")
            .succeeds_within(300);
        assert!(
            report.contains("Lanes: gni/aries0") && report.contains("verified"),
            "{report}"
        );
    }
}

#[test]
#[ignore = "needs the plugins built: cargo xtask test gni"]
fn it_is_preferred_to_tcp_under_alps_and_under_slurm() {
    let cray = Cray::new("gemini");
    let mut lanes = cray.polyrail("lanes");
    lanes.env("POLYRAIL_TRANSPORTS", "gni,tcp");
    for _ in 0..2 {
        let report = lanes.succeeds_within(120);
        assert!(
            report.lines().nth(1).unwrap().starts_with("gni/gemini0"),
            "{report}"
        );
        assert!(
            report.contains("tcp/lo") && report.contains("slower"),
            "{report}"
        );
        lanes
            .env_remove("PMI_GNI_COOKIE")
            .env("CRAY_COOKIES", "4242");
    }
}

#[test]
#[ignore = "needs the plugins built: cargo xtask test gni"]
fn what_is_missing_is_named() {
    let cray = Cray::new("aries");
    for (variable, value, cause) in [
        ("LD_LIBRARY_PATH", "/nonexistent", "libugni.so.0"),
        (
            "POLYRAIL_TEST_GNI_DEVICE",
            "none",
            "no Gemini or Aries device",
        ),
        ("PMI_GNI_COOKIE", "", "no network credentials"),
        ("PMI_GNI_PTAG", "8", "GNI_RC_PERMISSION_ERROR"),
    ] {
        let report = cray
            .polyrail("modules")
            .env(variable, value)
            .succeeds_within(120);
        let line = report.lines().find(|line| line.starts_with("gni")).unwrap();
        assert!(
            line.contains("unavailable") && line.contains(cause),
            "{line}"
        );
    }
}
