//! Running `polyrail perf --local` for a figure, within a time limit.

use std::io::{Seek, read_to_string};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Trial {
    pub bytes_per_second: f64,
    pub latency_us: Latency,
}

#[derive(Deserialize)]
pub struct Latency {
    pub p50: f64,
}

/// `arguments` are separated by spaces, and `variables` override the settings.
pub fn run(arguments: &str, variables: &[(&str, &str)], limit: Duration) -> Result<Trial> {
    // A file, unlike a pipe, never makes either side wait.
    let (mut figures, mut complaints) = (tempfile::tempfile()?, tempfile::tempfile()?);
    let mut child = Command::new(env::current_exe()?)
        .args(["perf", "--local", "--json"])
        .args(arguments.split(' '))
        .env("POLYRAIL_LOG", "error")
        // A trial runs on one transport, which leaves out the other modules.
        .env("POLYRAIL_MODULES_REQUIRED", "none")
        .envs(variables.iter().copied())
        .stdin(Stdio::null())
        .stdout(figures.try_clone()?)
        .stderr(complaints.try_clone()?)
        .spawn()
        .context("cannot start a child process")?;
    let start = Instant::now();
    while child.try_wait()?.is_none() {
        if start.elapsed() > limit {
            child.kill()?;
            child.wait()?;
            bail!("there was no result after {limit:?}");
        }
        thread::sleep(Duration::from_millis(5));
    }
    figures.rewind()?;
    complaints.rewind()?;
    let status = child.wait()?;
    if !status.success() {
        let complaints = read_to_string(complaints)?;
        match complaints.lines().last() {
            Some(cause) => bail!("{}", cause.trim_start_matches("polyrail: ")),
            None => bail!("it ended with {status}"),
        }
    }
    let [trial]: [Trial; 1] = serde_json::from_reader(figures)?;
    Ok(trial)
}
