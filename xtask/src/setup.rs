//! `cargo xtask setup`: installs the Debian packages that the parts and suites name.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::needs::Need;
use crate::parts::PARTS;
use crate::process::Checked;
use crate::suites::SUITES;
use crate::test;

/// Install the Debian packages that the optional plugins and the default suites need
#[derive(clap::Args)]
pub struct Args {
    /// Long suites to install packages for as well
    suites: Vec<String>,
    /// Install the packages of every long suite too
    #[arg(long)]
    long: bool,
    /// Print the packages and install nothing
    #[arg(long)]
    list: bool,
}

/// What `.ci/run` calls, and the library that bindgen loads.
const TOOLS: &[&str] = &["git", "shellcheck", "libclang-dev"];

pub fn run(args: &Args) -> Result<()> {
    let mut suites: Vec<_> = SUITES.iter().filter(|s| args.long || !s.long).collect();
    for name in &args.suites {
        suites.push(test::find(name)?);
    }
    let needs = (suites.iter().flat_map(|suite| suite.needs))
        .chain(PARTS.iter().flat_map(|part| part.needs));
    let mut packages: BTreeSet<_> = needs.filter_map(|need| need.debian_package()).collect();
    packages.extend(TOOLS);
    let packages = Vec::from_iter(packages);
    if args.list {
        println!("{}", packages.join("\n"));
        return Ok(());
    }

    ensure!(
        Need::Root.is_met(),
        "installing packages needs root. Run:\n  sudo apt-get update && sudo apt-get install {}",
        packages.join(" ")
    );
    let apt = |verb| {
        let mut apt = Command::new("apt-get");
        apt.env("DEBIAN_FRONTEND", "noninteractive");
        apt.args(["-q", "-o", "DPkg::Lock::Timeout=300", verb]);
        apt
    };
    apt("update").run()?;
    apt("install")
        .args(["--yes", "--no-install-recommends"])
        .args(packages)
        .run()
}
