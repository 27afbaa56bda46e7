//! Addresses and keys as text, and in serde's formats.

use crate::{Address, Error, ErrorKind, Memory, RemoteKey, Result};
use std::{fmt, ops::Deref, str::FromStr};

/// A key to a [`Memory`] on its way to a peer, whose [`Worker::remote_key`](crate::Worker::remote_key)
/// opens it. Its text is hexadecimal.
///
/// ```
/// # let context = polyrail::Context::new()?;
/// # let worker = polyrail::Worker::new(&context)?;
/// let memory = context.allocate(64, polyrail::Permissions::READ)?;
/// let text = memory.key().to_string();
/// let key: polyrail::PackedKey = text.parse()?;
/// assert_eq!(worker.remote_key(&key)?.len(), 64);
/// # Ok::<(), polyrail::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct PackedKey(Vec<u8>);

impl Memory {
    /// As [`packed_key`](Self::packed_key), in a type that can be printed, parsed and serialized.
    pub fn key(&self) -> PackedKey {
        PackedKey(self.packed_key())
    }
}

impl PackedKey {
    /// Checks the bytes of [`Memory::packed_key`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        RemoteKey::repack(bytes).map(Self)
    }

    /// Its bytes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl From<&RemoteKey> for PackedKey {
    fn from(key: &RemoteKey) -> Self {
        Self(key.pack())
    }
}

impl Deref for PackedKey {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for PackedKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("PackedKey").finish_non_exhaustive()
    }
}

/// The text of its [`PackedKey`].
impl fmt::Display for RemoteKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        PackedKey::from(self).fmt(formatter)
    }
}

/// Text that has been through a file or a mail may have gained spaces, line ends and a byte order mark.
fn unhex(what: &str, text: &str) -> Result<Vec<u8>> {
    let digits = text.replace(|it: char| it.is_whitespace() || it == '\u{feff}', "");
    hex::decode(digits).map_err(|error| {
        let text = format!("the text of {what} is pairs of hexadecimal digits: {error}");
        Error::new(ErrorKind::Malformed, text)
    })
}

macro_rules! as_text {
    ($name:ident, $what:literal) => {
        /// Hexadecimal text, which holds the same secret as the bytes.
        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.write_str(&hex::encode(self.as_bytes()))
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                Self::from_bytes(&unhex($what, text)?)
            }
        }

        /// Text in formats that people read, and bytes in the others.
        #[cfg(feature = "serde")]
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
                match output.is_human_readable() {
                    true => output.collect_str(self),
                    false => self.as_bytes().serialize(output),
                }
            }
        }

        #[cfg(feature = "serde")]
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                match input.is_human_readable() {
                    true => String::deserialize(input)?.parse(),
                    false => Self::from_bytes(&Vec::deserialize(input)?),
                }
                .map_err(serde::de::Error::custom)
            }
        }
    };
}

as_text!(Address, "an address");
as_text!(PackedKey, "a key");
