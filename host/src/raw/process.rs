//! What a library on top of the engine may need to know of its process.

use crate::{Config, Context};

/// Warns of what was wrong with the sources of `config`, for a program that may never start a context.
pub fn report_faults(config: &Config) {
    for fault in config.faults() {
        polyrail_loader::start_log(config);
        crate::notice::warn_once(fault, fault);
    }
}

/// The names of each transport and device that a context's workers may open.
pub fn devices(context: &Context) -> impl Iterator<Item = (&str, &str)> {
    (context.resources().iter()).map(|it| (it.transport.name(), it.device.name.as_str()))
}

/// The names of the loaded modules that reach GPU memory.
pub fn gpu_modules(context: &Context) -> impl Iterator<Item = &str> {
    (context.modules().device_memory().iter()).map(|memory| memory.name())
}
