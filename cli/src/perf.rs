//! `polyrail perf`: the UCP tests of `ucx_perftest`, on the raw engine.

mod batch;
mod buffers;
mod case;
mod control;
mod link;
mod meet;
mod messages;
mod meter;
mod one_sided;
mod options;
mod pattern;
mod report;
mod session;
mod soak;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use polyrail::Context;

use case::Case;
use control::Message;
use meet::Meeting;
use report::Report;
use session::{Role, Session};

/// Measure latency, bandwidth and message rate, with the tests and flags of ucx_perftest
///
/// Start a server with no HOST, then a client with the server's HOST and a test. With --local, one
/// command starts both.
#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Args {
    #[command(flatten)]
    meeting: Meeting,
    /// Run each line of a file: a name, then test options. Several files multiply
    #[arg(short, long, value_name = "FILE")]
    batch: Vec<PathBuf>,
    /// In place of a test, check mixed traffic with local peers that are killed and restarted, for this long
    #[arg(long, value_name = "DURATION", value_parser = soak::duration, conflicts_with_all = ["host", "loopback", "batch", "test", "csv"])]
    soak: Option<Duration>,
    /// Be a peer that --soak starts
    #[arg(long, hide = true)]
    soak_peer: bool,
    #[command(flatten)]
    options: options::Options,
    #[command(flatten)]
    format: report::Format,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    if let Some(duration) = args.soak {
        return soak::run(duration, args.format.json).map(|()| ExitCode::SUCCESS);
    }
    if args.soak_peer {
        return soak::serve().map(|()| ExitCode::SUCCESS);
    }
    let role = args.meeting.role();
    let cases = match role {
        Role::Server => Vec::new(),
        _ if args.batch.is_empty() => args.options.cases(&[])?,
        _ => batch::cases(&args.batch)?,
    };
    let context = Context::new()?;
    let peer = args.meeting.meet(&context, args.format.quiet)?;
    let (control, channels) = control::open(peer.reader.try_clone()?, peer.writer.try_clone()?)?;
    let mut session = Session {
        context,
        role,
        channels,
        cpus: peer.cpus.clone(),
        show_lanes: args.format.lanes,
    };
    let outcome = match role {
        Role::Server => serve(&mut session, &control),
        _ => lead(&mut session, &control, &cases, &args.format),
    };
    match outcome.inspect_err(|error| control.give_up(error)) {
        Ok(()) => Ok(ExitCode::SUCCESS),
        // The client shares this terminal, and has been told the cause.
        Err(_) if args.meeting.is_spawned() => Ok(ExitCode::FAILURE),
        Err(error) => Err(error),
    }
}

fn lead(
    session: &mut Session,
    control: &control::Channel,
    cases: &[Case],
    format: &report::Format,
) -> Result<()> {
    let mut report = Report::new(format, cases);
    for case in cases {
        control.send(&Message::Case(Box::new(case.clone())))?;
        report.add(case, &session.run(case)?)?;
    }
    control.send(&Message::Finished)?;
    report.finish()
}

fn serve(session: &mut Session, control: &control::Channel) -> Result<()> {
    loop {
        match control.receive()? {
            Message::Case(case) => {
                case.check()?;
                session.run(&case)?;
            }
            Message::Finished => return Ok(()),
            _ => bail!(control::out_of_turn()),
        }
    }
}
