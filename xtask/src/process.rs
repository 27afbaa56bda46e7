//! Running other programs, with errors that name them.

use std::process::{Command, Stdio};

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
