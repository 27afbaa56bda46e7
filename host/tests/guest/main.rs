//! The library is a guest in its process: it leaves the log to the program, and lives within limits.

mod descriptors;
mod logs;
mod memory;
mod thread;

use polyrail::{Config, Context};
use polyrail_testkit::Limited;
use rustix::process::{Resource, Rlimit, setrlimit};
use std::process::Command;

const IN_CHILD: &str = "GUEST_TEST_CHILD";

/// Runs `body` in a process of its own, and gives the parent all that it printed.
fn alone(body: impl FnOnce()) -> String {
    if std::env::var_os(IN_CHILD).is_some() {
        body();
        // At once, since the harness may have no way left to report.
        std::process::exit(42);
    }
    let ended = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "--nocapture"])
        .arg(std::thread::current().name().unwrap())
        .env(IN_CHILD, "1")
        // Otherwise a thread has 64 MiB set aside, which no limit on the address space reaches.
        .env("MALLOC_ARENA_MAX", "1")
        .ends_within(120);
    let (status, text) = (ended.status, ended.text);
    assert_eq!(status.code(), Some(42), "{status}:\n{text}");
    text
}

fn limit(resource: Resource, value: u64) {
    let (current, maximum) = (Some(value), Some(value));
    setrlimit(resource, Rlimit { current, maximum }).unwrap();
}

fn config(settings: &[(&str, &str)]) -> Config {
    let mut config = Config::defaults();
    for (key, value) in [("transports", "shm")].iter().chain(settings) {
        config.set(key, value).unwrap();
    }
    config
}

fn context(settings: &[(&str, &str)]) -> Context {
    Context::with_config(config(settings)).unwrap()
}
