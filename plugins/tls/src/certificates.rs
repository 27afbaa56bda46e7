//! Connections by socket address, whose trust comes from the PEM files that the settings name.

use polyrail_plugin_api::report::{Checks, Severity};
use polyrail_plugin_api::{Error, Result, Setting, Settings, is_pasted_key};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig, version::TLS13};
use std::os::unix::fs::MetadataExt;
use std::{fmt::Display, io::Read, net::IpAddr, sync::Arc};
use x509_cert::ext::pkix::{SubjectAltName, name::GeneralName};
use x509_cert::{Certificate, der::Decode};

pub const SETTINGS: &[Setting] = &[
    Setting::text(
        "certificate",
        "",
        "A PEM file with the certificate that listeners and clients show, followed by any intermediate ones.",
    ),
    Setting::text(
        "key",
        "",
        "A PEM file with that certificate's private key, which has no passphrase. Unless it is set, the certificate's file holds it.",
    ),
    Setting::text(
        "ca",
        "",
        "A PEM file with the authorities whose certificates are trusted, from servers and from clients.",
    ),
    Setting::bool(
        "require_client_certificate",
        "false",
        "Have listeners refuse a client that has no certificate from one of those authorities.",
    ),
    Setting::text(
        "server_name",
        "",
        "The name that a server's certificate must have. Unless it is set, that is the IP address that was dialled.",
    ),
];

/// Far more than a system's whole bundle of authorities.
const LONGEST_FILE: u64 = 16 << 20;

/// The settings above. An empty text is not set.
#[derive(Clone)]
pub struct Files {
    certificate: String,
    key: String,
    ca: String,
    requires_client: bool,
    server_name: String,
}

/// Changes when any of the files is rewritten or replaced.
pub type Stamp = [Option<(u64, u64, i64, i64)>; 3];

/// A file that a setting names.
struct Pem<'a> {
    setting: &'static str,
    path: &'a str,
}

impl Pem<'_> {
    fn fault(&self, cause: impl Display) -> Error {
        let Self { setting, path } = self;
        Error::invalid(match is_pasted_key(path) {
            true => format!("tls.{setting} takes the name of a file, not the text in it"),
            false => format!("tls.{setting} is {path:?}: {cause}"),
        })
    }

    fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let file = std::fs::File::open(self.path);
        file.and_then(|file| file.take(LONGEST_FILE).read_to_end(&mut bytes))
            .map_err(|error| self.fault(error))?;
        // Editors add byte-order marks, and joining files leaves them in the middle.
        let text = String::from_utf8_lossy(&bytes).replace('\u{feff}', "");
        let lines = text.lines().flat_map(|line| [line.trim(), "\n"]);
        Ok(String::from_iter(lines).into_bytes())
    }

    // The parser's own errors quote the file, which may hold a key, so they are not passed on.
    fn certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        match Result::<Vec<_>, _>::from_iter(CertificateDer::pem_slice_iter(&self.read()?)) {
            Ok(found) if found.is_empty() => Err(self.fault(
                "it has no certificate in PEM; `openssl x509 -inform der` converts one from DER",
            )),
            found => found.map_err(|_| self.fault("its PEM is damaged or cut short")),
        }
    }

    fn key(&self) -> Result<PrivateKeyDer<'static>> {
        let text = self.read()?;
        if text.windows(9).any(|word| word == b"ENCRYPTED") {
            return Err(self.fault("its key has a passphrase; `openssl pkey` removes that"));
        }
        let absent = "it has no whole private key in PEM; name the key's file in tls.key";
        PrivateKeyDer::from_pem_slice(&text).map_err(|_| self.fault(absent))
    }
}

impl Files {
    pub fn named_by(settings: &Settings) -> Self {
        let path = |name| {
            let text = settings.text(name).trim();
            match (text.strip_prefix("~/"), std::env::var("HOME")) {
                (Some(rest), Ok(home)) => format!("{home}/{rest}"),
                _ => text.to_owned(),
            }
        };
        Self {
            certificate: path("certificate"),
            key: path("key"),
            ca: path("ca"),
            requires_client: settings.bool("require_client_certificate"),
            server_name: settings.text("server_name").trim().to_owned(),
        }
    }

    pub fn stamp(&self) -> Stamp {
        [&self.certificate, &self.key, &self.ca].map(|path| {
            let file = std::fs::metadata(path).ok()?;
            Some((file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
        })
    }

    fn own_file(&self) -> Pem<'_> {
        let (setting, path) = ("certificate", &*self.certificate);
        Pem { setting, path }
    }

    fn own(&self, ciphers: &CryptoProvider) -> Result<Arc<SingleCertAndKey>> {
        let key = match &*self.key {
            "" => self.own_file(),
            path => Pem {
                setting: "key",
                path,
            },
        };
        let chain = self.own_file().certificates()?;
        let own =
            CertifiedKey::from_der(chain, key.key()?, ciphers).map_err(|error| match error {
                rustls::Error::InconsistentKeys(_) => {
                    key.fault("its key is not that of the first certificate in tls.certificate")
                }
                rustls::Error::InvalidCertificate(error) => self.own_file().fault(format_args!(
                    "its first certificate is not a sound X.509 certificate of version 3: {error}"
                )),
                _ => key.fault("its key is not Ed25519, P-256, P-384, or RSA of 2048 to 4096 bits"),
            })?;
        Ok(Arc::new(own.into()))
    }

    fn authorities(&self, purpose: &str) -> Result<RootCertStore> {
        if self.ca.is_empty() {
            return Err(Error::unavailable(format!(
                "tls cannot verify {purpose}; set tls.ca to a PEM file with the authority's certificate"
            )));
        }
        let (setting, path, mut roots) = ("ca", &*self.ca, RootCertStore::empty());
        let file = Pem { setting, path };
        match roots.add_parsable_certificates(file.certificates()?) {
            (0, _) => Err(file.fault("none of its certificates can be read")),
            _ => Ok(roots),
        }
    }

    pub fn server(&self, ciphers: &Arc<CryptoProvider>) -> Result<ServerConfig> {
        if self.certificate.is_empty() {
            return Err(Error::unavailable(
                "a tls listener needs a certificate; set tls.certificate and tls.key to PEM files",
            ));
        }
        let clients = match self.requires_client {
            false => WebPkiClientVerifier::no_client_auth(),
            true => {
                let roots = self.authorities("clients")?.into();
                let builder = WebPkiClientVerifier::builder_with_provider(roots, ciphers.clone());
                builder.build().map_err(Error::invalid)?
            }
        };
        let builder = ServerConfig::builder_with_provider(ciphers.clone());
        let builder = builder.with_protocol_versions(&[&TLS13]);
        let builder = builder
            .map_err(Error::failed)?
            .with_client_cert_verifier(clients);
        Ok(builder.with_cert_resolver(self.own(ciphers)?))
    }

    pub fn client(&self, ciphers: &Arc<CryptoProvider>) -> Result<ClientConfig> {
        let roots = self.authorities("a server at a socket address")?;
        let builder = ClientConfig::builder_with_provider(ciphers.clone());
        let builder = builder.with_protocol_versions(&[&TLS13]);
        let builder = builder
            .map_err(Error::failed)?
            .with_root_certificates(roots);
        Ok(match self.certificate.is_empty() {
            true => builder.with_no_client_auth(),
            false => builder.with_client_cert_resolver(self.own(ciphers)?),
        })
    }

    /// The name that the certificate of a server at `ip` must have.
    pub fn server_name(&self, ip: IpAddr) -> Result<ServerName<'static>> {
        match &*self.server_name {
            "" => Ok(ip.to_canonical().into()),
            name => name.to_owned().try_into().map_err(|_| {
                Error::invalid(format!(
                    "tls.server_name is {name:?}; expected a host's name or an IP address, with no port"
                ))
            }),
        }
    }

    /// Fails unless the certificate in the settings is valid now.
    fn check_dates(&self) -> Result<String> {
        let file = self.own_file();
        let own = Certificate::from_der(&file.certificates()?[0]).map_err(|it| file.fault(it))?;
        let (validity, now) = (own.tbs_certificate.validity, UnixTime::now().as_secs());
        let (from, until) = (validity.not_before, validity.not_after);
        let seconds = from.to_unix_duration().as_secs()..=until.to_unix_duration().as_secs();
        match seconds.contains(&now) {
            true => Ok(format!("the certificate is valid until {until}")),
            false => Err(file.fault(format_args!(
                "it is valid only from {from} until {until}; renew it, or set the clock"
            ))),
        }
    }
}

impl Checks for Files {
    fn check(settings: &Settings) -> Result<Vec<(Severity, String)>> {
        let (files, ciphers) = (Self::named_by(settings), crate::ciphers());
        let server = || files.server(&ciphers).and_then(|_| files.check_dates());
        let client = || {
            files.server_name([0; 4].into())?;
            let roots = files.authorities("servers")?.len();
            Ok(format!("trusted authorities: {roots}"))
        };
        let server = (!files.certificate.is_empty()).then(server);
        let client = (!files.ca.is_empty()).then(client);
        let findings = server.into_iter().chain(client).map(|found| match found {
            Ok(text) => (Severity::OK, text),
            Err(error) => (Severity::BROKEN, error.to_string()),
        });
        Ok(findings.collect())
    }
}

/// A certificate's subject as RFC 4514 writes it or, if it has none, its first other name.
pub fn name_in(certificate: &[u8]) -> Option<String> {
    let contents = Certificate::from_der(certificate).ok()?.tbs_certificate;
    if !contents.subject.is_empty() {
        return Some(contents.subject.to_string());
    }
    let (_, SubjectAltName(names)) = contents.get().ok()??;
    names.into_iter().find_map(|name| match name {
        GeneralName::DnsName(text) => Some(format!("DNS:{text}")),
        GeneralName::UniformResourceIdentifier(text) => Some(format!("URI:{text}")),
        GeneralName::Rfc822Name(text) => Some(format!("email:{text}")),
        _ => None,
    })
}
