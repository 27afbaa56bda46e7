//! The conformance suite, between the two devices.

use super::BRISK;
use polyrail_conformance::{Outcome, Suite};
use std::time::Duration;

fn suite(transport: &str) -> Suite {
    let suite = Suite::file(crate::library()).transport(transport);
    // One case waits for the timeout.
    let suite = (BRISK.iter()).fold(suite, |suite, (key, value)| {
        suite.set(&key["ib.".len()..], value)
    });
    suite.patience(Duration::from_secs(240))
}

/// Runs every case. Exactly those whose names start as one of `absent` must not apply.
fn passes(suite: Suite, absent: &[&str]) {
    // Every message arrives whole in a receive buffer, so none is placed, and a send is copied.
    let never = [
        "receive.short_placement",
        "short.",
        "recall.",
        "wakeup.knock",
        "wakeup.disarm",
        "flows.",
        "encryption.",
        "capabilities.free_registration",
        "checks.",
        "sharing.",
    ];
    let absent = [absent, &never].concat();
    let mut surprises = Vec::new();
    for finding in suite.assert().findings {
        let expected = absent
            .iter()
            .any(|start| finding.case.name.starts_with(start));
        let skipped = matches!(finding.outcome, Outcome::NotApplicable(_));
        surprises.extend((skipped != expected).then(|| finding.to_string()));
    }
    assert!(surprises.is_empty(), "{surprises:#?}");
}

const ONE_SIDED: [&str; 5] = ["put.", "get.", "one_sided.", "registration.", "atomic"];

pub fn ud_passes() {
    passes(
        suite("ud").devices("rxe0:1", "rxe1:1"),
        &["manager.", "atomic.results_32"],
    );
}

#[test]
#[ignore = "runs in the VM"]
fn rc() {
    passes(
        suite("rc").devices("rxe0:1", "rxe1:1"),
        &["manager.", "atomic.results_32"],
    );
}

#[test]
#[ignore = "runs in the VM"]
fn ud() {
    ud_passes();
}

#[test]
#[ignore = "runs in the VM"]
fn rdmacm() {
    let lacking = [
        "buffered.",
        "receipts.",
        "stalls.",
        "capabilities.",
        "counters.",
    ];
    let absent = [&ONE_SIDED[..], &["address.", "connect.gone"], &lacking].concat();
    passes(suite("rdmacm").listen_on([192, 0, 2, 2].into()), &absent);
}
