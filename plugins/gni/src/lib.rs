//! The `gni` module: Cray's Gemini and Aries networks, through uGNI.
//!
//! `libugni` is opened at run time, so this builds and loads anywhere.
#![deny(unsafe_code)]

mod credentials;
mod get;
mod interface;
#[allow(unsafe_code)]
mod mailboxes;
mod options;
#[allow(unsafe_code)]
mod transactions;
mod transport;
#[allow(unsafe_code)]
mod ugni;
mod wire;

use polyrail_plugin_api::{Module, Offer};

/// The `gni` module, for `entry!`.
pub fn module() -> Module {
    let offer = Offer::<transport::Gni>::new("gni").delivery().recall();
    Module::new("gni", env!("CARGO_PKG_VERSION"))
        .settings(options::SETTINGS)
        .transport(offer.registration().one_sided().atomics())
}

polyrail_plugin_api::export_plugin!("gni", module, transports = ["gni"]);
