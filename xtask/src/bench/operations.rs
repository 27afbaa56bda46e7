//! The CPU time of each kind of operation, by `xtask/bench/operations.c` on both libraries.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::figures::{Samples, Unit::Time, digits, markdown, mean, size};
use super::kit::{Kit, Transport, libucp_folder};
use super::pair::Contender;
use crate::process::Checked;

/// The program's name for each row, and the table's.
pub const ROWS: &[(&str, &str)] = &[
    ("tag-posted", "Tag, receive posted first"),
    ("tag-thread-safe", "Tag, on a thread-safe worker"),
    ("tag-unexpected", "Tag, message first"),
    ("tag-probe", "Tag, by a matched probe"),
    ("tag-sync", "Tag, synchronous"),
    ("tag-iov", "Tag, from an iov of two parts"),
    ("tag-callbacks", "Tag, with callbacks"),
    ("am", "Active message"),
    ("am-header", "Active message, with a header"),
    ("am-reply", "Active message, with the reply flag"),
    ("stream", "Stream"),
    ("put-flush", "Put and flush, registered memory"),
    ("get", "Get, registered memory"),
    ("swap32", "32-bit swap, registered memory"),
    ("fetch-add64", "64-bit fetch-add, registered memory"),
];

pub fn table(kit: &Kit) -> Result<String> {
    let args = kit.args;
    let rows = Vec::from_iter(ROWS.iter().filter(|row| args.wants_row(row.1)));
    if rows.is_empty() {
        return Ok(String::new());
    }
    let contenders = [
        contender(kit, "UCX", &kit.ucx_libraries)?,
        contender(kit, "Polyrail", &libucp_folder(&kit.polyrail))?.with(&args.set),
    ];
    let names = Vec::from_iter(rows.iter().map(|row| row.0));
    let pattern = format!("^({})$", names.join("|"));
    let workers = if args.thread_safe { "multi" } else { "single" };
    let mut samples = vec![<[Samples; 2]>::default(); rows.len()];
    for _ in 0..args.rounds {
        for (place, contender) in contenders.iter().enumerate() {
            let mut command = contender.command();
            let said = (command.args([&pattern, &args.size.to_string(), workers])).text()?;
            for (name, samples) in names.iter().zip(&mut samples) {
                samples[place].push(seconds(&said, name)?);
            }
        }
    }

    let (mut lines, mut ratios) = (Vec::new(), Vec::new());
    for ((_, name), [ucx, ours]) in rows.iter().zip(&samples) {
        let ratio = kit.over(&format!("CPU time: {name}"), "UCX", ucx, ours);
        let (ucx, ours) = (Time.show(ucx), Time.show(ours));
        lines.push(vec![name.to_string(), ucx, ours, ratio.spread()]);
        ratios.push(ratio);
    }
    let line = ["Geometric mean", "", "", &digits(mean(&ratios))];
    lines.push(line.map(str::to_owned).to_vec());
    let title = format!(
        "CPU time of one operation of {} on shm{}",
        size(args.size as usize),
        if args.thread_safe {
            ", all workers thread-safe"
        } else {
            ""
        }
    );
    let headings = ["UCX", "Polyrail", "Over UCX"];
    Ok(markdown(&title, &headings, &lines))
}

pub fn contender(kit: &Kit, name: &'static str, libraries: &Path) -> Result<Contender> {
    let words = vec![kit.folder.join("operations")];
    let contender = Contender::new(name, words, Transport::Shm)
        .with([format!("LD_LIBRARY_PATH={}", libraries.display())]);
    let library = contender.command().arg("library").text()?;
    let is_meant = Path::new(library.trim()).starts_with(libraries);
    ensure!(is_meant, "{name} ran on {library}");
    Ok(contender)
}

/// A row's figure among the lines that the program printed.
pub fn seconds(said: &str, row: &str) -> Result<f64> {
    let figure = said.lines().find_map(|line| {
        let rest = line.strip_prefix(row)?.strip_prefix(' ')?;
        rest.strip_suffix("ns")?.trim().parse::<f64>().ok()
    });
    Ok(figure.with_context(|| format!("no figure for {row} in {said:?}"))? * 1e-9)
}
