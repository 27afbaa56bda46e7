//! What is particular to TLS, on loopback. `tests/survival` has the tests between machines.

mod listeners;
mod required;

use polyrail::{Config, Context, Worker};
use polyrail_conformance::{Outcome, Suite};
use polyrail_plugin_api::{TrustedEntry, entry};
use polyrail_testkit::Authority;

fn module() -> TrustedEntry {
    entry!(polyrail_tls::module)
}

fn context(settings: &[(&str, &str)]) -> polyrail::Result<Context> {
    let mut config = Config::defaults();
    for (key, value) in [("devices", "lo")].iter().chain(settings) {
        config.set(key, value).unwrap();
    }
    Context::with_modules(config, &[("tls", module())])
}

/// On tls alone, unless the settings say otherwise.
fn worker(settings: &[(&str, &str)]) -> Worker {
    Worker::new(&context(&[&[("transports", "tls")], settings].concat()).unwrap()).unwrap()
}

#[test]
fn passes_the_conformance_suite() {
    let authority = Authority::new("test");
    let [certificate, key] = authority.issue("server", &["127.0.0.1"]);
    let suite = Suite::linked(module()).device("lo");
    let suite = suite.set("certificate", certificate).set("key", key);
    for finding in suite.set("ca", authority.file("ca")).assert().findings {
        let (group, _) = finding.case.name.split_once('.').unwrap();
        if ["delivery", "recall", "manager", "flows", "encryption"].contains(&group) {
            assert_eq!(finding.outcome, Outcome::Passed, "{finding}");
        }
    }
}

/// Every write then falls short, and most reads end inside a record.
#[test]
fn messages_pass_through_tiny_socket_buffers() {
    let suite = Suite::linked(module()).device("lo");
    suite.set("socket_buffer", "48k").only("send.").assert();
}
