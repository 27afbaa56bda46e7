//! `cargo xtask bench`: Polyrail beside UCX, as Markdown tables.
//!
//! The speed of a shared machine drifts, so the contenders take turns and the figure that counts
//! is the median of the ratios within each round.

mod pair;
mod rows;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::install::Build;
use crate::needs::{self, Need};
use crate::process::Checked;
use crate::workspace::Workspace;
use pair::Contender;
use rows::{ROWS, Row};

/// Measure Polyrail beside UCX 1.22
#[derive(clap::Args)]
pub struct Args {
    /// Only rows whose names contain all these words, such as: shm latency
    filter: Vec<String>,
    /// Add the further sizes and the one-sided rows
    #[arg(long)]
    all: bool,
    /// Run UCX with its best known settings instead of its defaults
    #[arg(long)]
    tuned: bool,
    /// An installed UCX [default: conda-forge's, fetched into target/ucx with micromamba]
    #[arg(long, value_name = "PREFIX")]
    ucx: Option<PathBuf>,
    /// Runs of each contender on each row
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// The server's CPU
    #[arg(long, default_value_t = 0)]
    server_cpu: usize,
    /// The client's CPU
    #[arg(long, default_value_t = 1)]
    client_cpu: usize,
}

pub fn run(workspace: &Workspace, args: &Args) -> Result<()> {
    let rows = choose(args)?;
    let ucx = match &args.ucx {
        Some(prefix) => prefix.clone(),
        None => fetch_ucx(&workspace.target_directory.join("ucx"))?,
    };
    let version = Command::new(ucx.join("bin/ucx_info")).arg("-v").text()?;
    let version = version.lines().next().and_then(|l| l.rsplit(' ').next());
    let settings = if args.tuned { "tuned" } else { "defaults" };
    let baseline = format!("UCX {}, {settings}", version.unwrap_or_default());

    let build = Build::of(&["core", "shm", "tcp", "ucx"], "release");
    let prefix = (build.run(workspace, "lib".as_ref())?).install_in_target(workspace, "bench")?;
    let perftest = ucx.join("bin/ucx_perftest");
    let libucp = prefix.join("lib/polyrail/ucx/libucp.so.0");
    let stock = Contender::ucx(&perftest, args.tuned);
    let mut ours = vec![(
        "`polyrail perf` beside `ucx_perftest`",
        Contender::native(&prefix.join("bin/polyrail")),
    )];
    if libucp.exists() {
        let title = "The same `ucx_perftest` on both libraries";
        ours.push((title, Contender::preloaded(&perftest, &libucp)));
    }

    let cpus = [args.server_cpu, args.client_cpu];
    let mut tables = vec![String::new(); ours.len()];
    for row in rows {
        eprintln!("Measuring {}", row.name);
        let mut pairs = vec![Vec::new(); ours.len()];
        for _ in 0..args.rounds {
            // UCX runs between our two, so that each ratio is of neighbouring runs.
            let mut theirs = None;
            for ((_, contender), pairs) in ours.iter().zip(&mut pairs) {
                let rate = contender.rate(row, cpus)?;
                let base = theirs.map_or_else(|| stock.rate(row, cpus), Ok)?;
                theirs = Some(base);
                pairs.push((base, rate));
            }
        }
        for (table, pairs) in tables.iter_mut().zip(&pairs) {
            *table += &line(row, pairs);
        }
    }
    for ((title, _), table) in ours.iter().zip(tables) {
        println!("\n{title}, medians of {} rounds:\n", args.rounds);
        println!("| | {baseline} | Polyrail | Times faster | Range |\n|---|--:|--:|--:|--:|");
        print!("{table}");
    }
    Ok(())
}

fn choose(args: &Args) -> Result<Vec<&'static Row>> {
    let words = args.filter.join(" ").to_lowercase();
    let offered = ROWS.iter().filter(|row| row.headline || args.all);
    let matches = |row: &&Row| {
        let name = row.name.to_lowercase();
        words.split_whitespace().all(|word| name.contains(word))
    };
    let rows: Vec<_> = offered.clone().filter(matches).collect();
    let names: Vec<_> = offered.map(|row| row.name).collect();
    let names = names.join("\n  ");
    ensure!(!rows.is_empty(), "no row matches; --all adds to\n  {names}");
    Ok(rows)
}

fn fetch_ucx(prefix: &Path) -> Result<PathBuf> {
    if !prefix.join("bin/ucx_perftest").exists() {
        needs::require("without --ucx, bench", &[Need::Tool("micromamba")])?;
        Command::new("micromamba")
            .args(["create", "--yes", "--quiet", "--prefix"])
            .arg(prefix)
            .args(["--override-channels", "--channel=conda-forge", "ucx=1.22"])
            .text()?;
    }
    Ok(prefix.to_owned())
}

/// A table row from the message rates of UCX and of Polyrail in each round.
fn line(row: &Row, pairs: &[(f64, f64)]) -> String {
    let sorted = |figure: fn(&(f64, f64)) -> f64| {
        let mut values: Vec<_> = pairs.iter().map(figure).collect();
        values.sort_by(f64::total_cmp);
        values
    };
    let median = |values: &[f64]| (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0;
    let ratios = sorted(|(theirs, ours)| ours / theirs);
    format!(
        "| {} | {} | {} | {:.2} | {:.2} to {:.2} |\n",
        row.name,
        row.show(median(&sorted(|pair| pair.0))),
        row.show(median(&sorted(|pair| pair.1))),
        median(&ratios),
        ratios[0],
        ratios[ratios.len() - 1],
    )
}

#[cfg(test)]
mod tests {
    use super::{ROWS, line};

    #[test]
    fn the_figure_is_the_median_of_ratios_not_the_ratio_of_medians() {
        assert_eq!(
            line(&ROWS[0], &[(1e6, 4e6), (2e6, 2e6), (4e6, 12e6)]),
            "| shm, 8 B latency | 0.500 µs | 0.250 µs | 3.00 | 1.00 to 4.00 |\n"
        );
    }
}
