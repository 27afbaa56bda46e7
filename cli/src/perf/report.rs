//! Results as a table, as `ucx_perftest`'s CSV, or as JSON.

use anyhow::Result;
use serde_json::{Value, json};

use super::case::Case;
use super::meter::Timing;
use crate::output;

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Format {
    /// A percentile to show beside the 50th and 99th
    #[arg(short = 'R', long, value_parser = percentile, value_name = "RANK")]
    percentile: Option<f64>,
    /// Print JSON when all tests have ended
    #[arg(long, conflicts_with = "csv")]
    pub json: bool,
    /// Print ucx_perftest's CSV columns
    #[arg(short = 'v', long)]
    csv: bool,
    /// Group digits in thousands
    #[arg(short = 'N')]
    grouped: bool,
    /// Show the lanes that each test used, on standard error
    #[arg(short = 'X', long)]
    pub lanes: bool,
    /// Print no notes, such as the port that the server waits on
    #[arg(short, long)]
    pub quiet: bool,
    /// Accepted for ucx_perftest's scripts; only final figures are ever printed
    #[arg(short = 'f')]
    only_final: bool,
}

fn percentile(text: &str) -> Result<f64, &'static str> {
    let rank = text
        .parse()
        .ok()
        .filter(|rank| (0.0..=100.0).contains(rank));
    rank.ok_or("expected a number from 0 to 100")
}

/// A case's figures. Latency is one way, and both directions of a ping-pong count as messages.
struct Figures {
    iterations: u64,
    seconds: f64,
    mean_us: f64,
    sorted_us: Vec<f64>,
    messages_per_second: f64,
    bytes_per_second: f64,
}

impl Figures {
    fn new(case: &Case, threads: &[Timing]) -> Self {
        let legs = if case.test.is_ping_pong() { 2.0 } else { 1.0 };
        let samples = threads.iter().flat_map(|thread| &thread.samples);
        let mut sorted_us = Vec::from_iter(samples.map(|seconds| seconds * 1e6 / legs));
        sorted_us.sort_by(f64::total_cmp);
        let iterations = threads.iter().map(|thread| thread.iterations).sum();
        let times = threads.iter().map(|thread| thread.seconds);
        let seconds = times.clone().fold(0.0, f64::max);
        let messages_per_second = iterations as f64 * legs / seconds;
        Self {
            iterations,
            seconds,
            mean_us: times.sum::<f64>() * 1e6 / iterations as f64 / legs,
            sorted_us,
            messages_per_second,
            bytes_per_second: messages_per_second * case.size() as f64,
        }
    }

    fn percentile_us(&self, rank: f64) -> f64 {
        let count = self.sorted_us.len();
        let nearest_rank = (rank * count as f64 / 100.0).ceil() as usize;
        self.sorted_us[nearest_rank.clamp(1, count) - 1]
    }
}

/// Prints each result as it comes.
pub struct Report<'a> {
    format: &'a Format,
    ranks: Vec<f64>,
    name_width: usize,
    results: Vec<Value>,
}

fn label(case: &Case) -> String {
    match case.names.is_empty() {
        true => case.test.name(),
        false => case.names.join("/").replace(char::is_control, " "),
    }
}

impl<'a> Report<'a> {
    /// Fits the columns to `cases`.
    pub fn new(format: &'a Format, cases: &[Case]) -> Self {
        let mut ranks = Vec::from_iter([50.0, 99.0].into_iter().chain(format.percentile));
        ranks.sort_by(f64::total_cmp);
        ranks.dedup();
        let name_width = cases.iter().map(|case| label(case).chars().count()).max();
        Self {
            format,
            ranks,
            name_width: name_width.unwrap_or(0).max(4),
            results: Vec::new(),
        }
    }

    pub fn add(&mut self, case: &Case, threads: &[Timing]) -> Result<()> {
        let figures = Figures::new(case, threads);
        if self.format.csv {
            self.print_csv(case, &figures)?;
        } else if !self.format.json {
            self.print_row(case, &figures)?;
        }
        let ranks = self.ranks.iter();
        let mut latency = serde_json::Map::from_iter(
            ranks.map(|&rank| (format!("p{rank}"), figures.percentile_us(rank).into())),
        );
        latency.insert("mean".to_owned(), figures.mean_us.into());
        self.results.push(json!({
            "name": label(case),
            "test": case.test,
            "size": case.size(),
            "window": case.window,
            "threads": case.style.threads,
            "iterations": figures.iterations,
            "seconds": figures.seconds,
            "latency_us": latency,
            "bytes_per_second": figures.bytes_per_second,
            "messages_per_second": figures.messages_per_second,
            "verified": case.style.verify,
        }));
        Ok(())
    }

    pub fn finish(&self) -> Result<()> {
        match self.format.json {
            true => output::json(&self.results),
            false => Ok(()),
        }
    }

    fn print_row(&self, case: &Case, figures: &Figures) -> Result<()> {
        let print = |name: &str, cells: Vec<String>, note| {
            let cells = String::from_iter(cells.iter().map(|cell| format!(" {cell:>11}")));
            output::line(format_args!("{name:<0$}{cells}{note}", self.name_width))
        };
        if self.results.is_empty() {
            let mut cells = vec!["SIZE".to_owned(), "ITERATIONS".to_owned()];
            cells.extend(self.ranks.iter().map(|rank| format!("P{rank} µs")));
            cells.extend(["MEAN µs", "MiB/s", "MESSAGES/s"].map(str::to_owned));
            print("TEST", cells, "")?;
        }
        let mut cells = vec![
            output::size(case.size()).to_string(),
            self.whole(figures.iterations),
        ];
        let latencies = self.ranks.iter().map(|&rank| figures.percentile_us(rank));
        cells.extend(
            latencies
                .chain([figures.mean_us])
                .map(|us| format!("{us:.3}")),
        );
        cells.push(format!("{:.2}", figures.bytes_per_second / MIB));
        cells.push(self.whole(figures.messages_per_second.round() as u64));
        print(
            &label(case),
            cells,
            if case.style.verify { "  verified" } else { "" },
        )
    }

    fn whole(&self, number: u64) -> String {
        match number {
            1000.. if self.format.grouped => {
                format!("{},{:03}", self.whole(number / 1000), number % 1000)
            }
            _ => number.to_string(),
        }
    }

    /// `ucx_perftest`'s "avg" is over its last report's interval. Here that is the whole run.
    fn print_csv(&self, case: &Case, figures: &Figures) -> Result<()> {
        let rank = self.format.percentile.unwrap_or(50.0);
        if self.results.is_empty() {
            let names = String::from_iter((1..=case.names.len()).map(|n| format!("batch_{n},")));
            output::line(format_args!(
                "{names}iterations,{rank:.1}_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr"
            ))?;
        }
        let quoted = |name: &String| match name.contains([',', '"', '\n']) {
            true => format!("\"{}\",", name.replace('"', "\"\"")),
            false => format!("{name},"),
        };
        let Figures {
            iterations,
            mean_us,
            messages_per_second: rate,
            ..
        } = figures;
        let (percentile, mib) = (figures.percentile_us(rank), figures.bytes_per_second / MIB);
        output::line(format_args!(
            "{}{iterations},{percentile:.3},{mean_us:.3},{mean_us:.3},{mib:.2},{mib:.2},{rate:.0},{rate:.0}",
            String::from_iter(case.names.iter().map(quoted)),
        ))
    }
}

const MIB: f64 = (1 << 20) as f64;
