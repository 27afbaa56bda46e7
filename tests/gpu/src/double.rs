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
    CopyCalls,
    Events,
    SharingCalls,
    NullStreamWaits,
}

impl Counter {
    pub const BYTES: [Self; 3] = [Self::BytesToHost, Self::BytesFromHost, Self::BytesOnDevice];
}

pub struct Double(&'static Library);

impl Double {
    /// The module's driver, if it is a double.
    pub fn of(module: &str) -> Option<Self> {
        let library = crate::application::library(module)?;
        // SAFETY: the symbol is only looked up.
        unsafe { library.get::<*const u8>(b"double_counter") }.ok()?;
        Some(Self(library))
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

    /// Sets the result that a failed copy gives.
    pub fn fail_with(&self, code: i32) {
        // SAFETY: the double's function has this type.
        unsafe { self.0.get::<extern "C" fn(i32)>(b"double_fail_with") }.unwrap()(code);
    }

    /// Starts or ends a kernel in a stream of the application's.
    pub fn run_kernel(&self, runs: bool) {
        // SAFETY: the double's function has this type.
        unsafe { self.0.get::<extern "C" fn(i32)>(b"double_run_kernel") }.unwrap()(runs.into());
    }

    /// How far `work` moves some counters.
    pub fn during<const N: usize>(
        &self,
        counters: [Counter; N],
        work: impl FnOnce(),
    ) -> [usize; N] {
        let before = counters.map(|counter| self.count(counter));
        work();
        std::array::from_fn(|index| (self.count(counters[index]) - before[index]) as usize)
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
