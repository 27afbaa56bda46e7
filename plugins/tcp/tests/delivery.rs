//! What the sender knows of the peer's kernel.

use crate::node::{IN, NOW, Node, OUT, until};
use polyrail_loader::abi::{ConnectionId, Position, SendFlags};
use polyrail_loader::driver::Posted;
use std::{io::Read, net::TcpListener, net::TcpStream};

/// The peer's receive buffer, which the kernel doubles. It is far smaller than the send buffer.
const WINDOW: usize = 64 << 10;

fn position(node: &mut Node, id: ConnectionId) -> Position {
    node.interface.delivery(id).unwrap()
}

/// Fills the connection to a peer that reads nothing, and then resets it.
fn check_a_reset(mut node: Node, id: ConnectionId, mut peer: TcpStream) {
    assert_eq!(position(&mut node, id), Position::default());
    until(|| {
        node.progress();
        node.send(id, 100, NOW) == polyrail_loader::driver::Posted::Done
    });
    let first = position(&mut node, id).sent;
    until(|| position(&mut node, id).delivered == first);
    peer.read_exact(&mut vec![0; first as usize]).unwrap();

    // Nothing asks before the reset, so the answer comes from the dead socket.
    node.fill(id);
    drop(peer);
    until(|| !node.progress().lost.is_empty());
    let last = position(&mut node, id);
    assert!(
        first < last.delivered && last.delivered < last.sent,
        "{last:?}"
    );
    assert!(last.delivered <= first + 2 * WINDOW as u64, "{last:?}");
    assert!(last.sent > 4 * WINDOW as u64, "{last:?}");
}

fn narrow(socket: impl std::os::fd::AsFd) {
    rustix::net::sockopt::set_socket_recv_buffer_size(socket, WINDOW).unwrap();
}

#[test]
fn a_reset_confirms_nothing_more_on_a_connection_that_we_opened() {
    let (mut node, listener) = (Node::loopback(), TcpListener::bind("127.0.0.1:0").unwrap());
    narrow(&listener);
    let server = listener.local_addr().unwrap();
    node.interface.dial(OUT, server, None).unwrap();
    check_a_reset(node, OUT, listener.accept().unwrap().0);
}

#[test]
fn a_reset_confirms_nothing_more_on_a_connection_that_we_accepted() {
    let mut node = Node::loopback();
    let peer = node.stranger();
    narrow(&peer);
    until(|| !node.progress().accepted.is_empty());
    check_a_reset(node, IN, peer);
}

/// On a fast machine the last of them are corked, and then only the kernel lets them go.
#[test]
fn a_flood_of_awaited_sends_arrives_with_no_call_after_the_last() {
    const COUNT: usize = 500;
    let (mut a, mut b) = Node::pair();
    for _ in 0..COUNT {
        let posted = a.send(OUT, 8, SendFlags::MAY_BATCH);
        assert_ne!(posted, Posted::WouldBlock);
        if posted == Posted::Pending {
            a.progress();
        }
    }
    until(|| b.progress().messages.len() == COUNT);
}
