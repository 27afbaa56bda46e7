//! Polyrail's TCP transport: one device for each network interface, over IPv4 and IPv6.
//!
//! This crate is a part of `polyrail`, and its API may change in any release.
#![deny(unsafe_code)]

mod address;
mod connection;
#[allow(unsafe_code)]
mod device;
#[allow(unsafe_code)]
mod ethtool;
mod frame;
mod inbox;
mod interface;
mod linger;
mod listeners;
mod liveness;
mod options;
mod outbox;
mod poller;
mod progress;
mod routes;
mod socket;
#[allow(unsafe_code)]
mod sys;
mod sysfs;

use polyrail_plugin_api::{Context, Device, Module, Offer, Result, Settings, Transport};
use std::{os::fd::AsFd, sync::Arc};

/// The `tcp` module, for `export_plugin!` or `entry!`.
pub fn module() -> Module {
    let offer = Offer::<Tcp>::new("tcp").wakeup().manager();
    Module::new("tcp", env!("CARGO_PKG_VERSION"))
        .settings(options::SETTINGS)
        .transport(offer.delivery().recall())
}

/// The settings and the network interfaces, as they were at the start.
struct Network {
    options: options::Options,
    links: Vec<device::Link>,
}

struct Tcp(Arc<Network>);

impl Transport for Tcp {
    type Interface = interface::TcpInterface;

    fn start(settings: &Settings) -> Result<Self> {
        let options = options::Options::read(settings)?;
        let links = device::links(&options).context("cannot list the network interfaces")?;
        Ok(Self(Arc::new(Network { options, links })))
    }

    fn devices(&self) -> Vec<Device> {
        let socket = socket::new(true).ok();
        let socket = socket.as_ref().map(AsFd::as_fd);
        self.0
            .links
            .iter()
            .map(|link| link.describe(socket, self.0.options.loopback))
            .collect()
    }

    fn open(&self, device: usize) -> Result<Self::Interface> {
        interface::TcpInterface::open(self.0.clone(), device)
    }
}
