//! `polyrail config`: each setting's value, where it came from and what it does.

use std::process::ExitCode;

use anyhow::Result;
use polyrail_config::Config;
use polyrail_plugin_api::is_pasted_key;
use serde_json::{Value, json};

use crate::output::{self, Table};

/// Show each setting's value, its origin and its help
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    // Modules declare their settings as they load.
    let (config, _) = crate::modules::survey()?;
    if args.json {
        output::json(&as_json(&config))?;
    } else {
        print_tables(&config)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// A key that was pasted in place of its file's name must not reach a bug report.
fn shown(value: &impl ToString) -> String {
    match value.to_string() {
        text if is_pasted_key(&text) => "(a pasted key or certificate)".to_owned(),
        text => text,
    }
}

fn as_json(config: &Config) -> Value {
    let settings = config.entries().into_iter().map(|entry| {
        json!({
            "key": entry.setting.name,
            "value": shown(&entry.value),
            "origin": entry.origin.to_string(),
            "default": entry.default.to_string(),
            "kind": entry.setting.kind.to_string(),
            "variable": entry.setting.variable(),
            "module": entry.module,
            "help": entry.setting.help,
        })
    });
    let policy = config.policy().ceilings().into_iter().map(|(key, value, origin)| {
        json!({"key": key, "value": value.to_string(), "origin": origin.to_string()})
    });
    let no_effect = config.unused().into_iter().map(|unused| {
        json!({
            "key": unused.name,
            "value": shown(&unused.value),
            "origin": unused.origin.to_string(),
            "reason": unused.reason,
        })
    });
    json!({
        "settings": Vec::from_iter(settings),
        "policy": Vec::from_iter(policy),
        "no_effect": Vec::from_iter(no_effect),
    })
}

fn print_tables(config: &Config) -> Result<()> {
    let mut table = Table::new(["SETTING", "VALUE", "FROM", "HELP"]);
    for entry in config.entries() {
        let (value, origin) = (shown(&entry.value), entry.origin.to_string());
        table.row([&*entry.setting.name, &value, &origin, &entry.setting.help]);
    }
    for (key, value, origin) in config.policy().ceilings() {
        let help = "The site's ceiling, which settings can only narrow.";
        table.row([key, &value.to_string(), &origin.to_string(), help]);
    }
    output::line(table)?;

    let unused = config.unused();
    let mut table = Table::new(["ALSO SET", "VALUE", "FROM", "EFFECT"]);
    for unused in &unused {
        let effect = format!("no effect: {}", unused.reason);
        table.row([
            &unused.name,
            &shown(&unused.value),
            &unused.origin.to_string(),
            &effect,
        ]);
    }
    if !unused.is_empty() {
        output::line(format_args!("\n{table}"))?;
    }
    Ok(())
}
