//! Running other programs, with errors that name them.

use std::io::{Read, Write, stdout};
use std::process::{Command, Stdio};
use std::{iter, sync::mpsc::channel, thread, time::Duration};

use anyhow::{Context, Result, ensure};

/// Ways to run a command that must succeed.
pub trait Checked {
    /// Runs it with this process's output.
    fn run(&mut self) -> Result<()>;
    /// Runs it and returns its standard output.
    fn text(&mut self) -> Result<String>;
}

impl Checked for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(Stdio::inherit()).text().map(drop)
    }

    fn text(&mut self) -> Result<String> {
        let words = std::iter::once(self.get_program()).chain(self.get_args());
        let words: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
        let shown = words.join(" ");
        let output = (self.stderr(Stdio::inherit()).output())
            .with_context(|| format!("cannot run `{shown}`"))?;
        ensure!(output.status.success(), "`{shown}`: {}", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

/// Runs a program with its output shown as it comes. If it fails, gives the last lines of that.
pub fn failure_of(program: &mut Command) -> Result<Option<String>> {
    const LINES: usize = 60;
    let mut child = program.stdout(Stdio::piped()).spawn()?;
    let mut pipe = child.stdout.take().context("the output is not piped")?;
    let (sender, chunks) = channel();
    thread::spawn(move || {
        let mut chunk = [0; 4096];
        while let Ok(length @ 1..) = pipe.read(&mut chunk) {
            let _ = (stdout().write_all(&chunk[..length])).and_then(|()| stdout().flush());
            let _ = sender.send(chunk[..length].to_vec());
        }
    });
    let status = child.wait()?;
    // A process that it left behind may keep the pipe open.
    let next = || chunks.recv_timeout(Duration::from_secs(5)).ok();
    let output = Vec::from_iter(iter::from_fn(next).flatten());
    let output = String::from_utf8_lossy(&output);
    let lines = Vec::from_iter(output.lines().filter(|line| !line.is_empty()));
    let end = lines[lines.len().saturating_sub(LINES)..].join("\n");
    Ok((!status.success()).then_some(end))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_program_that_fails_has_its_last_lines_kept() {
        let run = |script| failure_of(Command::new("sh").args(["-c", script])).unwrap();
        assert_eq!(run("echo"), None);
        let end = run("seq 61; echo; exit 1").unwrap();
        assert!(end.starts_with("2\n") && end.ends_with("\n61"), "{end}");
    }
}
