//! `polyrail topo`: a machine's PCIe tree, and the distances in it.

mod json;
mod outline;
mod svg;
#[cfg(test)]
mod tests;
mod text;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use polyrail_config::Config;
use polyrail_topology::Topology;

use crate::output;

/// Show the PCIe tree, the distances between GPUs and NICs, and the NICs for each GPU
#[derive(clap::Args)]
pub struct Args {
    /// Show another machine: hwloc XML, NCCL XML, a sysfs snapshot or a file from --save
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// Lay this file over the machine [default without --from: the setting topology.file]
    #[arg(long, value_name = "FILE")]
    correction: Option<PathBuf>,
    /// Put every NIC in the matrix, not only those that the GPUs would use
    #[arg(long)]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Draw a picture, on standard output if no file is named
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "-")]
    svg: Option<PathBuf>,
    /// Save the machine in a form that --from reads
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let files = || args.svg.iter().chain(&args.save);
    let on_stdout = files().filter(|file| is_stdout(file)).count() + usize::from(args.json);
    ensure!(
        on_stdout <= 1,
        "only one of --json, --svg and --save can use standard output; name a file for the others"
    );
    ensure!(
        args.svg.is_none() || args.svg != args.save,
        "--svg and --save name the same file"
    );
    for input in args
        .from
        .iter()
        .chain(&args.correction)
        .filter_map(|file| file.canonicalize().ok())
    {
        let is_input = |file: &PathBuf| file.canonicalize().is_ok_and(|file| file == input);
        ensure!(
            !files().any(is_input),
            "{} is being read, so it cannot be written too; name another file",
            input.display()
        );
    }

    let topology = load(args.from.as_deref(), args.correction.as_deref())?;
    if let Some(file) = &args.save {
        write(file, &topology.to_saved())?;
    }
    if let Some(file) = &args.svg {
        write(file, &svg::draw(&topology, args.all))?;
    }
    if args.json {
        output::json(&json::Report::of(&topology))?;
    } else if files().next().is_none() {
        output::line(text::report(&topology, args.all))?;
    }
    for warning in topology.warnings() {
        output::note(format_args!("warning: {warning}"));
    }
    Ok(ExitCode::SUCCESS)
}

/// The machine in the file `from`, or else this one as the settings correct it.
pub fn load(from: Option<&Path>, correction: Option<&Path>) -> Result<Topology> {
    let mut topology = match from {
        Some(file) => Topology::load(file)?,
        None => Topology::scan("/sys"),
    };
    if let Some(file) = correction {
        topology.correct_with(file)?;
    } else if from.is_none() {
        let config = Config::load()?;
        let file = config.text("topology.file");
        if !file.is_empty() {
            topology
                .correct_with(file)
                .context("in the setting topology.file")?;
        }
    }
    Ok(topology)
}

fn is_stdout(file: &Path) -> bool {
    file == Path::new("-")
}

fn write(file: &Path, text: &str) -> Result<()> {
    if is_stdout(file) {
        return output::line(text.trim_end());
    }
    fs::write(file, text).with_context(|| format!("cannot write {}", file.display()))
}
