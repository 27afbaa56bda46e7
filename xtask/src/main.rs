//! `cargo xtask`: the project's chores. The suites are listed in `suites.rs`, and what gets
//! installed in `parts.rs`.

mod install;
mod needs;
mod parts;
mod process;
mod setup;
mod suites;
mod test;
mod workspace;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use workspace::Workspace;

/// Build, test, measure, install and package Polyrail
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    Test(test::Args),
    Setup(setup::Args),
    Install(install::Args),
}

fn run(task: Task) -> Result<()> {
    let workspace = Workspace::read()?;
    match task {
        Task::Test(args) => test::run(&workspace, &args),
        Task::Setup(args) => setup::run(&args),
        Task::Install(args) => install::run(&workspace, &args),
    }
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
