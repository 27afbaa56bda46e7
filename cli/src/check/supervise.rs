//! Running a job in a child process, within a time limit.

use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use super::child::Job;

/// The child's answer, or what went wrong in it. The outer error is this process's own.
pub fn ask<T: DeserializeOwned>(job: &Job, limit: Duration) -> Result<Result<T, String>> {
    // A file, unlike a pipe, never makes either side wait.
    let mut answer = tempfile::tempfile().context("cannot make a temporary file")?;
    let mut child = Command::new(env::current_exe()?)
        .arg("check")
        .arg(format!("--job={}", serde_json::to_string(job)?))
        .args(
            env::args_os()
                .skip(1)
                .skip_while(|it| it != "check")
                .skip(1),
        )
        .stdin(Stdio::null())
        .stdout(answer.try_clone()?)
        .spawn()
        .context("cannot start a child process")?;
    let start = Instant::now();
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if start.elapsed() > limit {
            child.kill()?;
            child.wait()?;
            return Ok(Err(format!(
                "a call hung: there was no result after {limit:?}"
            )));
        }
        thread::sleep(Duration::from_millis(2));
    };
    if status.code().is_none() {
        return Ok(Err(format!("the process crashed with {status}")));
    }
    let mut bytes = Vec::new();
    answer.rewind()?;
    answer.read_to_end(&mut bytes)?;
    Ok(match serde_json::from_slice(&bytes) {
        Ok(answer) if status.success() => answer,
        _ => Err(format!("the process was ended with {status}")),
    })
}
