//! `ucx_perftest` on UCX, and the same binary on Polyrail.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};

use super::figures::{Samples, Unit, digits, markdown, mean};
use super::kit::{Kit, Transport};
use super::pair::{Contender, show_round};
use crate::process::Checked;

/// The flags of each kind of call, and about how many of them shm and tcp do in two seconds, since
/// this program runs for a count and not a time.
#[rustfmt::skip]
const ROWS: &[(&str, [f64; 2])] = &[
    ("-t tag_lat", [4e6, 200e3]),
    ("-t tag_bw", [40e6, 1e6]),
    ("-t tag_lat -U", [4e6, 200e3]),
    ("-t tag_lat -M multi", [4e6, 200e3]),
    ("-t tag_bw -M multi", [30e6, 1e6]),
    ("-t tag_lat -I -E sleep", [200e3, 100e3]),
    ("-t tag_lat -D iov,iov -s 64,64", [3e6, 200e3]),
    ("-t tag_sync_lat", [2e6, 100e3]),
    ("-t tag_sync_bw", [10e6, 400e3]),
    ("-t ucp_am_lat", [4e6, 200e3]),
    ("-t ucp_am_bw", [30e6, 1e6]),
    ("-t ucp_am_bw -s 16384", [1e6, 200e3]),
    ("-t stream_lat", [4e6, 200e3]),
    ("-t stream_bw", [20e6, 1e6]),
    ("-t ucp_put_lat", [4e6, 200e3]),
    ("-t ucp_put_bw", [40e6, 1e6]),
    ("-t ucp_get", [10e6, 200e3]),
    ("-t ucp_fadd", [20e6, 100e3]),
    ("-t tag_lat -s 65536", [200e3, 40e3]),
    ("-t tag_bw -s 1048576", [25e3, 4e3]),
];

pub fn table(kit: &Kit) -> Result<String> {
    let perftest = kit.ucx.join("bin/ucx_perftest");
    ensure!(perftest.exists(), "there is no {}", perftest.display());
    let tables = Transport::BOTH.map(|transport| on_transport(kit, &perftest, transport));
    tables.into_iter().collect()
}

fn on_transport(kit: &Kit, perftest: &Path, transport: Transport) -> Result<String> {
    let contender = |name, words: &[PathBuf]| {
        // The limit also ends a side that spins for a peer that has died.
        let limit = ["timeout", "--foreground", "300"].map(PathBuf::from);
        Contender::new(
            name,
            [&limit, words, &[perftest.into()]].concat(),
            transport,
        )
    };
    let run = [kit.polyrail.join("bin/polyrail"), "run".into(), "--".into()];
    let (args, mut lines, mut ratios) = (kit.args, Vec::new(), Vec::new());
    let contenders = [
        contender("UCX", &[]),
        contender("Polyrail", &run).with(&args.set),
    ];
    for (flags, counts) in ROWS {
        if !args.wants_row(&format!("{} {flags}", transport.name())) {
            continue;
        }
        let count = (counts[transport as usize] * args.seconds).ceil() as u64;
        let mut samples = [(); 2].map(|()| Samples::default());
        for round in 0..usize::from(args.rounds) {
            show_round(round, args.rounds);
            for index in [round % 2, 1 - round % 2] {
                samples[index].push(seconds_per_message(kit, &contenders[index], flags, count)?);
            }
        }
        let ([ucx, ours], name) = (&samples, format!("{} `{flags}`", transport.name()));
        let ratio = kit.over(&name, "UCX", ucx, ours);
        lines.push(vec![
            name,
            Unit::Time.show(ucx),
            Unit::Time.show(ours),
            ratio.spread(),
        ]);
        ratios.push(ratio);
    }
    if !ratios.is_empty() {
        let line = ["Geometric mean", "", "", &digits(mean(&ratios))];
        lines.push(line.map(str::to_owned).to_vec());
    }
    let title = format!("`ucx_perftest` on {}, for each message", transport.name());
    Ok(markdown(&title, &["UCX", "Polyrail", "Over UCX"], &lines))
}

/// Over the whole run, counting both directions of a ping-pong.
fn seconds_per_message(
    kit: &Kit,
    contender: &Contender,
    flags: &str,
    iterations: u64,
) -> Result<f64> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let side = |cpu: u16| {
        let mut command = contender.command();
        command.args(["-p", &port.to_string(), "-c", &cpu.to_string()]);
        command
    };
    let mut server = side(kit.args.cpus[1]);
    let mut server = Server(server.arg("-q").stdout(Stdio::null()).spawn()?);
    server.wait_until_listening(port)?;
    let csv = side(kit.args.cpus[0])
        .args(["127.0.0.1", "-f", "-v"])
        .args(flags.split(' '))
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
