//! The `cuda` module: the memory of NVIDIA GPUs, through the driver API.
//!
//! `libcuda` is loaded at run time, so this builds with no toolkit and loads with no driver.

mod call;
mod context;
mod driver;

fn module() -> polyrail_plugin_api::Module {
    polyrail_gpu::module::<driver::Cuda>("cuda", env!("CARGO_PKG_VERSION"))
}

polyrail_plugin_api::export_plugin!("cuda", module, transports = ["cuda"]);
