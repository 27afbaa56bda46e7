//! Registered memory.
//!
//! A registration must serve every worker on its device, but some providers tie a region to one
//! endpoint. So all of a device's regions belong to one station, whose address peers are told.

use crate::fabric::{Gpu, Local, MemoryRegion, Place};
use crate::station::Station;
use crate::wire::Key;
use polyrail_plugin_api::optional::{MemoryKind, Region, Registration};
use polyrail_plugin_api::{Error, Result};
use rustc_hash::FxHashSet;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The ids of a device's regions, which any of its stations may be asked about.
#[derive(Default)]
pub struct Registered(Mutex<FxHashSet<u64>>);

impl Registered {
    fn ids(&self) -> MutexGuard<'_, FxHashSet<u64>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn contains(&self, region: u64) -> bool {
        self.ids().contains(&region)
    }
}

/// What a put or get is told about its local memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct LocalKey {
    pub local: Local,
    pub gpu: Option<Gpu>,
}

impl LocalKey {
    fn encode(self) -> Vec<u8> {
        let gpu = self.gpu.iter().flat_map(|gpu| [gpu.interface, gpu.ordinal]);
        let gpu = gpu.flat_map(i32::to_ne_bytes);
        self.local.0.to_ne_bytes().into_iter().chain(gpu).collect()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let local = bytes.split_first_chunk();
        let (&local, gpu) =
            local.ok_or_else(|| Error::invalid("the local memory is not registered"))?;
        let gpu = match gpu.as_chunks().0 {
            &[interface, ordinal] => Some(Gpu {
                interface: i32::from_ne_bytes(interface),
                ordinal: i32::from_ne_bytes(ordinal),
            }),
            _ => None,
        };
        Ok(Self {
            local: Local(usize::from_ne_bytes(local)),
            gpu,
        })
    }
}

#[derive(Default)]
pub struct OfiRegistration {
    local_key: LocalKey,
    remote_key: Vec<u8>,
    /// There is none where the provider has no use for one.
    open: Option<Open>,
}

struct Open {
    region: ManuallyDrop<MemoryRegion>,
    id: u64,
    registered: Arc<Registered>,
    station: Arc<Station>,
}

impl OfiRegistration {
    pub fn new(
        station: Arc<Station>,
        registered: Arc<Registered>,
        wanted: &Region,
    ) -> Result<Self> {
        let is_gpu = wanted.kind == MemoryKind::DEVICE;
        let place = Place {
            gpu: is_gpu.then(|| Gpu::of(wanted.address)).transpose()?,
            dmabuf: (wanted.dmabuf >= 0).then_some((wanted.dmabuf, wanted.dmabuf_offset)),
            ..Place::on_host(wanted.address, wanted.length)
        };
        let mut guard = station.lock();
        let state = &mut *guard;
        // SAFETY: the host keeps the memory for these rights until it drops the registration.
        let region =
            unsafe { (state.domain).register(state.exchange.endpoint(), place, wanted.access) }?;
        let (base, provider_key) =
            (state.domain).export(&region, wanted.address, Key::LONGEST_PROVIDER_KEY)?;
        let id = state.domain.draw();
        state.regions += 1;
        drop(guard);
        registered.ids().insert(id);
        let key = Key {
            region: id,
            start: wanted.address as u64,
            length: wanted.length as u64,
            access: wanted.access,
            base,
            provider_key: &provider_key,
        };
        Ok(Self {
            local_key: LocalKey {
                local: region.local(),
                gpu: place.gpu,
            },
            remote_key: key.encode(),
            open: Some(Open {
                region: ManuallyDrop::new(region),
                id,
                registered,
                station,
            }),
        })
    }
}

impl Registration for OfiRegistration {
    fn local_key(&self) -> Vec<u8> {
        self.local_key.encode()
    }

    fn remote_key(&self) -> Vec<u8> {
        self.remote_key.clone()
    }
}

impl Drop for OfiRegistration {
    fn drop(&mut self) {
        if let Some(open) = self.open.take().filter(|it| !it.station.is_inherited()) {
            open.registered.ids().remove(&open.id);
            let mut state = open.station.lock();
            state.regions -= 1;
            drop(ManuallyDrop::into_inner(open.region));
        }
    }
}
