//! What a suite or a part needs from the machine.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::{env, fmt, fs};

use crate::workspace::root;

/// One requirement. `cargo xtask setup` installs the Debian packages that these name.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// The superuser.
    Root,
    /// A program on `PATH`, and its Debian package.
    Program(&'static str, &'static str),
    /// A program on `PATH` that Debian does not ship.
    Tool(&'static str),
    /// A Cargo subcommand that the toolchain has. Rustup puts a stub on `PATH` even if it has not.
    Cargo(&'static str),
    /// A file under any of these names, and its Debian package.
    File(&'static [&'static str], &'static str),
    /// An installed Debian package.
    Debian(&'static str),
    /// An environment variable.
    Variable(&'static str),
    /// A path inside the `shared` folder beside the repository. Its absence never fails a run.
    Shared(&'static str),
}

impl Need {
    pub fn is_met(self) -> bool {
        match self {
            Self::Root => fs::metadata("/proc/self").is_ok_and(|me| me.uid() == 0),
            Self::Program(name, _) | Self::Tool(name) => env::var_os("PATH")
                .is_some_and(|path| env::split_paths(&path).any(|dir| dir.join(name).is_file())),
            Self::Cargo(name) => Command::new("cargo")
                .args([name, "--version"])
                .output()
                .is_ok_and(|output| output.status.success()),
            Self::File(paths, _) => paths.iter().any(|path| Path::new(path).exists()),
            Self::Debian(package) => Command::new("dpkg-query")
                .args(["--show", "--showformat=${db:Status-Status}", package])
                .output()
                .is_ok_and(|output| output.stdout.starts_with(b"installed")),
            Self::Variable(name) => env::var_os(name).is_some(),
            Self::Shared(path) => root().join("../shared").join(path).exists(),
        }
    }

    pub fn debian_package(self) -> Option<&'static str> {
        match self {
            Self::Program(_, package) | Self::File(_, package) | Self::Debian(package) => {
                Some(package)
            }
            Self::Root | Self::Tool(_) | Self::Cargo(_) | Self::Variable(_) | Self::Shared(_) => {
                None
            }
        }
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Root => f.write_str("root"),
            Self::Program(name, package) if name != package => write!(f, "{name} ({package})"),
            Self::Program(name, _)
            | Self::Tool(name)
            | Self::File(_, name)
            | Self::Debian(name) => f.write_str(name),
            Self::Cargo(name) => write!(f, "`cargo {name}`"),
            Self::Variable(name) => write!(f, "${name}"),
            Self::Shared(path) => write!(f, "../shared/{path}"),
        }
    }
}

/// Those of `needs` that this machine lacks.
pub fn unmet(needs: impl IntoIterator<Item = Need>) -> Vec<Need> {
    needs.into_iter().filter(|need| !need.is_met()).collect()
}

/// Fails, saying what `what` lacks, unless all of `needs` are met.
pub fn require(what: &str, needs: &[Need]) -> anyhow::Result<()> {
    let unmet = unmet(needs.iter().copied());
    anyhow::ensure!(unmet.is_empty(), "{what} needs {}", describe(&unmet));
    Ok(())
}

/// `needs` as a list for people.
pub fn describe(needs: &[Need]) -> String {
    let names: Vec<_> = needs.iter().map(Need::to_string).collect();
    names.join(", ")
}
