//! Forks, signals and the descriptor limit. Each test runs a part of itself in a second process.

use crate::node::{NOW, Node, OUT, until};
use polyrail_loader::abi::{ConnectionId, Status};
use rustix::process::{Resource, Rlimit, setrlimit};
use std::process::{Child, Command, Stdio};
use std::{env, fs::File, io::Read};

const ARGUMENT: &str = "POLYRAIL_TEST_ARGUMENT";

fn rerun(test: &str, argument: &str) -> Child {
    Command::new(env::current_exe().unwrap())
        .args(["--exact", &format!("process::{test}"), "--nocapture"])
        .env(ARGUMENT, argument)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .spawn()
        .unwrap()
}

/// Whether this is the second process. If not, runs that one to success.
fn is_alone(test: &str) -> bool {
    let alone = env::var_os(ARGUMENT).is_some();
    assert!(alone || rerun(test, "").wait().unwrap().success());
    alone
}

#[test]
fn a_lingering_child_does_not_hide_its_parents_death() {
    let mut node = Node::loopback();
    if let Ok(server) = env::var(ARGUMENT) {
        let server = server.parse().unwrap();
        node.interface.dial(OUT, server, None).unwrap();
        // SAFETY: the harness's other thread only waits, so it holds no lock.
        if unsafe { libc::fork() } == 0 {
            let _ = std::io::stdin().read(&mut [0]);
        } else {
            until(|| node.send(OUT, 1, NOW) == polyrail_loader::driver::Posted::Done);
        }
        // SAFETY: nothing needs cleaning up.
        unsafe { libc::_exit(0) }
    }
    let test = "a_lingering_child_does_not_hide_its_parents_death";
    let mut parent = rerun(test, &node.listen().to_string());
    let _keeps_the_child = parent.stdin.take();
    assert!(parent.wait().unwrap().success());
    until(|| !node.progress().lost.is_empty());
    assert_eq!(node.record.messages.len(), 1);
}

#[test]
fn a_child_that_closes_what_it_inherited_harms_nobody() {
    if !is_alone("a_child_that_closes_what_it_inherited_harms_nobody") {
        return;
    }
    let (mut a, mut b) = Node::pair();
    let mut status = -1;
    // SAFETY: the harness's other thread only waits, so it holds no lock.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            drop((a.close(), b.close(), Node::pair()));
            libc::_exit(0);
        }
        libc::waitpid(child, &raw mut status, 0);
    }
    assert_eq!(status, 0);
    a.pass(&mut b, 10);
}

#[test]
fn out_of_descriptors_only_delays_new_connections() {
    if !is_alone("out_of_descriptors_only_delays_new_connections") {
        return;
    }
    let (mut a, mut b) = Node::pair();
    let _waiting = b.stranger();
    let (current, maximum) = (Some(64), Some(64));
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap();
    let hoard = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));

    let address = b.interface.address().unwrap();
    let error = a.interface.connect(ConnectionId(5), address).unwrap_err();
    assert_eq!(error.status(), Status::EXHAUSTED);
    assert!(error.message().contains("ulimit -n"));
    a.pass(&mut b, 10);
    until(|| {
        b.progress();
        b.interface.arm().unwrap()
    });
    assert_eq!(b.record.accepted.len(), 1);
    drop(hoard);
    until(|| b.sleep_and_progress().accepted.len() == 2);
}

#[test]
fn writing_to_a_closed_peer_raises_no_signal() {
    if !is_alone("writing_to_a_closed_peer_raises_no_signal") {
        return;
    }
    // SAFETY: this only undoes the Rust runtime's choice to ignore the signal.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    for length in [8, 5000] {
        let (mut a, b) = Node::pair();
        b.close();
        until(|| a.try_send(OUT, length, NOW).is_err());
        until(|| !a.progress().lost.is_empty());
    }
}
