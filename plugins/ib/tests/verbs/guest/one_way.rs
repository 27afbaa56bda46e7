//! Outages that lose the answers first, so that a sender cannot tell what its peer has done.

use super::faults::cut_the_wire;
use super::rig::*;
use super::spy::{self, Count};
use super::traffic::window;
use super::{Change, until};
use polyrail::raw::Engine;
use polyrail::{Atomic, AtomicOp};
use std::time::Duration;

/// Has rxe1 send to a hardware address that nobody has.
fn lose_answers() -> Change {
    Change::new(
        "ip neighbour replace 192.0.2.1 lladdr 02:00:00:00:00:01 dev eth1",
        "ip neighbour flush dev eth1 nud all",
    )
}

fn pair(transport: &str) -> Pair {
    let own = [("ib.retry", "200ms"), ("atomics.domain", "device")];
    Pair::across(transport, &[UNCHECKED, &own].concat())
}

/// Runs `outage`, and keeps what it gives until a device has given up and its queue pair is replaced.
fn outlast_the_retries<C>(outage: impl FnOnce() -> C) {
    let pairs = spy::total(Count::Pairs);
    let _outage = outage();
    until("a new queue pair", || {
        std::thread::sleep(Duration::from_millis(20));
        spy::total(Count::Pairs) > pairs
    });
}

#[test]
#[ignore = "runs in the VM"]
fn an_atomic_is_applied_once_and_fails_alone_if_its_result_is_lost() {
    for transport in ["rc", "ud"] {
        let mut pair = pair(transport);
        let ((memory, key), far) = (window(&pair, 8), pair.to_far);
        let add = |it: &mut Engine, amount| {
            let atomic = Atomic::u64(AtomicOp::Add, amount);
            it.atomic(far, atomic, true, key.address(), &key, amount)
        };
        pair.complete(|it, _| add(it, 1));
        outlast_the_retries(|| {
            let answers = lose_answers();
            pair.near.start(|it| add(it, 10));
            pair.run("the addition", |_| memory.load(0).unwrap() == 11);
            let wire = cut_the_wire();
            pair.near.start(|it| add(it, 100));
            (answers, wire)
        });
        let error = pair.near.next_end().error.unwrap();
        assert!(error.to_string().contains("was applied"), "{error}");
        assert_eq!(succeeded(pair.near.next_end()).value, 11);
        pair.check(100);
        assert_eq!(memory.load(0).unwrap(), 111);
        assert!(pair.near.events.is_empty(), "{:?}", pair.near.events);
    }
}

#[test]
#[ignore = "runs in the VM"]
fn a_close_after_an_outage_needs_no_call_by_the_peers_program() {
    let (mut pair, mut target) = (pair("rc"), Pages::zeroed(100));
    let mut send = |tag| {
        (pair.near).start(|it| it.send(pair.to_far, tag, lend(pattern(tag as usize, 100)), 0));
    };
    outlast_the_retries(|| {
        let answers = lose_answers();
        (0..3).for_each(&mut send);
        let wire = cut_the_wire();
        (3..6).for_each(&mut send);
        (answers, wire)
    });
    let Pair {
        mut near, mut far, ..
    } = pair;
    (0..6).for_each(|_| _ = succeeded(near.next_end()));
    let closing = std::thread::spawn(|| drop(near));
    until("the close", || closing.is_finished());
    closing.join().unwrap();
    for tag in 0..6 {
        far.start(|it| it.receive(0, 0, target.lend(), 0));
        assert_eq!(succeeded(far.next_end()).value, tag);
        target.assert_holds(pattern(tag as usize, 100));
    }
    assert!(far.engine.probe(0, 0, false).is_none());
}
