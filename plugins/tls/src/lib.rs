//! The `tls` module: the TCP transport's sockets, with every connection inside TLS 1.3.
//!
//! All cryptography is rustls's, on its `ring` provider.

mod causes;
mod certificates;
mod keeper;
mod pinned;
mod session;

use certificates::Files;
use polyrail_plugin_api::{Device, Module, Offer, Result, Settings, Transport};
use polyrail_tcp_transport::{Tcp, TcpInterface};
use rustls::crypto::{CryptoProvider, ring as provider};
use std::sync::Arc;

/// What sealing and opening one small record adds to a message, in nanoseconds.
const RECORD_NS: u64 = 400;
/// The bytes each second that one core encrypts and copies.
const CIPHER_BANDWIDTH: u64 = 6_000_000_000;

/// The `tls` module, for `entry!`.
pub fn module() -> Module {
    let offer = Offer::<Tls>::new("tls").wakeup().manager();
    Module::new("tls", env!("CARGO_PKG_VERSION"))
        .settings(certificates::SETTINGS)
        .settings(polyrail_tcp_transport::SETTINGS)
        .transport(offer.delivery().recall().flows().encryption())
        .checks::<Files>()
}

polyrail_plugin_api::export_plugin!("tls", module, transports = ["tls"]);

/// The ciphers, fastest first for this CPU. A server takes the client's first choice.
fn ciphers() -> Arc<CryptoProvider> {
    use provider::cipher_suite::*;
    #[cfg(target_arch = "x86_64")]
    let has_aes = std::arch::is_x86_feature_detected!("aes");
    #[cfg(target_arch = "aarch64")]
    let has_aes = std::arch::is_aarch64_feature_detected!("aes");
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let has_aes = false;
    let mut cipher_suites = vec![TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384];
    cipher_suites.insert(if has_aes { 2 } else { 0 }, TLS13_CHACHA20_POLY1305_SHA256);
    #[allow(
        deprecated,
        reason = "it lacks a post-quantum key exchange, as docs/tls.md says"
    )]
    let usual = provider::default_provider();
    Arc::new(CryptoProvider {
        cipher_suites,
        // With P-384, which the provider would choose, a handshake takes five times as long.
        kx_groups: vec![provider::kx_group::X25519],
        ..usual
    })
}

struct Tls {
    tcp: Tcp,
    files: Files,
}

impl Transport for Tls {
    type Interface = TcpInterface;

    fn start(settings: &Settings) -> Result<Self> {
        Ok(Self {
            tcp: Tcp::start_as("tls", settings)?,
            files: Files::named_by(settings),
        })
    }

    fn devices(&self) -> Vec<Device> {
        let mut devices = self.tcp.devices();
        for costs in devices.iter_mut().map(|device| &mut device.costs) {
            costs.overhead_ns = costs.overhead_ns.saturating_add(RECORD_NS);
            costs.bandwidth = costs.bandwidth.min(CIPHER_BANDWIDTH);
        }
        devices
    }

    fn open(&self, device: usize) -> Result<TcpInterface> {
        let keys = keeper::Keys::new(self.files.clone())?;
        self.tcp.open_with(device, Box::new(keys))
    }
}
