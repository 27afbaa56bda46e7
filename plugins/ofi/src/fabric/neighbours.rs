//! Closing the shm provider's endpoints only when no other one in the process can reach them.
//!
//! That provider maps the queue of another process's endpoint, but within a process it uses the
//! owner's own mapping, which a close removes. Sending to the closed endpoint, or taking what it
//! sent, then crashes. One that is merely no longer polled moves as little as a closed one.

use super::{Fid, sys};
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// The objects that have been let go. They close, in that order, when the last one is let go.
#[derive(Default)]
pub(super) struct Neighbours(Mutex<Vec<Fid<sys::fid>>>);

impl Neighbours {
    /// The process's own, if this provider needs them.
    pub fn of(provider: &str) -> Option<Arc<Self>> {
        static CURRENT: Mutex<Weak<Neighbours>> = Mutex::new(Weak::new());
        (provider == "shm").then(|| {
            let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
            let neighbours = current.upgrade().unwrap_or_default();
            *current = Arc::downgrade(&neighbours);
            neighbours
        })
    }

    pub fn close_later(&self, object: Fid<sys::fid>) {
        let mut objects = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        objects.push(object);
    }
}

#[cfg(test)]
mod tests {
    use crate::fabric::{Domain, Endpoint, Info, Library, Posted, Wants};
    use std::path::Path;

    fn open() -> (Endpoint<()>, Domain) {
        let (rma, gpu_memory) = (true, false);
        let infos = Info::find(Library::get().unwrap(), "shm", Wants { rma, gpu_memory });
        let mut domain = Domain::open(&infos.unwrap()[0]).unwrap();
        (Endpoint::open(&mut domain, false).unwrap(), domain)
    }

    #[test]
    #[ignore = "needs libfabric: cargo xtask test ofi"]
    fn an_endpoint_that_was_let_go_can_be_sent_to_and_closes_with_the_last() {
        let (mut stays, mut leaves) = (open(), open());
        let name = String::from_utf8_lossy(leaves.0.name()).into_owned();
        let file = name.trim_end_matches('\0').rsplit("://").next().unwrap();
        let file = Path::new("/dev/shm").join(file);
        let peer = stays.0.insert(&mut stays.1, leaves.0.name()).unwrap();
        // The first attempt only introduces the sender.
        let _ = stays.0.inject(&mut stays.1, b"early", peer);
        (leaves.0.poll(&mut leaves.1, 1, &mut Vec::new())).unwrap();

        drop(leaves);
        let posted = stays.0.inject(&mut stays.1, b"late", peer);
        assert!(matches!(posted, Posted::Taken));
        assert!(file.exists(), "{file:?}");
        drop(stays);
        assert!(!file.exists(), "{file:?}");
    }
}
