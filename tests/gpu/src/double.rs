//! The controls of a driver's double.

use libloading::Library;

/// As in `doubles/gpu.h`.
#[derive(Clone, Copy)]
pub enum Counter {
    BytesToHost,
    BytesFromHost,
    BytesOnDevice,
    Contexts,
    Imports,
    LiveObjects,
    PageableBytes,
    Calls,
}

pub struct Double(&'static Library);

impl Double {
    /// The module's driver, if it is a double.
    pub fn of(module: &str) -> Option<Self> {
        let file = if module == "cuda" {
            "libcuda.so"
        } else {
            "libamdhip64.so"
        };
        // SAFETY: it is the library that the plugin loads, and the symbol is only looked up.
        unsafe {
            let library = Box::leak(Box::new(Library::new(file).ok()?));
            library.get::<*const u8>(b"double_counter").ok()?;
            Some(Self(library))
        }
    }

    pub fn count(&self, counter: Counter) -> u64 {
        // SAFETY: the double's function has this type.
        unsafe { self.0.get::<extern "C" fn(i32) -> u64>(b"double_counter") }.unwrap()(
            counter as i32,
        )
    }

    /// Makes the `nth` copy from now fail when it runs.
    pub fn fail_copy(&self, nth: i32) {
        // SAFETY: the double's function has this type.
        unsafe { self.0.get::<extern "C" fn(i32)>(b"double_fail_copy") }.unwrap()(nth);
    }

    /// HIP's current device and last error on this thread.
    pub fn hip_thread_state(&self) -> [i32; 2] {
        let mut device = -1;
        // SAFETY: HIP's functions have these types.
        unsafe {
            self.0
                .get::<extern "C" fn(&mut i32) -> i32>(b"hipGetDevice")
                .unwrap()(&mut device);
            [
                device,
                self.0
                    .get::<extern "C" fn() -> i32>(b"hipGetLastError")
                    .unwrap()(),
            ]
        }
    }
}
