//! Driving the programs of `xtask/bench/`, whose conversation `driver.h` describes.

use std::env;
use std::io::{BufRead, BufReader, IsTerminal, Write, stderr};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};

use super::figures::Samples;
use super::kit::Transport;

/// A program, and the settings that it runs with.
#[derive(Clone)]
pub struct Contender {
    name: &'static str,
    words: Vec<PathBuf>,
    variables: Vec<String>,
    libucp_under: Option<PathBuf>,
}

/// One thing to measure.
#[derive(Clone, Copy)]
pub enum Job {
    /// A test of `driver.h`, its size, and whether buffers are rewritten. It gives seconds.
    Run(&'static str, usize, bool),
    /// Seconds from starting the program until its first round trip has ended.
    Start,
    /// Bytes that each pair of a crowd keeps.
    Memory,
}

impl Contender {
    /// Both libraries read UCX's variables, and no traffic leaves the machine.
    pub fn new(name: &'static str, words: Vec<PathBuf>, transport: Transport) -> Self {
        let contender = Self {
            name,
            words,
            variables: vec!["UCX_NET_DEVICES=lo".to_owned()],
            libucp_under: None,
        };
        contender.with((transport == Transport::Tcp).then_some("UCX_TLS=tcp"))
    }

    /// Adds variables, each as `NAME=VALUE`.
    pub fn with(mut self, variables: impl IntoIterator<Item: ToString>) -> Self {
        let variables = variables.into_iter();
        self.variables.extend(variables.map(|set| set.to_string()));
        self
    }

    /// Runs it through these words, as in another namespace.
    pub fn behind(mut self, words: Vec<String>) -> Self {
        self.words.splice(..0, words.into_iter().map(PathBuf::from));
        self
    }

    /// Makes a run fail unless it took its libucp from under `folder`.
    pub fn on_libucp_under(mut self, folder: &Path) -> Self {
        self.libucp_under = Some(folder.to_owned());
        self
    }

    /// The command, free of the user's own settings for either library.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]);
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("UCX_") || text.starts_with("POLYRAIL_") {
                command.env_remove(name);
            }
        }
        command.env("XDG_CONFIG_HOME", "/nonexistent");
        command.envs(self.variables.iter().filter_map(|set| set.split_once('=')));
        command
    }

    fn describe(&self) -> String {
        format!("{} ({})", self.name, self.variables.join(" "))
    }
}

/// A running contender, asleep until it is given a job.
pub struct Pair {
    child: Child,
    answers: BufReader<ChildStdout>,
    start_seconds: f64,
    bytes_per_pair: f64,
}

impl Pair {
    pub fn start(contender: &Contender) -> Result<Self> {
        let mut command = contender.command();
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let start = Instant::now();
        let mut child = command.spawn()?;
        let mut pair = Self {
            answers: BufReader::new(child.stdout.take().context("no output")?),
            child,
            start_seconds: 0.0,
            bytes_per_pair: 0.0,
        };
        let ready = pair.answer("ready ")?;
        pair.start_seconds = start.elapsed().as_secs_f64();
        let (bytes, library) = ready.split_once(' ').context("no library is named")?;
        pair.bytes_per_pair = bytes.parse()?;
        if let Some(folder) = &contender.libucp_under {
            let (found, folder) = (Path::new(library).canonicalize(), folder.canonicalize()?);
            let is_right = found.is_ok_and(|found| found.starts_with(folder));
            ensure!(is_right, "it ran on the wrong libucp, {library}");
        }
        Ok(pair)
    }

    /// The rest of the next line that starts so. UCX logs to the same stream.
    fn answer(&mut self, start: &str) -> Result<String> {
        for line in (&mut self.answers).lines() {
            let line = line?;
            match line.strip_prefix(start) {
                Some(rest) => return Ok(rest.to_owned()),
                None => eprintln!("{line}"),
            }
        }
        bail!("it ended early: {}", self.child.wait()?)
    }

    pub fn run(&mut self, job: Job, seconds: f64) -> Result<f64> {
        match job {
            Job::Start => Ok(self.start_seconds),
            Job::Memory => Ok(self.bytes_per_pair),
            Job::Run(test, size, rewrite) => {
                let order = format!("{test} {size} {} {seconds}\n", u8::from(rewrite));
                let orders = self.child.stdin.as_mut().context("no input")?;
                orders.write_all(order.as_bytes())?;
                let answer = self.answer("took ");
                Ok(answer.context(format!("{test} of {size} bytes"))?.parse()?)
            }
        }
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        // This closes its input, at the end of which it ends.
        let _ = self.child.wait();
    }
}

/// Tells whoever watches how far a table has come.
pub fn show_round(round: usize, rounds: u16) {
    if stderr().is_terminal() {
        eprint!("Round {} of {rounds} \r", round + 1);
    }
}

/// The samples of each job, for each contender.
///
/// Every round has new processes, since where their pages happen to lie changes their speed.
pub fn take_turns<const N: usize>(
    contenders: &[Contender; N],
    jobs: &[Job],
    rounds: u16,
    seconds: f64,
) -> Result<Vec<[Samples; N]>> {
    let mut samples = vec![[(); N].map(|()| Samples::default()); jobs.len()];
    for round in (0..usize::from(rounds)).filter(|_| !jobs.is_empty()) {
        show_round(round, rounds);
        // Nobody always runs first.
        let order = (0..N).map(|place| (place + round) % N);
        let start = |index: usize| {
            let pair = Pair::start(&contenders[index]);
            Ok((index, pair.with_context(|| contenders[index].describe())?))
        };
        let mut pairs: Vec<_> = order.map(start).collect::<Result<_>>()?;
        for (&job, samples) in jobs.iter().zip(&mut samples) {
            for (index, pair) in &mut pairs {
                let figure = pair.run(job, seconds);
                samples[*index].push(figure.with_context(|| contenders[*index].describe())?);
            }
        }
    }
    Ok(samples)
}
