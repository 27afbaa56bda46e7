//! Active messages.

use crate::rig::{Fabric, Rig, assert_same, pattern};
use polyrail::{ActiveMessage, ActiveOptions, ErrorKind, MAX_ACTIVE_HEADER, Worker};
use std::{cell::RefCell, collections::VecDeque, rc::Rc};

on_fabrics!(
    headers_and_payloads_arrive_at_every_size,
    a_header_may_change_once_its_call_returns,
    the_sender_chooses_eager_or_rendezvous,
    kept_data_stays_aligned_and_unchanged,
    messages_keep_their_order_and_bytes_whichever_are_kept,
    a_handler_replies_from_inside_progress,
    a_message_with_no_handler_is_counted,
    an_unwanted_payload_ends_its_send,
    limits_are_enforced,
);

#[derive(Clone)]
struct Inbox(Rc<RefCell<VecDeque<ActiveMessage>>>);

impl Inbox {
    fn new(worker: &Worker, id: u32, alignment: usize) -> Self {
        let inbox = Self(Rc::default());
        let queue = inbox.0.clone();
        let keep = move |message| queue.borrow_mut().push_back(message);
        worker.on_message(id, alignment, keep).unwrap();
        inbox
    }

    fn next(&self, rig: &Rig) -> ActiveMessage {
        rig.until(|| !self.0.borrow().is_empty());
        self.0.borrow_mut().pop_front().unwrap()
    }
}

fn headers_and_payloads_arrive_at_every_size(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let inbox = Inbox::new(rig.far(), 3, 1);
    for size in rig.sizes() {
        for header_length in [0, 13, MAX_ACTIVE_HEADER] {
            let (header, bytes) = (pattern(1, header_length), pattern(2, size));
            let options = ActiveOptions::default();
            let send = rig.out.send_active(3, &header, bytes.clone(), options);
            let message = inbox.next(&rig);
            assert_eq!((message.id(), message.length()), (3, size));
            assert_same(message.header(), &header);
            assert!(message.reply_endpoint().is_none());
            assert_same(&rig.ok(message.receive(vec![0; size])).buffer, &bytes);
            rig.ok(send);
        }
    }
    assert_eq!(rig.far().counters().unexpected_bytes, 0);
}

fn a_header_may_change_once_its_call_returns(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let inbox = Inbox::new(rig.far(), 1, 1);
    let mut header = [0; 40];
    for size in [8, 900, 4096, 30_000] {
        let sends = Vec::from_iter((0..30).map(|turn| {
            header.fill(turn);
            let options = ActiveOptions::default().eager();
            rig.out.send_active(1, &header, pattern(2, size), options)
        }));
        header.fill(0xff);
        for (turn, send) in (0..).zip(sends) {
            assert_same(inbox.next(&rig).header(), &[turn; 40]);
            rig.ok(send);
        }
    }
}

fn the_sender_chooses_eager_or_rendezvous(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let inbox = Inbox::new(rig.far(), 1, 1);
    let eager = ActiveOptions::default().eager();
    rig.ok(rig.out.send_active(1, b"", pattern(1, 700_000), eager));
    assert_same(inbox.next(&rig).data().unwrap(), &pattern(1, 700_000));

    let rendezvous = ActiveOptions::default().rendezvous();
    let mut send = rig.out.send_active(1, b"", "tiny", rendezvous);
    let message = inbox.next(&rig);
    assert!(message.data().is_none() && !send.is_done());
    assert_eq!(rig.ok(message.receive(vec![0; 4])).buffer, b"tiny");
    rig.ok(send);
}

fn kept_data_stays_aligned_and_unchanged(fabric: Fabric) {
    let rig = Rig::new(fabric);
    for alignment in [1, 16, 4096] {
        let inbox = Inbox::new(rig.far(), 1, alignment);
        let kept = Vec::from_iter((0..50).map(|seed| {
            let (header, bytes) = (vec![7; seed], pattern(seed as u64, seed * 61));
            let options = ActiveOptions::default();
            rig.ok(rig.out.send_active(1, &header, bytes, options));
            inbox.next(&rig)
        }));
        for (seed, message) in kept.iter().enumerate() {
            let data = message.data().unwrap();
            assert_eq!(data.as_ptr().addr() % alignment, 0);
            assert_same(data, &pattern(seed as u64, seed * 61));
        }
    }
}

fn messages_keep_their_order_and_bytes_whichever_are_kept(fabric: Fabric) {
    let (rig, seen) = (Rig::new(fabric), Rc::new(RefCell::new(Vec::new())));
    let (log, mut kept) = (seen.clone(), VecDeque::new());
    let handler = move |message: ActiveMessage| {
        let index = message.header()[0];
        kept.push_back(message);
        let is_whole = |it: &ActiveMessage| it.data() == Some(&pattern(it.header()[0].into(), 30));
        log.borrow_mut().push((index, kept.iter().all(is_whole)));
        if index % 7 > 2 {
            kept.clear();
        }
    };
    rig.far().on_message(1, 8, handler).unwrap();
    for index in 0..200 {
        let (bytes, options) = (pattern(index.into(), 30), ActiveOptions::default());
        drop(rig.out.send_active(1, &[index], bytes, options));
        if index % 5 < 3 {
            rig.far().progress();
        }
    }
    rig.until(|| seen.borrow().len() == 200);
    assert!(seen.take().into_iter().eq((0..200).map(|it| (it, true))));
}

fn a_handler_replies_from_inside_progress(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let answers = Inbox::new(&rig.near, 2, 1);
    let echo = |message: ActiveMessage| {
        let (reply, data) = (message.reply_endpoint().unwrap(), message.data().unwrap());
        drop(reply.send_active(2, message.header(), data.to_vec(), ActiveOptions::default()));
    };
    rig.far().on_message(1, 1, echo).unwrap();
    // The target has no endpoint that pairs with this one.
    let second = rig.near.connect(rig.far().address()).unwrap();
    for round in 0..100 {
        let endpoint = [&rig.out, &second][usize::from(round % 2)];
        let options = ActiveOptions::default().with_reply();
        drop(endpoint.send_active(1, &[round], "ping", options));
    }
    for round in 0..100 {
        let answer = answers.next(&rig);
        assert_eq!(answer.header(), [round]);
        assert_eq!(answer.data().unwrap(), b"ping");
    }
}

fn a_message_with_no_handler_is_counted(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let _removed = Inbox::new(rig.far(), 8, 1);
    rig.far().remove_handler(8);
    for (id, size) in [(8, 10), (9, 5000), (9, 500_000)] {
        let options = ActiveOptions::default();
        rig.ok(rig.out.send_active(id, b"", vec![0; size], options));
    }
    rig.round_trip();
    let counters = rig.far().counters();
    assert_eq!(counters.unhandled_messages, 3);
    assert_eq!(counters.unexpected_bytes, 0);
}

#[test]
fn a_receive_does_not_overtake_the_handler_of_an_earlier_message() {
    let rig = Rig::new(Fabric::Shm);
    let inbox = Inbox::new(rig.far(), 1, 1);
    rig.round_trip();
    for is_blocking in [false, true] {
        rig.ok(rig.out.send_active(1, b"", "", ActiveOptions::default()));
        rig.ok(rig.out.send(7, "after"));
        // The background thread takes both, so the receive ends with no progress call.
        std::thread::sleep(std::time::Duration::from_millis(200));
        let length = match is_blocking {
            true => (rig.far().receive_blocking(7, !0, &mut [0; 8]).unwrap()).length,
            false => rig.far().receive(7, !0, vec![0; 8]).wait().unwrap().length,
        };
        assert_eq!((length, inbox.0.take().len()), (5, 1));
    }
}

fn an_unwanted_payload_ends_its_send(fabric: Fabric) {
    let rig = Rig::new(fabric);
    rig.far().on_message(1, 1, drop).unwrap();
    let options = ActiveOptions::default();
    let sent = rig.ok(rig.out.send_active(1, b"", vec![3; 1 << 20], options));
    assert_eq!(sent.buffer.len(), 1 << 20);
    assert_eq!(rig.far().counters().unhandled_messages, 0);
}

fn limits_are_enforced(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let header = vec![0; MAX_ACTIVE_HEADER + 1];
    let send = rig
        .out
        .send_active(1, &header, "", ActiveOptions::default());
    assert_eq!(rig.failure(send), ErrorKind::InvalidArgument);
    let error = rig.far().on_message(1, 24, drop).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
}
