//! `polyrail check` finds the faults of a plugin's counters, checks and note.

use crate::{compile, scratch};
use polyrail_abi_tests::{HEADER, in_repository};
use polyrail_conformance::{Outcome, Suite};
use std::fs;

/// The outcome of one case for the C example with one piece of its source replaced.
fn outcome(right: &str, wrong: &str, case: &str) -> String {
    let source = fs::read_to_string(in_repository("examples/plugin-c/cuds.c")).unwrap();
    assert!(source.contains(right), "{right}");
    let folder = scratch();
    let file = folder.path().join("changed.c");
    fs::write(&file, source.replace(right, wrong)).unwrap();
    let plugin = compile(file.to_str().unwrap(), HEADER, "cuds", &folder);
    match Suite::file(plugin).only(case).run(|_| ()) {
        Ok(report) => match report.outcome(case) {
            Some(Outcome::Failed(how)) => how.clone(),
            other => format!("{other:?}"),
        },
        Err(error) => error.to_string(),
    }
}

#[test]
fn each_fault_fails_its_case() {
    #[rustfmt::skip]
    let faults = [
        ("\"blocked_sends\"", "\"Blocked sends\"", "counters.names", "not a valid name"),
        ("count > 0)\n", "count < 9)\n", "counters.values", "wrote more"),
        ("= self->blocked_sends;", "= --self->blocked_sends;", "counters.values", "fell from"),
        ("sockets can be made", "sockets\\ncan be made", "checks.findings", "not one line"),
        ("(cuds, \"cuds\")", "(cuds, \"other\")", "module.names", "its note lacks the transport cuds"),
    ];
    for (right, wrong, case, symptom) in faults {
        let how = outcome(right, wrong, case);
        assert!(how.contains(symptom), "{wrong}: {how}");
    }
}
