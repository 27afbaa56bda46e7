//! `cargo xtask`: the project's chores. The suites are listed in `suites.rs`, and what gets
//! installed in `parts.rs`.

mod bench;
mod crates;
mod demo;
mod gpu_bundle;
mod ib_bundle;
mod install;
mod installed;
#[cfg(target_arch = "x86_64")]
mod instructions;
mod memory;
mod needs;
mod package;
mod parts;
mod process;
mod setup;
mod suites;
mod test;
mod workspace;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use process::Checked;
use workspace::Workspace;

/// Build, test, measure, install and package Polyrail
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Load the plugins, show the lanes, and move checked data between two processes
    Demo,
    Test(test::Args),
    Bench(bench::Args),
    Setup(setup::Args),
    Install(install::Args),
    Package(package::Args),
    /// List the crates that are compiled into these parts, with their licences
    Crates {
        #[arg(value_delimiter = ',', required = true)]
        parts: Vec<String>,
    },
    /// Make target/gpu-bundle, which checks and measures a GPU on a machine with no Rust
    GpuBundle,
    /// Make target/ib-bundle, which checks and measures RDMA between two machines with no Rust
    IbBundle,
    /// Generate plugin.h from the Rust tables
    Abi {
        /// Also replace the frozen v1 copy. Never do this once v1 is released
        #[arg(long)]
        freeze: bool,
    },
}

fn run(task: Task) -> Result<()> {
    let workspace = Workspace::read()?;
    match task {
        Task::Test(args) => test::run(&workspace, &args),
        Task::Package(args) => package::run(&workspace, &args),
        Task::Abi { freeze } => workspace::cargo("run")
            .args(["-ppolyrail-abi-tests", "--"])
            .args(freeze.then_some("--freeze"))
            .run(),
        Task::GpuBundle => gpu_bundle::run(&workspace),
        Task::IbBundle => ib_bundle::run(&workspace),
        Task::Crates { parts } => crates::list(&workspace, &parts),
        Task::Demo => demo::run(&workspace),
        Task::Bench(args) => bench::run(&workspace, &args),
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
