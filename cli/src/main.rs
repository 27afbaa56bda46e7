//! The `polyrail` command. Each subcommand is a module with an `Args` and a `run`.

mod check;
mod config;
mod doctor;
mod info;
mod lanes;
mod manuals;
mod modules;
mod new_plugin;
mod output;
mod perf;
mod run;
mod stat;
mod topo;
mod trial;
mod tune;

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
    Modules(modules::Args),
    Info(info::Args),
    Config(config::Args),
    Topo(topo::Args),
    Lanes(lanes::Args),
    Doctor(doctor::Args),
    Run(run::Args),
    Perf(Box<perf::Args>),
    Tune(tune::Args),
    Stat(stat::Args),
    Check(check::Args),
    NewPlugin(new_plugin::Args),
    #[command(hide = true)]
    Manuals(manuals::Args),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Modules(args) => modules::run(args),
        Command::Info(args) => info::run(args),
        Command::Perf(args) => perf::run(&args),
        Command::Check(args) => check::run(args),
        Command::NewPlugin(args) => new_plugin::run(args),
        Command::Config(args) => config::run(args),
        Command::Stat(args) => stat::run(args),
        Command::Topo(args) => topo::run(args),
        Command::Lanes(args) => lanes::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Run(args) => run::run(args),
        Command::Tune(args) => tune::run(args),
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
