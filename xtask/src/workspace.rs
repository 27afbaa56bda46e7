//! The Cargo workspace: its members, and building them.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::process::Checked;

/// The version of what is installed.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The top of the repository.
pub fn root() -> PathBuf {
    // `cargo run` sets this afresh, so it is right even when the checkout has moved.
    let xtask = std::env::var_os("CARGO_MANIFEST_DIR");
    let mut root = PathBuf::from(xtask.unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into()));
    root.pop();
    root
}

/// `cargo SUBCOMMAND` at the top of the repository.
pub fn cargo(subcommand: &str) -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    command.current_dir(root()).arg(subcommand);
    command
}

/// `cargo SUBCOMMAND` on these members.
pub fn cargo_on(subcommand: &str, members: &[&Member]) -> Command {
    let mut command = cargo(subcommand);
    command.args(members.iter().map(|member| format!("-p{}", member.name)));
    command
}

#[derive(Deserialize)]
pub struct Workspace {
    #[serde(rename = "packages")]
    pub members: Vec<Member>,
    pub target_directory: PathBuf,
}

#[derive(Deserialize)]
pub struct Member {
    pub name: String,
    pub manifest_path: PathBuf,
    /// `None` unless the manifest restricts publishing.
    pub publish: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub struct Target {
    pub name: String,
    pub kind: Vec<String>,
}

impl Workspace {
    pub fn read() -> Result<Self> {
        let json = cargo("metadata")
            .args(["--format-version=1", "--no-deps"])
            .text()?;
        serde_json::from_str(&json).context("cannot read `cargo metadata`")
    }

    /// The members at exactly these folders of the repository.
    pub fn at(&self, folders: &[&str]) -> Vec<&Member> {
        let members = self.members.iter();
        members
            .filter(|member| folders.iter().any(|folder| member.is_at(folder)))
            .collect()
    }

    /// The members in or under any of these folders of the repository.
    pub fn under(&self, folders: &[&str]) -> Vec<&Member> {
        let members = self.members.iter();
        members
            .filter(|member| folders.iter().any(|folder| member.is_under(folder)))
            .collect()
    }
}

impl Member {
    pub fn folder(&self) -> &Path {
        self.manifest_path.parent().unwrap_or(&self.manifest_path)
    }

    pub fn is_at(&self, folder: &str) -> bool {
        self.folder() == root().join(folder)
    }

    pub fn is_under(&self, folder: &str) -> bool {
        self.folder().starts_with(root().join(folder))
    }
}

/// Something that Cargo built.
#[derive(Deserialize)]
pub struct Artifact {
    pub manifest_path: PathBuf,
    pub target: Target,
    pub profile: Profile,
    pub executable: Option<PathBuf>,
}

#[derive(Deserialize)]
pub struct Profile {
    pub test: bool,
}

/// Runs a `cargo build` and lists what it made.
pub fn build(command: &mut Command) -> Result<Vec<Artifact>> {
    let messages = command
        .arg("--message-format=json-render-diagnostics")
        .text()?;
    // The other messages are about build scripts and the end of the build.
    let artifacts = messages.lines().map(serde_json::from_str);
    Ok(artifacts.filter_map(Result::ok).collect())
}
