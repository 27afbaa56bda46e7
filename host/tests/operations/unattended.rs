//! What moves while one of the two programs makes no call.

use crate::rig::{EXACT, Fabric, LIMIT, Rig, assert_same, finish, pattern};
use polyrail::raw::{Buffer, Engine};
use polyrail::{ActiveOptions, Atomic, AtomicOp, Permissions};
use rustix::event::{PollFd, PollFlags, poll};

on_fabrics!(
    [shm Shm, tcp Tcp]
    sends_travel_from_a_sender_that_makes_no_call,
    a_posted_receive_is_filled_with_no_call,
    registered_memory_is_served_with_no_call,
    a_handler_may_be_set_at_any_time_before_the_first_progress,
    with_the_thread_off_a_silent_peer_accepts_nothing,
    an_armed_descriptor_fires_for_work_that_is_started_later,
);

const SIZES: [usize; 4] = [8, 5000, 300_000, 9 << 20];

fn sends_travel_from_a_sender_that_makes_no_call(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let _sends = SIZES.map(|size| rig.out.send(1, pattern(1, size)));
    for size in SIZES {
        let done = finish(&[rig.far()], rig.far().receive(1, EXACT, vec![0; size]));
        assert_same(&done.unwrap().buffer, &pattern(1, size));
    }
}

fn a_posted_receive_is_filled_with_no_call(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let receives = SIZES.map(|size| (size, rig.far().receive(1, EXACT, vec![0; size])));
    for size in SIZES {
        finish(&[&rig.near], rig.out.send_sync(1, pattern(1, size))).unwrap();
    }
    finish(&[&rig.near], rig.out.flush()).unwrap();
    for (size, receive) in receives {
        assert_same(&rig.ok(receive).buffer, &pattern(1, size));
    }
}

fn registered_memory_is_served_with_no_call(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let context = rig.far().context();
    let memory = context.register(vec![0; 64], Permissions::READ_WRITE);
    let memory = memory.unwrap();
    let (key, near) = (rig.near.remote_key(&memory.packed_key()), [&rig.near]);
    let key = key.unwrap();
    finish(&near, rig.out.put(&key, 0, 40u64.to_ne_bytes().to_vec())).unwrap();
    finish(&near, rig.out.flush()).unwrap();
    let add = rig.out.fetch_atomic(&key, 0, Atomic::u64(AtomicOp::Add, 2));
    assert_eq!(finish(&near, add).unwrap().buffer, 40);
    let got = finish(&near, rig.out.get(&key, 0, vec![0; 8])).unwrap();
    assert_eq!(got.buffer, 42u64.to_ne_bytes());
    let mut word = [0; 4];
    rig.out.put_blocking(&key, 16, b"rail").unwrap();
    finish(&near, rig.out.flush()).unwrap();
    rig.out.get_blocking(&key, 16, &mut word).unwrap();
    assert_eq!(&word, b"rail");
}

fn with_the_thread_off_a_silent_peer_accepts_nothing(fabric: Fabric) {
    let rig = Rig::with(fabric, &[("progress.background", "false")]);
    let _receive = rig.far().receive(1, EXACT, vec![0; 0]);
    let mut send = rig.out.send_sync(1, "");
    assert!(!send.wait_at_most(std::time::Duration::from_millis(200)));
    rig.ok(send);
}

fn an_armed_descriptor_fires_for_work_that_is_started_later(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let mut engine = Engine::new(&rig.site.context()).unwrap();
    let descriptor = engine.shared_descriptor().unwrap();
    while engine.progress() || !engine.arm().unwrap() {}
    let _receive = rig.far().receive(1, EXACT, vec![0; 0]);
    let endpoint = engine.connect(rig.far().address()).unwrap();
    let _send = engine.send_sync(endpoint, 1, Buffer::empty(), 7);
    // As an event loop that progresses only when it is woken, and never arms again.
    while engine.take_completion(7).is_none() {
        let mut wanted = [PollFd::new(&descriptor, PollFlags::IN)];
        let woken = poll(&mut wanted, Some(&LIMIT.try_into().unwrap())).unwrap();
        assert_eq!(woken, 1, "a wake-up was lost");
        while engine.progress() && !engine.has_events() {}
    }
}

/// Neither worker has a background thread, so only what one program does alone can happen.
fn without_threads() -> Rig {
    let rig = Rig::with(Fabric::Shm, &[("progress.background", "false")]);
    rig.round_trip();
    rig
}

#[test]
fn a_receiver_reads_what_an_absent_sender_does_not_stream() {
    let rig = without_threads();
    // Enough of each size for both ways to be tried, and with streams that have half left.
    for (round, size) in (0..40).zip([40_000, 9 << 20].into_iter().cycle()) {
        let receive = rig.far().receive(1, EXACT, vec![0; size]);
        let send = rig.out.send(1, pattern(round, size));
        if round % 3 == 0 {
            rig.far().progress();
            rig.near.progress();
        }
        let received = finish(&[rig.far()], receive).unwrap();
        assert_same(&received.buffer, &pattern(round, size));
        rig.ok(send);
    }
}

#[test]
fn a_burst_of_256_fits_while_the_receiver_makes_no_call() {
    for size in [0, 41, 105, 488, 489, 8 << 10] {
        let rig = without_threads();
        // Each burst starts at another place in the ring and the window.
        for _ in 0..4 {
            rig.round_trip();
            rig.round_trip();
            for index in 0..256 {
                let mut send = rig.out.send(1, pattern(index, size));
                assert!(send.is_done(), "send {index} of {size} bytes waits");
            }
            for index in 0..256 {
                let received = rig.ok(rig.far().receive(1, EXACT, vec![0; size]));
                assert_same(&received.buffer, &pattern(index, size));
            }
        }
    }
}

fn a_handler_may_be_set_at_any_time_before_the_first_progress(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let eager = ActiveOptions::default().eager();
    for size in [8, 70_000] {
        let send = rig.out.send_active(3, b"odd", pattern(1, size), eager);
        finish(&[&rig.near], send).unwrap();
    }
    // The thread has taken both in once it has matched this.
    let _receive = rig.far().receive(1, EXACT, vec![0; 0]);
    finish(&[&rig.near], rig.out.send_sync(1, "")).unwrap();
    let _call_before_the_handler = rig.far().receive(2, EXACT, vec![0; 0]);
    let (sender, lengths) = std::sync::mpsc::channel();
    let handler = move |message: polyrail::ActiveMessage| {
        let data = message.data().unwrap();
        let is_right = data.as_ptr().addr().is_multiple_of(4096) && data == pattern(1, data.len());
        sender
            .send((data.len(), is_right, message.header().to_vec()))
            .unwrap();
    };
    rig.far().on_message(3, 4096, handler).unwrap();
    rig.far().progress();
    rig.round_trip();
    let expected = [8, 70_000].map(|size| (size, true, b"odd".to_vec()));
    assert_eq!(Vec::from_iter(lengths.try_iter()), expected);
}

#[test]
fn a_local_peer_that_was_slow_to_answer_is_then_reached_unaided() {
    let rig = Rig::with(Fabric::Shm, &[("progress.background", "false")]);
    let context = rig.far().context();
    let memory = context
        .register(vec![0; 64], Permissions::READ_WRITE)
        .unwrap();
    let (key, near) = (
        rig.near.remote_key(&memory.packed_key()).unwrap(),
        [&rig.near],
    );
    rig.round_trip();
    let mut get = rig.out.get(&key, 0, vec![0; 8]);
    assert!(!get.wait_at_most(std::time::Duration::from_millis(20)));
    rig.ok(get);

    finish(&near, rig.out.put(&key, 8, pattern(1, 8))).unwrap();
    finish(&near, rig.out.flush()).unwrap();
    let got = finish(&near, rig.out.get(&key, 8, vec![0; 8])).unwrap();
    assert_eq!(got.buffer, pattern(1, 8));

    drop(memory);
    rig.ok(rig.out.put(&key, 8, pattern(2, 8)));
    assert_eq!(
        rig.failure(rig.out.flush()),
        polyrail::ErrorKind::AccessDenied
    );
}

#[test]
fn what_a_call_other_than_progress_takes_in_keeps_the_worker_from_sleeping() {
    let rig = Rig::with(Fabric::Shm, &[("progress.background", "false")]);
    let mut engine = Engine::new(&rig.site.context()).unwrap();
    let (out, back) = (
        engine.connect(rig.far().address()),
        rig.far().connect(engine.address()),
    );
    let (out, back) = (out.unwrap(), back.unwrap());
    let mut first = back.send(1, "");
    rig.until(|| !engine.progress() && first.is_done() && engine.probe(1, EXACT, false).is_some());
    type Call = fn(&mut Engine, polyrail::raw::EndpointId);
    let calls: [Call; 2] = [
        |engine, _| engine.wait(Some(LIMIT)).unwrap(),
        |engine, out| {
            drop((
                engine.send(out, 9, Buffer::empty(), 0),
                engine.flush(out, 0),
            ))
        },
    ];
    for (tag, call) in (2..).zip(calls) {
        rig.until(|| !engine.progress() && engine.next_event().is_none());
        rig.ok(back.send(tag, ""));
        call(&mut engine, out);
        assert!(!engine.arm().unwrap() && engine.progress());
        assert!(engine.probe(tag, EXACT, false).is_some());
    }
}
