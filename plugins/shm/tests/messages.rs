//! Rings, windows and the doorbell.

use crate::worker::{Heard, Worker, pattern, wait_for};
use polyrail_plugin_api::ConnectionId;
use std::time::Duration;

#[test]
fn every_length_arrives_whole_across_many_laps() {
    let (mut sender, mut receiver) = (Worker::new(), Worker::new());
    let (id, _) = sender.join(&mut receiver);
    let longest = sender.device.max_payload;
    let lengths = (0..1700)
        .chain((1700..longest).step_by(509))
        .chain([longest; 40]);
    let sent = Vec::from_iter(
        lengths
            .enumerate()
            .map(|(seed, length)| (pattern(seed + 1, seed % 64 + 1), pattern(seed, length))),
    );
    for (header, payload) in &sent {
        while !sender.send(id, header, payload).unwrap() {
            assert!(receiver.progress(false), "both sides are stuck");
        }
    }
    while receiver.progress(false) {}
    let received = receiver
        .heard
        .messages
        .drain(..)
        .map(|(_, header, payload)| (header, payload));
    assert!(received.eq(sent));
}

#[test]
fn old_payload_is_never_taken_for_a_message() {
    let (mut sender, mut receiver) = (Worker::new(), Worker::new());
    let (id, _) = sender.join(&mut receiver);
    // Each word looks like the start of a record of the second lap.
    let decoy = (2u64 << 32 | 1 << 24).to_le_bytes().repeat(60);
    let count = sender.fill(id, &decoy);
    while receiver.progress(false) {}
    for extra in 1..=400 {
        assert!(sender.send(id, b"h", b"").unwrap());
        while receiver.progress(false) {}
        assert_eq!(receiver.heard.messages.len(), count + extra);
    }
    assert_eq!(receiver.heard.lost, []);
}

#[test]
fn messages_arrive_from_a_sender_that_closed_before_it_was_accepted() {
    let (mut sender, mut receiver) = (Worker::new(), Worker::new());
    let id = sender.connect(&receiver.address).unwrap();
    let payload = pattern(1, 20_000);
    let count = sender.fill(id, &payload);
    drop(sender);
    receiver.until(|receiver| !receiver.heard.lost.is_empty());
    assert!(count > 1 && receiver.heard.messages.len() == count);
    assert!(
        receiver
            .heard
            .messages
            .iter()
            .all(|message| message.2 == payload)
    );
}

#[test]
fn peers_that_stop_reading_starve_nobody() {
    let mut sender = Worker::with(&[("pool", "1048576")]);
    let payload = pattern(2, sender.device.max_payload);
    let stopped = Vec::from_iter((0..5).map(|_| Worker::new()));
    let held = stopped.iter().map(|peer| {
        let id = sender.connect(&peer.address).unwrap();
        sender.fill(id, &payload) * payload.len() / 1024
    });
    assert_eq!(Vec::from_iter(held), [1024 + 64, 64, 64, 64, 64]);

    let mut reader = Worker::new();
    let (id, _) = sender.join(&mut reader);
    for length in (2_000..payload.len()).step_by(997) {
        while !sender.send(id, b"h", &payload[..length]).unwrap() {
            assert!(reader.progress(false), "both sides are stuck");
        }
    }
}

#[test]
fn a_burst_has_its_room_wherever_in_the_window_it_starts() {
    let (mut sender, mut receiver) = (Worker::new(), Worker::new());
    let (id, _) = sender.join(&mut receiver);
    let (payload, mut random) = (pattern(4, 8 << 10), fastrand::Rng::with_seed(1));
    for _ in 0..20 {
        for _ in 0..random.usize(..40) {
            let length = random.usize(2000..payload.len());
            assert!(sender.send(id, b"h", &payload[..length]).unwrap());
            while receiver.progress(false) {}
        }
        let length = [random.usize(2000..payload.len()), payload.len()][random.usize(..2)];
        assert!(sender.fill(id, &payload[..length]) >= 256);
        while receiver.progress(false) {}
        let mut heard = receiver.heard.messages.drain(..);
        assert!(heard.all(|message| payload.starts_with(&message.2)));
    }
}

#[test]
fn a_copy_past_the_cache_moves_just_its_bytes_at_any_alignment() {
    let source = pattern(5, 400);
    for (start, length) in (0..64).flat_map(|it| [0, 1, 63, 64, 65, 300].map(|length| (it, length)))
    {
        let (mut target, bytes) = ([0; 400], &source[start % 7..][..length]);
        let mut expected = target;
        expected[start..][..length].copy_from_slice(bytes);
        // SAFETY: the target has room, and is another array.
        unsafe { crate::bypass::copy(bytes, target[start..].as_mut_ptr()) };
        assert_eq!(target, expected);
    }
}

#[test]
fn a_sated_host_gets_one_message_a_call_from_each_peer_in_turn() {
    let mut receiver = Worker::new();
    let mut senders = [Worker::new(), Worker::new()];
    let ids = senders
        .each_mut()
        .map(|sender| sender.join(&mut receiver).0);
    for (sender, id) in senders.iter_mut().zip(ids) {
        sender.fill(id, b"x");
    }
    receiver.heard.sated = true;
    for count in 1..=10 {
        assert!(receiver.progress(false));
        assert_eq!(receiver.heard.messages.len(), count);
    }
    assert!(
        receiver
            .heard
            .messages
            .windows(2)
            .all(|pair| pair[0].0 != pair[1].0)
    );
}

/// A worker that has found the rings of its two peers empty, after one message from each.
fn with_watched_rings() -> (Worker, [(Worker, ConnectionId, ConnectionId); 2]) {
    let mut receiver = Worker::new();
    let peers = [(); 2].map(|()| {
        let mut peer = Worker::new();
        let (here, there) = peer.join(&mut receiver);
        assert!(peer.send_short(here, b"first").unwrap() && receiver.take());
        (peer, here, there)
    });
    assert!(!receiver.take() && !receiver.take());
    receiver.heard.messages.clear();
    (receiver, peers)
}

#[test]
fn a_ring_that_was_found_empty_is_heard_again_on_every_lap() {
    for may_take in [false, true] {
        let (mut receiver, [(mut peer, here, there), _other]) = with_watched_rings();
        // Zeros give the word that was last seen empty its old value on a later lap.
        for count in 0..2000 {
            let payload = vec![0; count * 37 % 400];
            assert!(peer.send_short(here, &payload).unwrap());
            assert!((may_take && receiver.take()) || receiver.progress(false));
            let heard = std::mem::take(&mut receiver.heard.messages);
            assert_eq!(heard, [(there, vec![0; 16], payload)]);
        }
    }
}

#[test]
fn the_end_of_a_ring_that_was_found_empty_is_reported() {
    let (mut receiver, [(peer, _, there), _other]) = with_watched_rings();
    drop(peer);
    wait_for(|| receiver.progress(true) && !receiver.heard.lost.is_empty());
    assert_eq!(receiver.heard.lost[0].0, there);
}

#[test]
fn a_flood_of_short_messages_starves_no_other_peer() {
    let mut receiver = Worker::new();
    let mut peers = [(); 3].map(|()| Worker::new());
    let ids = peers.each_mut().map(|peer| peer.join(&mut receiver));
    for _ in 0..100 {
        for (peer, (id, _)) in peers.iter_mut().zip(ids) {
            while peer.send(id, &[1; 16], b"flood").unwrap() {}
        }
        assert!(receiver.take());
    }
    for (_, id) in ids {
        let heard = receiver.heard.messages.iter().filter(|it| it.0 == id);
        assert!(heard.count() >= 200);
    }
}

#[test]
fn a_flood_of_short_messages_hides_no_other_peers_end() {
    let (mut receiver, mut busy, mut leaving) = (Worker::new(), Worker::new(), Worker::new());
    let (flooded, _) = busy.join(&mut receiver);
    let (here, there) = leaving.join(&mut receiver);
    leaving.interface().disconnect(here, &mut Heard::default());
    receiver.heard.sated = true;
    wait_for(|| {
        // Long enough to pass a report, where the rings change places.
        for _ in 0..6 {
            while busy.send(flooded, &[1; 16], b"flood").unwrap() {}
            if !receiver.take() {
                receiver.progress(false);
            }
        }
        receiver.progress(true);
        receiver.heard.lost.iter().any(|(id, _)| *id == there)
    });
}

#[test]
fn a_quiet_ring_is_heard_without_housekeeping() {
    let (mut sender, mut receiver) = (Worker::new(), Worker::new());
    let ids = Vec::from_iter((0..70).map(|_| sender.join(&mut receiver)));
    for _ in 0..2 {
        for _ in 0..3 {
            std::thread::sleep(Duration::from_millis(3));
            receiver.progress(true);
        }
        for &(here, there) in &ids {
            assert!(sender.send(here, b"h", b"").unwrap());
            assert!(receiver.progress(false));
            assert_eq!(receiver.heard.messages.pop().unwrap().0, there);
        }
    }
}

#[test]
fn a_sleeping_worker_is_woken_by_a_ring_that_it_had_stopped_polling() {
    let (mut sender, mut receiver) = (Worker::new(), Worker::new());
    let ids = Vec::from_iter((0..5).map(|_| sender.join(&mut receiver).0));
    for id in ids {
        for _ in 0..3 {
            std::thread::sleep(Duration::from_millis(3));
            receiver.progress(true);
        }
        wait_for(|| !receiver.progress(true) && receiver.interface().arm().unwrap());
        assert!(!receiver.is_readable_within(Duration::ZERO));
        assert!(sender.send(id, b"h", b"").unwrap());
        assert!(receiver.is_readable_within(Duration::ZERO));
    }
}

#[test]
fn a_disarmed_worker_is_woken_only_by_a_peer_that_has_long_been_quiet() {
    let (mut sender, mut receiver) = (Worker::new(), Worker::new());
    let (id, _) = sender.join(&mut receiver);
    assert!(sender.send(id, b"h", b"").unwrap());
    for (count, is_quiet) in (2..).zip([false, false, true]) {
        for pause in [0, 150].into_iter().take(1 + usize::from(is_quiet)) {
            std::thread::sleep(Duration::from_millis(pause));
            wait_for(|| !receiver.progress(true) && receiver.interface().arm().unwrap());
            receiver.interface().disarm();
        }
        assert!(sender.send(id, b"h", b"").unwrap());
        assert_eq!(receiver.is_readable_within(Duration::ZERO), is_quiet);
        assert!(receiver.progress(false));
        assert_eq!(receiver.heard.messages.len(), count);
    }
}

#[test]
fn sleeping_threads_lose_no_wake_up_whichever_has_membarrier() {
    const COUNT: usize = 4_000;
    for sides in [["true", "true"], ["true", "false"], ["false", "true"]] {
        let [mut sender, mut receiver] = sides.map(|on| Worker::with(&[("membarrier", on)]));
        let (id, _) = sender.join(&mut receiver);
        let payload = pattern(3, 20_000);
        std::thread::scope(|scope| {
            scope.spawn(|| receiver.until(|receiver| receiver.heard.messages.len() == COUNT));
            for index in 0..COUNT {
                let length = if index % 1000 < 900 {
                    index % 100
                } else {
                    payload.len()
                };
                sender.until(|sender| sender.send(id, b"h", &payload[..length]).unwrap());
            }
        });
    }
}

#[test]
fn long_payloads_come_by_the_short_table_and_their_room_is_returned_before_a_sleep() {
    let (mut sender, mut receiver) = (Worker::new(), Worker::new());
    let (id, _) = sender.join(&mut receiver);
    let payload = vec![7; 32 << 10];
    let sent = (0..)
        .take_while(|_| sender.send_short(id, &payload).unwrap())
        .count();
    while receiver.heard.messages.len() < sent {
        assert!(receiver.take());
    }
    // The last run's bytes were still lent, so their room is owed.
    assert!(!receiver.interface().arm().unwrap());
    receiver.progress(false);
    let again = (0..)
        .take_while(|_| sender.send_short(id, &payload).unwrap())
        .count();
    assert!(again >= sent, "{again} after {sent}");
}
