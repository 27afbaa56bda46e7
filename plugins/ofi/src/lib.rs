//! AWS EFA, HPE Slingshot and Omni-Path, through libfabric.
//!
//! libfabric gives reliable packets between endpoints, and little else that a Polyrail connection
//! promises: they may come in any order, move only while the provider is polled, and never say that
//! a peer has died.
//!
//! | Part | Adds |
//! |---|---|
//! | `fabric` | The library, behind owning types |
//! | `exchange` | Connections over one endpoint: order, flow control, and a socket for each that shows whether the peer lives |
//! | `station`, `helper` | A lock around an exchange, and a thread that polls it while the program is away |
//! | `regions`, `transfers` | Registered memory; puts and gets that can be cancelled |
//! | `interface`, `transport` | The plugin's traits |
//! | `providers`, `network` | What differs between providers; the sockets' addresses |

mod exchange;
mod fabric;
mod helper;
mod interface;
mod network;
mod options;
mod providers;
mod regions;
mod routes;
mod station;
mod transfers;
mod transport;
mod wire;

use polyrail_plugin_api::{Module, Offer};

fn module() -> Module {
    let offer = Offer::<transport::Ofi>::new("ofi").wakeup().short();
    Module::new("ofi", env!("CARGO_PKG_VERSION"))
        .settings(options::DECLARED)
        .transport(offer.delivery().one_sided().registration())
}

polyrail_plugin_api::export_plugin!("ofi", module, transports = ["ofi"]);
