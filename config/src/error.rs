//! Why settings could not be read or applied.

use std::io;
use std::path::PathBuf;

use crate::assignment::Origin;

/// A fault in the settings. Each message is one line that says where the fault is.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// A settings file or directory could not be read.
    #[error("cannot read the settings in {}: {cause}", path.display())]
    Unreadable {
        /// The file or directory.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A settings file is not well formed.
    #[error("{origin}: {cause}")]
    Malformed {
        /// The file and line.
        origin: Origin,
        /// What is wrong there.
        cause: String,
    },
    /// A value does not suit its setting.
    #[error("{origin}: {key} cannot be {value:?}: {cause}")]
    Invalid {
        /// Where the value was set.
        origin: Origin,
        /// The setting.
        key: String,
        /// The value as written, unless it is long enough to be a secret.
        value: String,
        /// What is wrong with it.
        cause: String,
    },
    /// The program set a key that it cannot set.
    #[error("{0}")]
    Unknown(String),
    /// A module declared a setting that cannot work.
    #[error("it declares the setting {key:?}, {cause}")]
    Declaration {
        /// The setting.
        key: String,
        /// What is wrong with it.
        cause: String,
    },
}
