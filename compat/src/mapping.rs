//! What lies behind a `ucp_mem_h`.

use crate::exported::{self, Import};
use crate::pointer::{Data, Out, Packed};
use crate::status::{Result, unsupported};
use polyrail::Memory;

pub struct Mapping {
    pub memory: Memory,
    /// Set if the memory is another process's.
    pub import: Option<Import>,
}

impl Mapping {
    /// Where a buffer that the program says is in this memory is in this process.
    pub fn locate(&self, data: Data, length: usize) -> Result<*mut u8> {
        (self.import.as_ref()).map_or(Ok(data.0), |import| import.locate(data.0, length))
    }

    /// The first byte, as the program knows it.
    pub fn address(&self) -> *mut u8 {
        (self.import.as_ref()).map_or(self.memory.as_ptr(), Import::address)
    }

    pub fn pack(&self, export: bool, out: Out<Packed>, length: Out<usize>) -> Result {
        let key = match (&self.import, export) {
            (Some(_), _) => {
                return Err(unsupported(
                    "packing memory imported from another process; use its owner's key",
                ));
            }
            (None, true) => exported::export(&self.memory),
            (None, false) => self.memory.packed_key(),
        };
        length.put_if_wanted(key.len());
        out.put(|| Packed::new(&key))
    }
}
