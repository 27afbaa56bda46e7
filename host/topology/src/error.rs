//! Why a topology could not be read.

use std::io;
use std::path::PathBuf;

/// A topology file that cannot be used. Gaps in the running kernel's sysfs are never errors.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file could not be opened or read.
    #[error("cannot read topology file {}: {cause}", file.display())]
    Unreadable {
        /// The file.
        file: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// One line of the file is wrong.
    #[error("{}: line {line}: {problem}", file.display())]
    Malformed {
        /// The file.
        file: PathBuf,
        /// The line, counted from 1.
        line: usize,
        /// What is wrong there.
        problem: String,
    },
    /// The file as a whole is too large or of the wrong kind.
    #[error("{}: {problem}", file.display())]
    Refused {
        /// The file.
        file: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
}

/// Text that is not a [`BusId`](crate::BusId) or a [`CpuSet`](crate::CpuSet).
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{found:?} is not {expected}")]
pub struct SyntaxError {
    found: String,
    expected: &'static str,
}

impl SyntaxError {
    pub(crate) fn new(found: &str, expected: &'static str) -> Self {
        let found = found.chars().take(60).collect();
        Self { found, expected }
    }
}
