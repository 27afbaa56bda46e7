//! Running programs and waiting for conditions, always with a time limit.

use rustix::process::{Pid, Signal, kill_process_group};
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// A program that has ended.
pub struct Ended {
    /// How.
    pub status: ExitStatus,
    /// Its standard output and error, together.
    pub text: String,
}

/// Ways to run a command for at most some seconds.
pub trait Limited {
    /// Runs it to its end.
    fn ends_within(&mut self, seconds: u64) -> Ended;

    /// Runs it to a successful end, and gives all that it printed.
    #[track_caller]
    fn succeeds_within(&mut self, seconds: u64) -> String;
}

impl Limited for Command {
    #[track_caller]
    fn ends_within(&mut self, seconds: u64) -> Ended {
        let mut log = tempfile::tempfile().unwrap();
        self.stdin(Stdio::null()).process_group(0);
        self.stdout(log.try_clone().unwrap())
            .stderr(log.try_clone().unwrap());
        let mut child = self
            .spawn()
            .unwrap_or_else(|error| panic!("{self:?}: {error}"));
        let deadline = Instant::now() + Duration::from_secs(seconds);
        while child.try_wait().unwrap().is_none() && Instant::now() < deadline {
            sleep(Duration::from_millis(5));
        }
        let late = child.try_wait().unwrap().is_none();
        if late {
            // A launcher passes the first on to its ranks, which have groups of their own.
            for signal in [Signal::TERM, Signal::KILL] {
                kill_process_group(Pid::from_child(&child), signal).unwrap();
                sleep(Duration::from_secs(2));
            }
        }
        let (status, mut bytes) = (child.wait().unwrap(), Vec::new());
        log.rewind()
            .and_then(|()| log.read_to_end(&mut bytes))
            .unwrap();
        let text = String::from_utf8_lossy(&bytes).into_owned();
        assert!(!late, "{self:?} did not end within {seconds} s:\n{text}");
        Ended { status, text }
    }

    #[track_caller]
    fn succeeds_within(&mut self, seconds: u64) -> String {
        let Ended { status, text } = self.ends_within(seconds);
        assert!(status.success(), "{self:?} ended with {status}:\n{text}");
        text
    }
}

/// Waits until `holds`, and gives how long that took. The limit allows for a very busy machine.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) -> Duration {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "never: {what}");
        sleep(Duration::from_millis(2));
    }
    start.elapsed()
}
