//! Opening libfabric at run time.

use super::guest;
use super::sys::{fi_fabric_attr, fi_info, fid, fid_fabric, version};
use polyrail_plugin_api::{Error, Result};
use polyrail_plugin_kit::Process;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

/// Both 1.x and 2.x have this name.
const FILE: &str = "libfabric.so.1";
const OLDEST: u32 = version(1, 17);
/// The newest interface that the plugin knows, which later libraries go on offering.
const NEWEST: u32 = version(1, 20);

static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();

type Text = *const c_char;

/// The library's exported functions. It stays loaded for good.
pub struct Library {
    version: u32,
    loader: Process,
    pub(super) getinfo:
        unsafe extern "C" fn(u32, Text, Text, u64, *const fi_info, *mut *mut fi_info) -> c_int,
    pub(super) dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub(super) freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub(super) fabric:
        unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    pub(super) open: unsafe extern "C" fn(
        u32,
        Text,
        *mut c_void,
        usize,
        u64,
        *mut *mut fid,
        *mut c_void,
    ) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> Text,
}

impl Library {
    pub fn get() -> Result<&'static Self> {
        let loaded = LIBRARY.get_or_init(|| guest::keeping_handlers(Self::load));
        loaded.as_ref().map_err(Error::clone)
    }

    /// The same, without loading it.
    pub(super) fn loaded() -> Option<&'static Self> {
        LIBRARY.get()?.as_ref().ok()
    }

    fn load() -> Result<Self> {
        let missing = |error: libloading::Error| {
            Error::unavailable(format!(
                "{error}; install libfabric, or add its folder to LD_LIBRARY_PATH"
            ))
        };
        // SAFETY: libfabric is trusted code, each function has its header's type, and the library
        // is leaked.
        let loaded = unsafe {
            let file = Box::leak(Box::new(libloading::Library::new(FILE).map_err(missing)?));
            let version = file.get::<extern "C" fn() -> u32>(b"fi_version");
            let version = version.map_err(missing)?();
            if version < OLDEST {
                let (found, needed) = (dotted(version), dotted(OLDEST));
                return Err(Error::unavailable(format!(
                    "libfabric is version {found}; install {needed} or later"
                )));
            }
            Self {
                version,
                loader: Process::current(),
                getinfo: *file.get(b"fi_getinfo").map_err(missing)?,
                dupinfo: *file.get(b"fi_dupinfo").map_err(missing)?,
                freeinfo: *file.get(b"fi_freeinfo").map_err(missing)?,
                fabric: *file.get(b"fi_fabric").map_err(missing)?,
                open: *file.get(b"fi_open").map_err(missing)?,
                strerror: *file.get(b"fi_strerror").map_err(missing)?,
            }
        };
        guest::watch_for_exit();
        Ok(loaded)
    }

    /// Whether it was loaded before a fork, by this process's parent.
    pub fn is_inherited(&self) -> bool {
        self.loader.is_inherited()
    }

    /// Such as `1.17`.
    pub fn version(&self) -> String {
        dotted(self.version)
    }

    /// The version of the interface to ask for.
    pub(super) fn api(&self) -> u32 {
        self.version.min(NEWEST)
    }

    pub fn takes_dmabuf(&self) -> bool {
        self.version >= version(1, 20)
    }
}

fn dotted(version: u32) -> String {
    format!("{}.{}", version >> 16, version & 0xffff)
}

pub(super) fn describe(code: c_int) -> String {
    match Library::loaded() {
        // SAFETY: it takes any number, and gives a constant string.
        Some(library) => unsafe { text((library.strerror)(code)) },
        None => format!("error {code}"),
    }
}

/// # Safety
/// `pointer` must be null or a string.
pub(super) unsafe fn text(pointer: Text) -> String {
    match pointer.is_null() {
        true => String::new(),
        // SAFETY: the caller's promise.
        false => unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into(),
    }
}
