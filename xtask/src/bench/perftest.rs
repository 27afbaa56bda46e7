//! `ucx_perftest` on UCX, the same binary on Polyrail, and `polyrail perf`.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use super::figures::Unit::{self, Bandwidth, Rate, Time};
use super::figures::{Samples, goal, markdown};
use super::kit::Kit;
use super::kit::Transport::{self, Shm, Tcp};
use super::pair::{Contender, show_round};
use crate::process::Checked;

struct Row {
    name: &'static str,
    transport: Transport,
    test: &'static str,
    size: usize,
    /// These programs run for a count, not a time: about what UCX does in two seconds.
    iterations: f64,
    unit: Unit,
    goal: f64,
}

const MIB: usize = 1 << 20;

#[rustfmt::skip]
const ROWS: &[Row] = &[
    Row { name: "shm tag latency, 8 B", transport: Shm, test: "tag_lat", size: 8, iterations: 6e6, unit: Time, goal: 0.87 },
    Row { name: "shm tag rate, 8 B", transport: Shm, test: "tag_bw", size: 8, iterations: 40e6, unit: Rate, goal: 0.9 },
    Row { name: "shm tag bandwidth, 1 MiB", transport: Shm, test: "tag_bw", size: MIB, iterations: 25e3, unit: Bandwidth(MIB), goal: 2.0 },
    Row { name: "tcp tag latency, 8 B", transport: Tcp, test: "tag_lat", size: 8, iterations: 200e3, unit: Time, goal: 0.95 },
    Row { name: "tcp tag rate, 8 B", transport: Tcp, test: "tag_bw", size: 8, iterations: 600e3, unit: Rate, goal: 5.0 },
    Row { name: "tcp tag bandwidth, 1 MiB", transport: Tcp, test: "tag_bw", size: MIB, iterations: 4e3, unit: Bandwidth(MIB), goal: 3.0 },
];

pub fn table(kit: &Kit) -> Result<String> {
    let (args, mut lines) = (kit.args, Vec::new());
    let perftest = kit.ucx.join("bin/ucx_perftest");
    ensure!(perftest.exists(), "there is no {}", perftest.display());
    let polyrail = kit.polyrail.join("bin/polyrail");
    for row in ROWS.iter().filter(|row| args.wants_row(row.name)) {
        let contender = |name, words: &[PathBuf]| {
            // The limit also ends a side that spins for a peer that has died.
            let limit = ["timeout", "--foreground", "300"].map(PathBuf::from);
            Contender::new(name, [&limit, words].concat(), row.transport)
        };
        let under_polyrail = [
            polyrail.clone(),
            "run".into(),
            "--".into(),
            perftest.clone(),
        ];
        let contenders = [
            contender("UCX", std::slice::from_ref(&perftest)),
            contender("Polyrail", &under_polyrail).with(&args.set),
            contender("polyrail perf", &[polyrail.clone(), "perf".into()]).with(&args.set),
        ];
        let mut samples = [(); 3].map(|()| Samples::default());
        for round in 0..usize::from(args.rounds) {
            show_round(round, args.rounds);
            for index in (0..3).map(|place| (place + round) % 3) {
                samples[index].push(seconds_per_message(kit, &contenders[index], row)?);
            }
        }
        let [ucx, preloaded, native] = &samples;
        let ratios = [ucx.over(preloaded), ucx.over(native)];
        let mut line = vec![row.name.to_owned()];
        line.extend(samples.iter().map(|samples| row.unit.show(samples)));
        line.extend(ratios.iter().map(Samples::spread));
        line.push(goal(
            row.goal,
            ratios.iter().all(|r| r.median() >= row.goal),
        ));
        lines.push(line);
    }
    #[rustfmt::skip]
    let headings = ["On UCX", "On Polyrail", "`polyrail perf`", "On Polyrail, over UCX", "`perf`, over UCX", "Goal"];
    Ok(markdown("`ucx_perftest`", &headings, &lines))
}

/// Over the whole run, counting both directions of a ping-pong.
fn seconds_per_message(kit: &Kit, contender: &Contender, row: &Row) -> Result<f64> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let side = |cpu: u16| {
        let mut command = contender.command();
        command.args(["-p", &port.to_string(), "-c", &cpu.to_string()]);
        command
    };
    let mut server = side(kit.args.cpus[1]);
    let mut server = Server(server.arg("-q").stdout(Stdio::null()).spawn()?);
    server.wait_until_listening(port)?;
    let iterations = (row.iterations * kit.args.seconds).ceil() as u64;
    let csv = side(kit.args.cpus[0])
        .args(["127.0.0.1", "-f", "-v", "-t", row.test])
        .args(["-s", &row.size.to_string()])
        .args(["-n", &iterations.to_string()])
        .args(["-w", &iterations.div_ceil(10).min(10_000).to_string()])
        .text()?;
    ensure!(server.0.wait()?.success(), "the server failed");
    // The last column of the last line is the overall message rate.
    let mut figures = csv.lines().rev().filter_map(|line| line.rsplit_once(','));
    let rate = figures.find_map(|(_, rate)| rate.trim().parse::<f64>().ok());
    Ok(1.0 / rate.with_context(|| format!("no result in:\n{csv}"))?)
}

struct Server(Child);

impl Server {
    /// Reads the kernel's socket tables, since the server would take a probe for its client.
    fn wait_until_listening(&mut self, port: u16) -> Result<()> {
        let local = format!(":{port:04X}");
        let listens = |line: &str| {
            let fields: Vec<_> = line.split_whitespace().collect();
            fields[1].ends_with(&local) && fields[3] == "0A"
        };
        while !fs::read_to_string("/proc/net/tcp")?.lines().any(listens) {
            ensure!(self.0.try_wait()?.is_none(), "the server did not start");
            thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // SIGTERM, which `timeout` passes on to the program. `Child::kill` would orphan it.
        if let Ok(None) = self.0.try_wait() {
            let kill = format!("kill {}", self.0.id());
            let _ = Command::new("sh").args(["-c", &kill]).status();
            let _ = self.0.wait();
        }
    }
}
