//! TCP beside a bare socket, with flows that are capped, and with encryption.

use anyhow::Result;
use polyrail_testkit::{Caps, Host};

use super::figures::Unit::{self, Bandwidth, Rate, Time};
use super::figures::{Samples, digits, goal, markdown, size};
use super::kit::{Kit, Transport::Tcp};
use super::pair::{Contender, Job, Pair, take_turns};
use crate::needs::{self, Need};

const MIB: usize = 1 << 20;
const TLS: &str = "POLYRAIL_TRANSPORTS=tls";

pub fn tcp_table(kit: &Kit) -> Result<String> {
    const SIZES: [usize; 8] = [
        8,
        4 << 10,
        16 << 10,
        64 << 10,
        128 << 10,
        256 << 10,
        MIB,
        64 * MIB,
    ];
    // With the most that each may take, as a multiple of the bare socket's time.
    let mut rows = Vec::from_iter(SIZES.map(|it| ("latency", "latency", it, Time, Some(1.15))));
    for (name, test, sizes) in [
        ("window", "stream", &SIZES[..]),
        ("blocking", "flood", &SIZES[..2]),
    ] {
        rows.extend(sizes.iter().map(|&it| {
            let unit = if it == 8 { Rate } else { Bandwidth(it) };
            (name, test, it, unit, (it >= 64 << 10).then_some(1.0 / 0.9))
        }));
    }
    let name = |kind, bytes| format!("{kind}, {}", size(bytes));
    rows.retain(|row| kit.args.wants_row(&name(row.0, row.2)));
    let ours = kit.on_polyrail(&kit.polyrail, Tcp, 2);
    let contenders = [kit.floor(Tcp), kit.on_tuned_ucx(Tcp), ours];
    let jobs = Vec::from_iter(rows.iter().map(|row| Job::Run(row.1, row.2, false)));
    let samples = take_turns(&contenders, &jobs, kit.args.rounds, kit.args.seconds)?;
    let lines = rows.iter().zip(samples).map(|(row, samples)| {
        let (&(kind, _, bytes, unit, most), [floor, tuned, ours]) = (row, &samples);
        let ratios = [floor.over(ours), tuned.over(ours)];
        let is_near = most.is_none_or(|most| ratios[0].median() * most >= 1.0);
        let mut line = vec![name(kind, bytes)];
        line.extend(samples.iter().map(|it| unit.show(it)));
        line.extend(ratios.iter().map(Samples::spread));
        let goals = most.map_or("-".to_owned(), |most| digits(1.0 / most)) + " / 1";
        line.push(goal(goals, is_near && ratios[1].median() >= 1.0));
        line
    });
    let headings = [
        "Bare socket",
        "UCX tuned",
        "Polyrail",
        "Over bare",
        "Over tuned",
        "Goal",
    ];
    Ok(markdown(
        "tcp beside a bare socket",
        &headings,
        &Vec::from_iter(lines),
    ))
}

pub fn tls_table(kit: &Kit) -> Result<String> {
    let run = |test, size| Job::Run(test, size, false);
    // With the most that each may take, as a multiple of tcp's time.
    #[rustfmt::skip]
    let rows: [(&str, Job, Unit, Option<f64>); 7] = [
        ("latency, 8 B", run("latency", 8), Time, Some(1.25)),
        ("rate, 8 B", run("stream", 8), Rate, Some(2.0)),
        ("bandwidth, 4 KiB", run("stream", 4096), Bandwidth(4096), None),
        ("latency, 64 KiB", run("latency", 64 << 10), Time, None),
        ("bandwidth, 1 MiB", run("stream", MIB), Bandwidth(MIB), Some(2.0)),
        ("bandwidth, 1 MiB, rewritten", Job::Run("stream", MIB, true), Bandwidth(MIB), None),
        ("connection", run("connect", 1), Time, None),
    ];
    let rows = Vec::from_iter(rows.iter().filter(|row| kit.args.wants_row(row.0)));
    let plain = kit.on_polyrail(&kit.polyrail, Tcp, 2);
    let contenders = [plain.clone(), plain.with([TLS])];
    let jobs = Vec::from_iter(rows.iter().map(|row| row.1));
    let samples = take_turns(&contenders, &jobs, kit.args.rounds, kit.args.seconds)?;
    let lines = rows.iter().zip(samples).map(|(row, [tcp, tls])| {
        let ((name, _, unit, most), ratio) = (row, tls.over(&tcp));
        let goal = match most {
            Some(most) => goal(most, ratio.median() <= *most),
            None if *name == "connection" => goal("2 ms", tls.median() < 2e-3),
            None => String::new(),
        };
        let figures = [unit.show(&tcp), unit.show(&tls), ratio.spread(), goal];
        Vec::from_iter([name.to_string()].into_iter().chain(figures))
    });
    let headings = ["tcp", "tls", "Times slower", "Goal"];
    Ok(markdown(
        "tls beside tcp",
        &headings,
        &Vec::from_iter(lines),
    ))
}

/// The limit of each flow. Ethernet, IP and TCP take 66 of a packet's 1514 bytes.
const MEGABITS: u32 = 250;
const PAYLOAD_SHARE: f64 = 1448.0 / 1514.0;

/// Two namespaces, and the link between them.
struct Link([Host; 2]);

impl Link {
    fn new() -> Self {
        let hosts = [Host::machine(), Host::machine()];
        hosts[0].join(&hosts[1], 0);
        Self(hosts)
    }

    fn carry(&self, contender: Contender) -> Contender {
        contender.behind(self.0[0].entrance()).with([
            format!("BENCH_FOLLOWER_NETWORK={}", self.0[1].network()),
            format!("UCX_TCP_PORT_RANGE={}", Caps::LISTENING_PORTS),
            "UCX_NET_DEVICES=eth0".to_owned(),
        ])
    }
}

/// The seconds for each byte of a new pair's first transfer, which is four messages of `size`.
fn transfer(contender: Contender, caps: Caps, size: usize) -> Result<f64> {
    let link = Link::new();
    caps.apply(&link.0);
    let mut pair = Pair::start(&link.carry(contender))?;
    Caps::open_more_ports(&link.0);
    Ok(pair.run(Job::Run("transfer", size, false), 0.0)? / size as f64)
}

pub fn flows_table(kit: &Kit) -> Result<String> {
    needs::require(
        "the table of flows",
        &[Need::Root, Need::Debian("iproute2")],
    )?;
    let (ours, mut lines) = (kit.on_polyrail(&kit.polyrail, Tcp, 2), Vec::new());
    for (flows, is_first_slow) in [2, 8, 16].into_iter().flat_map(|n| [(n, false), (n, true)]) {
        let name = format!(
            "{flows} flows{}",
            if is_first_slow { ", one slow" } else { "" }
        );
        if !kit.args.wants_row(&name) {
            continue;
        }
        let caps = Caps {
            megabits: MEGABITS,
            flows,
            is_first_slow,
        };
        // A further flow would only make up for the slow one.
        let ours = ours
            .clone()
            .with(is_first_slow.then(|| format!("POLYRAIL_RAILS_FLOWS={flows}")));
        let sum = f64::from(flows) - if is_first_slow { 0.9 } else { 0.0 };
        let sum = sum * f64::from(MEGABITS) * 125e3 * PAYLOAD_SHARE;
        let [mut tcp, mut tls, mut ucx] = <[Samples; 3]>::default();
        for _ in 0..kit.args.rounds {
            tcp.push(transfer(ours.clone(), caps, 64 * MIB)?);
            tls.push(transfer(ours.clone().with([TLS]), caps, 64 * MIB)?);
        }
        // One flow's speed is plain after far less.
        let size = if is_first_slow { 2 * MIB } else { 16 * MIB };
        ucx.push(transfer(kit.on_ucx(Tcp, 2), caps, size)?);
        let share = |samples: &Samples| 100.0 / samples.median() / sum;
        let least = if is_first_slow { 80.0 } else { 90.0 };
        let mut line = vec![name, format!("{} MB/s", digits(sum / 1e6))];
        line.extend([&ucx, &tcp, &tls].map(|it| format!("{}%", digits(share(it)))));
        line.push(goal(format!("{least}%"), share(&tcp) >= least));
        lines.push(line);
    }
    let title = format!("A first transfer of 256 MiB, with each flow capped at {MEGABITS} Mbit/s");
    let capped = markdown(&title, &["Sum", "UCX", "tcp", "tls", "Goal"], &lines);
    Ok(capped + &uncapped(kit, ours)?)
}

fn uncapped(kit: &Kit, ours: Contender) -> Result<String> {
    let rows = [
        ("no cap, latency, 8 B", Job::Run("latency", 8, false), Time),
        (
            "no cap, latency, 1 MiB",
            Job::Run("latency", MIB, false),
            Time,
        ),
        (
            "no cap, bandwidth, 1 MiB",
            Job::Run("stream", MIB, false),
            Bandwidth(MIB),
        ),
        (
            "no cap, bandwidth, 64 MiB",
            Job::Run("stream", 64 * MIB, false),
            Bandwidth(64 * MIB),
        ),
    ];
    let rows = Vec::from_iter(rows.iter().filter(|row| kit.args.wants_row(row.0)));
    let (link, alone) = (Link::new(), ours.clone().with(["POLYRAIL_RAILS_FLOWS=1"]));
    let contenders = [kit.on_ucx(Tcp, 2), alone, ours].map(|it| link.carry(it));
    let jobs = Vec::from_iter(rows.iter().map(|row| row.1));
    let samples = take_turns(&contenders, &jobs, kit.args.rounds, kit.args.seconds)?;
    let lines = rows.iter().zip(samples).map(|((name, _, unit), samples)| {
        let mut line = vec![name.to_string()];
        line.extend(samples.iter().map(|it| unit.show(it)));
        line.push(samples[1].over(&samples[2]).spread());
        line
    });
    let headings = ["UCX", "One flow", "Polyrail", "Over one flow"];
    Ok(markdown(
        "The same link with no cap",
        &headings,
        &Vec::from_iter(lines),
    ))
}
