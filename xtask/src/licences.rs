//! The licences of the crates that Polyrail is built from.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use spdx::{Expression, ParseMode};

use crate::process::Checked;
use crate::workspace::{Member, Workspace, cargo_on};

/// Permissive licences, under which a distribution can ship the binaries as BSD-3-Clause.
#[rustfmt::skip]
const ALLOWED: &[&str] = &[
    "0BSD", "Apache-2.0", "BSD-2-Clause", "BSD-3-Clause", "BSL-1.0", "ISC", "MIT", "Unicode-3.0",
    "Unlicense", "Zlib",
];

/// Crates under MPL-2.0, which binds only their own files. We use them unchanged.
const MPL_CRATES: &[&str] = &["cbindgen", "generational-arena"];

/// The name with version, and the licence, of each crate that `members` reach by `edges`.
pub fn of(members: &[&Member], edges: &str) -> Result<BTreeSet<(String, String)>> {
    let tree = cargo_on("tree", members)
        .args(["--prefix=none", "--format={p}|{l}|", "--edges", edges])
        .text()?;
    let crates = tree.lines().filter_map(|line| {
        let mut fields = line.split('|');
        let name = fields.next()?.split(" (").next()?;
        Some((name.to_owned(), fields.next()?.to_owned()))
    });
    Ok(crates.collect())
}

fn is_allowed(name: &str, licence: &str) -> bool {
    let may_be_mpl = MPL_CRATES.contains(&name.split(' ').next().unwrap_or(name));
    Expression::parse_mode(licence, ParseMode::LAX).is_ok_and(|expression| {
        expression.evaluate(|term| {
            let id = term.license.id().map_or("", |id| id.name);
            ALLOWED.contains(&id) || (may_be_mpl && id == "MPL-2.0")
        })
    })
}

/// Fails if anything compiled into, or run to build, the workspace has another licence.
pub fn check(workspace: &Workspace) -> Result<()> {
    let crates = of(&Vec::from_iter(&workspace.members), "normal,build")?;
    let refused: Vec<_> = (crates.iter())
        .filter(|(name, licence)| !is_allowed(name, licence))
        .map(|(name, licence)| format!("{name} ({licence:?})"))
        .collect();
    ensure!(refused.is_empty(), "not allowed: {}", refused.join(", "));
    println!("{} crates have an allowed licence", crates.len());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::is_allowed;

    #[test]
    fn a_licence_passes_only_if_allowed_terms_satisfy_it() {
        for licence in ["MIT OR GPL-2.0-only", "MIT/Apache-2.0", "MIT AND Zlib"] {
            assert!(is_allowed("a v1", licence), "{licence}");
        }
        for licence in ["", "GPL-3.0-only", "MIT AND GPL-2.0-only", "MPL-2.0"] {
            assert!(!is_allowed("a v1", licence), "{licence}");
        }
        assert!(is_allowed("generational-arena v0.2.9", "MPL-2.0"));
    }
}
