//! Finding the candidates for each module, without opening any.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::{env, fs};

use polyrail_config::{Config, KNOWN_MODULES};

use crate::driver::TrustedEntry;
use crate::dylib;

/// The library directory under the prefix, which `cargo xtask install --libdir` sets.
const LIBDIR: &str = match option_env!("POLYRAIL_LIBDIR") {
    Some(dir) => dir,
    None => "lib",
};

/// Somewhere that a module can come from.
pub enum Candidate {
    /// A file in a directory of `plugin_path`.
    Added(PathBuf),
    /// A file in the installation's own directory.
    Installed(PathBuf),
    BuiltIn(TrustedEntry),
}

impl Candidate {
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Added(path) | Self::Installed(path) => Some(path),
            Self::BuiltIn(_) => None,
        }
    }
}

pub struct Found {
    /// Polyrail's own modules, even those with no candidate, and then the others by name.
    pub modules: Vec<(String, Vec<Candidate>)>,
    pub directories: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

pub fn find(config: &Config, builtins: &[(&str, TrustedEntry)]) -> Found {
    let known = KNOWN_MODULES.iter().map(|(name, _)| *name);
    let mut modules: BTreeMap<_, _> = known
        .clone()
        .map(|name| (name.to_owned(), Vec::new()))
        .collect();
    let mut warnings = Vec::new();
    let own = own_directory();
    let mut directories = Vec::new();
    for given in config.paths("plugin_path").iter().chain(&own) {
        let dir = given.canonicalize().unwrap_or_else(|_| given.clone());
        if directories.contains(&dir) {
            continue;
        }
        let is_own = own.as_ref().is_some_and(|own| own == given || *own == dir);
        let candidate = if is_own {
            Candidate::Installed
        } else {
            Candidate::Added
        };
        match plugins_in(&dir) {
            Ok(plugins) => {
                for (name, path) in plugins {
                    modules.entry(name).or_default().push(candidate(path));
                }
            }
            Err(error) if is_own && error.kind() == ErrorKind::NotFound => {}
            Err(error) => warnings.push(format!(
                "cannot search {} for plugins: {error}",
                dir.display()
            )),
        }
        directories.push(dir);
    }
    for &(name, entry) in builtins {
        modules
            .entry(name.to_owned())
            .or_default()
            .push(Candidate::BuiltIn(entry));
    }
    let mut modules = Vec::from_iter(modules);
    modules.sort_by_key(|(name, _)| {
        known
            .clone()
            .position(|known| known == name)
            .unwrap_or(usize::MAX)
    });
    Found {
        modules,
        directories,
        warnings,
    }
}

/// The modules that are installed and allowed, whether or not they could start on this machine.
/// None of them is run.
pub fn installed(config: &Config, builtins: &[(&str, TrustedEntry)]) -> Vec<String> {
    let is_sound = |candidate: &Candidate| match candidate {
        Candidate::BuiltIn(_) => true,
        Candidate::Added(path) if config.policy().forbids_location(path).is_some() => false,
        Candidate::Added(path) | Candidate::Installed(path) => dylib::Checked::new(path).is_ok(),
    };
    let modules = find(config, builtins).modules.into_iter();
    modules
        .filter(|(name, _)| crate::Filter::modules(config).objection(&[name]).is_none())
        .filter_map(|(name, candidates)| candidates.iter().any(is_sound).then_some(name))
        .collect()
}

/// The `<name>` of `libpolyrail_<name>.so`.
pub fn module_name(path: &Path) -> Option<&str> {
    let file = path.file_name()?.to_str()?;
    let name = file.strip_prefix("libpolyrail_")?.strip_suffix(".so")?;
    (!name.is_empty()).then_some(name)
}

fn plugins_in(dir: &Path) -> io::Result<Vec<(String, PathBuf)>> {
    let mut plugins = Vec::new();
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        plugins.extend(module_name(&path).map(|name| (name.to_owned(), path.clone())));
    }
    Ok(plugins)
}

/// The installation's plugin directory, found from where this code runs, so that a prefix can be moved or reached through a link.
pub fn own_directory() -> Option<PathBuf> {
    let Some(library) = dylib::running_library() else {
        let program = env::current_exe().ok()?;
        return Some(program.parent()?.parent()?.join(LIBDIR).join("polyrail"));
    };
    let library = library.canonicalize().ok()?;
    let dir = library.parent()?;
    if dir.ends_with("polyrail/ucx") {
        return dir.parent().map(Path::to_owned);
    }
    Some(dir.join("polyrail"))
}
