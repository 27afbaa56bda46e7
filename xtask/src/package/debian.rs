//! Debian packages: the parts are staged, and `dpkg-shlibdeps` finds what each one links.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::install::Built;
use crate::licences;
use crate::needs::{self, Need, Need::Program};
use crate::parts::{File, Part};
use crate::process::Checked;
use crate::workspace::{VERSION, Workspace, root};

const NEEDS: &[Need] = &[Program("dpkg-shlibdeps", "dpkg-dev")];

struct Package {
    name: &'static str,
    parts: &'static [&'static str],
    /// How it depends on the core's version. Plugins work with any later host.
    core: Option<&'static str>,
    /// Further control fields.
    fields: &'static str,
    description: &'static str,
}

#[rustfmt::skip]
const PACKAGES: &[Package] = &[
    Package { name: "polyrail", parts: &["core", "shm", "tcp"], core: None,
        fields: "Section: net\nSuggests: polyrail-ucx\n",
        description: "communication library for HPC with transports as plugins\n \
            This package has the polyrail command and the shared-memory and TCP\n transports." },
    Package { name: "polyrail-ucx", parts: &["ucx"], core: Some("="),
        fields: "Section: libs\n",
        description: "MPI, OpenSHMEM and other UCX programs on Polyrail\n \
            This package has a libucp in a private folder, used only under \"polyrail run\"." },
    Package { name: "polyrail-dev", parts: &["dev"], core: None,
        fields: "Section: libdevel\nSuggests: polyrail\n",
        description: "header for writing Polyrail transports in C\n \
            This package has the plugin ABI's header, with pkg-config and CMake files." },
    Package { name: "polyrail-ib", parts: &["ib"], core: Some(">="),
        fields: "Section: libs\nRecommends: ibverbs-providers\n",
        description: "InfiniBand and RoCE transport for Polyrail\n \
            This package has the plugin for RDMA devices, which uses libibverbs." },
    Package { name: "polyrail-cuda", parts: &["cuda"], core: Some(">="),
        fields: "Section: libs\nSuggests: libcuda1\n",
        description: "NVIDIA GPU memory support for Polyrail\n \
            This package has the CUDA plugin, which opens the driver when there is one." },
    Package { name: "polyrail-rocm", parts: &["rocm"], core: Some(">="),
        fields: "Section: libs\n",
        description: "AMD GPU memory support for Polyrail\n \
            This package has the ROCm plugin, which uses the HIP runtime." },
    Package { name: "polyrail-gni", parts: &["gni"], core: Some(">="),
        fields: "Section: libs\n",
        description: "Cray Gemini and Aries transport for Polyrail\n \
            This package has the uGNI plugin, which opens libugni when there is one." },
    Package { name: "polyrail-ofi", parts: &["ofi"], core: Some(">="),
        fields: "Section: libs\nRecommends: libfabric1 (>= 1.17)\n",
        description: "EFA, Slingshot and Omni-Path transport for Polyrail\n \
            This package has the plugin for the networks of libfabric." },
];

const PREAMBLE: &str = "Polyrail moves tagged messages, active messages, streams, remote memory\n \
    accesses and atomics between processes.";

pub fn build(workspace: &Workspace, args: &super::Args, out: &Path) -> Result<()> {
    needs::require("packaging", NEEDS)?;
    let built = args.build.run(workspace, "lib".as_ref())?;
    let architecture = Command::new("dpkg").arg("--print-architecture").text()?;
    for package in PACKAGES {
        let parts = built.parts.iter().copied();
        let parts: Vec<_> = parts.filter(|p| package.parts.contains(&p.name)).collect();
        if parts.is_empty() {
            continue;
        }
        // The layout in which dpkg-shlibdeps expects to be run.
        let scratch = tempfile::tempdir()?;
        let stage = scratch.path().join("debian").join(package.name);
        fs::create_dir_all(stage.join("DEBIAN"))?;
        fs::write(scratch.path().join("debian/control"), "")?;

        let mut depends = stage_parts(&built, &parts, &stage, scratch.path())?;
        depends.extend(package.core.map(|is| format!("polyrail ({is} {VERSION})")));
        write_documents(workspace, package, &parts, &args.maintainer, &stage)?;
        Command::new("sh")
            .args(["-ec", FINISH])
            .current_dir(&stage)
            .run()?;

        let size = Command::new("du").arg("-sk").arg(&stage).text()?;
        let (summary, text) = package.description.split_once('\n').unwrap_or_default();
        let depends = match depends.is_empty() {
            true => String::new(),
            false => format!("Depends: {}\n", depends.join(", ")),
        };
        let control = format!(
            "Package: {}\nSource: polyrail\nVersion: {VERSION}\nArchitecture: {}\nMaintainer: {}\n\
             Installed-Size: {}\nPriority: optional\n{}{depends}\
             Description: {summary}\n {PREAMBLE}\n .\n{text}\n",
            package.name,
            architecture.trim(),
            args.maintainer,
            size.split('\t').next().unwrap_or_default(),
            package.fields,
        );
        fs::write(stage.join("DEBIAN/control"), control)?;
        Command::new("dpkg-deb")
            .args(["--root-owner-group", "--build"])
            .args([&stage, out])
            .run()?;
    }
    Ok(())
}

/// What Debian's policy asks of a staged tree.
const FINISH: &str = r"
    rm -f usr/share/doc/*/LICENSE
    [ ! -d usr/share/zsh ] || mv usr/share/zsh/site-functions usr/share/zsh/vendor-completions
    find usr -type f \( -name '*.1' -o -name changelog \) -exec gzip -9n {} +
    find usr -type f -name '*.so*' -exec chmod -x {} +
    find usr -type f -exec md5sum {} + > DEBIAN/md5sums
    chmod -R u=rwX,go=rX .
";

/// Stages and strips `parts`, and returns the packages that they link to.
fn stage_parts(built: &Built, parts: &[&Part], stage: &Path, top: &Path) -> Result<Vec<String>> {
    let usr = stage.join("usr");
    parts.iter().try_for_each(|part| built.place(part, &usr))?;
    let binaries: Vec<_> = (parts.iter().flat_map(|part| part.files))
        .filter_map(|file| match file {
            File::Built(_, to) => Some(usr.join(to)),
            _ => None,
        })
        .collect();
    if binaries.is_empty() {
        return Ok(Vec::new());
    }
    Command::new("strip")
        .args(["--strip-unneeded", "--remove-section=.comment"])
        .args(&binaries)
        .run()?;
    let found = Command::new("dpkg-shlibdeps")
        .args(["-O", "--warnings=0"])
        .arg(format!("-l{}", usr.join("lib/polyrail/ucx").display()))
        .args(&binaries)
        .current_dir(top)
        .text()?;
    let list = found.trim().strip_prefix("shlibs:Depends=");
    Ok(list.map(str::to_owned).into_iter().collect())
}

fn write_documents(
    workspace: &Workspace,
    package: &Package,
    parts: &[&Part],
    maintainer: &str,
    stage: &Path,
) -> Result<()> {
    let folder = stage.join("usr/share/doc").join(package.name);
    fs::create_dir_all(&folder)?;

    let mut copyright = fs::read_to_string(root().join("LICENSE"))?;
    let members: Vec<_> = parts.iter().flat_map(|p| workspace.at(p.crates)).collect();
    if !members.is_empty() {
        copyright += "\nThese Rust crates are compiled in. The full texts of Apache-2.0 and MPL-2.0\n\
            are in /usr/share/common-licenses/Apache-2.0 and MPL-2.0.\n\n";
        for (name, licence) in licences::of(&members, "normal,no-proc-macro")? {
            copyright += &format!("  {name}: {licence}\n");
        }
    }
    fs::write(folder.join("copyright"), copyright)?;

    let mut date = Command::new("date");
    let epoch = std::env::var("SOURCE_DATE_EPOCH").map(|seconds| format!("--date=@{seconds}"));
    let date = date.args(["--utc", "--rfc-email"]).args(epoch).text()?;
    let changelog = format!(
        "polyrail ({VERSION}) unstable; urgency=medium\n\n  * Polyrail {VERSION}.\n\n -- {maintainer}  {date}"
    );
    Ok(fs::write(folder.join("changelog"), changelog)?)
}

#[cfg(test)]
mod tests {
    use super::PACKAGES;
    use crate::parts::PARTS;

    #[test]
    fn every_part_is_in_one_package() {
        for part in PARTS {
            let holders = PACKAGES.iter().filter(|p| p.parts.contains(&part.name));
            assert_eq!(holders.count(), 1, "{}", part.name);
        }
    }
}
