//! The `rocm` module: the memory of AMD GPUs, through the HIP runtime.

mod call;
mod driver;
mod hsa;
mod pointer;

fn module() -> polyrail_plugin_api::Module {
    polyrail_gpu::module::<driver::Hip>("rocm", env!("CARGO_PKG_VERSION"))
}

polyrail_plugin_api::export_plugin!("rocm", module, transports = ["rocm"]);
