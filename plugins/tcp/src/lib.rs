//! Polyrail's TCP transport: one device for each network interface, over IPv4 and IPv6.
//! The `tls` module is built on the same sockets, through [`tunnel`].
//!
//! This crate is a part of `polyrail`, and its API may change in any release.
#![deny(unsafe_code)]

mod address;
mod connection;
#[allow(unsafe_code)]
mod device;
#[allow(unsafe_code)]
mod ethtool;
mod flood;
mod frame;
mod inbox;
mod interface;
mod linger;
mod listeners;
mod liveness;
mod lull;
mod options;
mod outbox;
mod poller;
mod progress;
mod routes;
mod socket;
#[allow(unsafe_code)]
mod sys;
mod sysfs;
pub mod tunnel;

pub use interface::TcpInterface;
pub use options::SETTINGS;

use polyrail_plugin_api::{Context, Device, Module, Offer, Result, Settings, Transport};
use std::{os::fd::AsFd, sync::Arc};

/// The `tcp` module, for `export_plugin!` or `entry!`.
pub fn module() -> Module {
    let offer = Offer::<Tcp>::new("tcp").wakeup().manager();
    Module::new("tcp", env!("CARGO_PKG_VERSION"))
        .settings(options::SETTINGS)
        .transport(offer.delivery().recall().flows())
}

/// The settings and the network interfaces, as they were at the start.
struct Network {
    options: options::Options,
    links: Vec<device::Link>,
}

/// The started transport.
pub struct Tcp(Arc<Network>);

impl Tcp {
    /// Starts it for a module that has declared [`SETTINGS`].
    pub fn start_as(module: &'static str, settings: &Settings) -> Result<Self> {
        let options = options::Options::read(module, settings)?;
        let links = device::links(&options).context("cannot list the network interfaces")?;
        Ok(Self(Arc::new(Network { options, links })))
    }

    /// Opens an interface whose connections all go through tunnels.
    pub fn open_with(
        &self,
        device: usize,
        keeper: Box<dyn tunnel::Keeper>,
    ) -> Result<TcpInterface> {
        TcpInterface::open(self.0.clone(), device, Some(keeper))
    }
}

impl Transport for Tcp {
    type Interface = TcpInterface;

    fn start(settings: &Settings) -> Result<Self> {
        Self::start_as("tcp", settings)
    }

    fn devices(&self) -> Vec<Device> {
        let socket = socket::new(true).ok();
        let socket = socket.as_ref().map(AsFd::as_fd);
        let describe = |link: &device::Link| link.describe(socket, &self.0.options);
        self.0.links.iter().map(describe).collect()
    }

    fn open(&self, device: usize) -> Result<Self::Interface> {
        TcpInterface::open(self.0.clone(), device, None)
    }
}
