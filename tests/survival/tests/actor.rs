//! Directing the `actor` program.

use polyrail_testkit::{Host, eventually};
use rustix::process::{Pid, Signal, kill_process};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;
use tempfile::NamedTempFile;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_actor");
pub const MIB: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(180);

/// A process that is killed when this is dropped.
pub struct Actor {
    child: Child,
    answers: Receiver<String>,
    log: NamedTempFile,
    pub start_up: Duration,
    pub address: String,
}

impl Actor {
    pub fn start(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.stderr(log.reopen().unwrap()).spawn().unwrap();
        let (sender, answers) = channel();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        std::thread::spawn(move || lines.try_for_each(|line| sender.send(line.ok()?).ok()));
        let mut actor = Self {
            child,
            answers,
            log,
            start_up: Duration::ZERO,
            address: String::new(),
        };
        actor.start_up = Duration::from_micros(actor.answer().parse().unwrap());
        actor.address = actor.ask("address");
        actor
    }

    /// On this machine, with only these transports and no device but loopback.
    pub fn local(transports: &str) -> Self {
        let settings = [
            ("POLYRAIL_TRANSPORTS", transports),
            ("POLYRAIL_DEVICES", "lo"),
        ];
        Self::start(Command::new(PROGRAM).envs(settings))
    }

    /// On the default settings.
    pub fn on(host: &Host) -> Self {
        Self::start(&mut host.command(PROGRAM))
    }

    /// With these variables, each named without `POLYRAIL_`.
    pub fn with(host: &Host, settings: &[(&str, &str)]) -> Self {
        let variables = settings
            .iter()
            .map(|it| (format!("POLYRAIL_{}", it.0), it.1));
        Self::start(host.command(PROGRAM).envs(variables))
    }

    pub fn tell(&self, command: &str) {
        let mut input = self.child.stdin.as_ref().unwrap();
        input.write_all(format!("{command}\n").as_bytes()).unwrap();
    }

    #[track_caller]
    pub fn answer(&self) -> String {
        match self.answers.recv_timeout(PATIENCE) {
            Ok(answer) => answer,
            Err(error) => panic!("no answer ({error}). It logged:\n{}", self.log()),
        }
    }

    #[track_caller]
    pub fn ask(&self, command: &str) -> String {
        self.tell(command);
        self.answer()
    }

    /// Waits for the success of what it was told.
    #[track_caller]
    pub fn succeeds(&self) {
        assert_eq!(self.answer(), "ok", "{}", self.log());
    }

    #[track_caller]
    pub fn does(&self, command: &str) {
        self.tell(command);
        self.succeeds();
    }

    #[track_caller]
    pub fn connect(&self, name: &str, peer: &Self) {
        self.does(&format!("connect {name} {}", peer.address));
    }

    /// Sends checked messages of several sizes to `peer`, which it knows by `name`.
    #[track_caller]
    pub fn sends_to(&self, name: &str, peer: &Self) {
        for size in [8, 3000, 2 * MIB] {
            peer.tell(&format!("receive 1 10 {size}"));
            self.does(&format!("send {name} 1 10 {size}"));
            peer.succeeds();
        }
    }

    /// Connects to `peer` by that name, moves checked messages, and gives the lanes.
    #[track_caller]
    pub fn meets(&self, name: &str, peer: &Self) -> String {
        self.connect(name, peer);
        self.sends_to(name, peer);
        self.ask(&format!("lanes {name}"))
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap()
    }

    /// A file of its folder in `/proc`.
    pub fn proc_file(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{name}", self.child.id())).unwrap()
    }

    pub fn resident_bytes(&self) -> usize {
        let pages = self
            .proc_file("statm")
            .split(' ')
            .nth(1)
            .unwrap()
            .parse::<usize>();
        pages.unwrap() * rustix::param::page_size()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn stop(&self) {
        self.signal(Signal::STOP);
        eventually("a stop", || self.proc_file("stat").contains(") T "));
    }

    pub fn sleeps(&self) {
        eventually("sleep", || self.proc_file("stat").contains(") S "));
    }
}

impl Drop for Actor {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}
