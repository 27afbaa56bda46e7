//! `polyrail perf`, `info` and `tune`, run as their users run them.

mod flags;
mod sides;

use std::io::{Read, Seek};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;

const TIME_LIMIT: Duration = Duration::from_secs(100);

const MESSAGE_TESTS: [&str; 8] = [
    "tag_lat",
    "tag_bw",
    "tag_sync_lat",
    "tag_sync_bw",
    "stream_lat",
    "stream_bw",
    "ucp_am_lat",
    "ucp_am_bw",
];
const MEMORY_TESTS: [&str; 3] = ["ucp_put_lat", "ucp_put_bw", "ucp_get"];
const ATOMIC_TESTS: [&str; 4] = ["ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"];

/// The command with these words, kept to the loopback device and to the plugins that were built.
fn polyrail(words: &str) -> Command {
    let program = std::path::Path::new(env!("CARGO_BIN_EXE_polyrail"));
    let mut command = Command::new(program);
    command.env_clear().args(words.split_whitespace());
    command
        .env("POLYRAIL_DEVICES", "lo")
        .env("POLYRAIL_MODULES", "shm,tcp");
    if !cfg!(feature = "builtin") {
        command.env("POLYRAIL_PLUGIN_PATH", program.parent().unwrap());
    }
    command
}

/// A process that does not outlive its test.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Running {
    fn succeeds(&mut self) -> bool {
        let deadline = Instant::now() + TIME_LIMIT;
        loop {
            if let Some(status) = self.0.try_wait().unwrap() {
                assert!(
                    status.code().is_some_and(|code| code <= 2),
                    "it crashed: {status}"
                );
                return status.success();
            }
            assert!(Instant::now() < deadline, "it did not end");
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

struct Finished {
    success: bool,
    out: String,
    err: String,
}

fn finish(command: &mut Command) -> Finished {
    let mut files = [(); 2].map(|()| tempfile::tempfile().unwrap());
    let [out, err] = files.each_ref().map(|file| file.try_clone().unwrap());
    let child = command.stdin(Stdio::null()).stdout(out).stderr(err).spawn();
    let success = Running(child.unwrap()).succeeds();
    let [out, err] = files.each_mut().map(|file| {
        let mut text = String::new();
        file.rewind().unwrap();
        file.read_to_string(&mut text).unwrap();
        text
    });
    Finished { success, out, err }
}

fn succeed(command: &mut Command) -> Finished {
    let finished = finish(command);
    assert!(
        finished.success,
        "{command:?}\n{}{}",
        finished.out, finished.err
    );
    finished
}

/// What a command that must fail said.
fn refusal(command: &mut Command) -> String {
    let finished = finish(command);
    assert!(!finished.success, "{command:?}\n{}", finished.out);
    finished.err
}

fn results(command: &mut Command) -> Vec<Value> {
    serde_json::from_str(&succeed(command.arg("--json")).out).unwrap()
}

/// `perf` with these words and a batch file with this content.
fn batch(words: &str, content: &str) -> (Command, tempfile::NamedTempFile) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    let mut command = polyrail(words);
    command.arg("-b").arg(file.path());
    (command, file)
}

/// Runs these lines of options with every byte checked, and makes sure of the lane.
fn verify(peer: &str, transport: &str, lines: &[String]) {
    let content = String::from_iter(
        lines
            .iter()
            .map(|line| format!("test{} {line}\n", line.replace(' ', ""))),
    );
    let (mut command, _file) = batch(&format!("perf {peer} --verify -X -n 9 -w 2 -O 4"), &content);
    let finished = succeed(command.env("POLYRAIL_TRANSPORTS", transport.replace("self", "shm")));
    let rows = finished.out.lines().filter(|row| row.ends_with("verified"));
    assert_eq!(rows.count(), lines.len(), "{}", finished.out);
    let on_lane = finished
        .err
        .lines()
        .filter(|line| line.starts_with(&format!("Lanes: {transport}/")));
    assert_eq!(on_lane.count(), lines.len(), "{}", finished.err);
}

fn every_test() -> Vec<String> {
    let sized = |tests: &[&str], sizes: &[&str]| {
        Vec::from_iter(
            tests
                .iter()
                .flat_map(|test| sizes.iter().map(move |size| format!("-t {test} -s {size}"))),
        )
    };
    let sizes = ["1", "5000", "150001"];
    [
        sized(&MESSAGE_TESTS, &sizes),
        sized(&MEMORY_TESTS, &sizes),
        sized(&ATOMIC_TESTS, &["4", "8"]),
    ]
    .concat()
}

#[test]
fn every_test_moves_checked_data_over_shm() {
    verify("--local", "shm", &every_test());
}

#[test]
fn every_test_moves_checked_data_over_tcp() {
    verify("--local", "tcp", &every_test());
}

#[test]
fn every_test_moves_checked_data_within_one_worker() {
    verify("-l", "self", &every_test());
}

#[test]
fn info_lists_devices_with_capabilities_and_costs() {
    let info: Value = serde_json::from_str(&succeed(&mut polyrail("info --json")).out).unwrap();
    let device = |transport: &str| {
        let mut devices = info["devices"].as_array().unwrap().iter();
        devices
            .find(|device| device["transport"] == transport)
            .unwrap()
    };
    let has = |transport, capability: &str| {
        device(transport)["capabilities"]
            .as_array()
            .unwrap()
            .contains(&capability.into())
    };
    assert!(has("shm", "local-only") && !has("tcp", "mapping") && has("tcp", "listen"));
    assert_eq!(device("tcp")["device"], "lo");
    assert!(device("shm")["latency_ns"].as_u64() < device("tcp")["latency_ns"].as_u64());

    let table = succeed(polyrail("info").env("POLYRAIL_TRANSPORTS", "tcp")).out;
    assert!(
        table.contains("\ntcp ") && !table.contains("\nshm "),
        "{table}"
    );
}
