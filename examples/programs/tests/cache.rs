//! The cache, with each client in a process of its own.

use polyrail_testkit::{Limited, eventually};
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

const CACHE: &str = env!("CARGO_BIN_EXE_cache");

/// A process that is killed when this is dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn command(program: &str, transports: &str) -> Command {
    let mut command = Command::new(program);
    command.env("POLYRAIL_TRANSPORTS", transports);
    command.env("POLYRAIL_DEVICES", "lo");
    command
}

/// Gives its first line too.
fn start(transports: &str, words: &[&str]) -> (Running, String) {
    let mut command = command(CACHE, transports);
    let mut child = Running(command.args(words).stdout(Stdio::piped()).spawn().unwrap());
    let line = BufReader::new(child.0.stdout.take().unwrap())
        .lines()
        .next();
    (child, line.unwrap().unwrap())
}

struct Cache {
    transports: &'static str,
    address: String,
    _server: Running,
}

impl Cache {
    fn start(transports: &'static str, lease: &str) -> Self {
        let (_server, line) = start(transports, &["serve", "127.0.0.1:0", lease]);
        let address = line.strip_prefix("listening on ").unwrap().to_owned();
        Self {
            transports,
            address,
            _server,
        }
    }

    /// A script in which `$0` is the program and `$1` the server's address.
    fn script(&self, script: &str) -> Command {
        let mut shell = command("sh", self.transports);
        shell.args(["-c", script, CACHE, &self.address]);
        shell
    }

    fn run(&self, script: &str) -> String {
        self.script(script).succeeds_within(120)
    }
}

fn many_clients_and_one_that_dies(transports: &'static str) {
    let cache = &Cache::start(transports, "600");
    std::thread::scope(|scope| {
        for count in [0, 1, 10, 100, 1000, 10_000, 100_000, 400_000] {
            scope.spawn(move || {
                let set = format!("seq {count} | \"$0\" set $1 n{count}");
                assert_eq!(cache.run(&set), "stored\n");
                let expected = String::from_iter((1..=count).map(|it| format!("{it}\n")));
                assert!(cache.run(&format!("\"$0\" get $1 n{count}")) == expected);
            });
        }
    });
    let missing = cache.script("\"$0\" get $1 other").ends_within(120);
    assert_eq!(missing.text, "cache: no value is named other\n");

    let has = |stats: &str| cache.run("\"$0\" stats $1") == stats;
    let (holder, line) = start(transports, &["hold", &cache.address, "n10"]);
    assert_eq!(line, "holding");
    eventually("one lease is out", || has("8 values, 1 leases\n"));
    drop(holder);
    eventually("the dead client's lease ends", || {
        has("8 values, 0 leases\n")
    });
    assert_eq!(cache.run("\"$0\" get $1 n1"), "1\n");
}

#[test]
fn over_shm() {
    many_clients_and_one_that_dies("shm,tcp");
}

#[test]
fn over_tcp() {
    many_clients_and_one_that_dies("tcp");
}

#[test]
fn a_lease_runs_out() {
    let cache = Cache::start("shm,tcp", "1");
    // A loaded machine may take longer than the lease over this too.
    eventually("the value is set", || {
        let set = cache.script("echo | \"$0\" set $1 name").ends_within(120);
        set.status.success()
    });
    let held = cache.script("\"$0\" hold $1 name").ends_within(120);
    assert_eq!(
        held.text,
        "holding\ncache: the server took its lease back\n"
    );
}
