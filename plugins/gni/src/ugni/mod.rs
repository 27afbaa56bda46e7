//! uGNI's handles, as types that release themselves in the right order.

mod domain;
mod endpoint;
#[cfg(test)]
mod header;
mod pages;
pub mod sys;

pub use domain::{Domain, Event, Nic, Pinned, Place, Queue, RETRIES};
pub use endpoint::{Datagram, Endpoint};
pub use pages::{Pages, pointer};

use polyrail_plugin_api::{Error, Result, Status};
use std::sync::OnceLock;
use sys::*;

/// The library, which stays loaded.
pub fn library() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
    LIBRARY.get_or_init(load).as_ref().map_err(Error::clone)
}

fn load() -> Result<Library> {
    // SAFETY: the vendor's library is trusted with the process, and is declared in `sys`.
    unsafe {
        let file = libloading::Library::new("libugni.so.0")
            .or_else(|first| libloading::Library::new("libugni.so").map_err(|_| first))
            .map_err(|error| {
                Error::unavailable(format!("{error}; on a Cray, run `module load ugni`"))
            })?;
        Library::bind(Box::leak(Box::new(file)))
            .map_err(|error| Error::unavailable(format!("libugni is too old: {error}")))
    }
}

#[inline]
fn check(call: &str, code: gni_return_t) -> Result<()> {
    match code {
        GNI_RC_SUCCESS => Ok(()),
        _ => Err(failure(call, code)),
    }
}

/// As [`check`], but `false` if the call should be made again later, which it says with `busy`.
#[inline]
fn taken(call: &str, code: gni_return_t, busy: gni_return_t) -> Result<bool> {
    if code == busy {
        return Ok(false);
    }
    check(call, code).map(|()| true)
}

#[cold]
fn failure(call: &str, code: gni_return_t) -> Error {
    let status = match code {
        GNI_RC_ERROR_RESOURCE | GNI_RC_ERROR_NOMEM => Status::EXHAUSTED,
        GNI_RC_PERMISSION_ERROR => Status::DENIED,
        _ => Status::FAILED,
    };
    let mut names = CONSTANTS.iter().filter(|it| it.0.starts_with("GNI_RC_"));
    match names.find(|it| it.1 == code.into()) {
        Some((name, _)) => Error::new(status, format!("{call}: {name}")),
        None => Error::new(status, format!("{call}: error {code}")),
    }
}

impl Library {
    /// Whether the network is Aries or later, and the ids of the machine's devices.
    pub fn devices(&self) -> Result<(bool, Vec<u32>)> {
        let (mut count, mut kind) = (0, 0);
        // SAFETY: each call writes only its result, for which there is room.
        unsafe {
            check(
                "GNI_GetNumLocalDevices",
                (self.GNI_GetNumLocalDevices)(&mut count),
            )?;
            let mut ids = vec![0; count.max(0) as usize];
            let code = (self.GNI_GetLocalDeviceIds)(count, ids.as_mut_ptr());
            check("GNI_GetLocalDeviceIds", code)?;
            check("GNI_GetDeviceType", (self.GNI_GetDeviceType)(&mut kind))?;
            let ids = ids.into_iter().map(i32::cast_unsigned);
            Ok((kind != GNI_DEVICE_GEMINI, ids.collect()))
        }
    }

    /// The protection tag that the driver has given to `cookie`.
    pub fn tag(&self, device: u32, cookie: u32) -> Result<u8> {
        let mut tag = 0;
        // SAFETY: it writes only the tag.
        check("GNI_GetPtag", unsafe {
            (self.GNI_GetPtag)(device, cookie, &mut tag)
        })
        .map(|()| tag)
    }

    /// The bytes that a mailbox of this shape takes.
    pub fn mailbox_size(&self, mut shape: gni_smsg_attr_t) -> Result<u32> {
        let mut size = 0;
        // SAFETY: it reads only the shape's numbers, and writes the size.
        let code = unsafe { (self.GNI_SmsgBufferSizeNeeded)(&mut shape, &mut size) };
        check("GNI_SmsgBufferSizeNeeded", code).map(|()| size)
    }
}
