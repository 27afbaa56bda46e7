//! `polyrail modules` and `polyrail config`, and the files that must agree with them.

mod commands;
mod exports;
mod manual;
mod sites;
mod vendors;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

const PROGRAM: &str = env!("CARGO_BIN_EXE_polyrail");

/// Runs the command with only these variables.
fn polyrail(arguments: &[&str], variables: &[(&str, &str)]) -> Output {
    let mut command = Command::new(PROGRAM);
    command
        .args(arguments)
        .env_clear()
        .envs(variables.iter().copied());
    command.output().unwrap()
}

fn json(subcommand: &str, variables: &[(&str, &str)]) -> Value {
    let output = polyrail(&[subcommand, "--json"], variables);
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The first object of `array` with this `field`.
fn find<'a>(array: &'a Value, field: &str, value: &str) -> &'a Value {
    let found = array
        .as_array()
        .unwrap()
        .iter()
        .find(|object| object[field] == value);
    found.unwrap_or_else(|| panic!("no {field} is {value} in {array:#}"))
}

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Where Cargo leaves the plugins.
fn build_folder() -> &'static Path {
    Path::new(PROGRAM).parent().unwrap()
}

/// Each plugin of this repository: its name, and its file once built.
fn plugins() -> Vec<(String, PathBuf)> {
    let folders = fs::read_dir(in_repository("plugins"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name());
    let names: Vec<_> = folders.map(|name| name.into_string().unwrap()).collect();
    let known = polyrail_config::KNOWN_MODULES
        .iter()
        .map(|(name, _)| name.to_string());
    let with_file = |name: String| {
        (
            name.clone(),
            build_folder().join(format!("libpolyrail_{name}.so")),
        )
    };
    known
        .filter(|name| names.contains(name))
        .map(with_file)
        .collect()
}
