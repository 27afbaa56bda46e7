//! Sharing allocations between processes, and keeping the mappings, which are slow to make.

mod closer;
mod exports;
mod handle;
mod imports;
mod service;
mod socket;

use crate::held::Held;
use crate::{Driver, Form, Owner, Shareable, Source, lock};
use closer::{Closer, Mapping};
use exports::Exports;
use handle::Handle;
use imports::{Imports, Key};
use polyrail_plugin_api::device_memory::{Extent, Lease, MemoryKind};
use polyrail_plugin_api::{Context, Error, LogLevel, Result, Settings, Status, log};
use polyrail_plugin_kit::nonce;
use service::Service;
use socket::{Message, Socket};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

/// How long an import waits for the exporter's thread, which answers unless its process is stopped.
const PATIENCE: Duration = Duration::from_secs(5);
/// Drivers carve small allocations from blocks of this size, and map a whole block for each.
const BLOCK: u64 = 2 << 20;

/// What the callers' threads share with the service's.
struct Tables<D: Driver> {
    driver: Arc<D>,
    exports: Mutex<Exports>,
    imports: Mutex<Imports<Arc<Mapping<D>>>>,
    closer: Arc<Closer<D>>,
}

/// An allocation in an imported pool. It must be freed here before its exporter frees it, so it
/// lasts only as long as the transfers that use it.
struct Pooled<D: Driver> {
    held: Held<D>,
    _pool: Arc<Mapping<D>>,
}

/// One transfer's use of an allocation, and what keeps that mapped.
struct Use<K>(Range<usize>, K);

// SAFETY: it keeps its mapping. An allocation of this process is kept by the transfer that named it.
unsafe impl<K: Send + 'static> Lease for Use<K> {
    fn range(&self) -> Range<usize> {
        self.0.clone()
    }
}

pub(crate) struct Ipc<D: Driver> {
    enabled: bool,
    process: u64,
    /// Started by the first export or import, so that most programs have no thread.
    service: OnceLock<Result<Service<D>>>,
    tables: Arc<Tables<D>>,
    /// Held while importing, so that threads do not map one allocation twice.
    importing: Mutex<()>,
    pooled: Mutex<HashMap<Key, Weak<Pooled<D>>>>,
}

/// Asks an exporter for the shareable handle of an allocation, or of its pool.
fn fetch(handle: &Handle) -> Result<Shareable> {
    let socket = Socket::bind(nonce()?).context("cannot open a socket")?;
    let asked = socket.send(handle.socket, &Message::Open(handle.ticket), Some(PATIENCE));
    asked.context("cannot ask the memory's process for it, which needs one network namespace")?;
    match socket.receive(PATIENCE) {
        Some((_, Message::Opened(opened))) => opened.map_err(Error::failed),
        _ => Err(Error::failed("the memory's process does not answer")),
    }
}

impl<D: Driver> Ipc<D> {
    pub(crate) fn new(driver: Arc<D>, settings: &Settings) -> Result<Self> {
        static SALT: OnceLock<u64> = OnceLock::new();
        let salt = nonce()?;
        Ok(Self {
            enabled: settings.bool("ipc"),
            process: SALT.get_or_init(|| salt) ^ u64::from(std::process::id()),
            service: OnceLock::new(),
            tables: Arc::new(Tables {
                driver,
                exports: Mutex::default(),
                imports: Mutex::new(Imports::new(settings.size("ipc_cache"))),
                closer: Closer::new(),
            }),
            importing: Mutex::default(),
            pooled: Mutex::default(),
        })
    }

    fn service(&self) -> Result<&Service<D>> {
        if !self.enabled {
            return Err(Error::unavailable("the module's setting `ipc` is off"));
        }
        let started = self.service.get_or_init(|| Service::start(&self.tables));
        started.as_ref().map_err(Error::clone)
    }

    pub(crate) fn export(&self, extent: &Extent) -> Result<Vec<u8>> {
        if extent.kind != MemoryKind::DEVICE {
            return Err(Error::unavailable(
                "managed memory cannot be shared between processes",
            ));
        }
        let (socket, driver) = (self.service()?.socket(), &self.tables.driver);
        let exports = &mut *lock(&self.tables.exports);
        if let Some(known) = exports.find(extent) {
            return known.map(|handle| handle.encode());
        }
        let export = driver.within(driver.owner_of(extent)?, || driver.export(extent));
        let handle = export.and_then(|export| {
            Ok(Handle {
                process: self.process,
                socket,
                ticket: nonce()?,
                pool: match export.form {
                    Form::Pooled => {
                        exports.pool_ticket(extent, &export, |it| driver.is_live(it))?
                    }
                    _ => 0,
                },
                base: extent.base as u64,
                length: extent.length as u64,
                identity: extent.identity,
                form: export.form,
                vendor: export.bytes,
            })
        });
        exports.insert(*extent, handle.clone());
        handle.map(|handle| handle.encode())
    }

    pub(crate) fn import(&self, beside: &Extent, handle: &[u8]) -> Result<Box<dyn Lease>> {
        self.service()?;
        let handle = &Handle::decode(handle)
            .ok_or_else(|| Error::invalid("the handle of the GPU memory is malformed"))?;
        if handle.process == self.process {
            return Ok(Box::new(Use(self.own(handle)?, ())));
        }
        let driver = &self.tables.driver;
        let mapping = match handle.form {
            Form::Plain | Form::Foreign => {
                let owner = driver.owner_of(beside)?;
                self.cached((handle.ticket, owner), handle, || self.open(owner, handle))?
            }
            // The mapping belongs to no context, and the driver refuses a wrong length.
            Form::Virtual => {
                let owner = Owner::of_device(beside.device);
                let map = || self.take(owner, Source::Virtual(fetch(handle)?), handle.length);
                self.cached((handle.ticket, owner), handle, map)?
            }
            Form::Pooled => {
                let pooled = self.pooled(driver.owner_of(beside)?, handle)?;
                return Ok(Box::new(Use(pooled.held.range.clone(), pooled)));
            }
        };
        Ok(Box::new(Use(mapping.range.clone(), mapping)))
    }

    /// Drivers refuse to import into the process that exported.
    fn own(&self, handle: &Handle) -> Result<Range<usize>> {
        let named = (handle.base, handle.length, handle.identity);
        match self.tables.driver.locate(handle.base as usize)? {
            Some(now) if (now.base as u64, now.length as u64, now.identity) == named => {
                Ok(now.base..now.base + now.length)
            }
            _ => Err(Error::invalid("the GPU memory was freed")),
        }
    }

    /// The mapping that is kept under `key`, or else the one that `map` makes.
    fn cached(
        &self,
        key: Key,
        handle: &Handle,
        map: impl FnOnce() -> Result<Held<D>>,
    ) -> Result<Arc<Mapping<D>>> {
        let imports = &self.tables.imports;
        if let Some(known) = lock(imports).find(&key) {
            return known;
        }
        // The table stays open meanwhile: the service needs it, and the exporter may need the service.
        let _alone = lock(&self.importing);
        if let Some(known) = lock(imports).find(&key) {
            return known;
        }
        lock(imports).displace(handle, handle.range());
        let mapping = map().map(|held| self.tables.closer.adopt(held));
        let length = mapping.as_ref().map_or(0, |mapping| mapping.range.len());
        if mapping.is_ok() {
            let line = format!(
                "mapped another process's GPU memory ({:?}, {length} bytes)",
                handle.form
            );
            log(LogLevel::DEBUG, line);
        }
        lock(imports).insert(key, *handle, length, mapping.clone());
        mapping
    }

    fn take(&self, owner: Owner, source: Source, length: u64) -> Result<Held<D>> {
        let (driver, length) = (&self.tables.driver, length as usize);
        let import = || driver.import(owner.device, source, length);
        Held::take(driver, owner, length, import)
    }

    /// Passes a mapping that is as long as its handle says.
    fn measured(&self, owner: Owner, held: Held<D>) -> Result<Held<D>> {
        let driver = &self.tables.driver;
        match driver.within(owner, || driver.locate(held.range.start))? {
            Some(real) if held.range.end <= real.base + real.length => Ok(held),
            _ => {
                self.tables.closer.adopt(held);
                Err(Error::invalid(
                    "the GPU memory is shorter than its handle says",
                ))
            }
        }
    }

    fn open(&self, owner: Owner, handle: &Handle) -> Result<Held<D>> {
        let open = || match handle.form {
            Form::Foreign => self.take(owner, Source::Foreign(handle.vendor), handle.length),
            _ => self.take(owner, Source::Plain(handle.vendor), handle.length),
        };
        let held = open().or_else(|error| {
            if error.status() != Status::ADDRESS_IN_USE {
                return Err(error);
            }
            let Range { start, end } = handle.range();
            let around = start.saturating_sub(BLOCK)..end.saturating_add(BLOCK);
            self.tables.closer.close_now();
            open().or_else(|_| {
                lock(&self.tables.imports).displace(handle, around);
                self.tables.closer.close_now();
                open()
            })
        })?;
        self.measured(owner, held)
    }

    fn pooled(&self, owner: Owner, handle: &Handle) -> Result<Arc<Pooled<D>>> {
        let (mut in_use, key) = (lock(&self.pooled), (handle.ticket, owner));
        if let Some(pooled) = in_use.get(&key).and_then(Weak::upgrade) {
            return Ok(pooled);
        }
        let on_gpu = Owner::of_device(owner.device);
        let open = || self.take(on_gpu, Source::Pool(fetch(handle)?), 0);
        let pool = self.cached((handle.pool, on_gpu), handle, open)?;
        let source = Source::Pooled(pool.range.start, handle.vendor);
        let held = self.measured(owner, self.take(owner, source, handle.length)?)?;
        let pooled = Arc::new(Pooled { held, _pool: pool });
        if in_use.len() == in_use.capacity() {
            in_use.retain(|_, pooled| pooled.strong_count() > 0);
        }
        in_use.insert(key, Arc::downgrade(&pooled));
        Ok(pooled)
    }
}

impl<D: Driver> Drop for Ipc<D> {
    fn drop(&mut self) {
        self.service.take();
        // In a forked child the service still holds the tables, whose mappings are the parent's.
        if let Some(tables) = Arc::get_mut(&mut self.tables) {
            *lock(&tables.imports) = Imports::new(0);
            tables.closer.close_now();
        }
    }
}
