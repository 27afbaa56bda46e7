//! `cargo xtask install`: builds the parts and lays them out under a prefix.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf, absolute};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;

use crate::needs;
use crate::parts::{File, PARTS, Part};
use crate::process::Checked;
use crate::workspace::{Workspace, cargo_on, root};

/// Build and install the command, the plugins and libucp
#[derive(clap::Args)]
pub struct Args {
    /// Where the files will be used from
    #[arg(long)]
    prefix: PathBuf,
    /// Stage the files under this directory
    #[arg(long)]
    destdir: Option<PathBuf>,
    /// The library directory, inside the prefix
    #[arg(long, default_value = "lib")]
    libdir: PathBuf,
    /// Only these parts [default: all that this machine can build]
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(PARTS.iter().map(|part| part.name)))]
    parts: Vec<String>,
    /// The Cargo profile
    #[arg(long, default_value = "release")]
    profile: String,
    /// Passed to Cargo
    #[arg(long)]
    offline: bool,
    /// Passed to Cargo
    #[arg(long)]
    locked: bool,
}

pub fn run(workspace: &Workspace, args: &Args) -> Result<()> {
    let prefix = absolute(&args.prefix)?;
    let libdir = args.libdir.strip_prefix(&prefix).unwrap_or(&args.libdir);
    ensure!(libdir.is_relative(), "--libdir must be inside the prefix");
    let top = match &args.destdir {
        Some(destdir) => destdir.join(prefix.strip_prefix("/")?),
        None => prefix.clone(),
    };

    let mut parts = Vec::new();
    for part in PARTS {
        let named = args.parts.iter().any(|name| name == part.name);
        let absent = !part.crates.is_empty() && workspace.under(part.crates).is_empty();
        if absent || !(named || args.parts.is_empty()) {
            continue;
        }
        let unmet = needs::describe(&needs::unmet(part.needs.iter().copied()));
        ensure!(!named || unmet.is_empty(), "{} needs {unmet}", part.name);
        if unmet.is_empty() {
            parts.push(part);
        } else {
            println!("Leaving out {}, which needs {unmet}", part.name);
        }
    }

    let folders = || parts.iter().flat_map(|part| part.crates);
    let members = workspace.members.iter();
    let members: Vec<_> = members.filter(|m| folders().any(|f| m.is_at(f))).collect();
    // Without default features the host has no built-in plugins, and loads the dylibs.
    cargo_on("build", &members)
        .args(["--no-default-features", "--profile", &args.profile])
        .args(args.offline.then_some("--offline"))
        .args(args.locked.then_some("--locked"))
        .run()?;
    let built = workspace.target_directory.join(match &*args.profile {
        "dev" => "debug",
        other => other,
    });
    for part in parts {
        place(part, &built, &top, libdir)?;
    }
    println!("Installed in {}", top.display());
    Ok(())
}

fn place(part: &Part, built: &Path, top: &Path, libdir: &Path) -> Result<()> {
    for file in part.files {
        let (File::Built(_, to) | File::Source(_, to) | File::Link(_, to)) = *file;
        let path = match to.strip_prefix("lib/") {
            Some(rest) => top.join(libdir).join(rest),
            None => top.join(to),
        };
        let copy = |from: PathBuf, mode| {
            fs::copy(from, &path)?;
            fs::set_permissions(&path, Permissions::from_mode(mode))
        };
        fs::create_dir_all(path.parent().unwrap_or(top))?;
        // Writing over a library would change it under the programs that have it mapped.
        let _ = fs::remove_file(&path);
        match file {
            File::Built(name, _) => copy(built.join(name), 0o755),
            File::Source(name, _) => copy(root().join(name), 0o644),
            File::Link(target, _) => symlink(target, &path),
        }
        .with_context(|| format!("cannot install {}", path.display()))?;
    }
    if part.name == "core" {
        let mut polyrail = Command::new(built.join("polyrail"));
        polyrail.arg("manuals").arg(top.join("share")).run()?;
    }
    Ok(())
}
