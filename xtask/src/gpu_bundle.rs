//! `cargo xtask gpu-bundle`: a folder that checks a GPU on a machine with no Rust and no network.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::bench::find_or_fetch;
use crate::install::Build;
use crate::process::Checked;
use crate::workspace::{Workspace, cargo_on, root};

const CHECK: &str = "polyrail-gpu-check";
/// Small enough for the machines that take only a working tree.
const MOST_BYTES: u64 = 60 << 20;
/// A runtime for CUDA 13.0 works with every driver for 13.
const UCX_PACKAGES: &str = "ucx=1.22 cuda-cudart=13.0";
/// What `ucx_perftest` needs for CUDA memory within one machine.
const UCX_FILES: &[&str] = &[
    "bin/ucx_perftest",
    "lib/libucm.so.0",
    "lib/libucp.so.0",
    "lib/libucs.so.0",
    "lib/libuct.so.0",
    "lib/ucx/libucm_cuda.so.0",
    "lib/ucx/libuct_cma.so.0",
    "lib/ucx/libuct_cuda.so.0",
    "lib/ucx/libucx_perftest_cuda.so.0",
    "lib/libgcc_s.so.1",
    "lib/libgomp.so.1",
    "lib/libstdc++.so.6",
];

pub fn run(workspace: &Workspace) -> Result<()> {
    let bundle = make(workspace)?;
    println!(
        "Copy {} to the machine, and start its `run`.",
        bundle.display()
    );
    Ok(())
}

/// Runs every step of the bundle against the doubles.
pub fn check(workspace: &Workspace) -> Result<()> {
    let (bundle, doubles) = (
        make(workspace)?,
        workspace.target_directory.join("gpu-doubles"),
    );
    for double in ["cuda", "ucx", "rocm"] {
        build_double(double, &doubles)?;
    }
    for module in ["cuda", "rocm"] {
        let mut run = Command::new(bundle.join("run"));
        run.arg(module).env("LD_LIBRARY_PATH", &doubles);
        run.envs([("POLYRAIL_TEST_GPU_LENIENT", "1"), ("SLOWDOWN", "10")]);
        run.envs((module == "rocm").then_some(("POLYRAIL_TEST_GPU_VERSION", "6")));
        run.run()?;
    }
    Ok(())
}

fn make(workspace: &Workspace) -> Result<PathBuf> {
    let ucx = find_or_fetch(&workspace.target_directory, None, "ucx_cuda", UCX_PACKAGES)?;
    let buildable = Build::of(&[], "release").choose()?;
    let mut parts = vec!["core", "shm", "tcp", "ucx", "cuda"];
    parts.extend(
        buildable
            .iter()
            .map(|part| part.name)
            .find(|&name| name == "rocm"),
    );
    let built = Build::of(&parts, "release").run(workspace, "lib".as_ref())?;
    let bundle = built.install_in_target(workspace, "gpu-bundle")?;

    cargo_on("build", &workspace.at(&["tests/gpu"]))
        .arg("--release")
        .run()?;
    let check = workspace.target_directory.join("release").join(CHECK);
    copy(&check, &bundle.join("bin").join(CHECK))?;
    copy(&root().join("tests/gpu/run"), &bundle.join("run"))?;
    build_double("stub", &bundle.join("stubs"))?;

    for file in UCX_FILES {
        copy(&ucx.join(file), &bundle.join("ucx").join(file))?;
    }
    strip(files(&bundle)?)?;
    // The runtime is kept off UCX's own search path, so that a double can take its place.
    for (from, to) in [
        ("lib/libcudart.so.13", "cudart/libcudart.so.13"),
        ("etc/ucx/ucx.conf", "etc/ucx/ucx.conf"),
    ] {
        copy(&ucx.join(from), &bundle.join("ucx").join(to))?;
    }

    let lengths = files(&bundle)?
        .into_iter()
        .map(|file| Ok(file.metadata()?.len()));
    let bytes = lengths.sum::<Result<u64>>()?;
    println!(
        "The bundle has {:.1} MiB.",
        bytes as f64 / f64::from(1 << 20)
    );
    ensure!(
        bytes < MOST_BYTES,
        "it must stay under {} MiB",
        MOST_BYTES >> 20
    );
    Ok(bundle)
}

fn build_double(name: &str, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let script = root().join("tests/gpu/doubles/build");
    Command::new(script).arg(name).arg(folder).run()
}

/// Strips those of the files that are programs or libraries.
pub fn strip(mut files: Vec<PathBuf>) -> Result<()> {
    files.retain(|file| fs::read(file).is_ok_and(|bytes| bytes.starts_with(b"\x7fELF")));
    Command::new("strip")
        .arg("--strip-unneeded")
        .args(files)
        .run()
}

pub fn copy(from: &Path, to: &Path) -> Result<()> {
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    let copied = fs::copy(from, to).map(drop);
    copied.with_context(|| format!("cannot copy {}", from.display()))
}

/// The plain files under a folder.
pub fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        match path.symlink_metadata()? {
            it if it.is_dir() => found.extend(files(&path)?),
            it => found.extend(it.is_file().then_some(path)),
        }
    }
    Ok(found)
}
