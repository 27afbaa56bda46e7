//! Receives whose results nobody takes, and messages that their handlers turn down.

use crate::rig::{EXACT, Fabric, Rig, assert_same, pattern};
use polyrail::{ActiveOptions, ErrorKind, Pack, Packed, Permissions, Plain};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::{cell::Cell, pin::Pin, rc::Rc};

on_fabrics!(
    ended_receives_give_their_messages_back_in_order,
    a_receive_loses_nothing_wherever_it_is_dropped,
    a_claimed_message_matches_again,
    a_window_gives_back_only_what_was_not_seen,
    a_stream_keeps_the_bytes_of_dropped_receives,
    a_refusal_reaches_the_sender,
    a_handler_outlives_its_panic,
    a_panic_of_a_waker_reaches_no_other_call,
    a_value_too_large_to_pack_fails_its_send,
    boxes_and_numbers_are_buffers,
    an_inbox_holds_senders_back,
);

fn ended_receives_give_their_messages_back_in_order(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let receives = [0, 1, 2].map(|_| rig.far().receive(1, EXACT, vec![0; 8]));
    for text in ["a", "b", "c", "d"] {
        rig.ok(rig.out.send(1, text));
    }
    rig.round_trip();
    let [first, mut second, third] = receives;
    assert!(second.is_done());
    drop((third, first, second));
    // One that ends in its call.
    drop(rig.far().receive(1, EXACT, vec![0; 8]));
    for text in [b"a", b"b", b"c", b"d"] {
        assert_eq!(rig.ok(rig.far().receive(1, EXACT, vec![0; 1])).buffer, text);
    }
    assert_eq!(rig.far().probe(0, 0), None);
}

fn a_receive_loses_nothing_wherever_it_is_dropped(fabric: Fabric) {
    let rig = Rig::new(fabric);
    for (length, steps) in [8, 20_000, 1 << 20]
        .into_iter()
        .flat_map(|length| [0, 1, 2, 3, 5, 9, 30, 200].map(|steps| (length, steps)))
    {
        let dropped = rig.far().receive(1, EXACT, vec![0; length]);
        let sends = [0, 1].map(|seed| rig.out.send(1, pattern(steps + seed, length)));
        for _ in 0..steps {
            rig.near.progress();
            rig.far().progress();
        }
        drop(dropped);
        let receives = [0, 1].map(|_| rig.far().receive(1, EXACT, vec![0; length]));
        for (receive, send) in receives.into_iter().zip(sends) {
            assert_same(&rig.ok(receive).buffer, &rig.ok(send).buffer);
        }
    }
}

fn a_claimed_message_matches_again(fabric: Fabric) {
    let rig = Rig::new(fabric);
    for length in [8, 1 << 20] {
        let send = rig.out.send(1, pattern(1, length));
        rig.until(|| rig.far().probe(1, EXACT).is_some());
        drop(rig.far().claim(1, EXACT).unwrap().receive_vec(length));
        let done = rig.ok(rig.far().receive(1, EXACT, vec![0; length]));
        assert_same(&done.buffer, &rig.ok(send).buffer);
    }
}

fn a_window_gives_back_only_what_was_not_seen(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let memory = (rig.far().context())
        .allocate(8, Permissions::READ_WRITE)
        .unwrap();
    let unseen = rig.far().receive(1, EXACT, memory.window(0, 4).unwrap());
    rig.ok(rig.out.send(1, "once"));
    rig.round_trip();
    assert!(memory.write(0, b"over").is_err());
    drop(unseen);
    let mut seen = rig.far().receive(1, EXACT, memory.window(4, 4).unwrap());
    rig.until(|| seen.is_done());
    let mut bytes = [0; 4];
    memory.read(4, &mut bytes).unwrap();
    drop(seen);
    assert_eq!((&bytes, rig.far().probe(0, 0)), (b"once", None));
}

fn a_stream_keeps_the_bytes_of_dropped_receives(fabric: Fabric) {
    let rig = Rig::new(fabric);
    // A worker's stream to itself comes back on the endpoint that sent it.
    let back = if fabric == Fabric::Loopback {
        &rig.out
    } else {
        &rig.back
    };
    let [first, second, unfilled] = [2, 3, 9].map(|it| back.receive_stream_exact(vec![0; it]));
    rig.ok(rig.out.send_stream("abcdefg"));
    rig.round_trip();
    drop((first, second, unfilled));
    drop(back.receive_stream(vec![0; 4]));
    // Each order of dropping, in which a receive that waits takes bytes that were not neighbours.
    for order in [
        [0, 1, 2, 3],
        [0, 2, 1, 3],
        [2, 0, 3, 1],
        [1, 3, 0, 2],
        [3, 2, 1, 0],
        [0, 3, 2, 1],
    ] {
        let mut receives = [2, 1, 3, 4].map(|it| Some(back.receive_stream_exact(vec![0; it])));
        for place in order {
            receives[place] = None;
        }
    }
    assert_eq!(
        rig.ok(back.receive_stream_exact(vec![0; 7])).buffer,
        b"abcdefg"
    );
}

fn a_refusal_reaches_the_sender(fabric: Fabric) {
    let rig = Rig::new(fabric);
    rig.far().on_message(1, 1, |it| it.refuse(-7)).unwrap();
    let options = ActiveOptions::default().rendezvous();
    let error = (rig.end(rig.out.send_active(1, b"", "no", options)))
        .unwrap_err()
        .error;
    assert_eq!(
        (error.kind(), error.refusal()),
        (ErrorKind::Rejected, Some(-7))
    );
}

fn a_handler_outlives_its_panic(fabric: Fabric) {
    let (rig, handled) = (Rig::new(fabric), Rc::new(Cell::new(0)));
    let count = handled.clone();
    let handler = move |message: polyrail::ActiveMessage| {
        assert!(!message.header().is_empty(), "this panic is meant");
        count.set(count.get() + 1);
    };
    rig.far().on_message(1, 1, handler).unwrap();
    for header in ["", "good", "", "good"] {
        rig.ok(rig
            .out
            .send_active(1, header.as_bytes(), "", ActiveOptions::default()));
    }
    rig.until(|| handled.get() == 2);
}

/// A call that starts an operation wakes sleeping tasks, with the buffer lent already.
fn a_panic_of_a_waker_reaches_no_other_call(fabric: Fabric) {
    struct Broken;

    impl Wake for Broken {
        fn wake(self: Arc<Self>) {
            panic!("this panic is meant");
        }
    }

    let rig = Rig::new(fabric);
    let mut receive = rig.far().receive(1, EXACT, vec![0; 1 << 20]);
    let mut driver = Box::pin(rig.far().drive());
    let polled = driver
        .as_mut()
        .poll(&mut std::task::Context::from_waker(Waker::noop()));
    let waker = Waker::from(Arc::new(Broken));
    let other = Pin::new(&mut receive).poll(&mut std::task::Context::from_waker(&waker));
    assert!(polled.is_pending() && other.is_pending());
    let send = rig.out.send(1, pattern(1, 1 << 20));
    assert_same(&rig.ok(receive).buffer, &rig.ok(send).buffer);
}

fn a_value_too_large_to_pack_fails_its_send(fabric: Fabric) {
    struct Vast;

    impl Pack for Vast {
        fn pack(&self, _: &mut Vec<u8>) {
            unreachable!("there is no room");
        }

        fn packed_size_hint(&self) -> usize {
            1 << 60
        }
    }

    let rig = Rig::new(fabric);
    assert_eq!(
        rig.failure(rig.out.send(1, Packed::new(Vast))),
        ErrorKind::Exhausted
    );
}

fn boxes_and_numbers_are_buffers(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let sends = rig
        .out
        .send(1, Plain(vec![u32::from_ne_bytes(*b"rail"); 2]));
    let boxed = rig
        .ok(rig.far().receive(1, EXACT, Box::<[u8]>::from([0; 8])))
        .buffer;
    rig.ok(sends);
    rig.ok(rig.out.send(1, boxed));
    let room = bytes::BytesMut::zeroed(8);
    let frozen = rig.ok(rig.far().receive(1, EXACT, room)).buffer.freeze();
    assert_eq!(frozen, "railrail");
    rig.ok(rig.out.send(1, frozen.slice(4..)));
    let done = rig.ok(rig.far().receive(1, EXACT, Plain(vec![0_u32; 2])));
    assert_eq!(done.buffer.0, [u32::from_ne_bytes(*b"rail"), 0]);
}

fn an_inbox_holds_senders_back(fabric: Fabric) {
    let rig = Rig::with(fabric, &[("unexpected.budget", "1 MiB")]);
    let inbox = rig.far().inbox(1, 1).unwrap();
    assert!(rig.far().inbox(1, 1).is_err() && rig.far().on_message(1, 1, drop).is_err());
    let send = |seed| (rig.out).send_active(1, b"", pattern(seed, 8000), ActiveOptions::default());
    let mut sends = Vec::from_iter((0..400).map(send));
    rig.round_trip();
    assert!(!sends[399].is_done());
    for (seed, send) in sends.into_iter().enumerate() {
        let message = inbox.try_next().unwrap();
        if seed == 399 {
            assert_eq!(rig.failure(message.receive_vec(7999)), ErrorKind::Truncated);
            assert_eq!(rig.failure(send), ErrorKind::Rejected);
        } else {
            assert_same(
                &rig.ok(message.receive_vec(8000)).buffer,
                &rig.ok(send).buffer,
            );
        }
    }
}
