//! Forks, signals and the descriptor limit. Each test runs a part of itself in a second process.

use crate::node::{FILLER, IN, NOW, Node, OUT, until};
use polyrail_loader::abi::{ConnectionId, SendFlags, Status};
use polyrail_loader::driver::Posted;
use rustix::process::{Resource, Rlimit, setrlimit};
use std::process::{Child, Command, Stdio};
use std::{env, fs::File, io::Read, thread};

const ARGUMENT: &str = "POLYRAIL_TEST_ARGUMENT";

/// Starts the current test again in a second process.
fn rerun(argument: &str) -> Child {
    Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap(), "--nocapture"])
        .env(ARGUMENT, argument)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap()
}

/// The harness also exits with success when a name matches no test.
fn assert_passed(mut second: Child) {
    until(|| second.try_wait().unwrap().is_some());
    let report = String::from_utf8(second.wait_with_output().unwrap().stdout).unwrap();
    assert!(report.contains("ok. 1 passed"), "{report}");
}

/// Whether this is the second process. If not, runs that one to success.
fn is_alone() -> bool {
    let alone = env::var_os(ARGUMENT).is_some();
    if !alone {
        assert_passed(rerun(""));
    }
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
            until(|| node.send(OUT, 1, NOW) == Posted::Done);
        }
        // SAFETY: nothing needs cleaning up.
        unsafe { libc::_exit(0) }
    }
    let mut parent = rerun(&node.listen().to_string());
    let _keeps_the_child = parent.stdin.take();
    assert!(parent.wait().unwrap().success());
    until(|| !node.progress().lost.is_empty());
    assert_eq!(node.record.messages.len(), 1);
}

#[test]
fn a_child_that_closes_what_it_inherited_harms_nobody() {
    if !is_alone() {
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
    if !is_alone() {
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
fn out_of_memory_only_delays_sends_and_new_connections() {
    if !is_alone() {
        return;
    }
    let ((mut a, mut b), mut fresh) = (Node::pair(), Node::loopback());
    let _waiting = fresh.stranger();
    assert_eq!(a.send(OUT, 0, SendFlags::MAY_BATCH), Posted::Pending);
    let mut hoard = Vec::with_capacity(1 << 16);
    let (current, maximum) = (Some(0), None);
    setrlimit(Resource::As, Rlimit { current, maximum }).unwrap();
    let mut take = || {
        let mut block = Vec::<u8>::new();
        block
            .try_reserve_exact(64 << 10)
            .map(|()| hoard.push(block))
    };
    while take().is_ok() {}
    // For the text of errors.
    hoard.pop();

    let address = b.interface.address().unwrap();
    let error = fresh.interface.connect(OUT, address).unwrap_err();
    assert_eq!(error.status(), Status::EXHAUSTED);
    assert!(fresh.progress().accepted.is_empty());
    let mut sent = 1;
    while a.send(OUT, 0, SendFlags::MAY_BATCH) == Posted::Pending {
        sent += 1;
    }

    setrlimit(
        Resource::As,
        Rlimit {
            current: None,
            maximum,
        },
    )
    .unwrap();
    until(|| a.progress().completed == sent && b.progress().messages.len() == sent);
    until(|| fresh.sleep_and_progress().accepted.len() == 1);
}

#[test]
fn writing_to_a_closed_peer_raises_no_signal() {
    if !is_alone() {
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

/// Each process waits first on the interface that the other closes last.
#[test]
fn two_processes_with_full_sockets_close_in_opposite_orders() {
    let mut nodes = [(); 2].map(|()| Node::loopback());
    let (mut id, mut second) = (OUT, None);
    if let Ok(servers) = env::var(ARGUMENT) {
        for (node, server) in nodes.iter_mut().zip(servers.split(' ')) {
            (node.interface.dial(id, server.parse().unwrap(), None)).unwrap();
        }
        nodes.reverse();
        // The other side reads nothing from the moment that it closes our input.
        let _ = std::io::stdin().read(&mut [0]);
    } else {
        let servers = nodes.each_mut().map(|node| node.listen().to_string());
        let child = second.insert(rerun(&servers.join(" ")));
        for node in &mut nodes {
            until(|| !node.progress().accepted.is_empty());
        }
        (id, child.stdin) = (IN, None);
    }
    for node in &mut nodes {
        while node
            .try_send(id, FILLER, NOW)
            .is_ok_and(|sent| sent == Posted::Done)
        {}
        node.interface.disconnect(id, &mut node.record);
    }
    let closing = thread::spawn(|| drop(nodes.map(Node::close)));
    until(|| closing.is_finished());
    closing.join().unwrap();
    second.into_iter().for_each(assert_passed);
}
