//! Registrations, of which the kernel knows nothing.
//!
//! The owner keeps a record of each, and a key is a copy of that record. While a peer finds the same
//! words at the record's address, it has the right process, and the memory is still registered.

use super::{denied, gate::Gates};
use crate::Shm;
use polyrail_plugin_api::optional::{Access, MemoryKind, Region, Registrar, Registration};
use polyrail_plugin_api::{Error, Result};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

const WORDS: usize = 6;

/// The record's own address, a number that no other record has, the region's start and length, what
/// peers may do there, and the guard of the gates that its release revokes.
pub type Record = [u64; WORDS];

pub struct Registered {
    record: Box<[AtomicU64; WORDS]>,
    /// Present if peers may write.
    gates: Option<Arc<Gates>>,
}

impl Registrar for Shm {
    type Registration = Registered;

    fn register(&self, _: usize, region: &Region) -> Result<Registered> {
        if region.kind == MemoryKind::DEVICE {
            return Err(Error::invalid(
                "shm cannot register an accelerator's memory",
            ));
        }
        let record = Box::<[AtomicU64; WORDS]>::default();
        let values = [
            record.as_ptr().expose_provenance() as u64,
            self.next_record.fetch_add(1, Ordering::Relaxed),
            region.address as u64,
            region.length as u64,
            region.access.0.into(),
            self.gates.as_ref().map_or(0, |gates| gates.guard()),
        ];
        for (word, value) in record.iter().zip(values) {
            word.store(value, Ordering::Release);
        }
        let is_writable = region.access.contains(Access::REMOTE_WRITE);
        let gates = self.gates.as_ref().filter(|_| is_writable).cloned();
        Ok(Registered { record, gates })
    }
}

impl Registration for Registered {
    fn local_key(&self) -> Vec<u8> {
        Vec::new()
    }

    fn remote_key(&self) -> Vec<u8> {
        let words = (self.record.each_ref()).map(|word| word.load(Ordering::Relaxed));
        words.map(u64::to_le_bytes).as_flattened().to_vec()
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        for word in self.record.iter() {
            // SAFETY: the word is ours. Volatile, as the compiler cannot know that others read it.
            unsafe { word.as_ptr().write_volatile(0) };
        }
        fence(Ordering::SeqCst);
        self.gates.iter().for_each(|gates| gates.revoke());
    }
}

/// The record that a peer's key is a copy of, if it allows this access.
pub fn allowing(key: &[u8], address: u64, length: usize, access: Access) -> Result<Record> {
    let (words, rest) = key.as_chunks();
    let words = <[[u8; 8]; WORDS]>::try_from(words).ok();
    let record = (words.filter(|_| rest.is_empty()))
        .ok_or_else(|| Error::invalid("the remote key is damaged"))?
        .map(u64::from_le_bytes);
    let [_, _, start, size, rights, _] = record;
    let end = (address.checked_sub(start)).and_then(|offset| offset.checked_add(length as u64));
    match end.is_some_and(|end| end <= size) && rights & u64::from(access.0) != 0 {
        true => Ok(record),
        false => Err(denied("the remote key does not allow that access")),
    }
}
