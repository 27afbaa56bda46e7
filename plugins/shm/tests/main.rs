//! The conformance suite, and tests of what is particular to the shared-memory transport.

#[expect(dead_code, reason = "only the copy is tested")]
#[path = "../src/bypass.rs"]
mod bypass;
mod child;
mod delivery;
mod isolation;
mod limits;
mod memory;
mod messages;
mod processes;
mod strays;
mod worker;
mod writes;

use polyrail_conformance::Suite;

fn suite() -> Suite {
    Suite::linked(polyrail_plugin_api::entry!(polyrail_shm_transport::module))
}

#[test]
fn conforms() {
    suite().assert();
}

#[test]
fn conforms_with_no_pool_membarrier_or_cma() {
    suite()
        .set("pool", 0)
        .set("membarrier", false)
        .set("cma", false)
        .assert();
}
