//! Complete sends arrive however a connection ends.

use crate::node::{FILLER, IN, NOW, Node, OUT, payload, until};
use std::{io::Write, thread};

/// `a` has filled its socket, and `b` has sent bytes that `a` has not read.
fn congested(settings: &[(&str, &str)]) -> (Node, Node, usize) {
    let (mut a, mut b) = (Node::open("lo", settings).unwrap(), Node::loopback());
    a.connect(&mut b);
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
    let (mut a, mut b, complete) = congested(&[]);
    a.interface.disconnect(OUT, &mut a.record);
    b.send(IN, 1000, NOW);
    assert_all_arrive(b, complete, || _ = a.progress());
    assert!(a.record.messages.is_empty() && a.record.lost.is_empty());
}

#[test]
fn close_waits_for_a_slow_reader() {
    let (a, b, complete) = congested(&[("linger", "60 s")]);
    let closing = thread::spawn(|| a.close());
    assert_all_arrive(b, complete, || ());
    closing.join().unwrap();
}

#[test]
fn close_gives_up_on_a_peer_that_never_reads() {
    let mut a = Node::open("lo", &[("linger", "50 ms")]).unwrap();
    let mut never_reads = Node::loopback();
    a.connect(&mut never_reads);
    let (_, pending) = a.fill(OUT);
    let record = a.close();
    assert_eq!(record.completed + record.failed, pending);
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
