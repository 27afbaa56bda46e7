//! What an application does for itself, with either vendor's library.

use crate::cuda::{self, GRANULE, Handle};
use crate::double::Double;
use libloading::Library;
use std::time::{Duration, Instant};

/// The library that the module's plugin uses.
pub fn library(module: &str) -> Option<&'static Library> {
    let file = match module {
        "cuda" => "libcuda.so.1",
        _ => "libamdhip64.so",
    };
    // SAFETY: the vendors' libraries are safe to load.
    Some(Box::leak(Box::new(unsafe { Library::new(file) }.ok()?)))
}

/// Calls a function whose arguments are all integers or pointers, and gives its result.
pub fn call(library: &Library, name: &str, arguments: &[usize]) -> u32 {
    type Function = unsafe extern "C" fn(usize, usize, usize, usize) -> u32;
    let argument = |index| arguments.get(index).copied().unwrap_or(0);
    // SAFETY: the checks pass what the vendor's reference asks. Four integers go in registers, where
    // a function ignores those that it lacks.
    unsafe {
        library.get::<Function>(name.as_bytes()).unwrap()(
            argument(0),
            argument(1),
            argument(2),
            argument(3),
        )
    }
}

/// The ways in which frameworks allocate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Plain,
    Virtual(Handle),
    /// With no handle, from the default pool.
    Pooled(Handle),
}

impl Kind {
    pub fn is_shareable(self) -> bool {
        !matches!(
            self,
            Self::Virtual(Handle::None) | Self::Pooled(Handle::None)
        )
    }
}

pub struct Application {
    pub library: &'static Library,
    pub double: Option<Double>,
    is_cuda: bool,
}

impl Application {
    /// Has this thread use the first GPU.
    pub fn start(module: &str) -> Self {
        let library = library(module).unwrap();
        let is_cuda = module == "cuda";
        if is_cuda {
            assert_eq!(call(library, "cuInit", &[0]), 0);
            cuda::enter_primary();
        }
        Self {
            library,
            double: Double::of(module),
            is_cuda,
        }
    }

    /// Calls CUDA's function or HIP's.
    fn either(&self, names: [&str; 2], arguments: &[usize]) {
        let name = names[usize::from(!self.is_cuda)];
        assert_eq!(call(self.library, name, arguments), 0, "{name} failed");
    }

    /// The same for one whose first argument is where its answer goes.
    fn ask(&self, names: [&str; 2], arguments: &[usize]) -> usize {
        let mut answer = 0usize;
        self.either(names, &[&[(&raw mut answer) as usize], arguments].concat());
        answer
    }

    /// Fabric handles need a service that few machines run.
    pub fn kinds(&self) -> Vec<Kind> {
        let handles = [Handle::None, Handle::File, Handle::Fabric];
        let count = self.double.as_ref().map_or(2, |_| 3);
        let more = handles[..if self.is_cuda { count } else { 0 }].iter();
        let more = more.flat_map(|&handle| [Kind::Virtual(handle), Kind::Pooled(handle)]);
        [Kind::Plain].into_iter().chain(more).collect()
    }

    /// Virtual memory is mapped in pieces of `GRANULE`.
    pub fn allocate(&self, kind: Kind, length: usize) -> usize {
        match kind {
            Kind::Plain => self.ask(["cuMemAlloc_v2", "hipMalloc"], &[length]),
            Kind::Virtual(handle) => {
                cuda::allocate_virtual(length.div_ceil(GRANULE), GRANULE, handle)
            }
            Kind::Pooled(Handle::None) => cuda::allocate_pooled(None, length),
            Kind::Pooled(handle) => cuda::allocate_pooled(Some(cuda::create_pool(handle)), length),
        }
    }

    pub fn free(&self, kind: Kind, address: usize, length: usize) {
        match kind {
            Kind::Virtual(_) => {
                let starts = (address..address + length).step_by(GRANULE);
                starts.for_each(|start| cuda::unmap(start, GRANULE));
            }
            _ => self.either(["cuMemFree_v2", "hipFree"], &[address]),
        }
    }

    /// `cudaMemcpy` or `hipMemcpy`, which finds the direction itself.
    pub fn memcpy(&self, to: usize, from: usize, length: usize) {
        self.either(["cuMemcpy", "hipMemcpy"], &[to, from, length, 4]);
    }

    /// Writes bytes and waits for them.
    pub fn write(&self, address: usize, bytes: &[u8]) {
        self.memcpy(address, bytes.as_ptr() as usize, bytes.len());
        self.either(["cuStreamSynchronize", "hipStreamSynchronize"], &[0]);
    }

    pub fn read(&self, address: usize, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.memcpy(bytes.as_mut_ptr() as usize, address, length);
        bytes
    }

    /// Runs `work` while this thread captures a graph, which must not be spoiled.
    pub fn capture(&self, blocking: bool, work: impl FnOnce()) {
        let flags = usize::from(!blocking);
        let stream = self.ask(["cuStreamCreate", "hipStreamCreateWithFlags"], &[flags]);
        self.either(
            ["cuStreamBeginCapture_v2", "hipStreamBeginCapture"],
            &[stream, 0],
        );
        work();
        let mut graph = 0usize;
        self.either(
            ["cuStreamEndCapture", "hipStreamEndCapture"],
            &[stream, (&raw mut graph) as usize],
        );
    }

    /// Runs `work` while a kernel in a non-blocking stream waits for its end.
    pub fn beside_kernel(&self, work: impl FnOnce()) {
        let Some(double) = &self.double else {
            return cuda::beside_kernel(cuda::stream(), work);
        };
        double.run_kernel(true);
        work();
        double.run_kernel(false);
    }

    pub fn free_bytes(&self) -> usize {
        let mut total = 0usize;
        self.ask(
            ["cuMemGetInfo_v2", "hipMemGetInfo"],
            &[(&raw mut total) as usize],
        )
    }

    /// Frees memory, and waits for the GPU to have most of it back, making no call to Polyrail.
    pub fn expect_back(&self, kind: Kind, address: usize, length: usize) {
        // The doubles run on shared machines, where no time can be promised.
        let patience = Duration::from_secs(self.double.as_ref().map_or(1, |_| 60));
        let wanted = self.free_bytes() + length / 8 * 7;
        self.free(kind, address, length);
        let start = Instant::now();
        while self.free_bytes() < wanted {
            assert!(start.elapsed() < patience, "{kind:?} memory is still held");
            std::thread::sleep(Duration::from_millis(5));
        }
        eprintln!("      {kind:?} memory was back in {:.0?}", start.elapsed());
    }
}
