//! GPU memory, and how another process on its machine can copy from it.

use super::codec::{Field, record};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Share {
    pub host: u64,
    /// The module that reaches the memory.
    pub module: String,
    /// That module's name for each allocation.
    pub handles: Vec<Vec<u8>>,
    /// The bytes, in order. There are none if they cannot be mapped.
    pub pieces: Vec<SharedPiece>,
}

record!(Share {
    host,
    module,
    handles,
    pieces
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SharedPiece {
    /// An index into the handles.
    pub allocation: u16,
    /// Where it starts in the allocation.
    pub offset: u64,
    pub length: u64,
}

impl Field for SharedPiece {
    fn write(&self, output: &mut impl super::codec::Sink) {
        self.allocation.write(output);
        self.offset.write(output);
        self.length.write(output);
    }

    fn read(input: &mut &[u8]) -> Option<Self> {
        Some(Self {
            allocation: Field::read(input)?,
            offset: Field::read(input)?,
            length: Field::read(input)?,
        })
    }
}

impl Share {
    /// The longest that leaves room for the rest of an offer, whose length has 16 bits.
    pub const LONGEST: usize = 60 << 10;
    /// The bytes that each piece takes, and each handle besides its own.
    pub const OVERHEADS: (usize, usize) = (18, 2);

    /// Takes the handles and pieces, and leaves the word that the memory is a GPU's.
    pub fn take(&mut self) -> Self {
        Self {
            host: self.host,
            module: self.module.clone(),
            handles: std::mem::take(&mut self.handles),
            pieces: std::mem::take(&mut self.pieces),
        }
    }

    pub fn pack(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.write(&mut bytes);
        bytes
    }

    pub fn unpack(mut bytes: &[u8]) -> Option<Self> {
        Self::read(&mut bytes)
    }
}
