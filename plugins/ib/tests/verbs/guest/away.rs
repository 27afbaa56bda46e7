//! Programs that make no calls.

use super::rig::*;
use super::traffic::window;
use super::until;
use polyrail::{Atomic, AtomicOp};
use std::time::{Duration, Instant};

/// With no background thread, only the helper answers for the far side.
pub fn a_first_send_waits(computes: Duration, settings: &[(&str, &str)]) {
    let on = |device| {
        let own = [
            ("transports", "rc"),
            ("devices", device),
            ("progress.background", "false"),
        ];
        Side::new(&[&own, settings].concat())
    };
    let (mut near, far, start) = (on("rxe0:1"), on("rxe1:1"), Instant::now());
    let to_far = near.engine.connect(&far.address()).unwrap();
    near.start(|it| it.send(to_far, 1, lend(pattern(0, 8)), 0));
    while start.elapsed() < computes {
        near.turn();
        assert!(
            near.events.is_empty() && near.ended.is_empty(),
            "{:?}",
            near.ended
        );
        std::thread::sleep(Duration::from_millis(2));
    }
    let (mut pair, mut target) = (Pair { near, far, to_far }, Pages::zeroed(8));
    pair.far.start(|it| it.receive(1, !0, target.lend(), 0));
    pair.far_outcome();
    succeeded(pair.near.next_end());
    target.assert_holds(pattern(0, 8));
}

#[test]
#[ignore = "runs in the VM"]
fn a_first_send_outwaits_the_timeouts_while_its_peer_computes() {
    a_first_send_waits(Duration::from_secs(7), &[("connect.timeout", "3s")]);
}

/// Connecting, a rendezvous, a put, a get and an atomic all end while this thread only watches memory.
#[test]
#[ignore = "runs in the VM"]
fn started_operations_end_with_no_call_from_either_program() {
    for transport in ["rc", "ud"] {
        let on = |device| Side::new(&[("transports", transport), ("devices", device)]);
        let (mut near, far) = (on("rxe0:1"), on("rxe1:1"));
        let to_far = near.engine.connect(&far.address()).unwrap();
        let mut pair = Pair { near, far, to_far };
        let (memory, key) = window(&pair, 8 + MIB);
        let mut targets = [8, 20_000, MIB].map(Pages::zeroed);
        for target in &mut targets {
            let source = lend(pattern(1, target.bytes().len()));
            pair.far.start(|it| it.receive(1, !0, target.lend(), 0));
            pair.near.start(|it| it.send(to_far, 1, source, 0));
        }
        pair.near
            .start(|it| it.put(to_far, lend(pattern(2, MIB)), key.address() + 8, &key, 0));
        pair.near.engine.fence();
        pair.near
            .start(|it| it.put(to_far, lend(&[1; 8]), key.address(), &key, 0));
        pair.near.engine.fence();
        let (mut got, add) = (Pages::zeroed(MIB), Atomic::u64(AtomicOp::Add, 1));
        pair.near
            .start(|it| it.get(to_far, got.lend(), key.address() + 8, &key, 0));
        pair.near
            .start(|it| it.atomic(to_far, add, true, key.address(), &key, 0));
        pair.near.start(|it| it.flush(to_far, 0));

        let have_ended = |side: &mut Side, count| side.ended.len() + side.engine.events() == count;
        until("every operation", || {
            std::thread::sleep(Duration::from_millis(20));
            memory.load(0).unwrap() != 0
                && have_ended(&mut pair.near, 8)
                && have_ended(&mut pair.far, 3)
        });
        let mut found = Pages::zeroed(MIB);
        memory.read(8, found.bytes()).unwrap();
        found.assert_holds(pattern(2, MIB));
        got.assert_holds(pattern(2, MIB));
        assert_eq!(memory.load(0).unwrap(), u64::from_ne_bytes([1; 8]) + 1);
        for target in &mut targets {
            let length = target.bytes().len();
            target.assert_holds(pattern(1, length));
        }
        (0..8).for_each(|_| _ = succeeded(pair.near.next_end()));
    }
}
