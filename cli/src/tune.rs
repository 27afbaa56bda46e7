//! `polyrail tune`: measures the costs that the protocols' thresholds are worked out from.

use std::fs;
use std::hint::black_box;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use polyrail::{Config, Context};
use polyrail_topology::CpuSet;

use crate::output::{self, Table};
use crate::trial::{self, Trial};

/// Each measurement normally takes a tenth of this.
const LIMIT: Duration = Duration::from_secs(20);
/// Beyond what the caches nearest to a core hold.
const COLD_BYTES: usize = 64 << 20;

/// Measure this machine's copy, CMA and socket costs, and write them as a settings file
#[derive(clap::Args)]
pub struct Args {
    /// The file to write. Put it in /etc/polyrail/conf.d, or name it in POLYRAIL_CONFIG
    #[arg(
        short,
        long,
        default_value = "polyrail-tuned.toml",
        value_name = "FILE"
    )]
    output: PathBuf,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
}

struct Probe {
    key: &'static str,
    arguments: &'static str,
    variables: &'static [(&'static str, &'static str)],
    value: fn(&Trial) -> String,
}

fn rate(bytes_per_second: f64) -> String {
    format!(
        "{:.0} MiB",
        (bytes_per_second / f64::from(1 << 20)).max(1.0)
    )
}

fn bandwidth(trial: &Trial) -> String {
    rate(trial.bytes_per_second)
}

fn latency(trial: &Trial) -> String {
    format!("{:.0} ns", trial.latency_us.p50 * 1e3)
}

const STREAM: &[(&str, &str)] = &[("POLYRAIL_RENDEZVOUS_SCHEME", "stream")];
const GET: &[(&str, &str)] = &[
    ("POLYRAIL_RENDEZVOUS_SCHEME", "get"),
    ("POLYRAIL_RENDEZVOUS_THRESHOLD", "1"),
];

#[rustfmt::skip]
const PROBES: &[Probe] = &[
    Probe { key: "shm.latency", arguments: "-t tag_lat -n 20000", variables: &[], value: latency },
    Probe { key: "shm.bandwidth", arguments: "-t tag_bw -s 1M -n 500", variables: STREAM, value: bandwidth },
    Probe { key: "shm.cma_latency", arguments: "-t tag_lat -n 5000", variables: GET, value: latency },
    Probe { key: "shm.cma_bandwidth", arguments: "-t tag_bw -s 1M -n 500", variables: GET, value: bandwidth },
    Probe { key: "tcp.loopback_latency", arguments: "-t tag_lat -n 5000", variables: &[], value: latency },
    Probe { key: "tcp.loopback_bandwidth", arguments: "-t tag_bw -s 1M -n 300", variables: &[], value: bandwidth },
];

pub fn run(args: Args) -> Result<ExitCode> {
    let file = &args.output;
    ensure!(
        args.force || file.symlink_metadata().is_err(),
        "{} exists; name another file with --output, or pass --force",
        file.display()
    );
    let (config, modules) = crate::modules::survey()?;
    let is_loaded = |probe: &&Probe| {
        let mut resources = modules.resources().iter();
        resources.any(|it| it.transport.name() == transport(probe))
    };
    let values = measure(&Vec::from_iter(PROBES.iter().filter(is_loaded)))?;

    let mut text = "# Measured by `polyrail tune`.\n".to_owned();
    let (mut table, mut tuned) = (Table::new(["SETTING", "WAS", "MEASURED"]), Config::load()?);
    for (key, value) in &values {
        text += &format!("{key} = \"{value}\"\n");
        let earlier = config.entry(key).map(|entry| entry.value.to_string());
        table.row([*key, &earlier.unwrap_or_default(), value]);
        tuned.set(key, value)?;
    }
    let mut options = fs::OpenOptions::new();
    (options.write(true).create(true).truncate(true).open(file))
        .and_then(|mut opened| opened.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {}", file.display()))?;
    output::line(table)?;
    tuned.set("log", "error")?;
    if let Ok(lanes) = crate::lanes::to_neighbour(&Context::with_config(tuned)?, None) {
        let protocols = crate::lanes::protocols(&lanes);
        output::line(format_args!("\nTo a local peer, they give:\n{protocols}"))?;
    }
    output::line(format_args!(
        "\nWrote {}. Put it in /etc/polyrail/conf.d, or name it in POLYRAIL_CONFIG.",
        file.display()
    ))?;
    Ok(ExitCode::SUCCESS)
}

fn transport(probe: &Probe) -> &'static str {
    probe.key.split('.').next().unwrap_or_default()
}

fn measure(probes: &[&Probe]) -> Result<Vec<(&'static str, String)>> {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?;
    let bar = ProgressBar::new(probes.len() as u64 + 1).with_style(style);
    bar.set_message("costs.copy");
    let mut values = vec![("costs.copy", rate(cold_copy()))];
    let cpus = CpuSet::of_this_thread();
    let cpus = Vec::from_iter(cpus.iter().take(2).map(|cpu| cpu.to_string())).join(",");
    for probe in probes {
        bar.inc(1);
        bar.set_message(probe.key);
        let variables = [
            probe.variables,
            &[("POLYRAIL_TRANSPORTS", transport(probe))],
        ]
        .concat();
        match trial::run(&format!("{} -c {cpus}", probe.arguments), &variables, LIMIT) {
            Ok(trial) => values.push((probe.key, (probe.value)(&trial))),
            Err(cause) => bar.suspend(|| {
                output::note(format_args!(
                    "polyrail: {} is left as it is: {cause:#}",
                    probe.key
                ));
            }),
        }
    }
    bar.finish_and_clear();
    Ok(values)
}

/// Bytes each second, at the best of a few tries.
fn cold_copy() -> f64 {
    let (source, mut target) = (vec![1u8; COLD_BYTES], vec![2u8; COLD_BYTES]);
    let once = |_| {
        let start = Instant::now();
        // In the pieces of messages, since the C library copies a huge block in another way.
        for (to, from) in target.chunks_mut(32 << 10).zip(source.chunks(32 << 10)) {
            black_box(to).copy_from_slice(from);
        }
        COLD_BYTES as f64 / start.elapsed().as_secs_f64()
    };
    (0..3).map(once).fold(0.0, f64::max)
}
