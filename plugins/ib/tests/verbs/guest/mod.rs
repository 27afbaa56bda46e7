//! Tests that run inside the VM, where rxe0 has 192.0.2.1 and rxe1 has 192.0.2.2.

mod away;
mod bad_machines;
mod conformance;
mod crowds;
mod delivery;
mod faults;
mod long;
mod mpi;
mod one_way;
mod outages;
mod rig;
mod selection;
mod spy;
mod traffic;
mod work;

use std::process::Command;
use std::time::{Duration, Instant};

/// Settings that find a dead peer sooner, for the tests that wait for that.
const BRISK: [(&str, &str); 2] = [("ib.keepalive", "500ms"), ("ib.timeout", "8s")];
const PATIENCE: Duration = Duration::from_secs(300);
const IS_CHILD: &str = "POLYRAIL_TEST_CHILD";

/// Runs a command in the guest, and gives what it printed.
fn shell(command: &str) -> String {
    let in_vm = std::env::var_os(crate::vm::MARK).is_some();
    assert!(in_vm, "this is not the VM");
    let output = Command::new("sh").args(["-c", command]).output().unwrap();
    assert!(output.status.success(), "{command}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// A change to the guest, which the given command undoes when this is dropped.
struct Change(String);

impl Change {
    fn new(change: &str, undo: &str) -> Self {
        shell(change);
        Self(undo.to_owned())
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        shell(&self.0);
    }
}

/// Calls `done` until it says so.
#[track_caller]
fn until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "waited too long for {what}");
        std::thread::yield_now();
    }
}

/// Drops workers, which must not wait out the long timeouts that some tests set.
#[track_caller]
fn closes(workers: impl Send + 'static) {
    let closing = std::thread::spawn(|| drop(workers));
    until("the close", || closing.is_finished());
    closing.join().unwrap();
}

/// Runs the calling test again in a new process, where [`is_child`] is true.
fn child() -> Command {
    let (mut command, test) = (Command::new("/proc/self/exe"), std::thread::current());
    command.args(["--ignored", "--nocapture", "--exact", test.name().unwrap()]);
    command.env(IS_CHILD, "1");
    command
}

fn is_child() -> bool {
    std::env::var_os(IS_CHILD).is_some()
}

/// Runs a [`child`] that must pass, and gives its log.
#[track_caller]
fn passes(child: &mut Command) -> String {
    let output = child.output().unwrap();
    let [said, log] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(said.contains(" 1 passed;"), "{said}{log}");
    log
}
