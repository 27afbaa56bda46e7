//! The tables that one C program gives on both libraries.

use std::fs;

use anyhow::Result;

use super::figures::Unit::{self, Bandwidth, Rate, Time};
use super::figures::{digits, markdown};
use super::kit::Kit;
use super::kit::Transport::{self, Shm, Tcp};
use super::pair::{Job, take_turns};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const SMALL_LATENCY: Job = Job::Run("latency", 8, false);

struct Row(Transport, &'static str, Job, Unit);

const fn run(test: &'static str, size: usize) -> Job {
    Job::Run(test, size, false)
}

#[rustfmt::skip]
const ROWS: &[Row] = &[
    Row(Shm, "shm tag latency, 8 B", SMALL_LATENCY, Time),
    Row(Shm, "shm tag rate, 8 B", run("stream", 8), Rate),
    Row(Shm, "shm tag latency, 4 KiB", run("latency", 4 * KIB), Time),
    Row(Shm, "shm tag latency, 64 KiB", run("latency", 64 * KIB), Time),
    Row(Shm, "shm tag bandwidth, 1 MiB", run("stream", MIB), Bandwidth(MIB)),
    Row(Shm, "shm put, 1 MiB, registered memory", run("put-registered", MIB), Bandwidth(MIB)),
    Row(Shm, "shm put, 1 MiB, allocated memory", run("put", MIB), Bandwidth(MIB)),
    Row(Shm, "shm get, 8 B, allocated memory", run("get", 8), Time),
    Row(Shm, "shm fetch-add, allocated memory", run("fetch-add", 8), Time),
    Row(Shm, "shm puts of 64 B, 10,000 to a flush", run("put-batch", 64), Rate),
    Row(Shm, "shm gets of 64 B, 10,000 to a flush", run("get-batch", 64), Rate),
    Row(Shm, "start to first message", Job::Start, Time),
    Row(Tcp, "tcp tag latency, 8 B", SMALL_LATENCY, Time),
    Row(Tcp, "tcp get, 8 B", run("get", 8), Time),
    Row(Tcp, "tcp tag rate, 8 B", run("stream", 8), Rate),
    Row(Tcp, "tcp tag bandwidth, 4 KiB", run("stream", 4 * KIB), Bandwidth(4 * KIB)),
    Row(Tcp, "tcp tag latency, 64 KiB", run("latency", 64 * KIB), Time),
    Row(Tcp, "tcp tag bandwidth, 1 MiB", run("stream", MIB), Bandwidth(MIB)),
    Row(Tcp, "tcp put, 1 MiB", run("put", MIB), Bandwidth(MIB)),
    Row(Tcp, "tcp puts of 64 B, 10,000 to a flush", run("put-batch", 64), Rate),
    Row(Tcp, "tcp gets of 64 B, 10,000 to a flush", run("get-batch", 64), Rate),
];

pub fn main_table(kit: &Kit) -> Result<String> {
    let (args, mut lines) = (kit.args, Vec::new());
    for transport in Transport::BOTH {
        let wanted = |row: &&Row| row.0 == transport && args.wants_row(row.1);
        let rows = Vec::from_iter(ROWS.iter().filter(wanted));
        let jobs = Vec::from_iter(rows.iter().map(|row| row.2));
        let contenders = [
            kit.floor(transport),
            kit.on_ucx(transport, 2),
            kit.on_tuned_ucx(transport),
            kit.on_polyrail(&kit.polyrail, transport, 2),
        ];
        let samples = take_turns(&contenders, &jobs, args.rounds, args.seconds)?;
        for (Row(_, name, _, unit), samples) in rows.into_iter().zip(samples) {
            let [_, default, tuned, ours] = &samples;
            let ratios = [("UCX", default), ("tuned UCX", tuned)];
            let ratios = ratios.map(|(rival, theirs)| kit.over(name, rival, theirs, ours));
            let mut line = vec![name.to_string()];
            line.extend(samples.iter().map(|samples| unit.show(samples)));
            line.extend(ratios.map(|ratio| ratio.spread()));
            lines.push(line);
        }
    }
    #[rustfmt::skip]
    let headings = ["Floor", "UCX", "UCX tuned", "Polyrail", "Over UCX", "Over tuned"];
    Ok(markdown(
        "One C program on both libraries",
        &headings,
        &lines,
    ))
}

pub fn modules_table(kit: &Kit) -> Result<String> {
    let (args, name) = (kit.args, "shm tag latency, 8 B");
    if !args.wants_row(name) {
        return Ok(String::new());
    }
    let every = kit.on_polyrail(&kit.full_polyrail, Shm, 2);
    let contenders = [every.clone().with(["POLYRAIL_MODULES=shm"]), every];
    let samples = take_turns(&contenders, &[SMALL_LATENCY], args.rounds, args.seconds)?;
    let [alone, every] = &samples[0];
    let ratio = every.over(alone);

    let files = fs::read_dir(kit.full_polyrail.join("lib/polyrail"))?.flatten();
    let mut modules = Vec::from_iter(files.filter_map(|file| {
        let name = file.file_name().into_string().ok()?;
        let module = name.strip_prefix("libpolyrail_")?.strip_suffix(".so")?;
        Some(module.to_owned())
    }));
    modules.sort();
    let line = vec![
        name.to_owned(),
        Time.show(alone),
        Time.show(every),
        ratio.spread(),
    ];
    let title = format!("With {} installed, and TCP listening", modules.join(", "));
    let headings = ["shm alone", "Every module", "Times slower"];
    Ok(markdown(&title, &headings, &[line]))
}

pub fn crowd_table(kit: &Kit) -> Result<String> {
    let args = kit.args;
    let (mut lines, count) = (Vec::new(), args.processes);
    for library in ["UCX", "Polyrail"] {
        let name = format!("shm crowd, {library}");
        if !args.wants_row(&name) {
            continue;
        }
        let contenders = [2, count].map(|processes| match library {
            "UCX" => kit.on_ucx(Shm, processes),
            _ => kit.on_polyrail(&kit.polyrail, Shm, processes),
        });
        let jobs = [Job::Memory, SMALL_LATENCY];
        let samples = take_turns(&contenders, &jobs, args.rounds, args.seconds)?;
        let (kib, [alone, crowded]) = (samples[0][1].median() / 1024.0, &samples[1]);
        let ratio = crowded.over(alone);
        lines.push(vec![
            name,
            format!("{} KiB", digits(kib)),
            Time.show(alone),
            Time.show(crowded),
            ratio.spread(),
        ]);
    }
    let title = format!("{count} processes, after talking all to all");
    #[rustfmt::skip]
    let headings = ["Memory per pair", "Latency of two alone", "In the crowd", "Times slower"];
    Ok(markdown(&title, &headings, &lines))
}
