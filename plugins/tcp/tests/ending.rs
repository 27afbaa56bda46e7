//! Complete sends arrive however a connection ends.

use crate::node::{FILLER, IN, NOW, Node, OUT, payload, until};
use polyrail_loader::driver::Posted;
use std::io::{Read, Write};
use std::{net::TcpStream, thread, time::Duration};

/// `a` has filled its socket, and `b` has sent bytes that `a` has not read.
fn congested() -> (Node, Node, usize) {
    let (mut a, mut b) = Node::pair();
    let complete = a.fill(OUT).0 + a.record.completed;
    assert!(complete > 0);
    b.send(IN, 1000, NOW);
    (a, b, complete)
}

fn assert_all_arrive(mut b: Node, complete: usize, mut meanwhile: impl FnMut()) {
    until(|| {
        meanwhile();
        !b.progress().lost.is_empty()
    });
    assert!(b.record.messages.len() >= complete);
    assert!(b.record.messages.iter().all(|it| it.1 == payload(FILLER)));
}

#[test]
fn disconnect_lingers_while_the_peer_still_sends() {
    let (mut a, mut b, complete) = congested();
    a.interface.disconnect(OUT, &mut a.record);
    b.send(IN, 1000, NOW);
    assert_all_arrive(b, complete, || _ = a.progress());
    assert!(a.record.messages.is_empty() && a.record.lost.is_empty());
}

/// A node that has filled its connection to a plain socket, which stands for another process.
/// Also gives the bytes of the complete sends.
fn full_towards_a_stranger(settings: &[(&str, &str)]) -> (Node, TcpStream, usize) {
    let mut node = Node::open("lo", settings).unwrap();
    let stranger = node.stranger();
    until(|| !node.progress().accepted.is_empty());
    let complete = node.fill(IN).0 + node.record.completed;
    (node, stranger, complete * FILLER)
}

/// The wait outlasts the 12 s of silence after which a link counts as cut.
#[test]
fn close_waits_for_as_long_as_the_peer_computes() {
    let (node, mut stranger, complete) = full_towards_a_stranger(&[]);
    let closing = thread::spawn(|| node.close());
    thread::sleep(Duration::from_secs(14));
    assert!(!closing.is_finished());
    stranger.write_all(b"it speaks before it reads").unwrap();
    assert!(stranger.read_to_end(&mut Vec::new()).unwrap() > complete);
    closing.join().unwrap();
}

#[test]
fn a_limit_that_the_user_set_bounds_the_wait() {
    let (node, _never_reads, _) = full_towards_a_stranger(&[("linger", "50 ms")]);
    let closing = thread::spawn(|| node.close());
    until(|| closing.is_finished());
    assert_eq!(
        closing.join().unwrap().failed,
        1,
        "the send that did not fit"
    );
}

#[test]
fn close_does_not_wait_for_a_reader_in_its_own_process() {
    let (a, mut b, complete) = congested();
    let closing = thread::spawn(|| a.close());
    until(|| closing.is_finished());
    b.send(IN, 1000, NOW);
    assert_all_arrive(b, complete, || ());
}

#[test]
fn nor_for_one_that_has_yet_to_accept() {
    let (mut a, b) = (Node::loopback(), Node::loopback());
    (a.interface.connect(OUT, b.interface.address().unwrap())).unwrap();
    let complete = a.fill(OUT).0 + a.record.completed;
    let closing = thread::spawn(|| a.close());
    until(|| closing.is_finished());
    assert!(complete > 0);
    assert_all_arrive(b, complete, || ());
}

/// The sender has closed and is gone, so its kernel answers the receiver's words with a reset.
#[test]
fn speaking_to_a_peer_that_left_loses_nothing_that_it_sent() {
    const COUNT: usize = 40;
    let (mut a, mut b) = Node::pair();
    for _ in 0..COUNT {
        assert_eq!(a.send(OUT, 1000, NOW), Posted::Done);
    }
    // A socket with bytes under way would stay open for its reader in this process.
    until(|| (a.interface.delivery(OUT)).is_some_and(|it| it.delivered == it.sent));
    a.close();
    until(|| b.try_send(IN, 1000, NOW).is_err());
    b.record.has_enough = true;
    until(|| !b.progress().lost.is_empty());
    assert_eq!(b.record.messages.len(), COUNT);
    assert!(b.record.messages.iter().all(|it| it.1 == payload(1000)));
}

#[test]
fn what_arrived_before_a_reset_is_delivered_though_nobody_had_accepted() {
    let mut node = Node::loopback();
    let mut stranger = node.stranger();
    stranger.write_all(b"\xb7P\x01\x01\0\0\0\0h").unwrap();
    rustix::net::sockopt::set_socket_linger(&stranger, Some(Default::default())).unwrap();
    drop(stranger);
    until(|| !node.progress().lost.is_empty());
    assert_eq!(node.record.messages, [(b"h".to_vec(), vec![])]);
}

#[test]
fn what_arrived_before_a_reset_is_delivered_first() {
    let mut node = Node::loopback();
    let mut stranger = node.stranger();
    until(|| !node.progress().accepted.is_empty());
    stranger.write_all(b"\xb7P\x01\x01\0\0\0\0h").unwrap();
    rustix::net::sockopt::set_socket_linger(&stranger, Some(Default::default())).unwrap();
    drop(stranger);
    until(|| !node.progress().lost.is_empty());
    assert_eq!(node.record.messages, [(b"h".to_vec(), vec![])]);
    assert_eq!(node.progress().lost.len(), 1);
}
