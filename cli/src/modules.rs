//! `polyrail modules`: what became of each module, and why.

use std::process::ExitCode;

use anyhow::Result;
use polyrail_config::Config;
use polyrail_loader::{ModuleReport, Modules};
use serde_json::{Value, json};

use crate::output::{self, Table};

/// Show each module's state, and why it is or is not loaded
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

/// Loads the modules that `config` allows, built-in ones included.
pub fn find(config: &mut Config) -> Result<Modules> {
    Ok(Modules::survey(config, &polyrail::builtins())?)
}

/// Loads the settings and modules as a program would, but carries on without a required module.
pub fn survey() -> Result<(Config, Modules)> {
    let mut config = Config::load()?;
    let modules = find(&mut config)?;
    for warning in config.warnings().iter().chain(modules.warnings()) {
        output::note(format_args!("polyrail: warning: {warning}"));
    }
    Ok((config, modules))
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (config, modules) = survey()?;
    if args.json {
        output::json(&Vec::from_iter(modules.reports().iter().map(as_json)))?;
    } else {
        print_tables(&modules)?;
    }
    modules.check_required(&config)?;
    Ok(ExitCode::SUCCESS)
}

fn path(report: &ModuleReport) -> Option<String> {
    report.path.as_ref().map(|path| path.display().to_string())
}

fn as_json(report: &ModuleReport) -> Value {
    json!({
        "name": report.name,
        "state": report.state.to_string(),
        "reason": report.reason,
        "path": path(report),
    })
}

fn print_tables(modules: &Modules) -> Result<()> {
    let mut table = Table::new(["MODULE", "STATE", "FILE", "REASON"]);
    for report in modules.reports() {
        let file = path(report).unwrap_or_else(|| "-".to_owned());
        table.row([
            &report.name,
            &report.state.to_string(),
            &file,
            &report.reason,
        ]);
    }
    output::line(table)?;

    let mut table = Table::new(["TRANSPORT", "DEVICE", "WHY IT IS NOT USED"]);
    for skipped in modules.skipped() {
        let device = if skipped.device.is_empty() {
            "all"
        } else {
            &skipped.device
        };
        table.row([&skipped.transport, device, &skipped.reason]);
    }
    if !modules.skipped().is_empty() {
        output::line(format_args!("\n{table}"))?;
    }
    Ok(())
}
