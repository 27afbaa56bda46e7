//! The conformance suite, between the two devices.

use super::{BRISK, spy};
use polyrail_conformance::{Outcome, Suite};
use std::time::Duration;

fn suite(transport: &str) -> Suite {
    let suite = Suite::file(crate::library()).transport(transport);
    let suite = BRISK
        .iter()
        .fold(suite, |suite, (name, value)| suite.set(name, value));
    // Each case opens its own interfaces, and pinning pages is slow under emulation.
    suite
        .set("receive_buffers", 256)
        .patience(Duration::from_secs(240))
}

/// Runs every case. Exactly those whose names start as one of `absent` must not apply.
fn passes(suite: Suite, absent: &[&str]) {
    // Every message arrives whole in a receive buffer, so none is placed, and a send is copied.
    let never = [
        "receive.short_placement",
        "short.",
        "recall.",
        "capabilities.",
    ];
    let absent = [absent, &never].concat();
    for finding in suite.assert().findings {
        let expected = absent
            .iter()
            .any(|start| finding.case.name.starts_with(start));
        let skipped = matches!(finding.outcome, Outcome::NotApplicable(_));
        assert_eq!(skipped, expected, "{finding}");
    }
}

const ONE_SIDED: [&str; 5] = ["put.", "get.", "one_sided.", "registration.", "atomic"];

fn ud_passes() {
    let absent = [&ONE_SIDED[..], &["sharing.", "manager."]].concat();
    passes(suite("ud").devices("rxe0:1", "rxe1:1"), &absent);
}

#[test]
#[ignore = "runs in the VM"]
fn rc() {
    passes(
        suite("rc").devices("rxe0:1", "rxe1:1"),
        &["sharing.", "manager.", "atomic.results_32"],
    );
}

#[test]
#[ignore = "runs in the VM"]
fn ud() {
    ud_passes();
}

#[test]
#[ignore = "runs in the VM"]
fn ud_with_five_percent_lost() {
    spy::with_loss(ud_passes);
}

#[test]
#[ignore = "runs in the VM"]
fn rdmacm() {
    let absent = [&ONE_SIDED[..], &["sharing.", "address.", "connect.gone"]].concat();
    passes(suite("rdmacm").listen_on([192, 0, 2, 2].into()), &absent);
}
