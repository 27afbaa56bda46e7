//! Each kind of operation through the host, with every byte checked.

use super::rig::*;
use super::spy::{self, Count};
use super::{PATIENCE, until};
use polyrail::raw::{Engine, Event};
use polyrail::{ActiveOptions, Atomic, AtomicOp, Memory, Permissions, RemoteKey};

fn tags(pair: &mut Pair) {
    LENGTHS.into_iter().for_each(|length| pair.check(length));
    // These arrive before their receives, which take them last first.
    let early = || (0..).zip(&LENGTHS[..10]);
    for (tag, &length) in early() {
        let source = lend(pattern(tag as usize, length));
        pair.near.start(|it| it.send(pair.to_far, tag, source, 0));
    }
    pair.run("the last", |it| it.far.engine.probe(9, !0, false).is_some());
    for (tag, &length) in Vec::from_iter(early()).into_iter().rev() {
        let mut target = Pages::zeroed(length);
        pair.far.start(|it| it.receive(tag, !0, target.lend(), 0));
        assert_eq!(pair.far_outcome().length, length);
        target.assert_holds(pattern(tag as usize, length));
    }
    pair.run("the sends", |pair| pair.near.ended.len() == 10);
    pair.near.ended.drain(..).for_each(|it| _ = succeeded(it));
}

fn active_messages(pair: &mut Pair) {
    pair.far.engine.accept_active(3, 8).unwrap();
    for length in LENGTHS {
        let (header, bytes) = (pattern(1, 40), pattern(2, length));
        let options = ActiveOptions::default();
        (pair.near).start(|it| it.send_active(pair.to_far, 3, header, lend(bytes), options, 0));
        pair.run("the message", |pair| !pair.far.events.is_empty());
        let Some(Event::Message(message)) = pair.far.events.pop_front() else {
            panic!("it is no message");
        };
        let held = pair.far.engine.held(message).unwrap();
        assert_eq!((held.header, held.length), (header, length));
        let mut target = Pages::zeroed(length);
        pair.far.start(|it| it.fetch(message, target.lend(), 0));
        pair.far_outcome();
        target.assert_holds(bytes);
        pair.run("the send", |pair| !pair.near.ended.is_empty());
        succeeded(pair.near.ended.pop_front().unwrap());
    }
}

/// Memory of the far side's, and the near side's key to it.
pub fn window(pair: &Pair, length: usize) -> (Memory, RemoteKey) {
    let context = pair.far.engine.context();
    let memory = context.register(vec![0; length], Permissions::READ_WRITE);
    let memory = memory.unwrap();
    let key = pair.near.engine.remote_key(&memory.packed_key()).unwrap();
    (memory, key)
}

fn puts_and_gets(pair: &mut Pair) {
    let (memory, key) = window(pair, 16 * MIB + 6);
    for length in LENGTHS {
        let (bytes, address) = (pattern(length + 3, length), key.address() + 5);
        pair.complete(|it, far| it.put(far, lend(bytes), address, &key, 0));
        pair.complete(|it, far| it.flush(far, 0));
        let mut found = Pages::zeroed(length + 2);
        memory.read(4, found.bytes()).unwrap();
        found.assert_holds(&[&[0], bytes, &[0]].concat());

        let mut target = Pages::zeroed(length);
        pair.complete(|it, far| it.get(far, target.lend(), address, &key, 0));
        target.assert_holds(bytes);
    }
}

/// Each atomic on each word has the same results as on the near side's own memory.
fn atomics(pair: &mut Pair) {
    use AtomicOp::*;
    let (memory, key) = window(pair, 24);
    let model = (pair.near.engine.context()).register(vec![0; 24], Permissions::NONE);
    let (model, mut random) = (model.unwrap(), fastrand::Rng::with_seed(2));
    for (offset, wide) in [(0, true), (8, false), (12, false), (8, true), (12, false)] {
        for step in 0..8 {
            let operand = random.u64(..);
            let atomic = |op, operand| match wide {
                true => Atomic::u64(op, operand),
                false => Atomic::u32(op, operand as u32),
            };
            let now = model.atomic(offset, atomic(Add, 0)).unwrap();
            let op = [
                Add,
                Xor,
                And,
                Or,
                Swap,
                CompareSwap(now),
                CompareSwap(1),
                Add,
            ][step];
            let (atomic, address) = (atomic(op, operand), key.address() + offset as u64);
            let found = pair.complete(|it, far| it.atomic(far, atomic, true, address, &key, 0));
            assert_eq!(
                found.value,
                model.atomic(offset, atomic).unwrap(),
                "{atomic:?}"
            );
        }
    }
    for offset in [0, 8, 16] {
        assert_eq!(memory.load(offset).unwrap(), model.load(offset).unwrap());
    }
}

/// Gives how many reads, writes and atomics the devices did.
fn everything(mut pair: Pair) -> [u64; 3] {
    spy::during([Count::Reads, Count::Writes, Count::Atomics], || {
        for part in [tags, active_messages, puts_and_gets, atomics] {
            part(&mut pair);
        }
    })
}

#[test]
#[ignore = "runs in the VM"]
fn everything_on_rc() {
    everything_by_rdma("rc");
}

#[test]
#[ignore = "runs in the VM"]
fn everything_on_ud() {
    everything_by_rdma("ud");
}

fn everything_by_rdma(transport: &str) {
    let [reads, writes, atomics] = everything(Pair::across(transport, &[]));
    assert!(
        reads >= 15 && writes >= 10,
        "{reads} reads, {writes} writes"
    );
    assert_eq!(atomics, 0, "this device's are not atomic with the CPU");
}

#[test]
#[ignore = "runs in the VM"]
fn ud_with_no_queue_pairs_has_only_messages() {
    let mut pair = Pair::across("ud", &[("ib.pairs", "0")]);
    let (_memory, key) = window(&pair, 8);
    let made = spy::during([Count::Pairs], || {
        pair.check(MIB);
        pair.complete(|it, far| it.put(far, lend(&[1; 8]), key.address(), &key, 0));
        pair.complete(|it, far| it.flush(far, 0));
    });
    assert_eq!(made, [0]);
}

#[test]
#[ignore = "runs in the VM"]
fn the_device_does_atomics_in_its_own_domain() {
    for peers in ["1", "4096"] {
        let on = |device| {
            Side::new(&[
                ("devices", device),
                ("atomics.domain", "device"),
                ("peers.expected", peers),
            ])
        };
        device_atomics(Pair::of(on("rxe0:1"), on("rxe1:1")));
    }
}

fn device_atomics(mut pair: Pair) {
    let (memory, key) = window(&pair, 8);
    let start = |it: &mut Engine, far, atomic| it.atomic(far, atomic, true, key.address(), &key, 0);
    let steps = [
        (AtomicOp::Add, 5, 0),
        (AtomicOp::CompareSwap(4), 9, 5),
        (AtomicOp::CompareSwap(5), 9, 5),
        (AtomicOp::Add, u64::MAX, 9),
    ];
    let done = spy::during([Count::Atomics], || {
        for (op, operand, earlier) in steps {
            let found = pair.complete(|it, far| start(it, far, Atomic::u64(op, operand)));
            assert_eq!(found.value, earlier);
        }
    });
    assert_eq!(done, [4]);
    // Verbs have no others, and the CPU's would not be atomic with the device's.
    for atomic in [Atomic::u64(AtomicOp::Xor, 1), Atomic::u32(AtomicOp::Add, 1)] {
        pair.near.start(|it| start(it, pair.to_far, atomic));
        let kind = pair.near.next_end().error.map(|error| error.kind());
        assert_eq!(kind, Some(polyrail::ErrorKind::Unsupported));
    }
    assert_eq!(memory.load(0).unwrap(), 8);
}

#[test]
#[ignore = "runs in the VM"]
fn put_and_get_need_no_call_by_the_owner() {
    for transport in ["rc", "ud"] {
        unaided_puts_and_gets(Pair::across(transport, &[("progress.background", "false")]));
    }
}

fn unaided_puts_and_gets(mut pair: Pair) {
    let (_memory, key) = window(&pair, MIB);
    let (near, far) = (&mut pair.near, pair.to_far);
    for length in [8, 50_000, MIB] {
        let (bytes, mut target) = (pattern(length, length), Pages::zeroed(length));
        near.start(|it| it.put(far, lend(bytes), key.address(), &key, 0));
        near.engine.fence();
        near.start(|it| it.get(far, target.lend(), key.address(), &key, 0));
        near.start(|it| it.flush(far, 0));
        (0..3).for_each(|_| _ = succeeded(near.next_end()));
        target.assert_holds(bytes);
    }
}

#[test]
#[ignore = "runs in the VM"]
fn lost_datagrams_are_resent_while_either_program_is_away() {
    let Pair { near, far, to_far } = &mut Pair::across("ud", &[]);
    spy::with_loss(|| {
        // Only one side makes calls at a time.
        for round in 0..20 {
            for tag in 0..40 {
                near.start(|it| it.send(*to_far, tag, lend(pattern(round, 100)), 0));
                succeeded(near.next_end());
            }
            for tag in 0..40 {
                let mut target = Pages::zeroed(100);
                far.start(|it| it.receive(0, 0, target.lend(), 0));
                assert_eq!(succeeded(far.next_end()).value, tag);
                target.assert_holds(pattern(round, 100));
            }
        }
    });
}

#[test]
#[ignore = "runs in the VM"]
fn sleeping_workers_wake_each_other() {
    fn sleep_until_done(side: &mut Side) {
        until("a wake-up", || {
            side.turn();
            let done = side.ended.pop_front().map(succeeded).is_some();
            if !done {
                side.engine.wait(Some(PATIENCE)).unwrap();
            }
            done
        });
    }
    for transport in ["rc", "ud"] {
        let Pair { near, far, to_far } = &mut Pair::across(transport, UNCHECKED);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for length in &LENGTHS[..10] {
                    let mut target = Pages::zeroed(*length);
                    far.start(|it| it.receive(0, 0, target.lend(), 0));
                    sleep_until_done(far);
                    target.assert_holds(pattern(0, *length));
                }
            });
            for length in &LENGTHS[..10] {
                near.start(|it| it.send_sync(*to_far, 0, lend(pattern(0, *length)), 0));
                sleep_until_done(near);
            }
        });
    }
}

#[test]
#[ignore = "runs in the VM"]
fn a_client_connects_by_socket_address_without_tcp() {
    let [mut near, mut far] = [(); 2].map(|()| Side::new(&[("transports", "rc,rdmacm")]));
    let (_, server) = far.engine.listen(([192, 0, 2, 2], 0).into()).unwrap();
    let to_far = near.engine.connect_to(server, None, 0).unwrap();
    let mut pair = Pair { near, far, to_far };
    pair.run("the request", |pair| !pair.far.events.is_empty());
    let Some(Event::ConnectionRequest(request)) = pair.far.events.pop_front() else {
        panic!("it is no request");
    };
    let to_near = pair.far.engine.accept(*request).unwrap();
    pair.check(MIB);
    assert!(pair.lanes()[0].starts_with("rc/"), "{:?}", pair.lanes());

    let (bytes, mut target) = (pattern(4, 300_000), Pages::zeroed(300_000));
    (pair.far).start(|it| it.receive_stream(to_near, target.lend(), true, 1, 0));
    pair.complete(|it, far| it.send_stream(far, lend(bytes), 0));
    pair.far_outcome();
    target.assert_holds(bytes);
}
