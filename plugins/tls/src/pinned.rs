//! Connections by worker address. The server shows a bare public key (RFC 7250), which the client
//! knows by the hash in the address. The client then proves itself inside the tunnel, by the
//! address's secret, as on any transport.

use polyrail_plugin_api::{Error, Result};
use ring::digest::{SHA256, digest};
use ring::{rand::SystemRandom, signature::Ed25519KeyPair};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::sign::CertifiedKey;
use rustls::{CertificateError, DigitallySignedStruct, SignatureScheme};
use std::sync::Arc;

/// The SHA-256 hash of a public key.
pub type Pin = [u8; 32];

fn pin_of(public_key: &[u8]) -> Pin {
    let mut pin = Pin::default();
    pin.copy_from_slice(digest(&SHA256, public_key).as_ref());
    pin
}

/// A new key, which never leaves the process's memory.
pub fn generate() -> Result<(AlwaysResolvesServerRawPublicKeys, Pin)> {
    let failed = || Error::failed("cannot make a TLS key, as the system gives no random bytes");
    let pair = Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).map_err(|_| failed())?;
    let key = rustls::crypto::ring::sign::any_eddsa_type(&PrivatePkcs8KeyDer::from(pair.as_ref()));
    let key = key.map_err(|_| failed())?;
    let public = key.public_key().ok_or_else(failed)?.to_vec();
    let pin = pin_of(&public);
    let shown = Arc::new(CertifiedKey::new(vec![public.into()], key));
    Ok((AlwaysResolvesServerRawPublicKeys::new(shown), pin))
}

/// Accepts only the holder of one key.
#[derive(Debug)]
pub struct Verifier {
    pub pin: Pin,
    pub ciphers: Arc<CryptoProvider>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        public_key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match pin_of(public_key) == self.pin {
            true => Ok(ServerCertVerified::assertion()),
            false => Err(CertificateError::ApplicationVerificationFailure.into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        public_key: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let algorithms = &self.ciphers.signature_verification_algorithms;
        let public_key = public_key.as_ref().into();
        verify_tls13_signature_with_raw_key(message, &public_key, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}
