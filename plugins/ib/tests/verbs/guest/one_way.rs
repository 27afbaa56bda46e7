//! Outages that lose the answers first, so that a sender cannot tell what its peer has done.

use super::faults::{cut_at, cut_the_wire};
use super::outages::{far_end_of_lane, on_two_rails, second_wire};
use super::rig::*;
use super::spy::{self, Count};
use super::traffic::window;
use super::{Change, closes, until};
use polyrail::raw::Engine;
use polyrail::{Atomic, AtomicOp};
use std::time::Duration;

/// Has a device send to a hardware address that nobody has.
fn lose_packets_of(device: u32) -> Change {
    let peer = ["192.0.2.2", "192.0.2.1", "198.51.100.3", "198.51.100.2"][device as usize];
    Change::new(
        &format!("ip neighbour replace {peer} lladdr 02:00:00:00:00:01 dev eth{device}"),
        &format!("ip neighbour flush dev eth{device} nud all"),
    )
}

fn lose_answers() -> Change {
    lose_packets_of(1)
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
            // Or the kernel could keep the next one until the wire is back, waiting for an address.
            let requests = lose_packets_of(0);
            let wire = cut_the_wire();
            pair.near.start(|it| add(it, 100));
            (answers, requests, wire)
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
    closes(near);
    for tag in 0..6 {
        far.start(|it| it.receive(0, 0, target.lend(), 0));
        assert_eq!(succeeded(far.next_end()).value, tag);
        target.assert_holds(pattern(tag as usize, 100));
    }
    assert!(far.engine.probe(0, 0, false).is_none());
}

#[test]
#[ignore = "runs in the VM"]
fn a_put_that_its_target_has_seen_is_not_repeated_on_another_rail() {
    const LENGTHS: [usize; 2] = [8, 20_000];
    const STRIDE: usize = 32 << 10;
    let _second = second_wire();
    for transport in ["rc", "ud"] {
        let settings = [UNCHECKED, &[("ib.retry", "600s")]].concat();
        let mut pair = on_two_rails(transport, &settings);
        let ((memory, key), far) = (window(&pair, 4 * STRIDE), pair.to_far);
        let far_end = far_end_of_lane(&pair, transport);
        let mut source = Pages::holding(&[1; LENGTHS[1]]);
        let mut put = |pair: &mut Pair, place: usize| {
            let address = key.address() + (place * STRIDE) as u64;
            let bytes = if place.is_multiple_of(2) {
                lend(&[1; LENGTHS[0]])
            } else {
                source.lend()
            };
            pair.near.start(|it| it.put(far, bytes, address, &key, 0));
        };
        let count_written = |place: usize| {
            let mut found = vec![0; STRIDE];
            memory.read(place * STRIDE, &mut found).unwrap();
            found.iter().filter(|&&byte| byte != 0).count()
        };
        let flush = |pair: &mut Pair, puts: usize| {
            pair.near.start(|it| it.flush(far, 0));
            pair.run("the flush", |pair| pair.near.ended.len() > puts);
            pair.near.ended.drain(..).for_each(|it| _ = succeeded(it));
        };
        // Opens the queue pairs of `ud`.
        (0..2).for_each(|place| put(&mut pair, place));
        flush(&mut pair, 2);
        memory.write(0, &[0; 2 * STRIDE]).unwrap();

        let _answers = lose_packets_of(far_end);
        (0..2).for_each(|place| put(&mut pair, place));
        pair.run("the puts", |_| [0, 1].map(count_written) == LENGTHS);
        memory.write(0, &[0; 2 * STRIDE]).unwrap();
        let _wire = cut_at(far_end);
        (2..4).for_each(|place| put(&mut pair, place));
        flush(&mut pair, 4);
        assert_eq!([0, 1].map(count_written), [0; 2], "a put was done twice");
        assert_eq!([2, 3].map(count_written), LENGTHS);
        assert_eq!(pair.lanes().len(), 1);
        assert!(pair.near.events.is_empty(), "{:?}", pair.near.events);
        closes(pair);
    }
}
