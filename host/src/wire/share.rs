//! GPU memory that another process on its machine can copy from.

use super::codec::{Field, record};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Share {
    pub host: u64,
    /// The module that reaches the memory.
    pub module: String,
    /// That module's name for the allocation; empty if it cannot be mapped.
    pub handle: Vec<u8>,
    /// Where the bytes start in the allocation.
    pub offset: u64,
}

record!(Share {
    host,
    module,
    handle,
    offset
});

impl Share {
    pub fn pack(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.write(&mut bytes);
        bytes
    }

    pub fn unpack(mut bytes: &[u8]) -> Option<Self> {
        Self::read(&mut bytes)
    }
}
