//! Warning that a process uses a GPU's runtime while Polyrail has no module for that GPU.
//!
//! A pointer to such a GPU's memory passes for host memory, and the first touch ends the process.
//! Nothing here can tell it from a host pointer, so a warning beforehand is all that can be given.

use polyrail_loader::{Modules, State};
use std::ffi::{CStr, c_int, c_void};
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

/// The start of a library's file name, and the module for its memory.
const RUNTIMES: [(&str, &str); 3] = [
    ("libcuda.so", "cuda"),
    ("libcudart", "cuda"),
    ("libamdhip64", "rocm"),
];

/// Bits, by place in `RUNTIMES`: those already warned of, and those that only a module brought in.
static SETTLED: AtomicU8 = AtomicU8::new(0);

/// Shows `visit` each loaded library, and how many the process has ever loaded.
fn each_library(mut visit: impl FnMut(&CStr, u64) -> ControlFlow<()>) {
    type Visit<'a> = &'a mut dyn FnMut(&CStr, u64) -> ControlFlow<()>;
    unsafe extern "C" fn one(info: *mut libc::dl_phdr_info, _: usize, data: *mut c_void) -> c_int {
        // SAFETY: the loader's record and its name are valid during the call, and `data` is `visit`.
        let step = unsafe {
            let name = (*info).dlpi_name;
            let name = if name.is_null() {
                c""
            } else {
                CStr::from_ptr(name)
            };
            (*data.cast::<Visit>())(name, (*info).dlpi_adds)
        };
        step.is_break().into()
    }
    let mut visit: Visit = &mut visit;
    // SAFETY: `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(one), (&raw mut visit).cast()) };
}

/// The runtimes that the process has loaded.
#[derive(Clone, Copy)]
pub(crate) struct Runtimes(u8);

impl Runtimes {
    pub fn loaded() -> Self {
        let mut found = 0;
        each_library(|path, _| {
            let file = path.to_bytes().rsplit(|&byte| byte == b'/').next();
            for (bit, (name, _)) in RUNTIMES.iter().enumerate() {
                found |= u8::from(file.is_some_and(|it| it.starts_with(name.as_bytes()))) << bit;
            }
            ControlFlow::Continue(())
        });
        Self(found)
    }
}

/// Looks for runtimes again whenever the process has loaded more libraries.
#[derive(Debug)]
pub(crate) struct Lookout {
    libraries: AtomicU64,
}

impl Lookout {
    /// `before` is what was loaded before the modules were.
    pub fn new(before: Runtimes, modules: &Modules) -> Self {
        SETTLED.fetch_or(Runtimes::loaded().0 & !before.0, Relaxed);
        let lookout = Self {
            libraries: AtomicU64::new(0),
        };
        lookout.look(modules);
        lookout
    }

    pub fn look(&self, modules: &Modules) {
        let mut libraries = 0;
        each_library(|_, count| {
            libraries = count;
            ControlFlow::Break(())
        });
        if self.libraries.load(Relaxed) != libraries {
            self.libraries.store(libraries, Relaxed);
            warn(Runtimes::loaded(), modules);
        }
    }
}

#[cold]
fn warn(Runtimes(loaded): Runtimes, modules: &Modules) {
    for (bit, (library, module)) in RUNTIMES.into_iter().enumerate() {
        let is_there = modules.device_memory().iter().any(|it| it.name() == module);
        if is_there || (loaded & !SETTLED.load(Relaxed)) >> bit & 1 == 0 {
            continue;
        }
        let of_module = (0..)
            .zip(RUNTIMES)
            .filter(|(_, runtime)| runtime.1 == module);
        let bits = of_module.fold(0, |bits, (bit, _)| bits | 1 << bit);
        if SETTLED.fetch_or(bits, Relaxed) >> bit & 1 == 1 {
            continue;
        }
        let why = match modules.reports().iter().rfind(|it| it.name == module) {
            Some(it) if it.state == State::Disabled => {
                format!("is disabled: {}; add {module} there", it.reason)
            }
            Some(it) => format!("is {}: {}", it.state, it.reason),
            None => format!("was not found; install libpolyrail_{module}.so"),
        };
        let text = format!(
            "this process has loaded {library}, and would crash if it passed GPU memory, since the \
             module {module} {why}. Host memory works as usual"
        );
        crate::notice::warn_once(&format!("no module for {module}"), &text);
    }
}
