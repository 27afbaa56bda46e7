//! `cargo xtask install`: builds the parts and lays them out under a prefix.

use std::env;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf, absolute};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;

use crate::needs;
use crate::parts::{File, PARTS, Part};
use crate::process::Checked;
use crate::workspace::{Member, VERSION, Workspace, cargo_on, root};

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
    /// Stage each part under DESTDIR/PART, for a package of its own
    #[arg(long, requires = "destdir")]
    split: bool,
    /// Cross-compile for this Rust target
    #[arg(long, value_name = "TRIPLE")]
    target: Option<String>,
    #[command(flatten)]
    build: Build,
}

/// What to build, and how.
#[derive(clap::Args)]
pub struct Build {
    /// Only these parts [default: all that this machine can build]
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(PARTS.iter().map(|part| part.name)))]
    parts: Vec<String>,
    /// The Cargo profile
    #[arg(long, default_value = "release")]
    pub profile: String,
    /// Passed to Cargo
    #[arg(long)]
    pub offline: bool,
    /// Passed to Cargo
    #[arg(long)]
    locked: bool,
}

/// Parts that are ready to be installed.
pub struct Built {
    pub parts: Vec<&'static Part>,
    folder: PathBuf,
    /// A `polyrail` that runs on this machine, to write the manuals.
    command: PathBuf,
    libdir: PathBuf,
}

pub fn run(workspace: &Workspace, args: &Args) -> Result<()> {
    let prefix = absolute(&args.prefix)?;
    let libdir = args.libdir.strip_prefix(&prefix).unwrap_or(&args.libdir);
    let libdir = PathBuf::from_iter(libdir.components());
    let descends = |step| matches!(step, Component::Normal(_));
    ensure!(
        libdir.file_name().is_some() && libdir.components().all(descends),
        "--libdir must be a directory inside the prefix, such as lib64"
    );
    let top = |folder: &str| match &args.destdir {
        Some(destdir) => destdir
            .join(folder)
            .join(prefix.strip_prefix("/").unwrap_or(&prefix)),
        None => prefix.clone(),
    };
    let shown = args
        .destdir
        .as_ref()
        .filter(|_| args.split)
        .cloned()
        .unwrap_or_else(|| top(""));
    fs::create_dir_all(&shown).with_context(|| format!("cannot create {}", shown.display()))?;
    let target = args.target.clone().or(env::var("CARGO_BUILD_TARGET").ok());
    let built = args.build.run_for(workspace, &libdir, target.as_deref())?;
    for part in &built.parts {
        built.place(part, &top(if args.split { part.name } else { "" }))?;
    }
    println!("Installed in {}", shown.display());
    Ok(())
}

impl Build {
    /// A build of just these parts.
    pub fn of(parts: &[&str], profile: &str) -> Self {
        Self {
            parts: parts.iter().map(|&part| part.to_owned()).collect(),
            profile: profile.to_owned(),
            offline: false,
            locked: false,
        }
    }

    /// The parts that were asked for, or else those that this machine can build.
    pub fn choose(&self) -> Result<Vec<&'static Part>> {
        let mut parts = Vec::new();
        for part in PARTS {
            let named = self.parts.iter().any(|name| name == part.name);
            if !(named || self.parts.is_empty()) {
                continue;
            }
            match needs::require(part.name, part.needs) {
                Ok(()) => parts.push(part),
                // Under conda or Spack, the compiler knows other places than Debian's.
                Err(error) if named => {
                    println!("Trying a part though {error}");
                    parts.push(part);
                }
                Err(error) => println!("Leaving out a part: {error}"),
            }
        }
        Ok(parts)
    }

    pub fn run(&self, workspace: &Workspace, libdir: &Path) -> Result<Built> {
        self.run_for(workspace, libdir, None)
    }

    fn run_for(&self, workspace: &Workspace, libdir: &Path, target: Option<&str>) -> Result<Built> {
        let is_cross = match target {
            Some(target) => target != host_triple()?,
            None => false,
        };
        let mut parts = self.choose()?;
        if is_cross && self.parts.is_empty() {
            for part in parts.extract_if(.., |part| !part.needs.is_empty()) {
                println!(
                    "Leaving out a part: {} needs the target's libraries; name it in --parts",
                    part.name
                );
            }
        }
        let build = |members: &[&Member], profile: &str, target: Option<&str>| {
            // Without default features the host has no built-in plugins, and loads the dylibs.
            cargo_on("build", members)
                .args(["--no-default-features", "--profile", profile])
                .args(target.map(|target| format!("--target={target}")))
                .args(self.offline.then_some("--offline"))
                .args(self.locked.then_some("--locked"))
                .env_remove("CARGO_BUILD_TARGET")
                .envs((libdir != Path::new("lib")).then_some(("POLYRAIL_LIBDIR", libdir)))
                .run()
        };
        let members: Vec<_> = parts.iter().flat_map(|p| workspace.at(p.crates)).collect();
        if !members.is_empty() {
            build(&members, &self.profile, target)?;
        }
        let folder = workspace.target_directory.join(target.unwrap_or_default());
        let folder = folder.join(match &*self.profile {
            "dev" => "debug",
            other => other,
        });
        let mut command = folder.join("polyrail");
        if is_cross && parts.iter().any(|part| part.name == "core") {
            build(&workspace.at(&["cli"]), "dev", None)?;
            command = workspace.target_directory.join("debug/polyrail");
        }
        Ok(Built {
            parts,
            folder,
            command,
            libdir: libdir.to_owned(),
        })
    }
}

fn host_triple() -> Result<String> {
    let rustc = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    let triple = Command::new(rustc).args(["--print", "host-tuple"]).text()?;
    Ok(triple.trim().to_owned())
}

impl Built {
    /// Replaces `target/FOLDER` with a prefix that holds every part, and returns it.
    pub fn install_in_target(&self, workspace: &Workspace, folder: &str) -> Result<PathBuf> {
        let prefix = workspace.target_directory.join(folder);
        if prefix.exists() {
            fs::remove_dir_all(&prefix)?;
        }
        self.install(&prefix).map(|()| prefix)
    }

    /// Puts every part under `top`.
    pub fn install(&self, top: &Path) -> Result<()> {
        self.parts.iter().try_for_each(|part| self.place(part, top))
    }

    /// Puts one part under `top`.
    pub fn place(&self, part: &Part, top: &Path) -> Result<()> {
        for file in part.files {
            let (File::Built(_, to)
            | File::Link(_, to)
            | File::Source(_, to)
            | File::Tree(_, to)
            | File::Template(_, to)) = *file;
            let path = match to.strip_prefix("lib/") {
                Some(rest) => top.join(&self.libdir).join(rest),
                None => top.join(to),
            };
            self.write(file, &path)
                .with_context(|| format!("cannot install {}", path.display()))?;
        }
        if part.name == "core" {
            let mut polyrail = Command::new(&self.command);
            polyrail.arg("manuals").arg(top.join("share")).run()?;
        }
        Ok(())
    }

    fn write(&self, file: &File, path: &Path) -> std::io::Result<()> {
        let (content, mode) = match file {
            File::Built(name, _) => (fs::read(self.folder.join(name))?, 0o755),
            File::Source(name, _) => (fs::read(root().join(name))?, 0o644),
            File::Link(target, _) => return std::os::unix::fs::symlink(target, vacate(path)?),
            File::Tree(name, _) => return copy_tree(&root().join(name), path),
            File::Template(name, _) => {
                let text = fs::read_to_string(root().join(name))?
                    .replace("@VERSION@", VERSION)
                    .replace("@LIBDIR@", &self.libdir.to_string_lossy());
                (text.into_bytes(), 0o644)
            }
        };
        fs::write(vacate(path)?, content)?;
        fs::set_permissions(path, Permissions::from_mode(mode))
    }
}

fn copy_tree(from: &Path, to: &Path) -> std::io::Result<()> {
    if !from.is_dir() {
        fs::write(vacate(to)?, fs::read(from)?)?;
        return fs::set_permissions(to, Permissions::from_mode(0o644));
    }
    fs::read_dir(from)?.try_for_each(|entry| {
        let name = entry?.file_name();
        copy_tree(&from.join(&name), &to.join(&name))
    })
}

/// Makes room for a new file. Writing over a library would change it under running programs.
fn vacate(path: &Path) -> std::io::Result<&Path> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    if path.symlink_metadata().is_ok() {
        fs::remove_file(path)?;
    }
    Ok(path)
}
