//! Read access to a sysfs tree, wherever it is kept.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

/// Longer than any attribute that is read here.
pub(super) const MAX_ATTRIBUTE_BYTES: u64 = 64 << 10;

/// Paths are relative and use `/`. Whatever cannot be read is absent.
pub(super) trait Tree {
    /// The contents of a file.
    fn read(&self, path: &str) -> Option<String>;
    /// The target of a symbolic link, as written.
    fn link(&self, path: &str) -> Option<String>;
    /// The names in a folder, sorted.
    fn list(&self, path: &str) -> Vec<String>;

    /// A file that holds one value.
    fn value<T: std::str::FromStr>(&self, path: &str) -> Option<T> {
        // Old kernels end some attributes with a NUL.
        self.read(path)?
            .trim_matches(['\n', '\r', ' ', '\0'])
            .parse()
            .ok()
    }

    /// The numbers of the entries called `prefix` and a number, in rising order.
    fn numbered(&self, path: &str, prefix: &str) -> Vec<u32> {
        let names = self.list(path);
        let mut numbers: Vec<u32> = names
            .iter()
            .filter_map(|name| name.strip_prefix(prefix)?.parse().ok())
            .collect();
        numbers.sort_unstable();
        numbers
    }
}

/// The live sysfs, or a copy of it on disk.
pub(super) struct Folder<'a>(pub &'a Path);

impl Tree for Folder<'_> {
    fn read(&self, path: &str) -> Option<String> {
        let mut text = String::with_capacity(256);
        let file = File::open(self.0.join(path)).ok()?;
        file.take(MAX_ATTRIBUTE_BYTES)
            .read_to_string(&mut text)
            .ok()?;
        Some(text)
    }

    fn link(&self, path: &str) -> Option<String> {
        fs::read_link(self.0.join(path))
            .ok()?
            .into_os_string()
            .into_string()
            .ok()
    }

    fn list(&self, path: &str) -> Vec<String> {
        let entries = fs::read_dir(self.0.join(path))
            .into_iter()
            .flatten()
            .flatten();
        let mut names: Vec<String> = entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect();
        names.sort_unstable();
        names
    }
}

/// The part of a tree below a prefix that ends in `/`, or is empty.
pub(super) struct Below<'a, T>(pub &'a T, pub String);

impl<T: Tree> Tree for Below<'_, T> {
    fn read(&self, path: &str) -> Option<String> {
        self.0.read(&format!("{}{path}", self.1))
    }

    fn link(&self, path: &str) -> Option<String> {
        self.0.link(&format!("{}{path}", self.1))
    }

    fn list(&self, path: &str) -> Vec<String> {
        self.0.list(&format!("{}{path}", self.1))
    }
}
