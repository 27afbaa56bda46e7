//! InfiniBand and RoCE, through libibverbs.
//!
//! | Transport | Built from |
//! |---|---|
//! | `ud` | a `datagram::Hub`: one queue pair for all peers, made reliable in software |
//! | `rc` | a `reliable::Engine`: a queue pair for each peer, set up through a small hub |
//! | `rdmacm` | an engine for each device in use, set up by the kernel's connection manager |

mod cm;
mod datagram;
mod options;
mod port;
mod rc;
mod reliable;
mod ud;
mod verbs;

use polyrail_plugin_api::{Module, Offer};

fn module() -> Module {
    let rc = Offer::<rc::Rc>::new("rc").wakeup().delivery();
    Module::new("ib", env!("CARGO_PKG_VERSION"))
        .settings(options::DECLARED)
        .transport(rc.one_sided().atomics().registration())
        .transport(Offer::<ud::Ud>::new("ud").wakeup().delivery())
        .transport(Offer::<cm::Cm>::new("rdmacm").wakeup().delivery().manager())
}

polyrail_plugin_api::export_plugin!("ib", module, transports = ["rc", "ud", "rdmacm"]);
