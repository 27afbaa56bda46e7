//! Checks of Polyrail as its users get it: from a prefix, from Cargo, from crates.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::install::Build;
use crate::process::Checked;
use crate::workspace::{Workspace, cargo, cargo_on, root};

/// An installed prefix still finds its own plugins after a move, and carries checked data.
pub fn moved_prefix(workspace: &Workspace) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let first = scratch.path().join("first");
    let moved = scratch.path().canonicalize()?.join("moved here");
    let built = Build::of(&["core", "shm", "tcp", "dev"], "dev").run(workspace, "lib".as_ref())?;
    built.install(&first)?;
    fs::rename(first, &moved)?;

    for file in [
        "include/polyrail/plugin.h",
        "share/man/man1/polyrail-perf.1",
        "share/bash-completion/completions/polyrail",
    ] {
        ensure!(moved.join(file).is_file(), "{file} was not installed");
    }
    for name in ["shm", "tcp"] {
        let module = module(&moved, name)?.context("a plugin is not listed")?;
        let path = Path::new(module["path"].as_str().unwrap_or_default());
        ensure!(
            module["state"] == "loaded" && path.canonicalize()?.starts_with(&moved),
            "not loaded from the moved prefix: {module}"
        );
    }
    transfer(&moved)?;

    fs::remove_file(moved.join("lib/polyrail/libpolyrail_tcp.so"))?;
    let tcp = module(&moved, "tcp")?.context("tcp is not listed")?;
    ensure!(tcp["state"] == "unavailable", "tcp is built in: {tcp}");
    Ok(())
}

/// pkg-config and CMake find the header and the plugin directory of a staged prefix.
pub fn build_files(workspace: &Workspace) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let prefix = scratch.path().join("prefix");
    let built = Build::of(&["dev"], "dev").run(workspace, "lib64".as_ref())?;
    built.install(&prefix)?;
    let plugins = prefix.join("lib64/polyrail");
    fs::create_dir_all(&plugins)?;

    let project = root().join("packaging/consumer");
    let pkg_config = |question: &str| {
        Command::new("pkg-config")
            .env("PKG_CONFIG_PATH", prefix.join("share/pkgconfig"))
            .args([question, "polyrail"])
            .text()
    };
    Command::new("cc")
        .args(["-fsyntax-only", pkg_config("--cflags")?.trim()])
        .arg(project.join("consumer.c"))
        .run()?;
    let found = pkg_config("--variable=plugindir")?;
    ensure!(
        Path::new(found.trim()).canonicalize()? == plugins.canonicalize()?,
        "pkg-config's plugindir is {found}"
    );

    let build = scratch.path().join("build");
    let cmake = || Command::new("cmake");
    cmake()
        .arg(format!("-DCMAKE_PREFIX_PATH={}", prefix.display()))
        .args(["-S".as_ref(), &*project, "-B".as_ref(), &*build])
        .run()?;
    cmake().arg("--build").arg(&build).run()?;
    cmake().arg("--install").arg(&build).run()?;
    let installed = plugins.join("libconsumer.so").is_file();
    ensure!(installed, "Polyrail_PLUGIN_DIR is wrong");
    Ok(())
}

/// A UCP program builds against the prefix alone, by pkg-config and by CMake, and runs from there.
pub fn ucp_build_files(workspace: &Workspace) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let parts = Build::of(&["shm", "tcp", "ucx", "dev"], "dev");
    parts
        .run(workspace, "lib".as_ref())?
        .install(scratch.path())?;
    let ucx = scratch.path().join("lib/polyrail/ucx");
    let (by_flags, build) = (scratch.path().join("hello"), scratch.path().join("build"));
    let script = r#"cc "$0" -o "$1" $(pkg-config --cflags --libs ucx) -Wl,-rpath,"$(pkg-config --variable=libdir ucx)""#;
    Command::new("sh")
        .args(["-ec", script])
        .args([&root().join("compat/tests/c/hello.c"), &by_flags])
        .env("PKG_CONFIG_LIBDIR", ucx.join("lib/pkgconfig"))
        .run()?;
    let project = root().join("packaging/ucp-consumer");
    Command::new("cmake")
        .arg(format!("-DCMAKE_PREFIX_PATH={}", ucx.display()))
        .args(["-S".as_ref(), &*project, "-B".as_ref(), &*build])
        .run()?;
    Command::new("cmake").arg("--build").arg(&build).run()?;
    for program in [by_flags, build.join("hello")] {
        let log = Command::new("sh")
            .args(["-c", "exec \"$0\" 2>&1"])
            .arg(program)
            .envs([("UCX_LOG_LEVEL", "info"), ("UCX_NET_DEVICES", "lo")])
            .text()?;
        ensure!(log.contains("libucp is Polyrail"), "{log}");
    }
    Ok(())
}

pub fn new_c_plugin(workspace: &Workspace) -> Result<()> {
    let mut make = Command::new("make");
    make.arg("CFLAGS=-Wall -Wextra -Werror");
    new_plugin(workspace, "sem", "c", make)
}

pub fn new_rust_plugin(workspace: &Workspace) -> Result<()> {
    let mut cargo = cargo("build");
    cargo.arg("--quiet").env_remove("CARGO_TARGET_DIR");
    new_plugin(workspace, "acme_2", "rust", cargo)
}

/// What `polyrail new-plugin` writes builds against an installation alone, and passes its check.
fn new_plugin(workspace: &Workspace, name: &str, language: &str, mut build: Command) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let prefix = scratch.path().join("it's \"$(here)\" #1 @NAME@");
    // The suites have built the command, and building it with other features would take minutes.
    let built = Build::of(&["dev"], "dev").run(workspace, "lib".as_ref())?;
    built.install(&prefix)?;
    fs::create_dir(prefix.join("bin"))?;
    let program = workspace.target_directory.join("debug/polyrail");
    Command::new("cp")
        .arg(program)
        .arg(prefix.join("bin"))
        .run()?;

    let polyrail = |arguments: &[&str]| {
        let mut command = polyrail(&prefix);
        command.args(arguments).current_dir(scratch.path());
        command
    };
    polyrail(&["new-plugin", name, "--lang", language]).run()?;
    build.current_dir(scratch.path().join(name)).run()?;
    let report = polyrail(&["check", name, "--timeout=120"]).text()?;
    ensure!(
        report.contains(&format!("libpolyrail_{name}.so")),
        "{report}"
    );
    Ok(())
}

/// `cargo install --git` of the last commit works with no set-up, on the built-in plugins.
pub fn cargo_install(_: &Workspace) -> Result<()> {
    let prefix = tempfile::tempdir()?;
    cargo("install")
        .args(["polyrail-cli", "--git"])
        .arg(format!("file://{}", root().display()))
        .arg("--root")
        .arg(prefix.path())
        .run()?;
    transfer(prefix.path())
}

/// Each public crate builds from its own archive.
pub fn crates(workspace: &Workspace) -> Result<()> {
    let members = workspace.members.iter();
    let public: Vec<_> = members.filter(|member| member.publish.is_none()).collect();
    cargo_on("package", &public).arg("--allow-dirty").run()
}

fn polyrail(prefix: &Path) -> Command {
    let mut command = Command::new(prefix.join("bin/polyrail"));
    command.env_clear().current_dir("/");
    command
}

fn module(prefix: &Path, name: &str) -> Result<Option<Value>> {
    let json = polyrail(prefix).args(["modules", "--json"]).text()?;
    let modules: Vec<Value> = serde_json::from_str(&json)?;
    Ok(modules.into_iter().find(|module| module["name"] == name))
}

fn transfer(prefix: &Path) -> Result<()> {
    polyrail(prefix)
        .env("UCX_NET_DEVICES", "lo")
        .args("perf --local -t tag_bw -s 1048576 -n 50 -w 1 --verify".split(' '))
        .run()
}
