//! InfiniBand and RoCE, through libibverbs.
//!
//! | Transport | Built from |
//! |---|---|
//! | `ud` | a `datagram::Hub`: one queue pair for all peers, made reliable in software; and an engine for puts and gets |
//! | `rc` | a `reliable::Engine`: a queue pair for each peer, set up through a small hub |
//! | `rdmacm` | an engine for each device in use, set up by the kernel's connection manager |

mod cm;
mod datagram;
mod options;
mod port;
mod rc;
mod rdma;
mod reliable;
mod ud;
mod verbs;

use polyrail_plugin_api::optional::{Delivery, Stalls, Wakeup};
use polyrail_plugin_api::{Module, Offer, report::Counters};
use rdma::{Rdma, Verbs};

fn offer<I: Rdma + Wakeup + Delivery + Stalls + Counters>(name: &'static str) -> Offer<Verbs<I>> {
    let offer = Offer::new(name).wakeup().delivery().stalls().counters();
    (offer.capabilities().one_sided().buffered().receipts())
        .atomics()
        .registration()
}

fn module() -> Module {
    Module::new("ib", env!("CARGO_PKG_VERSION"))
        .settings(options::DECLARED)
        .transport(offer::<rc::Rc>("rc"))
        .transport(offer::<ud::Ud>("ud"))
        .transport(Offer::<cm::Cm>::new("rdmacm").wakeup().delivery().manager())
}

polyrail_plugin_api::export_plugin!("ib", module, transports = ["rc", "ud", "rdmacm"]);
