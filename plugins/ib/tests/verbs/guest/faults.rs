//! Peers that die, and ports that go down.

use super::rig::*;
use super::{BRISK, Change, child, is_child, shell, until};
use polyrail::raw::Event;
use polyrail::{Address, ErrorKind, Permissions};
use std::io::{Read, Write};
use std::process::Stdio;

/// How many queue pairs and registrations the kernel has for all programs.
fn resources() -> [usize; 2] {
    ["qp", "mr"].map(|kind| {
        shell(&format!("rdma resource show {kind}"))
            .matches(" pid ")
            .count()
    })
}

/// Tells the parent its address and a key, offers it a large message, and waits to be killed.
fn be_the_victim(transport: &str) -> ! {
    let mut side = Side::new(&[("transports", transport), ("devices", "rxe1:1")]);
    let memory = (side.engine.context()).register(vec![0; 64], Permissions::READ_WRITE);
    let memory = memory.unwrap();
    let mut parent = Vec::new();
    std::io::stdin().read_to_end(&mut parent).unwrap();
    let greeting = [side.address().as_bytes(), &memory.packed_key()].concat();
    let parent = side.engine.connect(&Address::from_bytes(&parent).unwrap());
    let parent = parent.unwrap();
    side.start(|it| it.send(parent, 1, lend(greeting.leak()), 0));
    side.start(|it| it.send_sync(parent, 2, lend(pattern(0, MIB)), 0));
    loop {
        side.turn();
        side.engine.wait(None).unwrap();
    }
}

fn a_killed_peer_fails_its_requests_and_leaks_nothing(transport: &str) {
    if is_child() {
        be_the_victim(transport);
    }
    let at_first = resources();
    let own = [
        ("transports", transport),
        ("devices", "rxe0:1"),
        ("ib.retry", "100ms"),
    ];
    let mut side = Side::new(&[own.as_slice(), &BRISK].concat());
    let unconnected = resources();
    let mut victim = (child().stdin(Stdio::piped()).stdout(Stdio::null()).spawn()).unwrap();
    let mut input = victim.stdin.take().unwrap();
    input.write_all(side.address().as_bytes()).unwrap();
    drop(input);

    let mut greeting = Pages::zeroed(4096);
    side.start(|it| it.receive(1, !0, greeting.lend(), 0));
    let length = succeeded(side.next_end()).length;
    let greeting = &greeting.bytes()[..length];
    let split = Address::length_from_prefix(greeting.first_chunk().unwrap()).unwrap();
    let address = Address::from_bytes(&greeting[..split]).unwrap();
    let peer = side.engine.connect(&address).unwrap();
    let key = side.engine.remote_key(&greeting[split..]).unwrap();
    let [mut source, mut target, mut fetched] = [MIB, MIB, 64].map(Pages::zeroed);
    side.start(|it| it.send(peer, 3, source.lend(), 0));
    until("the offer", || {
        side.turn();
        side.engine.probe(2, !0, false).is_some()
    });
    assert!(side.ended.is_empty());
    side.start(|it| it.get(peer, fetched.lend(), key.address(), &key, 0));
    succeeded(side.next_end());
    assert!(resources()[0] > unconnected[0]);

    victim.kill().unwrap();
    victim.wait().unwrap();
    side.start(|it| it.receive(2, !0, target.lend(), 0));
    side.start(|it| it.get(peer, fetched.lend(), key.address(), &key, 0));
    for _ in 0..3 {
        let ended = side.next_end();
        assert!(!ended.buffer_lost);
        let error = ended.error.unwrap();
        assert_eq!(error.kind(), ErrorKind::PeerFailed, "{error}");
    }
    until("the endpoint to fail", || {
        side.turn();
        matches!(side.events.front(), Some(Event::EndpointFailed(..)))
    });
    drop((source, target, fetched));
    // The buffers that it has grown stay until it closes.
    until("the peer's queue pairs to go", || {
        side.turn();
        resources()[0] == unconnected[0]
    });
    drop((key, side));
    assert_eq!(resources(), at_first);
}

#[test]
#[ignore = "runs in the VM"]
fn a_peer_is_killed_on_rc() {
    a_killed_peer_fails_its_requests_and_leaks_nothing("rc");
}

#[test]
#[ignore = "runs in the VM"]
fn a_peer_is_killed_on_ud() {
    a_killed_peer_fails_its_requests_and_leaks_nothing("ud");
}

/// Takes the wire between the two devices down.
pub fn cut_the_wire() -> Change {
    cut_at(1)
}

/// The same for the wire from the device before this one.
pub fn cut_at(far: u32) -> Change {
    let near = far - 1;
    let active = format!("[ $(rdma link | grep -c 'rxe[{near}{far}]/1 state ACTIVE') = 2 ]");
    Change::new(
        &format!("ip link set eth{far} down"),
        &format!("ip link set eth{far} up; until {active}; do sleep 0.1; done"),
    )
}

#[test]
#[ignore = "runs in the VM"]
fn a_wire_that_stays_cut_fails_its_endpoints() {
    let settings = [&BRISK[..], &[("ib.retry", "50ms")]].concat();
    let mut pairs = ["rc", "ud"].map(|transport| Pair::across(transport, &settings));
    let _cut = cut_the_wire();
    for Pair { near, .. } in &mut pairs {
        until("the loss", || {
            near.turn();
            !near.events.is_empty()
        });
        let Some(Event::EndpointFailed(_, error)) = near.events.pop_front() else {
            panic!("it is no failure");
        };
        assert!(error.to_string().contains("within ib.timeout"), "{error}");
    }
}
