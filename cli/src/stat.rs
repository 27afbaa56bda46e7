//! `polyrail stat`: what a running process is doing.

mod json;
mod prometheus;
mod text;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use polyrail::ErrorKind;
use polyrail::stat::Snapshot;

use crate::output;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// Show a running process's workers, lanes, queues and failed peers
#[derive(clap::Args)]
pub struct Args {
    /// A process of yours that uses Polyrail; it may be stopped or computing
    pid: u32,
    /// Print JSON instead of tables; with --watch, one line for each sample
    #[arg(long)]
    json: bool,
    /// Print Prometheus's text format instead of tables
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    prometheus: bool,
    /// Print again and again, with rates, until the process ends
    #[arg(long)]
    watch: bool,
    /// Seconds between the samples of --watch
    #[arg(long, value_name = "SECONDS", default_value = "1", requires = "watch", value_parser = seconds)]
    interval: Duration,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let number = text.trim_end_matches('s').trim().parse().ok();
    let number = number.filter(|number| (0.01..=86_400.0).contains(number));
    number
        .map(Duration::from_secs_f64)
        .ok_or("expected seconds from 0.01 to 86400, such as 0.5")
}

pub fn run(args: Args) -> Result<ExitCode> {
    let pid = args.pid;
    let snapshot = Snapshot::of(pid)?;
    ensure!(
        !snapshot.contexts.is_empty(),
        "process {pid} has no Polyrail context; if it is a launcher, name one of its ranks"
    );
    if args.watch {
        watch(&args, snapshot)?;
    } else if args.json {
        output::json(&json::describe(pid, &snapshot))?;
    } else if args.prometheus {
        output::line(prometheus::describe(pid, &snapshot))?;
    } else {
        output::line(text::describe(pid, &snapshot, None))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn watch(args: &Args, mut snapshot: Snapshot) -> Result<()> {
    let clear = if std::io::stdout().is_terminal() {
        CLEAR_SCREEN
    } else {
        ""
    };
    let (mut earlier, mut taken) = (None, Instant::now());
    while !snapshot.contexts.is_empty() {
        if args.json {
            output::line(json::describe(args.pid, &snapshot))?;
        } else {
            let tables = text::describe(args.pid, &snapshot, earlier.as_ref());
            output::line(format_args!("{clear}{tables}\n"))?;
        }
        std::thread::sleep(args.interval);
        let next = match Snapshot::of(args.pid) {
            Ok(next) => next,
            Err(error) if error.kind() == ErrorKind::InvalidArgument => break,
            Err(error) => return Err(error.into()),
        };
        let elapsed = std::mem::replace(&mut taken, Instant::now()).elapsed();
        earlier = Some((std::mem::replace(&mut snapshot, next), elapsed));
    }
    output::note(format_args!(
        "polyrail: process {} no longer uses Polyrail",
        args.pid
    ));
    Ok(())
}

/// A worker's id as errors and logs write it.
fn hex(id: u64) -> String {
    format!("{id:016x}")
}
