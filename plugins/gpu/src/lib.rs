//! What Polyrail's GPU plugins share.
//!
//! This crate is a part of `polyrail`, and its API may change in any release.
//!
//! A plugin implements [`Driver`], a thin layer over its vendor's library, and exports [`module`].
//! Copy queues, handles, the cache of peers' memory and the check for freed pointers are here.

mod driver;
mod freed;
mod held;
mod ipc;
mod memory;
mod queue;
mod threads;

pub use driver::{Driver, Export, Form, IPC_HANDLE, Owner, Shareable, Source, Undo, pages, text};

use polyrail_plugin_api::{Module, Setting};

const SETTINGS: &[Setting] = &[
    Setting::bool(
        "ipc",
        "true",
        "Copy from GPU to GPU between the processes of a machine, instead of through host memory.",
    ),
    Setting::size(
        "ipc_cache",
        "1024 TiB",
        "How much of other processes' GPU memory stays mapped between transfers. Memory that its \
         owner frees is unmapped within a second in any case.",
    ),
];

/// The module for one vendor's GPUs.
pub fn module<D: Driver>(name: &'static str, version: &'static str) -> Module {
    Module::new(name, version)
        .settings(SETTINGS)
        .settings(D::SETTINGS)
        .device_pools::<memory::Memory<D>>()
}

/// Locks state that stays consistent even if a thread panics while holding it.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
