//! The settings, modules and memory that a process's workers share.

use crate::background::Background;
use crate::memory::Regions;
use crate::memory::device::{Devices, Runtimes};
use crate::select::{Site, Tuning};
use crate::stat::ContextMeter;
use crate::{Config, Error, ErrorKind, Result};
use polyrail_loader::abi::Capabilities;
use polyrail_loader::driver::{Registration, TrustedEntry};
use polyrail_loader::{Modules, Resource};
use polyrail_regcache::{Cache, Limits};
use std::hash::Hasher;
use std::{fmt, sync::Arc, sync::OnceLock};

/// The modules that work with no plugin files. This is the only place the host names a transport.
pub fn builtins() -> Vec<(&'static str, TrustedEntry)> {
    vec![
        #[cfg(feature = "builtin")]
        (
            "shm",
            polyrail_plugin_api::entry!(polyrail_shm_transport::module),
        ),
        #[cfg(feature = "builtin")]
        (
            "tcp",
            polyrail_plugin_api::entry!(polyrail_tcp_transport::module),
        ),
    ]
}

/// Loaded modules and their settings: the start of every program. Clones share them.
///
/// Logs go to the program's `tracing` subscriber, and to standard error while it has none.
#[derive(Clone)]
pub struct Context(Arc<Inner>);

struct Inner {
    config: Config,
    modules: Modules,
    tuning: Tuning,
    site: Site,
    regions: Regions,
    devices: Devices,
    registrations: Cache<Registration>,
    host: u64,
    meter: ContextMeter,
    background: OnceLock<Option<Arc<Background>>>,
}

impl Context {
    /// Loads modules as the site's files, the user's file and the environment say.
    pub fn new() -> Result<Self> {
        Self::with_config(Config::load()?)
    }

    /// Loads modules as `config` says.
    pub fn with_config(config: Config) -> Result<Self> {
        Self::with_modules(config, &[])
    }

    /// As [`with_config`](Self::with_config), with more modules that are linked into the program.
    /// `polyrail_plugin_api::entry!` gives their entries.
    pub fn with_modules(mut config: Config, linked: &[(&str, TrustedEntry)]) -> Result<Self> {
        let entries = [linked, &builtins()].concat();
        let runtimes = Runtimes::loaded();
        let unusable = |error| Error::new(ErrorKind::Config, error);
        let modules = Modules::load(&mut config, &entries).map_err(unusable)?;
        for warning in config.warnings().iter().chain(modules.warnings()) {
            crate::notice::warn_once(warning, warning);
        }
        modules.check_any_transport(&config).map_err(unusable)?;
        let tuning = Tuning::from(&config);
        let site = crate::discovery::discover(&config, &modules)?;
        let watching = match config.text("registration.watch") {
            "always" => Ok(()),
            "never" => Err("`registration.watch` is `never`".to_owned()),
            _ => polyrail_regcache::check_gpus("/".as_ref()),
        };
        let may_watch = watching.is_ok() && tuning.registration_cache.regions > 0;
        let registrations = match (Cache::new(tuning.registration_cache), watching) {
            (cache, Ok(())) => cache,
            (cache, Err(cause)) => cache.without_watching(cause),
        };
        Ok(Self(Arc::new(Inner {
            meter: ContextMeter::new(modules.reports()),
            devices: Devices::new(runtimes, &modules, &config, may_watch),
            registrations,
            config,
            modules,
            tuning,
            site,
            regions: Regions::default(),
            background: OnceLock::new(),
            host: host_id(),
        })))
    }

    /// The settings in force, those of the loaded modules included.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// What became of each module and device. For Polyrail's own tools; it may change.
    #[doc(hidden)]
    pub fn modules(&self) -> &Modules {
        &self.0.modules
    }

    /// Whether buffers stay registered between transfers; if not, the cause and its fix. For
    /// Polyrail's own tools; it may change.
    #[doc(hidden)]
    pub fn registration_cache(&self) -> Result<(), String> {
        match self.0.tuning.registration_cache {
            Limits { regions: 0, .. } => Err("`registration.cache_regions` is 0".to_owned()),
            Limits { bytes: 0, .. } => Err("`registration.cache_bytes` is 0".to_owned()),
            _ => self.0.registrations.availability(),
        }
    }

    pub(crate) fn registrations(&self) -> &Cache<Registration> {
        &self.0.registrations
    }

    pub(crate) fn resources(&self) -> &[Resource] {
        self.0.modules.resources()
    }

    /// One of `made` that also serves `resource`, since their devices have common keys.
    pub(crate) fn common_registration(
        &self,
        resource: u16,
        made: &[(u16, Arc<Registration>)],
    ) -> Option<Arc<Registration>> {
        let domain = |index: u16| {
            let Resource { module, device, .. } = &self.resources()[usize::from(index)];
            (device.capabilities.contains(Capabilities::COMMON_KEYS))
                .then_some((module, &device.name))
        };
        let own = domain(resource)?;
        let found = made.iter().find(|it| domain(it.0) == Some(own));
        found.map(|it| it.1.clone())
    }

    pub(crate) fn tuning(&self) -> &Tuning {
        &self.0.tuning
    }

    pub(crate) fn site(&self) -> &Site {
        &self.0.site
    }

    /// The thread that moves this context's workers while their programs are elsewhere.
    pub(crate) fn background(&self) -> Option<&Background> {
        let start = || self.tuning().background.then(Background::get).flatten();
        self.0.background.get_or_init(start).as_deref()
    }

    pub(crate) fn regions(&self) -> &Regions {
        &self.0.regions
    }

    pub(crate) fn devices(&self) -> &Devices {
        &self.0.devices
    }

    pub(crate) fn meter(&self) -> &ContextMeter {
        &self.0.meter
    }

    pub(crate) fn host(&self) -> u64 {
        self.0.host
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Context").finish_non_exhaustive()
    }
}

/// Names the running kernel, which containers on one machine share.
fn host_id() -> u64 {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id")
        .unwrap_or_else(|_| rustix::system::uname().nodename().to_bytes().to_vec());
    // CRCs, since every version and architecture must compute the same value.
    let (first, second) = boot.split_at(boot.len() / 2);
    let mut hasher = crc32fast::Hasher::new();
    hasher.write(first);
    hasher.finish() << 32 | u64::from(crc32fast::hash(second))
}

/// A number that cannot be guessed and is never 0.
pub(crate) fn random_id() -> Result<u64> {
    let mut bytes = [0; 8];
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
    })
    .map_err(|error| Error::system("cannot get random bytes", error))?;
    Ok(u64::from_ne_bytes(bytes).max(1))
}
