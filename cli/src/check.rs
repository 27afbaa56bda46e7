//! `polyrail check`: the conformance suite, with each case in a child process.
//!
//! This process never opens the plugin, so nothing that the plugin does can end or stall it.

mod child;
mod supervise;

use std::net::IpAddr;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use polyrail_conformance::{Case, Finding, Outcome, Report, Target, cases, device_memory_cases};
use serde_json::{Value, json};

use crate::output::{self, Table};
use child::{Job, Offer};

/// After this many cases have failed by running out of time, the rest would only do the same.
const SLOW_FAILURES: usize = 3;

/// Test a plugin against every rule of the ABI that it claims
///
/// Each case runs in a child process with a time limit, on each device that the settings allow.
/// The exit status is 0 only if cases ran and all passed.
#[derive(clap::Args)]
pub struct Args {
    /// A module's name, or the path of a libpolyrail_NAME.so
    #[arg(required_unless_present = "list")]
    plugin: Option<String>,
    /// Run only the cases whose names start with this
    #[arg(
        long,
        value_name = "PREFIX",
        default_value = "",
        hide_default_value = true
    )]
    case: String,
    /// The time limit of each case, in seconds [default: 30, and three times the module's `timeout`]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u32).range(1..))]
    timeout: Option<u32>,
    /// Connect each device to this one, instead of to itself
    #[arg(long, value_name = "DEVICE")]
    peer: Option<String>,
    /// The address of this machine that a connection manager listens on [default: 127.0.0.1, or else
    /// the first that its device has]
    #[arg(long, value_name = "IP")]
    listen: Option<IpAddr>,
    /// Show each case and its rule, and run none
    #[arg(long, conflicts_with = "plugin")]
    list: bool,
    /// Print JSON instead of lines
    #[arg(long)]
    json: bool,
    /// What a child process is to do, as JSON
    #[arg(long, hide = true)]
    job: Option<String>,
}

impl Args {
    /// Some cases wait until the module gives up on a peer, which takes its `silence`.
    fn limit(&self, silence: Duration) -> Duration {
        let given = self
            .timeout
            .map(|seconds| Duration::from_secs(seconds.into()));
        given.unwrap_or(Duration::from_secs(30) + 3 * silence)
    }

    /// Shorter than the limit, so that a case can say what it was waiting for.
    fn patience(&self, silence: Duration) -> Duration {
        self.limit(silence) / 3
    }

    fn wants(&self, case: &Case) -> bool {
        case.name.starts_with(&self.case)
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let all = cases().chain(device_memory_cases());
    let chosen = Vec::from_iter(all.filter(|case| args.wants(case)));
    ensure!(
        !chosen.is_empty(),
        "no case starts with {:?}; `polyrail check --list` shows them",
        args.case
    );
    match (&args.plugin, &args.job) {
        (Some(plugin), Some(job)) => child::run(plugin, job, &args)?,
        (Some(plugin), None) => return check(plugin, &args),
        (None, _) => list(&chosen, args.json)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn list(chosen: &[&Case], as_json: bool) -> Result<()> {
    if as_json {
        let cases = chosen
            .iter()
            .map(|it| json!({"case": it.name, "rule": it.rule}));
        return output::json(&Vec::from_iter(cases));
    }
    let mut table = Table::new(["CASE", "RULE"]);
    chosen.iter().for_each(|it| table.row([it.name, it.rule]));
    output::line(table)
}

fn check(plugin: &str, args: &Args) -> Result<ExitCode> {
    // It may have to try each of the machine's addresses.
    let offer: Offer = supervise::ask(&Job::Describe, args.limit(child::ADDRESS_TRIAL))?
        .map_err(|why| anyhow!("cannot check {plugin}: {why}"))?;
    let targets = Vec::from_iter(offer.targets.iter().map(Target::from));
    let mut plan = Vec::new();
    for (listed, target) in offer.targets.iter().zip(&targets) {
        let cases = target.cases().filter(|case| args.wants(case));
        plan.extend(cases.map(|case| (listed, target, case)));
    }
    // A reader that leaves early must not turn a failure into a success.
    let say = |text: &dyn std::fmt::Display| {
        if !args.json {
            let _ = output::line(text);
        }
    };
    let source = offer.path.as_deref().unwrap_or("built in");
    say(&format_args!(
        "{} {} ({source})",
        offer.module, offer.version
    ));

    let (mut report, mut slow) = (Report::default(), 0);
    for &(listed, target, case) in &plan {
        let start = Instant::now();
        let job = Job::Run(listed.clone(), case.name.to_owned());
        let outcome = match supervise::ask(&job, args.limit(offer.silence))? {
            Ok(None) => Outcome::Passed,
            Ok(Some(reason)) => Outcome::NotApplicable(reason),
            Err(how) => {
                slow += usize::from(start.elapsed() > args.patience(offer.silence));
                Outcome::Failed(how)
            }
        };
        let finding = Finding::new(target.clone(), case, outcome);
        say(&finding);
        report.findings.push(finding);
        if slow == SLOW_FAILURES {
            break;
        }
    }

    let not_run = plan.len() - report.findings.len();
    say(&report);
    if not_run > 0 {
        say(&format_args!(
            "{not_run} not run, as {slow} cases ran out of time; see --case and --timeout"
        ));
    }
    if args.json {
        let printed = output::json(&json!({
            "module": offer.module,
            "version": offer.version,
            "path": offer.path,
            "passed": report.passed(),
            "not_run": not_run,
            "cases": Vec::from_iter(report.findings.iter().map(as_json)),
        }));
        if report.passed() {
            printed?;
        }
    }
    Ok(ExitCode::from(u8::from(!report.passed())))
}

fn as_json(finding: &Finding) -> Value {
    let (outcome, detail) = match &finding.outcome {
        Outcome::Passed => ("passed", None),
        Outcome::NotApplicable(reason) => ("not_applicable", Some(reason)),
        Outcome::Failed(how) => ("failed", Some(how)),
    };
    json!({
        "target": finding.target.to_string(),
        "case": finding.case.name,
        "rule": finding.case.rule,
        "outcome": outcome,
        "detail": detail,
    })
}
