//! The calls into the dynamic loader.

use std::ffi::{CStr, OsStr, c_void};
use std::mem::{self, MaybeUninit};
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::abi::Entry;
use crate::driver::{Plugin, TrustedEntry};
use crate::report::Refusal;
use crate::{elf, search};

/// Checks the file `libpolyrail_<name>.so`, loads it for good and reads its module table.
///
/// This runs the file's code, and applies neither the allow list nor the site's policy.
pub fn open(path: &Path) -> Result<Plugin, Refusal> {
    Checked::new(path)?.load()
}

/// A plugin's file, of which nothing has run yet.
pub(crate) struct Checked {
    name: String,
    path: PathBuf,
    /// The module's transports, if the file lists them.
    pub transports: Option<Vec<String>>,
}

impl Checked {
    pub fn new(path: &Path) -> Result<Self, Refusal> {
        let name = search::module_name(path)
            .ok_or_else(|| Refusal::rejected("a plugin's file is named libpolyrail_<name>.so"))?;
        // Without a slash, `dlopen` would search elsewhere for a file other than the one checked.
        let path = path::absolute(path).map_err(Refusal::rejected)?;
        Ok(Self {
            transports: elf::check(&path, name).map_err(Refusal::rejected)?,
            name: name.to_owned(),
            path,
        })
    }

    pub fn load(&self) -> Result<Plugin, Refusal> {
        let plugin = load(&self.name, &self.path)?;
        let Some(listed) = &self.transports else {
            return Ok(plugin);
        };
        let memory = plugin.has_device_memory().then_some(&plugin.name);
        let mut offered = plugin.transports.iter().chain(memory);
        match offered.find(|name| !listed.contains(name)) {
            Some(name) => Err(Refusal::rejected(format!(
                "its note lacks the transport {name}; add it to export_plugin! or POLYRAIL_TRANSPORTS"
            ))),
            None => Ok(plugin),
        }
    }
}

fn load(name: &str, path: &Path) -> Result<Plugin, Refusal> {
    let symbol = elf::entry_name(name);
    // SAFETY: a plugin is trusted code, put on the search path by the user or the site.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }
        .map_err(|error| explain(&error.to_string(), path))?;
    // SAFETY: the ABI fixes the type of the function with this name.
    let entry = unsafe { library.get::<Entry>(symbol.as_bytes()) }.map(|entry| *entry);
    // Its threads, thread-local destructors and tables may outlive any owner we could give it.
    mem::forget(library);
    let entry =
        entry.map_err(|_| Refusal::rejected(format!("it lacks the entry function {symbol}")))?;
    // SAFETY: a plugin is trusted code, and it is never unloaded.
    describe(name, unsafe { TrustedEntry::new(entry) })
}

/// Reads the module table of a built-in, or of a library that is never unloaded.
pub(crate) fn describe(name: &str, entry: TrustedEntry) -> Result<Plugin, Refusal> {
    let plugin = Plugin::new(entry).map_err(Refusal::rejected)?;
    if plugin.name != name {
        let reason = format!("its module table calls it {:?}, not {name:?}", plugin.name);
        return Err(Refusal::rejected(reason));
    }
    Ok(plugin)
}

fn explain(error: &str, path: &Path) -> Refusal {
    let own_name = format!("{}: ", path.display());
    let error = error.strip_prefix(&own_name).unwrap_or(error);
    match error.split_once(": cannot open shared object file") {
        Some((library, _)) => Refusal::lacks_library(format!(
            "it needs the missing library {library}; install that, or add its directory to LD_LIBRARY_PATH"
        )),
        None if error.contains("undefined symbol") || error.contains("not found") => {
            Refusal::lacks_library(format!(
                "a library that it needs is missing or too old: {error}"
            ))
        }
        None => Refusal::rejected(format!("the dynamic loader refused it: {error}")),
    }
}

/// The shared library that this code is part of, or `None` if it is part of the program.
pub(crate) fn running_library() -> Option<PathBuf> {
    let locate = |address: *const c_void| {
        let mut info = MaybeUninit::uninit();
        // SAFETY: `dladdr` takes any address, and fills `info` when it does not return 0.
        unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init()) }
    };
    let own = locate(running_library as *const c_void)?;
    // SAFETY: `getauxval` has no preconditions.
    let program = locate(unsafe { libc::getauxval(libc::AT_PHDR) } as *const c_void)?;
    if own.dli_fbase == program.dli_fbase || own.dli_fname.is_null() {
        return None;
    }
    // SAFETY: the name is a C string that lives as long as the library, which is running.
    let name = unsafe { CStr::from_ptr(own.dli_fname) };
    Some(OsStr::from_bytes(name.to_bytes()).into())
}
