//! An interface's address, and the socket names that follow from it.
#![forbid(unsafe_code)]

use polyrail_plugin_api::{Error, Result};
use polyrail_plugin_kit::nonce;
use rustix::net::SocketAddrUnix;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Changes with the layout of the address, the packets or the segment.
const VERSION: u8 = 2;

/// A random number that nobody can guess.
pub fn random() -> Result<u128> {
    Ok(u128::from(nonce()?) << 64 | u128::from(nonce()?))
}

#[derive(Clone, Copy)]
pub struct Address {
    /// Names the sockets, so anyone on the machine can see it.
    name: u64,
    /// What a connector must present.
    pub secret: u128,
    /// The kernel's boot id and the network namespace; each is 0 without `/proc`.
    machine: u128,
    namespace: u64,
    in_directory: bool,
}

impl Address {
    pub fn generate(in_directory: bool) -> Result<Self> {
        let boot_id =
            std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Ok(Self {
            name: random()? as u64,
            secret: random()?,
            machine: u128::from_str_radix(&boot_id.trim().replace('-', ""), 16).unwrap_or(0),
            namespace: std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |file| file.ino()),
            in_directory,
        })
    }

    pub fn to_bytes(self) -> Vec<u8> {
        [
            &[VERSION, self.in_directory.into()][..],
            &self.name.to_le_bytes(),
            &self.secret.to_le_bytes(),
            &self.machine.to_le_bytes(),
            &self.namespace.to_le_bytes(),
        ]
        .concat()
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (&[_, in_directory], rest) = bytes.split_first_chunk()?;
        let (name, rest) = rest.split_first_chunk()?;
        let (secret, rest) = rest.split_first_chunk()?;
        let (machine, namespace) = rest.split_first_chunk()?;
        Some(Self {
            name: u64::from_le_bytes(*name),
            secret: u128::from_le_bytes(*secret),
            machine: u128::from_le_bytes(*machine),
            namespace: u64::from_le_bytes(namespace.try_into().ok()?),
            in_directory: in_directory != 0,
        })
    }

    /// Parses a peer's address, and checks that an interface with this one might reach it.
    pub fn judge(&self, bytes: &[u8]) -> Result<Self> {
        let peer =
            Self::parse(bytes).ok_or_else(|| Error::invalid("the shm address is damaged"))?;
        if bytes[0] != VERSION {
            return Err(Error::unreachable(format!(
                "the peer speaks version {} of the shm protocol, and this plugin {VERSION}",
                bytes[0]
            )));
        }
        let differ = |ours: u128, theirs: u128| ours != theirs && ours != 0 && theirs != 0;
        if differ(self.machine, peer.machine) {
            return Err(Error::unreachable("the peer is on another machine"));
        }
        if differ(self.namespace.into(), peer.namespace.into())
            && !(self.in_directory && peer.in_directory)
        {
            return Err(Error::unreachable(
                "the peer is in another network namespace; set shm.directory on both sides to a folder that they share",
            ));
        }
        Ok(peer)
    }

    fn file_name(&self) -> String {
        format!("polyrail-{:016x}", self.name)
    }

    pub fn abstract_socket(&self) -> SocketAddrUnix {
        SocketAddrUnix::new_abstract_name(self.file_name().as_bytes()).expect("the name is short")
    }

    /// The socket's file, if it has one, under our own name for the shared folder.
    pub fn path(&self, directory: Option<&Path>) -> Option<PathBuf> {
        let directory = directory.filter(|_| self.in_directory)?;
        Some(directory.join(self.file_name()))
    }
}

pub fn path_socket(path: &Path) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new(path).map_err(|_| {
        Error::invalid(format!(
            "{} is too long for a socket; give shm.directory at most 80 bytes",
            path.display()
        ))
    })
}
