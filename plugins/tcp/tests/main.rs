//! What is particular to TCP, driven through the plugin ABI.

mod addresses;
mod delivery;
mod ending;
mod framing;
mod namespaces;
mod node;
mod process;

use polyrail_conformance::{Outcome, Suite};

#[test]
fn passes_the_conformance_suite() {
    let entry = polyrail_plugin_api::entry!(polyrail_tcp_transport::module);
    let report = Suite::linked(entry).device("lo").assert();
    for finding in report.findings {
        let (group, _) = finding.case.name.split_once('.').unwrap();
        if ["delivery", "recall"].contains(&group) {
            assert_eq!(finding.outcome, Outcome::Passed, "{finding}");
        }
    }
}
