//! One interface's keys, and the choice of them for each connection.

use crate::certificates::{Files, Stamp};
use crate::pinned;
use crate::session::{Session, Shared};
use polyrail_plugin_api::{Error, ListenerId, LogLevel, Result, log};
use polyrail_tcp_transport::tunnel::{Keeper, Tunnel};
use rustls::client::{Resumption, UnbufferedClientConnection};
use rustls::pki_types::ServerName;
use rustls::server::{NoServerSessionStorage, UnbufferedServerConnection};
use rustls::{ClientConfig, ServerConfig, crypto::CryptoProvider, version::TLS13};
use std::{net::SocketAddr, sync::Arc};

/// Keeps a certificate that also serves another protocol from leading a client to that one.
const PROTOCOL: &[u8] = b"polyrail";

pub struct Keys {
    ciphers: Arc<CryptoProvider>,
    pin: pinned::Pin,
    own: Arc<ServerConfig>,
    files: Files,
    server: Loaded<ServerConfig>,
    client: Loaded<ClientConfig>,
    shared: Arc<Shared>,
}

/// What was made from the files, which are read again when they change.
struct Loaded<T> {
    current: Option<(Stamp, Arc<T>)>,
    /// The files that last failed to load. They are tried again, but warned of only once.
    refused: Option<Stamp>,
}

impl<T> Loaded<T> {
    const NOTHING: Self = Self {
        current: None,
        refused: None,
    };

    fn get(&mut self, stamp: Stamp, load: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let Some((seen, config)) = &mut self.current else {
            return Ok(self.current.insert((stamp, Arc::new(load()?))).1.clone());
        };
        if *seen != stamp {
            // A certificate and its key are seldom replaced at the same instant.
            match load() {
                Ok(new) => (*seen, *config) = (stamp, Arc::new(new)),
                Err(_) if self.refused.replace(stamp) == Some(stamp) => {}
                Err(error) => log(
                    LogLevel::WARN,
                    format_args!("tls: the earlier certificates stay in use: {error}"),
                ),
            }
        }
        Ok(config.clone())
    }
}

/// Every connection has a whole handshake of its own, so nothing is kept to resume one.
fn serving(mut config: ServerConfig) -> ServerConfig {
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    config.alpn_protocols = vec![PROTOCOL.into()];
    config
}

fn dialling(mut config: ClientConfig) -> ClientConfig {
    config.resumption = Resumption::disabled();
    config.alpn_protocols = vec![PROTOCOL.into()];
    config
}

impl Keys {
    pub fn new(files: Files) -> Result<Self> {
        let (ciphers, (key, pin)) = (crate::ciphers(), pinned::generate()?);
        let builder = ServerConfig::builder_with_provider(ciphers.clone());
        let builder = builder
            .with_protocol_versions(&[&TLS13])
            .map_err(Error::failed)?;
        let own = builder
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(key));
        Ok(Self {
            ciphers,
            pin,
            own: Arc::new(serving(own)),
            files,
            server: Loaded::NOTHING,
            client: Loaded::NOTHING,
            shared: Arc::default(),
        })
    }

    fn listeners(&mut self) -> Result<Arc<ServerConfig>> {
        let load = || self.files.server(&self.ciphers).map(serving);
        self.server.get(self.files.stamp(), load)
    }

    fn start(
        &self,
        config: Arc<ClientConfig>,
        name: ServerName<'static>,
    ) -> Result<Box<dyn Tunnel>> {
        let tls = UnbufferedClientConnection::new(config, name).map_err(Error::failed)?;
        Ok(Box::new(Session::new(tls, None, &self.shared)?))
    }
}

impl Keeper for Keys {
    fn proof(&self) -> &[u8] {
        &self.pin
    }

    fn connect(&mut self, proof: &[u8]) -> Result<Box<dyn Tunnel>> {
        let verifier = pinned::Verifier {
            pin: (proof.try_into()).map_err(|_| Error::invalid("the peer's address has no key"))?,
            ciphers: self.ciphers.clone(),
        };
        let builder = ClientConfig::builder_with_provider(self.ciphers.clone());
        let builder = builder
            .with_protocol_versions(&[&TLS13])
            .map_err(Error::failed)?;
        let builder = (builder.dangerous()).with_custom_certificate_verifier(Arc::new(verifier));
        // The key says who the server is. An IP address as its name keeps any name off the wire.
        let nameless = std::net::IpAddr::from([0; 4]).into();
        self.start(Arc::new(dialling(builder.with_no_client_auth())), nameless)
    }

    fn dial(&mut self, server: SocketAddr) -> Result<Box<dyn Tunnel>> {
        let load = || self.files.client(&self.ciphers).map(dialling);
        let config = self.client.get(self.files.stamp(), load)?;
        self.start(config, self.files.server_name(server.ip())?)
    }

    fn prepare_to_listen(&mut self) -> Result<()> {
        self.listeners().map(drop)
    }

    fn accept(&mut self, listener: ListenerId, peer: SocketAddr) -> Result<Box<dyn Tunnel>> {
        let config = match listener {
            ListenerId::NONE => self.own.clone(),
            _ => self.listeners()?,
        };
        let tls = UnbufferedServerConnection::new(config).map_err(Error::failed)?;
        Ok(Box::new(Session::new(tls, Some(peer), &self.shared)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A read also fails for want of a descriptor, and the files do not change after that.
    #[test]
    fn a_reload_that_failed_is_tried_again_until_it_works() {
        let (mut loaded, old, new) = (Loaded::NOTHING, [None; 3], [Some((1, 2, 3, 4)); 3]);
        let failing = || Err(Error::failed("too many open files"));
        assert!(loaded.get(old, failing).is_err());
        assert_eq!(*loaded.get(old, || Ok("old")).unwrap(), "old");
        for _ in 0..2 {
            assert_eq!(*loaded.get(new, failing).unwrap(), "old");
        }
        assert_eq!(*loaded.get(new, || Ok("new")).unwrap(), "new");
        assert_eq!(*loaded.get(new, || Ok("read again")).unwrap(), "new");
    }
}
