//! Values, checked against their setting's kind.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fmt};

use crate::allow::{self, AllowList};
use crate::assignment::{Assignment, Origin, Written};
use crate::error::ConfigError;
use crate::quantity::{self, BYTES, NANOSECONDS, PLAIN};
use crate::setting::Kind;
use crate::suggest::nearest;

/// A setting's value. It displays in a form that can be set again.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Value {
    /// Of [`Kind::Bool`].
    Bool(bool),
    /// Of [`Kind::Integer`] and [`Kind::Count`].
    Integer(u64),
    /// Of [`Kind::Size`]: `None` is `auto` and `u64::MAX` is `inf`.
    Size(Option<u64>),
    /// Of [`Kind::Duration`]; `inf` is `u64::MAX` nanoseconds, which an `Instant` can still add.
    Duration(Duration),
    /// Of [`Kind::Text`] and [`Kind::Choice`].
    Text(String),
    /// Of [`Kind::Paths`].
    Paths(Vec<PathBuf>),
    /// Of [`Kind::Names`], in lower case.
    Names(Vec<String>),
    /// Of [`Kind::AllowList`].
    List(AllowList),
}

impl Assignment {
    /// Reads the value for the setting `key`.
    pub(crate) fn parse(&self, key: &str, kind: &Kind) -> Result<Value, ConfigError> {
        read(self, kind).map_err(|cause| ConfigError::Invalid {
            origin: self.origin.clone(),
            key: key.to_owned(),
            value: quotable(self.value.joined()),
            cause,
        })
    }
}

/// No slip of the hand is as long as a private key, which must reach no log or bug report.
fn quotable(value: String) -> String {
    match value.chars().count() {
        length @ 64.. => format!("(a text of {length} characters)"),
        _ => value,
    }
}

pub(crate) fn read(assignment: &Assignment, kind: &Kind) -> Result<Value, String> {
    let joined = assignment.value.joined();
    let text = joined.trim();
    let word = text.to_lowercase();
    let amount = |units, expected: &str| match word.as_str() {
        "inf" if units != PLAIN => Ok(u64::MAX),
        _ => quantity::parse(text, units).ok_or_else(|| format!("expected {expected}")),
    };
    Ok(match kind {
        Kind::Paths => Value::Paths(paths(assignment)),
        Kind::Names => Value::Names(names(text)?),
        Kind::AllowList if text.is_empty() && matches!(assignment.value, Written::One(_)) => {
            return Err("an empty list could mean either; write all or none".to_owned());
        }
        Kind::AllowList => Value::List(text.parse()?),
        _ if matches!(assignment.value, Written::Array(_)) => {
            return Err("expected one value, not an array".to_owned());
        }
        Kind::Bool => Value::Bool(match word.as_str() {
            "true" | "yes" | "y" | "on" | "1" => true,
            "false" | "no" | "n" | "off" | "0" => false,
            _ => return Err("expected true or false".to_owned()),
        }),
        Kind::Integer => Value::Integer(amount(PLAIN, "a whole number, such as 4")?),
        Kind::Count => match amount(PLAIN, "a whole number from 1")? {
            0 => return Err("expected a whole number from 1".to_owned()),
            count => Value::Integer(count),
        },
        Kind::Size if word == "auto" => Value::Size(None),
        Kind::Size => Value::Size(Some(amount(
            BYTES,
            "a size such as 4096, 64k or 1.5 MiB, or auto or inf",
        )?)),
        Kind::Duration => Value::Duration(Duration::from_nanos(amount(
            NANOSECONDS,
            "a time such as 250ms, 15 s or 2 min, or inf",
        )?)),
        Kind::Text => Value::Text(text.to_owned()),
        Kind::Choice(words) => Value::Text(choice(&word, words)?),
    })
}

fn choice(word: &str, words: &str) -> Result<String, String> {
    let words: Vec<_> = words.split('|').map(str::trim).collect();
    match nearest(word, words.iter().copied()).unwrap_or_default() {
        found if found.eq_ignore_ascii_case(word) => Ok(found.to_owned()),
        near => Err(format!(
            "expected one of {}; did you mean {near:?}?",
            words.join(", ")
        )),
    }
}

fn names(text: &str) -> Result<Vec<String>, String> {
    let (excludes, mut names) = allow::split(text)?;
    if excludes || names.iter().any(|name| name == "all" || name.contains('*')) {
        return Err("expected plain names, without ^, * or all".to_owned());
    }
    names.retain(|name| name != "none");
    Ok(names)
}

/// A path in a file is relative to that file, since programs start anywhere.
fn paths(assignment: &Assignment) -> Vec<PathBuf> {
    let items: Vec<&str> = match &assignment.value {
        Written::One(text) => text.split([':', ',']).collect(),
        Written::Array(items) => items.iter().map(String::as_str).collect(),
    };
    let base = match &assignment.origin {
        Origin::File { path, .. } => Path::new(path).parent(),
        _ => None,
    };
    let resolve = |item: &str| match item.strip_prefix("~/").zip(env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => base.unwrap_or(Path::new("")).join(item),
    };
    let items = items.into_iter().map(str::trim);
    items.filter(|item| !item.is_empty()).map(resolve).collect()
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let amount = |amount, units| match amount {
            u64::MAX => "inf".to_owned(),
            _ => quantity::show(amount, units),
        };
        f.write_str(&match self {
            Self::Bool(value) => value.to_string(),
            Self::Integer(value) => value.to_string(),
            Self::Size(None) => "auto".to_owned(),
            Self::Size(Some(bytes)) => amount(*bytes, BYTES),
            Self::Duration(time) => {
                amount(time.as_nanos().try_into().unwrap_or(u64::MAX), NANOSECONDS)
            }
            Self::Text(text) => text.clone(),
            Self::Paths(paths) => {
                let paths: Vec<_> = paths.iter().map(|path| path.to_string_lossy()).collect();
                paths.join(":")
            }
            Self::Names(names) => names.join(","),
            Self::List(list) => list.to_string(),
        })
    }
}
