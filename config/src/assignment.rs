//! A value as someone wrote it, before its setting's kind is known.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Origin {
    /// Nobody set it.
    Default,
    /// A line of a settings file.
    File {
        /// The file.
        path: String,
        /// The line, counted from 1.
        line: usize,
    },
    /// The environment variable of this name.
    Variable(String),
    /// A call by the program.
    Program,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::File { path, line } => write!(f, "{path}:{line}"),
            Self::Variable(name) => f.write_str(name),
            Self::Program => f.write_str("the program"),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Written {
    One(String),
    Array(Vec<String>),
}

impl Written {
    pub fn joined(&self) -> String {
        match self {
            Self::One(text) => text.clone(),
            Self::Array(items) => items.join(","),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Assignment {
    /// The key as written; for a variable, without `POLYRAIL_`.
    pub key: String,
    pub value: Written,
    pub origin: Origin,
    /// The UCX setting that it was translated from.
    pub ucx: Option<String>,
}

impl Assignment {
    pub fn new(key: &str, value: &str, origin: Origin) -> Self {
        Self {
            key: key.to_owned(),
            value: Written::One(value.to_owned()),
            origin,
            ucx: None,
        }
    }

    pub fn name(&self) -> String {
        flat_name(&self.key)
    }
}

/// The one spelling that a key's file, variable and program forms share.
pub(crate) fn flat_name(key: &str) -> String {
    let name = key.trim().to_lowercase().replace(['.', '-'], "_");
    // TOML cannot make `modules` both a list and the table that holds `required`.
    if name == "modules_allow" {
        return "modules".to_owned();
    }
    name
}
