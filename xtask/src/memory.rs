//! The tests of code that lends raw memory, run again under tools that see undefined behaviour.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::process::Checked;
use crate::workspace::{Artifact, Member, Workspace};

/// Some tests of one crate.
struct Tests {
    folder: &'static str,
    /// An integration test's name, or `None` for the library's own tests.
    program: Option<&'static str>,
    filter: &'static str,
    /// Miri has no sockets, shared mappings or `dlopen`, so it cannot run a worker.
    in_miri: bool,
}

#[rustfmt::skip]
const TESTS: &[Tests] = &[
    Tests { folder: "plugin-api", program: None, filter: "shim::", in_miri: true },
    Tests { folder: "tests/abi", program: Some("plugins"), filter: "tokens::", in_miri: true },
    Tests { folder: "tests/abi", program: Some("plugins"), filter: "panics::", in_miri: true },
    Tests { folder: "host", program: None, filter: "memory::ranges::", in_miri: true },
    Tests { folder: "host", program: Some("windows"), filter: "", in_miri: false },
];

impl Tests {
    fn member<'a>(&self, workspace: &'a Workspace) -> Result<&'a Member> {
        let found = workspace.members.iter().find(|it| it.is_at(self.folder));
        found.with_context(|| format!("there is no crate in {}", self.folder))
    }

    /// Runs them by `command`, which takes the arguments of a test program.
    fn run(&self, command: impl Fn() -> Command) -> Result<()> {
        let (program, filter) = (self.program.unwrap_or("lib"), self.filter);
        let name = format!("{} ({program}) {filter}", self.folder);
        println!("--- {name}");
        let listed = command().args([self.filter, "--list"]).text()?;
        ensure!(listed.contains(": test"), "{name} matches no test");
        // Some panic on purpose, and a backtrace takes long under either tool.
        command()
            .args([self.filter, "--quiet"])
            .env("RUST_BACKTRACE", "0")
            .run()
    }
}

pub fn is_checked(member: &Member) -> bool {
    TESTS.iter().any(|tests| member.is_at(tests.folder))
}

pub fn memcheck(workspace: &Workspace, artifacts: &[Artifact]) -> Result<()> {
    for tests in TESTS {
        let member = tests.member(workspace)?;
        let is_wanted = |artifact: &&Artifact| {
            let target = &artifact.target;
            let is_program = (tests.program).map_or(target.kind == ["lib"], |it| target.name == it);
            artifact.manifest_path == member.manifest_path && artifact.profile.test && is_program
        };
        let program = artifacts
            .iter()
            .filter(is_wanted)
            .find_map(|it| it.executable.as_ref());
        let program = program.with_context(|| format!("{} lacks a test program", tests.folder))?;
        tests.run(|| {
            let mut valgrind = Command::new("valgrind");
            valgrind.args(["--quiet", "--error-exitcode=1", "--fair-sched=yes"]);
            valgrind.arg(program).current_dir(member.folder());
            valgrind
        })?;
    }
    Ok(())
}

pub fn miri(workspace: &Workspace) -> Result<()> {
    for tests in TESTS.iter().filter(|tests| tests.in_miri) {
        let member = tests.member(workspace)?;
        tests.run(|| {
            let mut cargo = Command::new("cargo");
            cargo.args(["miri", "test", "--package", &member.name]);
            match tests.program {
                Some(name) => cargo.args(["--test", name, "--"]),
                None => cargo.args(["--lib", "--"]),
            };
            // Tables, and whatever a broken plugin held, are leaked on purpose.
            cargo
                .env("MIRIFLAGS", "-Zmiri-ignore-leaks")
                .current_dir(member.folder());
            cargo
        })?;
    }
    Ok(())
}
