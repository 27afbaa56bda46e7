//! Certificates that are made for one test.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType};
use rcgen::{IsCa, KeyPair, date_time_ymd};
use tempfile::TempDir;

/// A certificate authority, with a folder for its files.
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

fn named(common_name: &str, names: &[&str]) -> CertificateParams {
    let names = Vec::from_iter(names.iter().map(ToString::to_string));
    let mut params = CertificateParams::new(names).unwrap();
    params.distinguished_name = DistinguishedName::new();
    if !common_name.is_empty() {
        (params.distinguished_name).push(DnType::CommonName, common_name);
    }
    params
}

impl Authority {
    /// Its own certificate is the file `ca`.
    pub fn new(name: &str) -> Self {
        let mut params = named(name, &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("ca"), issuer.pem()).unwrap();
        Self { issuer, folder }
    }

    /// The path of one of its files.
    pub fn file(&self, name: &str) -> String {
        self.folder.path().join(name).to_str().unwrap().to_owned()
    }

    /// Gives the files of a certificate for these hosts or addresses, and of its key.
    pub fn issue(&self, common_name: &str, names: &[&str]) -> [String; 2] {
        self.write(common_name, named(common_name, names))
    }

    /// The same for one that has run out.
    pub fn issue_expired(&self, common_name: &str, names: &[&str]) -> [String; 2] {
        let mut params = named(common_name, names);
        params.not_after = date_time_ymd(2020, 1, 1);
        self.write(common_name, params)
    }

    fn write(&self, name: &str, params: CertificateParams) -> [String; 2] {
        let key = KeyPair::generate().unwrap();
        let certificate = params.signed_by(&key, &self.issuer).unwrap();
        [("crt", certificate.pem()), ("key", key.serialize_pem())].map(|(ending, text)| {
            let file = self.file(&format!("{name}.{ending}"));
            std::fs::write(&file, text).unwrap();
            file
        })
    }
}
