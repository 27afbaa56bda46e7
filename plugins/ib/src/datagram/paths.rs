//! The ways to other ports. All the processes behind one port share one.

use crate::port::{Place, Port};
use crate::verbs::AddressHandle;
use polyrail_plugin_api::{Error, Result};
use rustc_hash::FxHashMap;
use std::io::ErrorKind::{HostUnreachable, TimedOut};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

/// On RoCE the kernel waits up to a second for the neighbour's Ethernet address, so a path that has
/// none is not tried all the time.
const RETRY: Duration = Duration::from_secs(2);

pub struct Path {
    pub place: Place,
    /// There is none while a link at either end has been down since the path was first needed.
    handle: OnceLock<AddressHandle>,
    tried: Mutex<Instant>,
}

impl Path {
    #[inline]
    pub fn handle(&self, port: &Port) -> Option<&AddressHandle> {
        self.handle.get().or_else(|| self.try_again(port))
    }

    #[cold]
    fn try_again(&self, port: &Port) -> Option<&AddressHandle> {
        let mut tried = self.tried.lock().ok().filter(|it| it.elapsed() > RETRY)?;
        let found = AddressHandle::new(&port.domain, port.path(&self.place));
        *tried = Instant::now();
        found.ok().map(|found| self.handle.get_or_init(|| found))
    }
}

#[derive(Default)]
pub struct Paths(FxHashMap<Place, Weak<Path>>);

impl Paths {
    pub fn find(&mut self, port: &Port, place: Place) -> Result<Arc<Path>> {
        if let Some(known) = self.0.get(&place).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let handle = match AddressHandle::new(&port.domain, port.path(&place)) {
            Ok(handle) => handle.into(),
            Err(error) if matches!(error.kind(), TimedOut | HostUnreachable) => OnceLock::new(),
            Err(_) if !port.is_active() => OnceLock::new(),
            Err(error) => {
                return Err(Error::unreachable(format!(
                    "cannot find a path from {} to {}: {error}; check the route and ib.gid_index",
                    port.place.gid.to_canonical(),
                    place.gid.to_canonical()
                )));
            }
        };
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, path| path.strong_count() > 0);
        }
        let tried = Mutex::new(Instant::now());
        let path = Arc::new(Path {
            place,
            handle,
            tried,
        });
        self.0.insert(place, Arc::downgrade(&path));
        Ok(path)
    }
}
