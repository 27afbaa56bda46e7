//! `cargo xtask crates`: what a package's copyright file says of the crates compiled into it.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use crate::parts::PARTS;
use crate::process::Checked;
use crate::workspace::{Workspace, cargo_on};

pub fn list(workspace: &Workspace, parts: &[String]) -> Result<()> {
    let mut members = Vec::new();
    for name in parts {
        let part = PARTS.iter().find(|part| part.name == name);
        members.extend(
            workspace.at(part
                .with_context(|| format!("there is no part {name}"))?
                .crates),
        );
    }
    if members.is_empty() {
        return Ok(());
    }
    let tree = cargo_on("tree", &members)
        .args([
            "--prefix=none",
            "--format={p}|{l}|",
            "--edges=normal,no-proc-macro",
        ])
        .text()?;
    let crates = tree.lines().filter_map(|line| {
        let mut fields = line.split('|');
        Some((fields.next()?.split(" (").next()?, fields.next()?))
    });
    println!(
        "\nThese Rust crates are compiled in. On Debian, the full texts of Apache-2.0 and MPL-2.0\n\
         are in /usr/share/common-licenses/Apache-2.0 and MPL-2.0.\n"
    );
    for (name, licence) in BTreeSet::from_iter(crates) {
        println!("  {name}: {licence}");
    }
    Ok(())
}
