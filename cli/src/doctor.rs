//! `polyrail doctor`: what stops or slows a job here, each with its fix.

mod machine;
mod settings;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use polyrail::{Config, Context, Worker};
use polyrail_loader::Modules;
use polyrail_loader::abi::{DeviceFlags, Severity};
use serde::Serialize;

use crate::output::{self, Table};
use crate::trial;

const TRANSFER_LIMIT: Duration = Duration::from_secs(60);

/// Show what stops or slows a job on this machine, and end with a real transfer
///
/// The exit status is 1 if something would stop a job.
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// Only try to read this address in the parent process
    #[arg(long, hide = true)]
    read_parent: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// Worth knowing, and harmless for most jobs.
    Note,
    Slow,
    Broken,
}

#[derive(Serialize)]
struct Finding {
    level: Level,
    topic: String,
    text: String,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, level: Level, topic: &str, text: impl ToString) {
        let (topic, text) = (topic.to_owned(), text.to_string());
        self.0.push(Finding { level, topic, text });
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    if let Some(address) = args.read_parent {
        return Ok(machine::read_parent(address));
    }
    let mut findings = Findings::default();
    if let Err(error) = examine(&mut findings) {
        findings.add(Level::Broken, "settings", format!("{error:#}"));
    }
    if args.json {
        output::json(&findings.0)?;
    } else {
        let mut table = Table::new(["", "TOPIC", "FINDING"]);
        for Finding { level, topic, text } in &findings.0 {
            let level = ["ok", "note", "SLOW", "BROKEN"][*level as usize];
            table.row([level, topic, text]);
        }
        output::line(table)?;
    }
    let broken = findings.0.iter().any(|it| it.level == Level::Broken);
    Ok(u8::from(broken).into())
}

fn examine(findings: &mut Findings) -> Result<()> {
    let mut config = Config::load()?;
    let mut quiet = config.clone();
    quiet.set("log", "error")?;
    let modules = crate::modules::find(&mut config)?;
    settings::settings(findings, &config, &modules);
    settings::policy(findings, &config, &modules);
    let topology = crate::topo::load(None, None)?;
    machine::modules(findings, &modules, &topology);
    plugins(findings, &modules);
    machine::topology(findings, &topology);
    machine::limits(findings, &modules);
    machine::cross_memory(findings, &config);
    let context = Context::with_config(quiet)?;
    // A required module must open a device too.
    drop(Worker::new(&context)?);
    match context.registration_cache() {
        Ok(()) => findings.add(Level::Ok, "registration", "the cache is on"),
        Err(cause) => {
            let level = if machine::pins_memory(&modules) {
                Level::Slow
            } else {
                Level::Note
            };
            findings.add(level, "registration", format!("the cache is off: {cause}"));
        }
    }
    transfers(findings, &modules);
    Ok(())
}

/// The checks that plugins bring with them.
fn plugins(findings: &mut Findings, modules: &Modules) {
    for (plugin, values) in modules.opened() {
        let found = plugin.run_checks(values).unwrap_or_else(|error| {
            Some(vec![(
                Severity::NOTE,
                format!("its checks could not run: {error}"),
            )])
        });
        for (severity, text) in found.unwrap_or_default() {
            let level = match severity {
                Severity::OK => Level::Ok,
                Severity::SLOW => Level::Slow,
                Severity::BROKEN => Level::Broken,
                _ => Level::Note,
            };
            findings.add(level, &plugin.name, text);
        }
    }
}

fn transfers(findings: &mut Findings, modules: &Modules) {
    let resources = modules.resources().iter();
    let carriers = resources.filter(|it| !it.device.flags.contains(DeviceFlags::MANAGER_ONLY));
    let mut names = Vec::from_iter(carriers.map(|it| it.transport.name()));
    names.dedup();
    for name in names {
        let only = [("POLYRAIL_TRANSPORTS", name)];
        match trial::run(
            "-t tag_bw -s 1M -n 8 -w 2 -O 2 --verify",
            &only,
            TRANSFER_LIMIT,
        ) {
            Ok(_) => {
                let text =
                    format!("two processes moved 8 MiB over {name}, with every byte checked");
                findings.add(Level::Ok, "transfer", text);
            }
            Err(cause) => {
                let text = format!("{name} fails: {cause:#}; `transports = \"^{name}\"` avoids it");
                findings.add(Level::Broken, "transfer", text);
            }
        }
    }
}
