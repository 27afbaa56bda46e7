//! The safe Rust API, by the program in `xtask/bench/rust`: beside the C one, and beside tokio's TCP.

use std::path::Path;

use anyhow::{Context, Result};

use super::figures::{Samples, Unit, goal, markdown, size};
use super::kit::{Kit, Transport, libucp_folder};
use super::operations::{self, ROWS};
use super::pair::Contender;
use crate::process::Checked;
use crate::workspace::{self, cargo};

/// The rows of `operations.c` that the Rust program has too.
#[rustfmt::skip]
const OPERATIONS: [&str; 8] = [
    "tag-posted", "tag-unexpected", "tag-sync", "am", "stream", "put-flush", "get", "fetch-add64",
];
/// The most that an operation may cost, as a multiple of its cost in C.
const COST_GOAL: f64 = 1.2;

/// A load's name, and its requests' size, connections and requests in flight on each.
type Load = (&'static str, [usize; 3], Unit);

const LATENCY: Load = ("round trip, 64 B", [64, 1, 1], Unit::Time);
const DEEP: Load = (
    "64 B, 64 in flight on one connection",
    [64, 1, 64],
    Unit::Rate,
);
const WIDE: Load = ("64 B, one in flight on each of 64", [64, 64, 1], Unit::Rate);
const LARGE: Load = ("1 MiB", [1 << 20, 1, 1], Unit::Bandwidth(2 << 20));

/// With the goal, as a multiple of the speed of `TcpStream`.
const ECHOES: [(Transport, Load, f64); 6] = [
    (Transport::Shm, DEEP, 5.0),
    (Transport::Shm, WIDE, 5.0),
    (Transport::Shm, LARGE, 2.0),
    (Transport::Tcp, DEEP, 1.0),
    (Transport::Tcp, WIDE, 1.0),
    (Transport::Tcp, LATENCY, 0.87),
];

pub fn build(profile: &str) -> Result<std::path::PathBuf> {
    let arguments = ["--package", "polyrail-bench", "--profile", profile];
    let built = workspace::build(cargo("build").args(arguments))?;
    (built.into_iter().rev().find_map(|it| it.executable)).context("Cargo built no program")
}

pub fn tables(kit: &Kit) -> Result<String> {
    let program = kit
        .rust
        .as_deref()
        .context("the Rust program was not built")?;
    Ok(costs(kit, program)? + &echoes(kit, program)?)
}

fn costs(kit: &Kit, program: &Path) -> Result<String> {
    let args = kit.args;
    let is_wanted = |row: &&(&str, &str)| OPERATIONS.contains(&row.0) && args.wants_row(row.1);
    let rows = Vec::from_iter(ROWS.iter().filter(is_wanted));
    if rows.is_empty() {
        return Ok(String::new());
    }
    let in_c = operations::contender(kit, "C", &libucp_folder(&kit.polyrail))?;
    let in_rust = Contender::new("Rust", vec![program.into()], Transport::Shm);
    let contenders = [
        (in_c, format!("^({})$", OPERATIONS.join("|"))),
        (
            in_rust.with(["POLYRAIL_TRANSPORTS=shm"]),
            "operations".into(),
        ),
    ];
    let workers = if args.thread_safe { "multi" } else { "single" };
    let mut samples = vec![<[Samples; 2]>::default(); rows.len()];
    for _ in 0..args.rounds {
        for (place, (contender, word)) in contenders.iter().enumerate() {
            let mut command = contender.clone().with(&args.set).command();
            let said = (command.args([word, &args.size.to_string(), workers])).text()?;
            for (row, samples) in rows.iter().zip(&mut samples) {
                samples[place].push(operations::seconds(&said, row.0)?);
            }
        }
    }
    let lines = Vec::from_iter(rows.iter().zip(&samples).map(|(row, [c, rust])| {
        let ratio = rust.over(c);
        let verdict = goal(COST_GOAL, ratio.median() <= COST_GOAL);
        let (c, rust) = (Unit::Time.show(c), Unit::Time.show(rust));
        vec![row.1.to_owned(), c, rust, ratio.spread(), verdict]
    }));
    let title = format!(
        "CPU time of one operation of {} in Rust",
        size(args.size as usize)
    );
    Ok(markdown(
        &title,
        &["C", "Rust", "Cost over C", "Goal"],
        &lines,
    ))
}

fn echoes(kit: &Kit, program: &Path) -> Result<String> {
    let (args, mut lines) = (kit.args, Vec::new());
    for (transport, (name, load, unit), wanted) in ECHOES {
        let name = format!("{} echo, {name}", transport.name());
        if !args.wants_row(&name) {
            continue;
        }
        let contender = Contender::new("echo", vec![program.into()], transport).with(&args.set);
        let mut samples = <[Samples; 2]>::default();
        for _ in 0..args.rounds {
            for (kind, samples) in ["tokio", "polyrail"].iter().zip(&mut samples) {
                let mut command = contender.command();
                command
                    .args(["echo", kind])
                    .args(load.map(|it| it.to_string()));
                command.arg(args.seconds.to_string());
                let said = command.args(args.cpus.iter().map(u16::to_string)).text()?;
                let figure = said.lines().find_map(|line| line.parse().ok());
                samples.push(figure.with_context(|| format!("no figure in {said:?}"))?);
            }
        }
        let ratio = samples[0].over(&samples[1]);
        let [theirs, ours] = samples.map(|it| unit.show(&it));
        let verdict = goal(wanted, ratio.median() >= wanted);
        lines.push(vec![name, theirs, ours, ratio.spread(), verdict]);
    }
    let headings = [
        "`TcpStream`",
        "`ByteStream`",
        "Speed over `TcpStream`",
        "Goal",
    ];
    Ok(markdown("An echo service on tokio", &headings, &lines))
}
