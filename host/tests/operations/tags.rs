//! Tagged messages.

use crate::rig::{EXACT, Fabric, Rig, assert_same, pattern};
use polyrail::{ErrorKind, Pack, Packed, Permissions, Unpack};

on_fabrics!(
    expected_messages_arrive_at_every_size,
    unexpected_messages_arrive_at_every_size,
    every_rendezvous_scheme_delivers,
    messages_of_mixed_sizes_keep_their_order,
    a_burst_of_short_messages_meets_receives_of_every_kind,
    masks_choose_the_message,
    truncation_is_reported_and_the_next_message_is_whole,
    a_synchronous_send_waits_for_its_receive,
    a_short_synchronous_message_is_received_without_its_sender,
    a_claimed_message_is_hidden_from_other_receives,
    dropping_a_claimed_message_fails_its_waiting_send,
    a_cancelled_receive_matches_nothing,
    a_send_can_be_cancelled_until_its_payload_has_left_or_a_probe_has_found_it,
    gather_lists_meet_scatter_lists,
    registered_windows_send_and_receive,
    values_pack_and_unpack,
    a_dropped_send_still_arrives,
);

fn exchange_every_size(rig: &Rig, expected: bool) {
    for size in rig.sizes() {
        let (tag, bytes) = (size as u64, pattern(size as u64, size));
        let post = || rig.far().receive(tag, EXACT, vec![0; size + 5]);
        let early = expected.then(post);
        let send = rig.out.send(tag, bytes.clone());
        let receive = early.unwrap_or_else(|| {
            rig.until(|| rig.far().probe(tag, EXACT).is_some());
            assert_eq!(rig.far().probe(0, 0).unwrap().length, size);
            post()
        });
        let done = rig.ok(receive);
        assert_eq!((done.length, done.tag), (size, tag));
        assert_same(&done.buffer[..size], &bytes);
        assert_eq!(done.buffer[size..], [0; 5]);
        rig.ok(send);
    }
    assert_eq!(rig.far().counters().unexpected_bytes, 0);
}

fn expected_messages_arrive_at_every_size(fabric: Fabric) {
    exchange_every_size(&Rig::new(fabric), true);
}

fn unexpected_messages_arrive_at_every_size(fabric: Fabric) {
    exchange_every_size(&Rig::new(fabric), false);
}

fn every_rendezvous_scheme_delivers(fabric: Fabric) {
    for scheme in ["get", "stream"] {
        let settings = [("rendezvous.scheme", scheme), ("rendezvous.threshold", "1")];
        exchange_every_size(&Rig::with(fabric, &settings), scheme == "get");
    }
}

fn messages_of_mixed_sizes_keep_their_order(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let mut random = fastrand::Rng::with_seed(3);
    let sizes = Vec::from_iter((0..200).map(|_| (1 << random.usize(0..18)) + random.usize(0..9)));
    let sends = Vec::from_iter((0..).zip(&sizes).map(|(seed, &size)| {
        rig.near.progress();
        rig.out.send(7, pattern(seed, size))
    }));
    for (seed, &size) in (0..).zip(&sizes) {
        let done = rig.ok(rig.far().receive(7, EXACT, vec![0; 1 << 18]));
        assert_same(&done.buffer[..done.length], &pattern(seed, size));
    }
    sends.into_iter().for_each(|send| drop(rig.ok(send)));
}

fn a_burst_of_short_messages_meets_receives_of_every_kind(fabric: Fabric) {
    let (rig, mut random) = (Rig::new(fabric), fastrand::Rng::with_seed(3));
    rig.round_trip();
    let lengths: Vec<usize> =
        Vec::from_iter((0..140).chain((140..2100).step_by(37)).cycle().take(1200));
    for burst in lengths.chunks(50) {
        // Tags are places in the burst. Some receives are out of order, and some too short.
        let mut order = Vec::from_iter(0..burst.len());
        order.swap(random.usize(..burst.len()), random.usize(..burst.len()));
        let receives = Vec::from_iter(order.into_iter().map(|place| {
            let room =
                (burst[place] + 3).saturating_sub(random.choice([0, 0, 0, 0, 3, 4]).unwrap());
            (
                place,
                room,
                rig.far().receive(place as u64, EXACT, vec![0; room]),
            )
        }));
        let bytes = |place: usize| pattern(place as u64, burst[place]);
        let sends =
            Vec::from_iter((0..burst.len()).map(|place| rig.out.send(place as u64, bytes(place))));
        for (place, room, receive) in receives {
            let mut expected = bytes(place);
            expected.resize(room, 0);
            let (length, found) = match rig.end(receive) {
                Ok(done) => (done.length, done.buffer),
                Err(failed) => {
                    assert!(failed.error.kind() == ErrorKind::Truncated && room < burst[place]);
                    (failed.received.length, failed.buffer.unwrap())
                }
            };
            assert_eq!(length, burst[place]);
            assert_same(&found, &expected);
        }
        sends.into_iter().for_each(|send| drop(rig.ok(send)));
    }
}

fn masks_choose_the_message(fabric: Fabric) {
    let rig = Rig::new(fabric);
    for tag in [0x1a, 0x2b, 0x1c, 0x3b] {
        rig.ok(rig.out.send(tag, ""));
    }
    let take = |tag, mask| rig.ok(rig.far().receive(tag, mask, vec![0; 0])).tag;
    assert_eq!(take(0xfb, 0x0f), 0x2b);
    assert_eq!(take(0x3b, EXACT), 0x3b);
    assert_eq!(take(0x10, 0xf0), 0x1a);
    assert_eq!(take(99, 0), 0x1c);
}

fn truncation_is_reported_and_the_next_message_is_whole(fabric: Fabric) {
    let rig = Rig::new(fabric);
    for size in rig.sizes().into_iter().filter(|&size| size > 0) {
        for (room, expected) in [(0, true), (size / 2, true), (size - 1, false)] {
            let bytes = pattern(1, size);
            let post = || rig.far().receive(5, EXACT, vec![0; room]);
            let early = expected.then(post);
            let send = rig.out.send(5, bytes.clone());
            let receive = early.unwrap_or_else(|| {
                rig.until(|| rig.far().probe(5, EXACT).is_some());
                post()
            });
            let failed = rig.end(receive).unwrap_err();
            assert_eq!(failed.error.kind(), ErrorKind::Truncated);
            assert_eq!((failed.received.length, failed.received.tag), (size, 5));
            assert_same(&failed.buffer.unwrap(), &bytes[..room]);
            rig.ok(send);
        }
    }
    rig.round_trip();
}

fn a_synchronous_send_waits_for_its_receive(fabric: Fabric) {
    let rig = Rig::new(fabric);
    for size in [0, 8, 300_000] {
        let mut send = rig.out.send_sync(1, pattern(2, size));
        rig.round_trip();
        rig.round_trip();
        assert!(!send.is_done(), "at {size} bytes");
        let done = rig.ok(rig.far().receive(1, EXACT, vec![0; size]));
        assert_same(&done.buffer, &rig.ok(send).buffer);
    }
}

fn a_short_synchronous_message_is_received_without_its_sender(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let pieces = Vec::from_iter((0..8).map(|seed| pattern(seed, 1024)));
    let send = rig.out.send_sync(1, pieces.clone());
    rig.round_trip();
    let mut receive = rig.far().receive(1, EXACT, vec![0; 8192]);
    assert!(receive.is_done());
    assert_same(&rig.ok(receive).buffer, &pieces.concat());
    rig.ok(send);
}

#[test]
fn a_synchronous_send_to_oneself_ends_after_its_receive() {
    let rig = Rig::new(Fabric::Loopback);
    for size in [0, 3, 8193, 300_000] {
        let mut receive = rig.near.receive(1, EXACT, vec![0; size]);
        rig.ok(rig.out.send_sync(1, pattern(2, size)));
        assert!(receive.is_done(), "at {size} bytes");
        assert_same(&rig.ok(receive).buffer, &pattern(2, size));
    }
}

fn a_claimed_message_is_hidden_from_other_receives(fabric: Fabric) {
    let rig = Rig::new(fabric);
    for size in [0, 100, 5000, 300_000] {
        let sends = [1, 2].map(|seed| rig.out.send(9, pattern(seed, size)));
        rig.until(|| rig.far().probe(9, EXACT).is_some());
        let first = rig.far().claim(9, EXACT).unwrap();
        assert_eq!((first.info().tag, first.info().length), (9, size));
        let second = rig.ok(rig.far().receive(9, EXACT, vec![0; size]));
        assert_same(&second.buffer, &pattern(2, size));
        assert!(rig.far().probe(9, EXACT).is_none());
        let first = rig.ok(first.receive(vec![0; size]));
        assert_same(&first.buffer, &pattern(1, size));
        sends.into_iter().for_each(|send| drop(rig.ok(send)));
    }
}

fn dropping_a_claimed_message_fails_its_waiting_send(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let send = rig.out.send_sync(9, pattern(1, 100));
    rig.until(|| rig.far().claim(9, EXACT).is_some());
    assert_eq!(rig.failure(send), ErrorKind::Cancelled);
    rig.round_trip();
}

fn a_send_can_be_cancelled_until_its_payload_has_left_or_a_probe_has_found_it(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let mut send = rig.out.send(4, pattern(1, 1 << 20));
    rig.round_trip();
    send.cancel();
    assert_eq!(rig.failure(send), ErrorKind::Cancelled);
    assert!(rig.far().probe(4, EXACT).is_none());

    for (size, is_probed) in [(1 << 20, true), (8, true), (8, false)] {
        let mut send = rig.out.send_sync(4, pattern(2, size));
        rig.round_trip();
        assert!(!is_probed || rig.far().probe(4, EXACT).is_some());
        send.cancel();
        rig.round_trip();
        let received = rig.ok(rig.far().receive(4, EXACT, vec![0; size]));
        assert_same(&received.buffer, &pattern(2, size));
        rig.ok(send);
    }
}

fn a_cancelled_receive_matches_nothing(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let mut cancelled = rig.far().receive(4, EXACT, vec![0; 4]);
    drop(rig.far().receive(4, EXACT, vec![0; 4]));
    let kept = rig.far().receive(4, EXACT, vec![0; 4]);
    cancelled.cancel();
    assert_eq!(rig.failure(cancelled), ErrorKind::Cancelled);
    rig.ok(rig.out.send(4, "four"));
    assert_eq!(rig.ok(kept).buffer, b"four");
}

#[test]
fn a_send_that_has_not_left_can_be_cancelled() {
    for fabric in [Fabric::Shm, Fabric::Tcp, Fabric::Minimal] {
        // With no thread to grant more than the first credit, the last ones stay queued.
        let rig = Rig::with(fabric, &[("progress.background", "false")]);
        let mut sends = Vec::from_iter((0..300).map(|tag| rig.out.send(tag, vec![1; 4000])));
        let mut cancelled = sends.remove(298);
        cancelled.cancel();
        assert_eq!(rig.failure(cancelled), ErrorKind::Cancelled);
        for tag in (0..300).filter(|&tag| tag != 298) {
            assert_eq!(rig.ok(rig.far().receive(0, 0, vec![0; 4000])).tag, tag);
        }
        sends.into_iter().for_each(|send| drop(rig.ok(send)));
    }
}

fn split(bytes: &[u8], random: &mut fastrand::Rng) -> Vec<Vec<u8>> {
    let mut cuts = Vec::from_iter((0..20).map(|_| random.usize(..=bytes.len())));
    cuts.extend([0, 0, bytes.len()]);
    cuts.sort_unstable();
    Vec::from_iter(cuts.windows(2).map(|cut| bytes[cut[0]..cut[1]].to_vec()))
}

fn gather_lists_meet_scatter_lists(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let mut random = fastrand::Rng::with_seed(8);
    for size in rig.sizes() {
        let bytes = pattern(4, size);
        let room = split(&vec![0; size], &mut random);
        let receive = rig.far().receive(1, EXACT, room);
        rig.ok(rig.out.send(1, split(&bytes, &mut random)));
        assert_same(&rig.ok(receive).buffer.concat(), &bytes);
    }
}

fn registered_windows_send_and_receive(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let length = 2 << 20;
    let bytes = pattern(6, length);
    let source = rig
        .near
        .context()
        .register(bytes.clone(), Permissions::READ);
    let target = rig.far().context().allocate(length, Permissions::NONE);
    let (source, target) = (source.unwrap(), target.unwrap());
    for size in rig.sizes() {
        let receive = rig.far().receive(1, EXACT, target.window(9, size).unwrap());
        rig.ok(rig.out.send(1, source.window(size % 77, size).unwrap()));
        rig.ok(receive);
        let mut found = vec![0; size];
        target.read(9, &mut found).unwrap();
        assert_same(&found, &bytes[size % 77..][..size]);
    }
    assert!(source.window(length, 1).is_err());
}

#[derive(Debug, PartialEq)]
pub struct Words(pub Vec<u32>);

impl Pack for Words {
    fn pack(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.0.iter().flat_map(|word| word.to_be_bytes()));
    }
}

impl Unpack for Words {
    fn capacity(&self) -> usize {
        self.0.len() * 4
    }

    fn unpack(&mut self, bytes: &[u8]) {
        let words = bytes.as_chunks().0.iter();
        self.0 = Vec::from_iter(words.map(|&word| u32::from_be_bytes(word)));
    }
}

fn values_pack_and_unpack(fabric: Fabric) {
    let rig = Rig::new(fabric);
    for count in [0, 3, 50_000] {
        let room = Packed::new(Words(vec![0; 60_000]));
        let receive = rig.far().receive(1, EXACT, room);
        let sent = rig.ok(rig.out.send(1, Packed::new(Words((0..count).collect()))));
        assert!(rig.ok(receive).buffer.into_inner() == sent.buffer.into_inner());
    }
}

fn a_dropped_send_still_arrives(fabric: Fabric) {
    let rig = Rig::new(fabric);
    for size in [10, 500_000] {
        drop(rig.out.send(1, pattern(1, size)));
        std::mem::forget(rig.out.send(2, pattern(2, size)));
        for tag in [1, 2] {
            let done = rig.ok(rig.far().receive(tag, EXACT, vec![0; size]));
            assert_same(&done.buffer, &pattern(tag, size));
        }
    }
}

#[test]
fn with_no_common_transport_the_error_names_each_candidate() {
    let site = crate::rig::Site::new(Fabric::Shm, &[]);
    let other = site.context_with(&[("transports", "tcp"), ("devices", "lo")]);
    let other = polyrail::Worker::new(&other).unwrap();
    let error = site.worker().connect(other.address()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    let text = error.to_string();
    assert!(text.contains("shm") && text.contains("tcp"), "{text}");
}

#[test]
fn posting_a_receive_leaves_the_read_of_its_payload_to_a_progress_call() {
    let settings = [
        ("rendezvous.scheme", "get"),
        ("progress.background", "false"),
    ];
    let rig = Rig::with(Fabric::Shm, &settings);
    let send = rig.out.send(1, pattern(1, 1 << 20));
    rig.round_trip();
    let mut receive = rig.far().receive(1, EXACT, vec![0; 1 << 20]);
    assert!(!receive.is_done());
    assert!(rig.far().progress() && receive.is_done());
    assert_same(&rig.ok(receive).buffer, &pattern(1, 1 << 20));
    rig.ok(send);
}
