//! RPMs, built as a distribution would: by the spec, offline, from a source and a vendor archive.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::install::Build;
use crate::needs::{self, Need::Program};
use crate::process::Checked;
use crate::workspace::{VERSION, cargo, root};

pub fn build(build: &Build, out: &Path) -> Result<()> {
    needs::require(
        "--rpm",
        &[Program("rpmbuild", "rpm"), Program("git", "git")],
    )?;
    // Outside the repository, whose Cargo settings would otherwise apply to the build.
    let scratch = tempfile::tempdir()?;
    let top = scratch.path();
    Command::new("git")
        .current_dir(root())
        .args(["archive", &format!("--prefix=polyrail-{VERSION}/"), "-o"])
        .arg(top.join(format!("polyrail-{VERSION}.tar.gz")))
        .arg("HEAD")
        .run()?;
    cargo("vendor")
        .args(["--locked", "--quiet", "--respect-source-config"])
        .arg(top.join("vendor"))
        .text()?;
    Command::new("tar")
        .current_dir(top)
        .args(["-czf", &format!("polyrail-{VERSION}-vendor.tar.gz")])
        .arg("vendor")
        .run()?;

    let mut rpmbuild = Command::new("rpmbuild");
    for (name, value) in [
        ("_topdir", top),
        ("_sourcedir", top),
        ("_rpmdir", out),
        ("_srcrpmdir", out),
        ("_rpmfilename", "%%{NVRA}.rpm".as_ref()),
        ("cargo_profile", build.profile.as_ref()),
    ] {
        rpmbuild.args(["--define", &format!("{name} {}", value.display())]);
    }
    let parts = build.choose()?;
    for optional in ["ib", "rocm"] {
        if parts.iter().all(|part| part.name != optional) {
            rpmbuild.args(["--without", optional]);
        }
    }
    // The parts' needs were checked above, and Rust is often not from an RPM.
    rpmbuild
        .args(["-ba", "--nodeps"])
        .arg(root().join("packaging/polyrail.spec"))
        .env_remove("CARGO_TARGET_DIR")
        .run()
}

#[cfg(test)]
mod tests {
    use crate::parts::PARTS;
    use crate::workspace::VERSION;

    #[test]
    fn the_spec_has_this_version_and_every_part() {
        let spec = include_str!("../../../packaging/polyrail.spec");
        let line = |start| spec.lines().find_map(|l| l.trim().strip_prefix(start));
        assert_eq!(line("Version:").unwrap().trim(), VERSION);
        let parts = line("--parts ").unwrap().split([',', '%', '}']);
        for part in PARTS {
            assert!(parts.clone().any(|name| name == part.name), "{}", part.name);
        }
    }
}
