//! `cargo xtask package`: binary packages in `target/packages/`.

mod debian;
mod rpm;

use std::fs;

use anyhow::Result;

use crate::install::Build;
use crate::workspace::Workspace;

/// Build Debian packages, or RPMs, in target/packages
#[derive(clap::Args)]
pub struct Args {
    /// Build RPMs from the last commit, and the source RPM, instead
    #[arg(long)]
    rpm: bool,
    /// The Maintainer field of the Debian packages
    #[arg(long, default_value = debian::MAINTAINER)]
    maintainer: String,
    #[command(flatten)]
    build: Build,
}

pub fn run(workspace: &Workspace, args: &Args) -> Result<()> {
    let out = workspace.target_directory.join("packages");
    fs::create_dir_all(&out)?;
    // Packages of another version or choice of parts must not be mistaken for these.
    let extension = if args.rpm { "rpm" } else { "deb" };
    for entry in fs::read_dir(&out)? {
        let path = entry?.path();
        if path.extension().is_some_and(|found| found == extension) {
            fs::remove_file(path)?;
        }
    }
    if args.rpm {
        rpm::build(&args.build, &out)?;
    } else {
        debian::build(workspace, args, &out)?;
    }
    println!("The packages are in {}", out.display());
    Ok(())
}
