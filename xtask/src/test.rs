//! `cargo xtask test`: runs the suites that this machine can, and names the others.
//!
//! Cargo picks a dependency's features from the packages selected together, so `cargo test -p`
//! for each suite would compile the same crates many times. Instead everything is built by one
//! command, and the test programs are run from here.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::memory;
use crate::needs::{self, Need};
use crate::parts::PARTS;
use crate::process::{Checked, failure_of};
use crate::suites::{SUITES, Step, Suite};
use crate::workspace::{self, Artifact, Member, Workspace, cargo_on, root};

/// Run every suite that this machine can, or the named ones
#[derive(clap::Args)]
pub struct Args {
    /// The suites to run; see --list
    suites: Vec<String>,
    /// Fail when a suite is skipped
    #[arg(long)]
    strict: bool,
    /// Run the long suites too
    #[arg(long)]
    long: bool,
    /// Show the suites and what each needs, and run none
    #[arg(long)]
    list: bool,
}

/// Tests find these in `target/debug`.
const ALWAYS_BUILT: &[&str] = &["cli", "plugins/shm/dylib", "plugins/tcp/dylib"];

pub fn run(workspace: &Workspace, args: &Args) -> Result<()> {
    let chosen = choose(args)?;
    if args.list {
        for suite in chosen {
            let set = if suite.long { "long" } else { "default" };
            let needs = needs::describe(&all_needs(workspace, suite));
            println!("{:<16}{set:<9}{needs}", suite.name);
        }
        return Ok(());
    }

    let unmet = |suite| needs::unmet(all_needs(workspace, suite));
    let plan: Vec<_> = chosen.iter().map(|&suite| (suite, unmet(suite))).collect();
    let runnable = plan.iter().filter(|(_, unmet)| unmet.is_empty());
    let mut members = workspace.under(ALWAYS_BUILT);
    members.extend(runnable.flat_map(|(suite, _)| crates(workspace, suite)));
    members.sort_by_key(|member| &member.name);
    members.dedup_by_key(|member| &member.name);
    let build = || workspace::build(cargo_on("build", &members).arg("--all-targets"));

    let mut report = Vec::new();
    let mut failed = Vec::new();
    let mut causes = String::new();
    for (suite, unmet) in &plan {
        let (good, result) = if unmet.is_empty() {
            println!("\n=== {}", suite.name);
            // Again for each suite, as one that installs leaves its own build in `target/debug`.
            let artifacts = build()?;
            let start = Instant::now();
            let step = |step| run_step(workspace, step, &members, &artifacts, &mut causes);
            match suite.steps.iter().try_for_each(step) {
                Ok(()) => (true, format!("passed   {:.1?}", start.elapsed())),
                Err(error) => (false, format!("FAILED   {error:#}")),
            }
        } else {
            let good = !args.strict || skip_is_allowed(suite, unmet);
            (good, format!("skipped  needs {}", needs::describe(unmet)))
        };
        report.push(format!("{:<16}{result}", suite.name));
        failed.extend((!good).then_some(suite.name));
    }

    println!("\n{}", report.join("\n"));
    if args.suites.is_empty() && !args.long {
        for suite in SUITES.iter().filter(|suite| suite.long) {
            println!("{:<16}not run  long: name it, or pass --long", suite.name);
        }
    }
    let mut missing = plan.iter().flat_map(|(_, unmet)| unmet);
    if missing.any(|need| need.debian_package().is_some()) {
        println!("\n`cargo xtask setup`, as root, installs the Debian packages.");
    }
    // Of a long log, often only the end is kept.
    print!("{causes}");
    ensure!(failed.is_empty(), "did not pass: {}", failed.join(", "));
    Ok(())
}

fn choose(args: &Args) -> Result<Vec<&'static Suite>> {
    if args.suites.is_empty() {
        let wanted = |suite: &&Suite| !suite.long || args.long || args.list;
        return Ok(SUITES.iter().filter(wanted).collect());
    }
    args.suites.iter().map(|name| find(name)).collect()
}

/// The suite of this name.
pub fn find(name: &str) -> Result<&'static Suite> {
    let suite = SUITES.iter().find(|suite| suite.name == name);
    suite.with_context(|| {
        let names: Vec<_> = SUITES.iter().map(|suite| suite.name).collect();
        format!("no suite `{name}`; there are {}", names.join(", "))
    })
}

fn skip_is_allowed(suite: &Suite, unmet: &[Need]) -> bool {
    suite.may_skip || unmet.iter().any(|need| matches!(need, Need::Shared(_)))
}

/// What building `member` needs.
fn build_needs(member: &Member) -> impl Iterator<Item = Need> {
    let parts = PARTS.iter();
    parts
        .filter(|part| part.crates.iter().any(|folder| member.is_under(folder)))
        .flat_map(|part| part.needs.iter().copied())
}

fn all_needs(workspace: &Workspace, suite: &Suite) -> Vec<Need> {
    let mut needs = suite.needs.to_vec();
    for need in crates(workspace, suite).into_iter().flat_map(build_needs) {
        if !needs.contains(&need) {
            needs.push(need);
        }
    }
    needs
}

/// The crates whose test programs `step` runs.
fn tested<'a>(workspace: &'a Workspace, step: &Step) -> Vec<&'a Member> {
    let has_suite = |member: &Member| {
        let mut steps = SUITES.iter().flat_map(|suite| suite.steps);
        steps.any(|step| matches!(step, Step::Tests(folder) if member.is_at(folder)))
    };
    let wanted = |member: &&Member| match step {
        Step::Tests(folder) | Step::Ignored(folder, _) => member.is_at(folder),
        Step::Rest | Step::Doctests => !has_suite(member) && build_needs(member).next().is_none(),
        Step::Memcheck => memory::is_checked(member),
        Step::Command(_) | Step::Call(_) => false,
    };
    workspace.members.iter().filter(wanted).collect()
}

/// The crates that `suite` uses.
fn crates<'a>(workspace: &'a Workspace, suite: &Suite) -> Vec<&'a Member> {
    let mut members = workspace.under(suite.builds);
    members.extend(suite.steps.iter().flat_map(|step| tested(workspace, step)));
    members
}

/// Adds to `causes` what the test programs that fail say of it.
fn run_step(
    workspace: &Workspace,
    step: &Step,
    built: &[&Member],
    artifacts: &[Artifact],
    causes: &mut String,
) -> Result<()> {
    let filter: &[&str] = match step {
        Step::Call(check) => return check(workspace),
        Step::Memcheck => return memory::memcheck(workspace, artifacts),
        Step::Command(words) => {
            let mut command = Command::new("env");
            return command.args(*words).current_dir(root()).run();
        }
        Step::Doctests => {
            return cargo_on("test", built).args(["--doc", "--quiet"]).run();
        }
        Step::Ignored(_, filter) => &["--ignored", filter],
        Step::Tests(_) | Step::Rest => &[],
    };
    let mut found = 0;
    let mut failed = Vec::new();
    for member in tested(workspace, step) {
        let own = |artifact: &&Artifact| {
            artifact.manifest_path == member.manifest_path && artifact.target.kind != ["bench"]
        };
        for artifact in artifacts.iter().filter(own) {
            let (true, Some(program)) = (artifact.profile.test, &artifact.executable) else {
                continue;
            };
            let command = || {
                let mut command = Command::new(program);
                command.args(filter).current_dir(member.folder());
                command.env("CARGO_MANIFEST_DIR", member.folder());
                command
            };
            let tests = command().arg("--list").text()?.matches(": test").count();
            if tests == 0 {
                continue;
            }
            found += tests;
            let target = &artifact.target;
            let name = format!("{} ({} {})", member.name, target.kind[0], target.name);
            println!("--- {name}");
            if let Some(cause) = failure_of(command().arg("--quiet"))? {
                *causes += &format!("\n--- {name} failed\n{cause}\n");
                failed.push(name);
            }
        }
    }
    ensure!(found > 0, "the suite matches no test");
    ensure!(failed.is_empty(), "{}", failed.join(", "));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_crate_is_built_by_a_default_suite() {
        let workspace = Workspace::read().unwrap();
        let default = SUITES.iter().filter(|suite| !suite.long);
        let built: Vec<_> = default.flat_map(|s| crates(&workspace, s)).collect();
        for member in &workspace.members {
            let found = built.iter().any(|other| other.name == member.name);
            assert!(found, "add a suite for {} to suites.rs", member.name);
        }
    }

    #[test]
    fn strict_runs_excuse_only_the_shared_folder_and_marked_suites() {
        let unit = find("unit").unwrap();
        assert!(!skip_is_allowed(unit, &[Need::Root]));
        assert!(skip_is_allowed(unit, &[Need::Shared("topologies")]));
        let marked = Suite {
            may_skip: true,
            ..*unit
        };
        assert!(skip_is_allowed(&marked, &[Need::Root]));
    }
}
