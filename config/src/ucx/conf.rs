//! Finding and reading `ucx.conf`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use globset::GlobBuilder;
use ini_core::{Item, Parser};

use super::machine;
use crate::assignment::Origin;
use crate::error::ConfigError;

/// `ucx_info -f`, from which many such files start, prints about a seventh of this.
const MOST_BYTES: u64 = 1 << 20;

/// The library directory under the prefix, which `cargo xtask install --libdir` sets.
const LIBDIR: &str = match option_env!("POLYRAIL_LIBDIR") {
    Some(dir) => dir,
    None => "lib",
};

/// A setting as a file or the environment gives it: its whole name, its value and its origin.
pub type Line = (String, String, Origin);

/// The system's directory, that of the UCX which the job would have used, and Polyrail's prefix's.
pub fn installed_directories(library_path: Option<&str>) -> Vec<PathBuf> {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let files = || {
        maps.lines().filter_map(|line| {
            let (start, end) = line.split_once(' ')?.0.split_once('-')?;
            let address = |text| usize::from_str_radix(text, 16).ok();
            let file = Path::new(&line[line.find('/')?..]);
            Some((address(start)?..address(end)?, file))
        })
    };
    let is_libucs = |file: &Path| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("libucs.so")
    };
    let loaded = files().map(|(_, file)| file.to_owned());
    let searched = library_path.into_iter().flat_map(|path| path.split(':'));
    let searched = searched.map(|dir| Path::new(dir).join("libucs.so.0"));
    let ucx = (loaded.filter(|file| is_libucs(file)))
        .chain(searched.filter(|file| file.is_absolute() && file.exists()))
        .find(|file| {
            !file
                .parent()
                .is_some_and(|dir| dir.ends_with("polyrail/ucx"))
        });

    let here = installed_directories as *const () as usize;
    let own = files().find(|(range, _)| range.contains(&here));
    let prefixes = [ucx.as_deref(), own.map(|(_, file)| file)].map(|file| prefix_of(file?));
    let prefixes = [Path::new("/")]
        .into_iter()
        .chain(prefixes.into_iter().flatten());
    prefixes.map(|prefix| prefix.join("etc/ucx")).collect()
}

fn prefix_of(file: &Path) -> Option<&Path> {
    let dir = file.parent()?;
    match dir.ends_with("polyrail/ucx") {
        true => dir.ancestors().nth(2 + Path::new(LIBDIR).iter().count()),
        false => dir.parent(),
    }
}

/// Adds the settings of a file, if it exists. As in UCX, a file that cannot be opened or a line
/// that makes no sense stops nothing; here it draws a warning.
pub fn read(
    path: &Path,
    lines: &mut Vec<Line>,
    warnings: &mut Vec<String>,
) -> Result<(), ConfigError> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes));
    let unreadable = |cause| ConfigError::Unreadable {
        path: path.to_owned(),
        cause,
    };
    match read {
        Ok(length) if length as u64 > MOST_BYTES => {
            return Err(unreadable(io::Error::other("it is larger than 1 MiB")));
        }
        Ok(_) if bytes.contains(&0) => {
            let cause = io::Error::other("it is not UTF-8 text; save it as UTF-8");
            warnings.push(unreadable(cause).to_string());
        }
        Ok(_) => parse(&String::from_utf8_lossy(&bytes), path, lines, warnings),
        // A folder that this user may not enter, such as another's home, tells of no file.
        Err(error) if error.kind() == ErrorKind::NotFound || path.symlink_metadata().is_err() => {}
        Err(error) => warnings.push(unreadable(error).to_string()),
    }
    Ok(())
}

fn parse(text: &str, path: &Path, lines: &mut Vec<Line>, warnings: &mut Vec<String>) {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let mut applies = true;
    for (index, line) in text.split(['\n', '\r']).enumerate() {
        let origin = Origin::File {
            path: path.display().to_string(),
            line: index + 1,
        };
        let mut items = Parser::new(without_comment(line)).auto_trim(true);
        let (name, value) = match items.find(|item| *item != Item::SectionEnd) {
            None => continue,
            Some(Item::Section(_)) => {
                applies = true;
                continue;
            }
            Some(Item::Property(name, Some(value))) => (name, value),
            Some(Item::Property(line, None)) => line.split_once(':').unwrap_or_default(),
            Some(_) => ("", ""),
        };
        let name = name.trim();
        if let Some(fact) = machine::fact(name) {
            let pattern = GlobBuilder::new(value.trim())
                .case_insensitive(true)
                .build();
            applies &= pattern.is_ok_and(|pattern| pattern.compile_matcher().is_match(fact));
        } else if !name.to_uppercase().contains("UCX_") || name.contains(' ') {
            warnings.push(format!(
                "{origin}: this line is passed over; a line reads UCX_NAME=value or [section]"
            ));
        } else if applies {
            lines.push((name.to_owned(), value.to_owned(), origin));
        }
    }
}

/// A comment starts a line, or follows a space.
fn without_comment(line: &str) -> &str {
    let starts = |&(at, _): &(usize, &str)| {
        line[..at]
            .chars()
            .next_back()
            .is_none_or(char::is_whitespace)
    };
    let comment = line.match_indices([';', '#']).find(starts);
    line[..comment.map_or(line.len(), |(at, _)| at)].trim()
}
