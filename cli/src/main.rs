//! The `polyrail` command. Each subcommand is a module with an `Args` and a `run`.

mod check;
mod config;
mod info;
mod manuals;
mod modules;
mod output;
mod perf;
mod stat;
mod topo;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Inspect, check and measure Polyrail's transports
#[derive(Parser)]
#[command(name = "polyrail", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Topo(topo::Args),
    Modules(modules::Args),
    Info(info::Args),
    Perf(Box<perf::Args>),
    Config(config::Args),
    Check(check::Args),
    Stat(stat::Args),
    #[command(hide = true)]
    Manuals(manuals::Args),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Modules(args) => modules::run(args),
        Command::Info(args) => info::run(args),
        Command::Perf(args) => perf::run(&args),
        Command::Check(args) => check::run(args),
        Command::Config(args) => config::run(args),
        Command::Stat(args) => stat::run(args),
        Command::Topo(args) => topo::run(args),
        Command::Manuals(args) => manuals::run(args),
    };
    outcome.unwrap_or_else(|error| {
        if error.is::<output::ReaderLeft>() {
            return ExitCode::SUCCESS;
        }
        output::note(format_args!("polyrail: {error:#}"));
        ExitCode::FAILURE
    })
}
