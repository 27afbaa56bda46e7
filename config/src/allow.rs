//! Allow lists in UCX's syntax.

use std::fmt;
use std::str::FromStr;

use globset::{Glob, GlobMatcher};

use crate::suggest::{is_slip, nearest};

/// `all`, `none`, `a,b` (only these) or `^a,b` (all but these). Items may be globs, and letter
/// case and spacing do not matter.
#[derive(Clone, Debug)]
pub struct AllowList {
    excludes: bool,
    items: Vec<Item>,
}

#[derive(Clone, Debug)]
struct Item {
    text: String,
    /// Absent for a plain name, which spares compiling a pattern at start.
    glob: Option<GlobMatcher>,
}

impl Item {
    fn parse(text: &str) -> Result<Self, String> {
        let glob = text.contains(['*', '?', '[']).then(|| Glob::new(text));
        let glob = glob.transpose().map_err(|error| error.to_string())?;
        Ok(Self {
            text: text.to_owned(),
            glob: glob.map(|glob| glob.compile_matcher()),
        })
    }

    fn matches(&self, name: &str) -> bool {
        let name = name.to_lowercase();
        match &self.glob {
            Some(glob) => glob.is_match(name),
            None => self.text == name,
        }
    }
}

impl AllowList {
    /// Whether the list lets `name` through.
    pub fn allows(&self, name: &str) -> bool {
        self.allows_any(&[name])
    }

    /// Whether the list lets through a thing that goes by any of `names`.
    #[doc(hidden)]
    pub fn allows_any(&self, names: &[&str]) -> bool {
        let listed = |name: &&str| self.items.iter().any(|item| item.matches(name));
        names.iter().any(listed) != self.excludes
    }

    /// Whether the list names what it leaves out (`^a,b`, and `all`) rather than what it allows.
    #[doc(hidden)]
    pub fn excludes(&self) -> bool {
        self.excludes
    }

    /// The plain names that it allows.
    #[doc(hidden)]
    pub fn wanted(&self) -> impl Iterator<Item = &str> {
        let plain = |item: &&Item| item.glob.is_none() && !self.excludes;
        self.items.iter().filter(plain).map(|item| &*item.text)
    }

    /// Whether it allows nothing but, at most, some of `names`.
    #[doc(hidden)]
    pub fn is_within(&self, names: &[&str]) -> bool {
        !self.excludes && self.items.iter().all(|item| names.contains(&&*item.text))
    }

    /// Like [`unmatched`](Self::unmatched), with the precautions too.
    #[doc(hidden)]
    pub fn idle(&self, noun: &str, valid: &[&str]) -> Vec<String> {
        self.report(noun, valid, |_| true)
    }

    /// One line for each item that matches none of the `valid` names of a `noun`, with the
    /// nearest of them. A glob after `^` is a precaution, and need not match.
    #[doc(hidden)]
    pub fn unmatched(&self, noun: &str, valid: &[&str]) -> Vec<String> {
        self.report(noun, valid, |item| item.glob.is_none() || !self.excludes)
    }

    /// Like [`unmatched`](Self::unmatched) when only some valid names are known: it reports just
    /// the items that look like a slip for one of them.
    #[doc(hidden)]
    pub fn misspelt(&self, noun: &str, valid: &[&str]) -> Vec<String> {
        self.report(noun, valid, |item| {
            item.glob.is_none() && valid.iter().any(|name| is_slip(&item.text, name))
        })
    }

    fn report(&self, noun: &str, valid: &[&str], suspect: impl Fn(&Item) -> bool) -> Vec<String> {
        let matches_nothing = |item: &&Item| !valid.iter().any(|name| item.matches(name));
        let line = |Item { text, .. }: &Item| {
            let keywords = ["all", "none"]
                .into_iter()
                .filter(|word| is_slip(text, word));
            match nearest(text, valid.iter().copied().chain(keywords)) {
                Some(name) => format!("{text:?} matches no {noun}; did you mean {name:?}?"),
                None => format!("{text:?} matches no {noun}; there are none"),
            }
        };
        let items = self.items.iter().filter(matches_nothing);
        items.filter(|item| suspect(item)).map(line).collect()
    }
}

/// The lower-case items of a list, which commas or spaces separate.
pub(crate) fn words(text: &str) -> Vec<String> {
    text.split(|c: char| c == ',' || c.is_whitespace())
        .filter(|word| !word.is_empty())
        .map(str::to_lowercase)
        .collect()
}

/// Whether a list starts with `^`, and its items.
pub(crate) fn split(text: &str) -> Result<(bool, Vec<String>), String> {
    let excludes = text.trim_start().starts_with('^');
    if !excludes && text.contains('^') {
        return Err(
            "a list names either what is allowed (a,b) or, after a leading ^, what is not (^a,b)"
                .to_owned(),
        );
    }
    if text.contains([';', '"', '\'', '{', '}']) {
        return Err("write plain names with commas between them, such as a,b".to_owned());
    }
    Ok((excludes, words(&text.replace('^', " "))))
}

impl FromStr for AllowList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (mut excludes, mut words) = split(text)?;
        words.retain(|word| word != "none");
        if words.iter().any(|word| word == "all") {
            excludes = !excludes;
            words.clear();
        }
        let items = words.iter().map(|word| Item::parse(word));
        Ok(Self {
            excludes,
            items: items.collect::<Result<_, _>>()?,
        })
    }
}

impl fmt::Display for AllowList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let items: Vec<_> = self.items.iter().map(|item| item.text.as_str()).collect();
        match (self.excludes, items.is_empty()) {
            (true, true) => f.write_str("all"),
            (false, true) => f.write_str("none"),
            (true, false) => write!(f, "^{}", items.join(",")),
            (false, false) => f.write_str(&items.join(",")),
        }
    }
}
