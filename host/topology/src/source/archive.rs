//! A sysfs snapshot packed as `.tar.bz2`, read in memory so that nothing is written to disk.

use std::collections::BTreeMap;
use std::io::{self, Read};

use super::tree::{MAX_ATTRIBUTE_BYTES, Tree};
use super::{Fault, MAX_FILE_BYTES};

enum Entry {
    File(String),
    Link(String),
}

pub(super) struct Archive(BTreeMap<String, Entry>);

impl Archive {
    pub(super) fn unpack(packed: &[u8]) -> Result<Self, Fault> {
        let mut stream = bzip2_rs::DecoderReader::new(packed).take(MAX_FILE_BYTES + 1);
        let entries = read_entries(&mut stream);
        if stream.limit() == 0 {
            return Err(Fault::too_large());
        }
        entries
            .map(Self)
            .map_err(|error| Fault::whole(format!("is not a whole .tar.bz2 archive: {error}")))
    }
}

fn read_entries(stream: &mut impl Read) -> io::Result<BTreeMap<String, Entry>> {
    let mut entries = BTreeMap::new();
    for entry in tar::Archive::new(stream).entries()? {
        let mut entry = entry?;
        if entry.size() > MAX_FILE_BYTES {
            return Err(io::Error::other(Fault::too_large().problem));
        }
        let path = String::from_utf8_lossy(&entry.path_bytes())
            .trim_start_matches("./")
            .to_owned();
        let kind = entry.header().entry_type();
        if kind.is_symlink() {
            let target = entry.link_name_bytes().unwrap_or_default();
            entries.insert(
                path,
                Entry::Link(String::from_utf8_lossy(&target).into_owned()),
            );
        } else if kind.is_file() && entry.size() <= MAX_ATTRIBUTE_BYTES {
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes)?;
            if let Ok(text) = String::from_utf8(bytes) {
                entries.insert(path, Entry::File(text));
            }
        }
    }
    Ok(entries)
}

impl Tree for Archive {
    fn read(&self, path: &str) -> Option<String> {
        match self.0.get(path)? {
            Entry::File(text) => Some(text.clone()),
            Entry::Link(_) => None,
        }
    }

    fn link(&self, path: &str) -> Option<String> {
        match self.0.get(path)? {
            Entry::Link(target) => Some(target.clone()),
            Entry::File(_) => None,
        }
    }

    fn list(&self, path: &str) -> Vec<String> {
        let prefix = if path.is_empty() {
            String::new()
        } else {
            format!("{path}/")
        };
        let below = self
            .0
            .range(prefix.clone()..)
            .map_while(|(path, _)| path.strip_prefix(&prefix));
        let mut names: Vec<&str> = below.filter_map(|rest| rest.split('/').next()).collect();
        names.sort_unstable();
        names.dedup();
        names.into_iter().map(str::to_owned).collect()
    }
}
