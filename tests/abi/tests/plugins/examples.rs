//! The example plugins keep the ABI's rules.

use crate::{built, compile, scratch};
use polyrail_abi_tests::{FROZEN_HEADER, HEADER};
use polyrail_conformance::{Outcome, Suite};

#[test]
fn the_rust_example_conforms_at_each_end_of_its_setting() {
    for max_payload in ["512", "1 MiB"] {
        Suite::file(built("uds"))
            .set("max_payload", max_payload)
            .assert();
    }
}

#[test]
fn the_c_example_conforms_with_todays_header_and_the_frozen_one() {
    for (header, max_payload) in [(HEADER, "64 KiB"), (FROZEN_HEADER, "512")] {
        let folder = scratch();
        let plugin = compile("examples/plugin-c/cuds.c", header, "cuds", &folder);
        let report = Suite::file(plugin).set("max_payload", max_payload).assert();
        assert_eq!(report.outcome("wakeup.room"), Some(&Outcome::Passed));
    }
}

#[test]
fn a_suite_that_cannot_run_says_why() {
    let suite = || Suite::file(built("uds"));
    for (suite, reason) in [
        (
            suite().set("max_payload", "2 MiB"),
            "set it from 512 to 1048576",
        ),
        (suite().set("max_payload", "much"), "expected a size"),
        (
            suite().set("max_paylod", "1k"),
            "uds.max_paylod is not declared",
        ),
        (
            suite().device("eth0"),
            r#"uds has the usable devices ["unix"]"#,
        ),
        (Suite::file(built("absent")), "libpolyrail_absent.so"),
    ] {
        let error = suite.run(|_| ()).unwrap_err();
        assert!(error.message().contains(reason), "{error}");
    }
    assert!(!suite().only("put.").run(|_| ()).unwrap().passed());
}
