//! Directing the `actor` program of `tests/survival`, on a fabric.

use crate::Fabric;
use polyrail_testkit::eventually;
use rustix::process::{Pid, Signal, kill_process};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

pub const MIB: usize = 1 << 20;

/// A process that is killed when this is dropped.
pub struct Actor {
    child: Child,
    answers: Receiver<String>,
}

impl Actor {
    pub fn on(fabric: &Fabric) -> Self {
        let mut command = fabric.command(fabric.folder.join("bin/actor"));
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let (mut child, (sender, answers)) = (command.spawn().unwrap(), channel());
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        std::thread::spawn(move || lines.try_for_each(|line| sender.send(line.ok()?).ok()));
        let actor = Self { child, answers };
        actor.answer();
        actor
    }

    pub fn tell(&self, command: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{command}").unwrap();
    }

    #[track_caller]
    pub fn answer(&self) -> String {
        self.answers.recv_timeout(Duration::from_secs(300)).unwrap()
    }

    #[track_caller]
    pub fn ask(&self, command: &str) -> String {
        self.tell(command);
        self.answer()
    }

    #[track_caller]
    pub fn does(&self, command: &str) {
        assert_eq!(self.ask(command), "ok");
    }

    #[track_caller]
    pub fn connect(&self, name: &str, peer: &Self) {
        self.does(&format!("connect {name} {}", peer.ask("address")));
    }

    /// Sends checked messages of several sizes to `peer`, which it knows by `name`.
    #[track_caller]
    pub fn sends_to(&self, name: &str, peer: &Self) {
        for size in [8, 3000, 20_000, MIB] {
            peer.tell(&format!("receive 1 4 {size}"));
            self.does(&format!("send {name} 1 4 {size}"));
            assert_eq!(peer.answer(), "ok");
        }
    }

    #[track_caller]
    pub fn meets(&self, name: &str, peer: &Self) {
        self.connect(name, peer);
        self.sends_to(name, peer);
        let lanes = self.ask(&format!("lanes {name}"));
        assert!(lanes.starts_with("ofi/"), "{lanes}");
    }

    /// A file of its folder in `/proc`.
    pub fn proc_file(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{name}", self.child.id())).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn stop(&self) {
        self.signal(Signal::STOP);
        eventually("a stop", || self.proc_file("stat").contains(") T "));
    }
}

impl Drop for Actor {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}
