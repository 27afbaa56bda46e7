//! The budget for data that the program has not asked for.

use crate::rig::{EXACT, Fabric, Rig, assert_same, finish, pattern};
use polyrail::ActiveOptions;
use std::{cell::RefCell, rc::Rc};

on_fabrics!(
    [shm Shm, tcp Tcp, minimal Minimal]
    a_flood_is_held_back_and_stalls_nobody_else,
    streams_count_against_the_budget,
    a_message_larger_than_the_budget_stalls_no_stream,
    kept_active_messages_count_against_the_budget,
);

const SMALL_BUDGET: [(&str, &str); 1] = [("unexpected.budget", "1 MiB")];
/// The budget and one peer's reserve.
const MOST_HELD: u64 = (1 << 20) + (256 << 10);

fn a_flood_is_held_back_and_stalls_nobody_else(fabric: Fabric) {
    const COUNT: u64 = 6000;
    let rig = Rig::with(fabric, &SMALL_BUDGET);
    let mut sends = Vec::from_iter((0..COUNT).map(|tag| rig.out.send(tag, pattern(tag, 1000))));
    rig.until(|| rig.far().probe(COUNT - 1, EXACT).is_some());
    assert!(rig.far().counters().unexpected_bytes <= MOST_HELD);
    assert!(sends[0].is_done() && !sends[COUNT as usize - 2].is_done());

    let bystander = rig.site.worker();
    let endpoint = bystander.connect(rig.far().address()).unwrap();
    for _ in 0..100 {
        finish(&[&bystander, rig.far()], endpoint.send(COUNT, "small")).unwrap();
    }

    for tag in [COUNT - 1].into_iter().chain(0..COUNT - 1) {
        let mask = if tag == COUNT - 1 { EXACT } else { 0 };
        let done = rig.ok(rig.far().receive(tag, mask, vec![0; 1000]));
        assert_same(&done.buffer, &pattern(tag, 1000));
    }
    sends.into_iter().for_each(|send| drop(rig.ok(send)));
}

fn streams_count_against_the_budget(fabric: Fabric) {
    let rig = Rig::with(fabric, &SMALL_BUDGET);
    let mut send = rig.out.send_stream(pattern(1, 6 << 20));
    rig.until(|| rig.far().counters().unexpected_bytes > 800 << 10);
    // Tagged messages pass the stalled stream.
    (0..100).for_each(|_| rig.round_trip());
    assert!(rig.far().counters().unexpected_bytes <= MOST_HELD && !send.is_done());
    let done = rig.ok(rig.back.receive_stream_exact(vec![0; 6 << 20]));
    assert_same(&done.buffer, &rig.ok(send).buffer);
}

fn a_message_larger_than_the_budget_stalls_no_stream(fabric: Fabric) {
    let rig = Rig::with(
        fabric,
        &[SMALL_BUDGET[0], ("rendezvous.threshold", "8 MiB")],
    );
    let receive = rig.far().receive(1, EXACT, vec![0; 2 << 20]);
    let sent = rig.ok(rig.out.send(1, pattern(1, 2 << 20)));
    assert_same(&rig.ok(receive).buffer, &sent.buffer);

    let send = rig.out.send_stream(pattern(2, 2 << 20));
    let done = rig.ok(rig.back.receive_stream_exact(vec![0; 2 << 20]));
    assert_same(&done.buffer, &rig.ok(send).buffer);
}

fn kept_active_messages_count_against_the_budget(fabric: Fabric) {
    let rig = Rig::with(fabric, &SMALL_BUDGET);
    let kept = Rc::new(RefCell::new(Vec::new()));
    let inbox = kept.clone();
    let keep = move |message| inbox.borrow_mut().push(message);
    rig.far().on_message(1, 1, keep).unwrap();
    for seed in 0..1000 {
        drop(
            rig.out
                .send_active(1, b"", pattern(seed, 4000), ActiveOptions::default()),
        );
    }
    rig.until(|| kept.borrow().len() == 1000);
    assert!(rig.far().counters().unexpected_bytes <= MOST_HELD);
    for (seed, message) in (0..).zip(kept.take()) {
        assert_same(
            &rig.ok(message.receive(vec![0; 4000])).buffer,
            &pattern(seed, 4000),
        );
    }
}
