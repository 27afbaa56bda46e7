//! The library's version, and contexts.

use crate::abi::*;
use crate::barrier::{barrier, status};
use crate::config::Settings;
use crate::pointer::{self, Handle, Masked, Out, Text};
use crate::request::UserArea;
use crate::status::fail;
use polyrail_config::{Config, Origin};
use std::ffi::c_char;

pub struct Context {
    pub host: polyrail::Context,
    pub user_area: UserArea,
    pub name: String,
}

/// Gives 1.22.0, the version of the interface.
#[unsafe(no_mangle)]
extern "C" fn ucp_get_version(major: Out<u32>, minor: Out<u32>, release: Out<u32>) {
    major.put_if_wanted(UCP_API_MAJOR);
    minor.put_if_wanted(UCP_API_MINOR);
    release.put_if_wanted(0);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version_string() -> *const c_char {
    c"1.22.0".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_lib_query(attr: Masked<LibAttr>) -> Code {
    attr.max_thread_level().set(UCS_THREAD_MODE_MULTI);
    UCS_OK
}

/// Every feature is always on. `UCP_FEATURE_DEVICE` is accepted, and only the `ucp_device` calls fail.
#[unsafe(no_mangle)]
extern "C" fn ucp_init_version(
    _major: u32,
    _minor: u32,
    params: Masked<Params>,
    settings: Handle<Settings>,
    out: Out<Handle<Context>>,
) -> Code {
    status(|| {
        params.features().required("UCP_PARAM_FIELD_FEATURES")?;
        let mut config = match settings.optional() {
            Some(settings) => settings.0.lock().clone(),
            None => Config::load()?,
        };
        let unset = (config.entry("peers.expected")).is_some_and(|e| e.origin == Origin::Default);
        if let Some(peers) = params.estimated_num_eps().get().filter(|_| unset) {
            // It is only a hint, so one that is out of range is dropped.
            let _ = config.set("peers.expected", &peers.to_string());
        }
        let host = polyrail::Context::with_config(config)
            .map_err(|error| fail(UCS_ERR_NO_DEVICE, error))?;
        polyrail_log::info!("libucp is Polyrail {}", env!("CARGO_PKG_VERSION"));
        let name = params.name().get().and_then(Text::optional);
        let context = Context {
            host,
            user_area: UserArea {
                size: params.request_size().or(0),
                init: params.request_init().or(None),
                cleanup: params.request_cleanup().or(None),
            },
            name: name.unwrap_or_else(|| "polyrail".to_owned()),
        };
        out.put(|| Ok(Handle::new(context)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_cleanup(context: Handle<Context>) {
    // SAFETY: the program gives the handle up.
    barrier(|| unsafe { context.take() }.map(drop))
}

/// A context is always thread-safe.
#[unsafe(no_mangle)]
extern "C" fn ucp_context_query(context: Handle<Context>, attr: Masked<ContextAttr>) -> Code {
    status(|| {
        let context = context.get()?;
        let types = polyrail::raw::gpu_modules(&context.host).map(|module| match module {
            "cuda" => 1 << UCS_MEMORY_TYPE_CUDA | 1 << UCS_MEMORY_TYPE_CUDA_MANAGED,
            "rocm" => 1 << UCS_MEMORY_TYPE_ROCM | 1 << UCS_MEMORY_TYPE_ROCM_MANAGED,
            _ => 0,
        });
        (attr.memory_types()).set(types.fold(1 << UCS_MEMORY_TYPE_HOST, |all, one| all | one));
        attr.request_size().set(crate::request::STATE_SIZE);
        attr.thread_mode().set(UCS_THREAD_MODE_MULTI);
        attr.name().set(pointer::name(&context.name));
        attr.device_counter_size().set(size_of::<u64>());
        Ok(())
    })
}
