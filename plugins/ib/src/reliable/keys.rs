//! The keys of a registration.
//!
//! A device answers a bad access by breaking the connection, so the remote key says enough for the
//! initiator to refuse an honest mistake by itself. The owner's device still checks every access.
#![forbid(unsafe_code)]

use crate::port::Port;
use crate::verbs::{MemoryRegion, Remote};
use polyrail_plugin_api::optional::{Access, Region, Registration};
use polyrail_plugin_api::{Error, Result, Status};

pub struct Registered {
    region: MemoryRegion,
    grant: Grant,
}

impl Registered {
    pub fn new(port: &Port, wanted: &Region) -> Result<Self> {
        // A program may poll memory that peers write, and rely on the order of their writes.
        let polled =
            [Access::REMOTE_WRITE, Access::REMOTE_ATOMIC].map(|it| wanted.access.contains(it));
        let relaxed = port.options.relaxed_ordering && polled == [false; 2];
        let region = MemoryRegion::new(&port.domain, wanted, relaxed)?;
        Ok(Self {
            grant: Grant {
                domain: port.domain.identity,
                address: wanted.address as u64,
                length: wanted.length as u64,
                key: region.remote_key,
                access: wanted.access,
            },
            region,
        })
    }
}

impl Registration for Registered {
    fn local_key(&self) -> Vec<u8> {
        self.region.local_key.to_le_bytes().into()
    }

    fn remote_key(&self) -> Vec<u8> {
        let grant = &self.grant;
        let last = u64::from(grant.key) << 32 | u64::from(grant.access.0);
        [grant.domain, grant.address, grant.length, last]
            .map(u64::to_le_bytes)
            .concat()
    }
}

#[inline]
pub fn local(key: &[u8]) -> Result<u32> {
    let key = key.try_into().map(u32::from_le_bytes);
    key.map_err(|_| Error::invalid("the local memory is not registered with this device"))
}

/// What a remote key allows.
pub struct Grant {
    domain: u64,
    address: u64,
    length: u64,
    key: u32,
    access: Access,
}

impl Grant {
    #[inline]
    pub fn parse(key: &[u8]) -> Result<Self> {
        let (&[domain, address, length, last], []) = key.as_chunks() else {
            return Err(Error::invalid("the remote key is damaged"));
        };
        let last = u64::from_le_bytes(last);
        Ok(Self {
            domain: u64::from_le_bytes(domain),
            address: u64::from_le_bytes(address),
            length: u64::from_le_bytes(length),
            key: (last >> 32) as u32,
            access: Access(last as u32),
        })
    }

    /// The target of an access through a connection to the protection domain `domain`.
    #[inline]
    pub fn check(
        &self,
        domain: u64,
        address: u64,
        length: usize,
        access: Access,
    ) -> Result<Remote> {
        let offset = address.wrapping_sub(self.address);
        let problem = if domain != self.domain {
            "the remote key is for another peer, or another of its devices"
        } else if offset > self.length || length as u64 > self.length - offset {
            "the access lies outside the registered memory"
        } else if !self.access.contains(access) {
            "the memory was not registered for this kind of access"
        } else {
            let key = self.key;
            return Ok(Remote { address, key });
        };
        Err(Error::new(Status::DENIED, problem))
    }
}
