//! Loading, against real libraries: `tests/fixtures/bad-plugins` at the top of the repository.

mod bad_plugins;
mod filters;
mod search;

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use polyrail_config::{Config, Sources};
use polyrail_loader::{LoadError, ModuleReport, Modules, State};
use tempfile::TempDir;

/// A scratch machine. Its plugin path is `plugins`, and its site directory is `etc`.
struct Machine(TempDir);

impl Machine {
    /// With these entries of the Rust fixture installed.
    fn with(plugins: &[&str]) -> Self {
        let machine = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        fs::create_dir(machine.path("plugins")).unwrap();
        for name in plugins {
            machine.link_fixture(&plugin_file(name));
        }
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        let path = self.0.path().canonicalize().unwrap().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::write(&path, bytes).unwrap();
        set_mode(&path, 0o644);
        path
    }

    fn link_fixture(&self, name: &str) -> PathBuf {
        let path = self.path(name);
        fs::hard_link(rust_fixture(), &path).unwrap();
        set_mode(&path, 0o755);
        path
    }

    /// Builds the C fixture as the file `name`, exporting `entry`.
    fn compile(&self, name: &str, entry: &str, flags: &[&str]) -> PathBuf {
        let source = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../../tests/fixtures/bad-plugins/plugin.c"
        );
        let path = self.path(name);
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", source, &format!("-DENTRY={entry}")])
            .args(flags)
            .arg("-o")
            .arg(&path);
        assert!(cc.status().unwrap().success());
        set_mode(&path, 0o755);
        path
    }

    fn config(&self, variables: &[(&str, &str)]) -> Config {
        let plugins = self.path("plugins");
        let search = [("POLYRAIL_PLUGIN_PATH", plugins.to_str().unwrap())];
        let variables = search.into_iter().chain(variables.iter().copied());
        Config::load_from(&Sources::new(self.path("etc"), variables)).unwrap()
    }

    fn try_load(&self, variables: &[(&str, &str)]) -> Result<Modules, LoadError> {
        Modules::load(&mut self.config(variables), &[])
    }

    fn load(&self, variables: &[(&str, &str)]) -> Modules {
        self.try_load(variables).unwrap()
    }
}

fn plugin_file(name: &str) -> String {
    format!("plugins/libpolyrail_{name}.so")
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

fn rust_fixture() -> PathBuf {
    let path = env::current_exe()
        .unwrap()
        .with_file_name("../examples/libfixture_plugins.so");
    assert!(
        path.exists(),
        "build it first: cargo build -p polyrail-loader --examples"
    );
    path
}

fn report<'a>(modules: &'a Modules, name: &str) -> &'a ModuleReport {
    modules
        .reports()
        .iter()
        .find(|report| report.name == name)
        .unwrap()
}

#[track_caller]
fn assert_ends(modules: &Modules, name: &str, state: State, reason: &str) {
    let report = report(modules, name);
    let is_right =
        report.state == state && report.reason.contains(reason) && !report.reason.contains('\n');
    assert!(is_right, "expected {state} for {reason:?}: {report:?}");
}

/// Such as `fast/eth0 local/memory`.
fn resources(modules: &Modules) -> String {
    let all = modules.resources().iter();
    let names: Vec<_> = all
        .map(|found| format!("{}/{}", found.transport.name(), found.device.name))
        .collect();
    names.join(" ")
}
