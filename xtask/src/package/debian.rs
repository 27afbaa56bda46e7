//! Debian packages, built as a distribution would: by `dpkg-buildpackage`, from `debian/`.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::needs::{self, Need::Program};
use crate::process::Checked;
use crate::workspace::{Workspace, cargo, root};

/// Who `debian/` names.
pub const MAINTAINER: &str = "Polyrail contributors <polyrail@example.org>";

/// The parts of each package, of which the first names the build profile that leaves it out.
fn packages() -> Result<Vec<Vec<String>>> {
    let mut packages = Vec::new();
    for entry in fs::read_dir(root().join("debian"))? {
        let path = entry?.path();
        if path.extension().is_some_and(|it| it == "install") {
            let text = fs::read_to_string(path)?;
            let parts = text.lines().filter_map(|line| line.split_once('/'));
            packages.push(parts.map(|(part, _)| part.to_owned()).collect());
        }
    }
    Ok(packages)
}

pub fn build(workspace: &Workspace, args: &super::Args, out: &Path) -> Result<()> {
    needs::require("packaging", &[Program("dh", "debhelper")])?;
    ensure!(
        !args.maintainer.contains(char::is_control),
        "--maintainer must be one line"
    );
    let chosen = args.build.choose()?;
    let is_wanted = |parts: &Vec<String>| {
        chosen
            .iter()
            .any(|it| parts.iter().any(|part| part == it.name))
    };
    let left_out = packages()?.into_iter().filter(|parts| !is_wanted(parts));
    let mut profiles = Vec::from_iter(left_out.map(|parts| format!("pkg.polyrail.no{}", parts[0])));
    // The Rust that runs this need not be Debian's.
    profiles.push("pkg.polyrail.rustup".to_owned());
    if !args.build.offline {
        cargo("fetch").arg("--locked").run()?;
    }

    // dpkg-buildpackage writes into the source tree and beside it, so it gets a copy.
    let top = workspace.target_directory.join("debian");
    if top.exists() {
        fs::remove_dir_all(&top)?;
    }
    let source = top.join("polyrail");
    fs::create_dir_all(&source)?;
    let copy = "tar -c --exclude-caches-all --exclude=./target --exclude=.git . | tar -x -C \"$0\"";
    Command::new("bash")
        .args(["-o", "pipefail", "-c", copy])
        .arg(&source)
        .current_dir(root())
        .run()?;
    for file in ["debian/control", "debian/changelog"].map(|file| source.join(file)) {
        fs::write(
            &file,
            fs::read_to_string(&file)?.replace(MAINTAINER, &args.maintainer),
        )?;
    }
    Command::new("dpkg-buildpackage")
        .args(["--build=binary", "--no-sign"])
        .arg(format!("--build-profiles={}", profiles.join(",")))
        .env("CARGO_PROFILE", &args.build.profile)
        .env("CARGO_TARGET_DIR", &workspace.target_directory)
        .current_dir(source)
        .run()?;
    for entry in fs::read_dir(&top)? {
        let entry = entry?;
        if entry.path().extension().is_some_and(|it| it == "deb") {
            fs::rename(entry.path(), out.join(entry.file_name()))?;
        }
    }
    Ok(fs::remove_dir_all(top)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::parts::PARTS;
    use crate::workspace::VERSION;

    fn read(file: &str) -> String {
        fs::read_to_string(root().join(file)).unwrap()
    }

    #[test]
    fn every_part_is_in_one_package() {
        let (packages, control) = (packages().unwrap(), read("debian/control"));
        for part in PARTS {
            let holders = packages.iter().flatten().filter(|it| *it == part.name);
            assert_eq!(
                holders.count(),
                1,
                "add {} to one debian/*.install",
                part.name
            );
        }
        for parts in packages {
            let line = format!("Build-Profiles: <!pkg.polyrail.no{}>", parts[0]);
            assert!(
                control.contains(&line),
                "debian/control lacks a package with {line}"
            );
        }
        assert!(read("debian/changelog").starts_with(&format!("polyrail ({VERSION})")));
    }

    #[test]
    fn the_recipes_have_this_version_and_every_part() {
        for file in ["packaging/conda/recipe.yaml", "packaging/spack/package.py"] {
            let recipe = read(file);
            assert!(recipe.contains(&format!("\"{VERSION}\"")), "{file}");
            for part in PARTS {
                let mut words = recipe.split(|c: char| !c.is_alphanumeric());
                assert!(
                    words.any(|word| word == part.name),
                    "{file} lacks {}",
                    part.name
                );
            }
        }
    }
}
