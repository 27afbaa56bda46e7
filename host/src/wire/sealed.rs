//! The wrapping of addresses and keys, which users carry around and can damage.
//!
//! | Bytes | Holds |
//! |---|---|
//! | 3 | what it is |
//! | 1 | the format's version |
//! | 2 | the whole length |
//! | 2 | the length's complement, because C callers pass no length and it must be right before use |
//! | any | the contents |
//! | 4 | a CRC-32 of all before |

use super::codec::Field;
use crate::{Error, ErrorKind, Result};

/// How many bytes state the whole length.
pub(crate) const SEAL_LENGTH: usize = 8;
const CHECKSUM_LENGTH: usize = 4;
const VERSION: u8 = 1;

pub(super) struct Seal {
    pub magic: [u8; 3],
    pub noun: &'static str,
}

impl Seal {
    pub fn wrap(&self, contents: &impl Field) -> Vec<u8> {
        let mut bytes = vec![0; SEAL_LENGTH];
        contents.write(&mut bytes);
        // Too long a length is stored as one that fails the checksum, never as a shorter valid one.
        let length = u16::try_from(bytes.len() + CHECKSUM_LENGTH).unwrap_or(u16::MAX);
        bytes[..3].copy_from_slice(&self.magic);
        bytes[3] = VERSION;
        bytes[4..6].copy_from_slice(&length.to_le_bytes());
        bytes[6..8].copy_from_slice(&(!length).to_le_bytes());
        crc32fast::hash(&bytes).write(&mut bytes);
        bytes
    }

    /// The whole length, from the first [`SEAL_LENGTH`] bytes.
    pub fn length(&self, bytes: &[u8]) -> Result<usize> {
        let Some(&[a, b, c, version, low, high, not_low, not_high]) = bytes.first_chunk() else {
            return Err(self.malformed("is cut short"));
        };
        if [a, b, c] != self.magic {
            return Err(
                self.malformed("is not Polyrail's; if it came from UCX, run both ends on Polyrail")
            );
        }
        if version != VERSION {
            return Err(self.malformed(&format!(
                "has format {version}, not {VERSION}; it is damaged or from a later Polyrail"
            )));
        }
        let length = usize::from(u16::from_le_bytes([low, high]));
        if [low, high] != [!not_low, !not_high] || length < SEAL_LENGTH + CHECKSUM_LENGTH {
            return Err(self.malformed("is damaged: its length is wrong"));
        }
        Ok(length)
    }

    /// The contents, and the bytes that held them. Any bytes after those are ignored.
    pub fn unwrap<'a, T: Field>(&self, bytes: &'a [u8]) -> Result<(T, &'a [u8])> {
        let whole = bytes
            .get(..self.length(bytes)?)
            .ok_or_else(|| self.malformed("is cut short"))?;
        let (covered, checksum) = whole.split_at(whole.len() - CHECKSUM_LENGTH);
        if checksum != crc32fast::hash(covered).to_le_bytes() {
            return Err(self.malformed("is damaged: its checksum is wrong"));
        }
        let contents = T::read(&mut &covered[SEAL_LENGTH..])
            .ok_or_else(|| self.malformed("is damaged: a field is wrong"))?;
        Ok((contents, whole))
    }

    fn malformed(&self, fault: &str) -> Error {
        Error::new(ErrorKind::Malformed, format!("the {} {fault}", self.noun))
    }
}
