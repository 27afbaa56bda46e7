//! `cargo xtask gpu-bundle`: a folder that checks a GPU on a machine with no Rust and no network.

use std::fs;

use anyhow::Result;

use crate::install::Build;
use crate::process::Checked;
use crate::workspace::{Workspace, cargo_on, root};

const CHECK: &str = "polyrail-gpu-check";

pub fn run(workspace: &Workspace) -> Result<()> {
    let buildable = Build::of(&[], "release").choose()?;
    let mut parts = vec!["core", "shm", "tcp", "cuda"];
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
    fs::copy(check, bundle.join("bin").join(CHECK))?;
    fs::copy(root().join("tests/gpu/run"), bundle.join("run"))?;
    println!(
        "Copy {} to the machine, and start its `run`.",
        bundle.display()
    );
    Ok(())
}
