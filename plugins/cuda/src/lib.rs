//! The `cuda` module: the memory of NVIDIA GPUs, through the driver API.
//!
//! `libcuda.so.1` is loaded at run time, so this builds with no toolkit and loads with no driver.

mod context;
mod driver;
mod library;
mod ordering;
mod pointer;
mod sharing;

fn module() -> polyrail_plugin_api::Module {
    polyrail_gpu::module::<driver::Cuda>("cuda", env!("CARGO_PKG_VERSION"))
}

polyrail_plugin_api::export_plugin!("cuda", module, transports = ["cuda"]);
