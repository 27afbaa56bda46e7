//! What is particular to TCP, driven through the plugin ABI.

mod addresses;
mod delivery;
mod ending;
mod framing;
mod namespaces;
mod node;
mod process;

#[test]
fn passes_the_conformance_suite() {
    let entry = polyrail_plugin_api::entry!(polyrail_tcp_transport::module);
    polyrail_conformance::Suite::linked(entry)
        .device("lo")
        .assert();
}
