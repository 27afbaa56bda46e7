//! An installation made from what Cargo has built.

use crate::Limited;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

/// A path from the top of the repository.
pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

/// A file of the build that this test is part of.
#[track_caller]
pub fn built(name: &str) -> PathBuf {
    let test = std::env::current_exe().unwrap();
    let file = test.ancestors().nth(2).unwrap().join(name);
    assert!(file.exists(), "{name} is not built; use `cargo xtask test`");
    file
}

/// The command, libucp with its companions, and some plugins, in a folder that anyone may read.
pub struct Prefix(TempDir);

impl Prefix {
    /// With shm, tcp and these further modules.
    pub fn with(modules: &[&str]) -> Self {
        Self::from(built, modules)
    }

    /// The same from the release build, which the suite must have made.
    pub fn optimised(modules: &[&str]) -> Self {
        Self::from(|name| built(&format!("../release/{name}")), modules)
    }

    fn from(built: impl Fn(&str) -> PathBuf, modules: &[&str]) -> Self {
        let prefix = Self(tempfile::tempdir().unwrap());
        fs::set_permissions(prefix.0.path(), fs::Permissions::from_mode(0o755)).unwrap();
        prefix.install(&built("polyrail"), "bin/polyrail");
        for module in ["shm", "tcp"].iter().chain(modules) {
            let file = format!("libpolyrail_{module}.so");
            prefix.install(&built(&file), &format!("lib/polyrail/{file}"));
        }
        for name in ["ucp", "ucs", "ucm", "uct"] {
            let file = built(&format!("lib{name}.so"));
            prefix.install(&file, &format!("lib/polyrail/ucx/lib{name}.so.0"));
        }
        prefix
    }

    /// Copies a file in. Another process does it, lest a fork here inherit it open for writing.
    pub fn install(&self, file: &Path, to: &str) {
        let mut install = Command::new("install");
        install
            .arg("-D")
            .args([file, &self.path(to)])
            .succeeds_within(120);
    }

    /// A path inside it.
    pub fn path(&self, inside: &str) -> PathBuf {
        self.0.path().join(inside)
    }

    /// `polyrail` with these space-separated arguments, on loopback only.
    pub fn polyrail(&self, arguments: &str) -> Command {
        let mut command = Command::new(self.path("bin/polyrail"));
        command
            .args(arguments.split(' '))
            .env("UCX_NET_DEVICES", "lo");
        command
    }

    /// Builds a C program of the repository into the prefix. `compiler` may have flags, which
    /// follow the source.
    pub fn compile(&self, compiler: &str, source: &str) -> PathBuf {
        let program = self.0.path().join(Path::new(source).file_stem().unwrap());
        let mut words = compiler.split(' ');
        Command::new(words.next().unwrap())
            .args(["-g", "-O1", "-Wall", "-Wextra", "-Werror", "-o"])
            .args([&program, &in_repository(source)])
            .args(words)
            .succeeds_within(300);
        program
    }
}
