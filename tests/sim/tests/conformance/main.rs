//! The simulated transports keep the ABI's rules.

mod faults;

use polyrail_conformance::{Outcome, Suite};
use polyrail_plugin_api::entry;
use polyrail_sim::{Network, module, one_sided_module};
use std::time::Duration;

#[test]
fn sim_conforms_with_only_the_required_table() {
    let report = Suite::linked(entry!(module)).assert();
    assert_eq!(
        report.findings.len(),
        report.findings[0].target.cases().count()
    );
    for case in ["put.alignment", "wakeup.message", "sharing.attach"] {
        let outcome = report.outcome(case);
        assert!(matches!(outcome, Some(Outcome::NotApplicable(_))), "{case}");
    }
}

#[test]
fn both_conform_under_chaos() {
    for seed in 0..3 {
        for entry in [entry!(module), entry!(one_sided_module)] {
            let suite = Suite::linked(entry).set("chaos", true).set("seed", seed);
            let report = suite.assert();
            let placed = report.outcome("receive.short_placement");
            assert_eq!(placed, Some(&Outcome::Passed));
        }
    }
}

#[test]
fn buffered_puts_conform_whether_or_not_messages_wait_for_them() {
    for is_ordered in [false, true] {
        let suite = Suite::linked(entry!(one_sided_module)).set("max_buffered", "2k");
        let suite = suite
            .set("chaos", true)
            .set("decline", 20)
            .only("buffered.");
        let report = suite.set("orders_messages", is_ordered).assert();
        assert!(
            report
                .findings
                .iter()
                .all(|it| it.outcome == Outcome::Passed)
        );
    }
}

#[test]
fn receipts_conform_whatever_has_landed() {
    for seed in 0..8 {
        let suite = Suite::linked(entry!(one_sided_module)).set("max_buffered", "2k");
        let suite = suite.set("defer", 100).set("seed", seed);
        let findings = suite.only("receipts.").assert().findings;
        assert!(findings.len() == 3 && findings.iter().all(|it| it.outcome == Outcome::Passed));
    }
}

#[test]
fn simrdma_conforms_and_counts() {
    let network = Network::new();
    let suite = Suite::linked(entry!(one_sided_module)).set("network", network.name());
    let report = suite.set("devices", 2).device("simrdma1").assert();
    for case in ["get.limit", "atomic.results_32", "registration.revoked"] {
        assert_eq!(report.outcome(case), Some(&Outcome::Passed), "{case}");
    }
    let counted = network.counters(1);
    assert!(counted.puts > 400 && counted.gets > 400 && counted.atomics > 300);
    assert_eq!(counted.registrations, counted.deregistrations);
    assert_eq!(counted.violations, 16);
    assert_eq!(network.counters(0), Default::default());
}

fn two_way(network: &Network, device: &str) -> Outcome {
    let suite = Suite::linked(entry!(module)).set("network", network.name());
    let suite = suite
        .set("devices", 2)
        .device(device)
        .only("connect.two_way");
    let mut report = suite.patience(Duration::ZERO).run(|_| ()).unwrap();
    report.findings.remove(0).outcome
}

#[test]
fn a_fault_touches_one_device_of_one_network() {
    let (faulty, healthy) = (Network::new(), Network::new());
    for (fault, symptom) in [
        (Network::cut as fn(&Network, usize), "nothing answers"),
        (Network::stall, "waited"),
    ] {
        fault(&faulty, 0);
        let outcome = two_way(&faulty, "sim0");
        assert!(
            matches!(&outcome, Outcome::Failed(how) if how.contains(symptom)),
            "{outcome:?}"
        );
        assert_eq!(two_way(&faulty, "sim1"), Outcome::Passed);
        assert_eq!(two_way(&healthy, "sim0"), Outcome::Passed);
        faulty.restore(0);
        assert_eq!(two_way(&faulty, "sim0"), Outcome::Passed);
    }
}
