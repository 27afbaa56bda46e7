//! The note that [`export_plugin!`](crate::export_plugin) leaves in a plugin's file.

use crate::abi::NOTE_TRANSPORTS;

const OWNER: &[u8] = b"Polyrail\0";

/// An ELF note whose text takes `N` bytes, padding included.
#[doc(hidden)]
#[repr(C, align(4))]
pub struct Note<const N: usize> {
    lengths_and_type: [u32; 3],
    owner: [u8; OWNER.len().next_multiple_of(4)],
    text: [u8; N],
}

impl<const N: usize> Note<N> {
    pub const fn new(text: &str) -> Self {
        Self {
            lengths_and_type: [OWNER.len() as u32, text.len() as u32, NOTE_TRANSPORTS],
            owner: padded(OWNER),
            text: padded(text.as_bytes()),
        }
    }
}

const fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    let mut padded = [0; N];
    padded.split_at_mut(bytes.len()).0.copy_from_slice(bytes);
    padded
}
