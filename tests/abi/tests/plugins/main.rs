//! What an out-of-tree plugin relies on: the header, the frozen ABI, the examples and the panic barrier.

mod examples;
mod frozen;
mod header;
mod panics;
mod reports;
mod tokens;
mod worker;

use polyrail_abi_tests::in_repository;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

/// A plugin that Cargo built as one of this package's examples.
fn built(name: &str) -> PathBuf {
    let program = std::env::current_exe().unwrap();
    let profile = program.parent().and_then(Path::parent).unwrap();
    profile.join(format!("examples/libpolyrail_{name}.so"))
}

fn scratch() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Builds the plugin `name` from C, as strictly as a vendor might, against the header at `header`.
fn compile(source: &str, header: &str, name: &str, folder: &TempDir) -> PathBuf {
    let plugin = folder.path().join(format!("libpolyrail_{name}.so"));
    let include = in_repository(header.trim_end_matches("/polyrail/plugin.h"));
    let mut cc = Command::new("cc");
    cc.args(["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]);
    cc.args(["-shared", "-fPIC", "-fvisibility=hidden", "-I"]);
    cc.arg(include).arg(in_repository(source));
    assert!(cc.arg("-o").arg(&plugin).status().unwrap().success());
    plugin
}
