//! Batches, split frames and foreign bytes.

use crate::node::{IN, MIB, NOW, Node, OUT, payload, until};
use polyrail_loader::abi::{ConnectionId, SendFlags};
use polyrail_loader::driver::Posted;
use std::alloc::{GlobalAlloc, Layout, System};
use std::{cell::Cell, io::Write};

fn frame(header: &[u8], payload_len: u32, payload: &[u8]) -> Vec<u8> {
    let start = [0xb7, b'P', 1, header.len() as u8];
    [&start, &payload_len.to_le_bytes(), header, payload].concat()
}

#[test]
fn a_batch_waits_for_progress_or_for_an_urgent_send() {
    let (mut a, mut b) = Node::pair();
    for _ in 0..10 {
        assert_eq!(a.send(OUT, 8, SendFlags::MAY_BATCH), Posted::Pending);
    }
    assert!(b.progress().messages.is_empty());
    assert!(!a.interface.arm().unwrap());
    a.send(OUT, 8, NOW);
    until(|| b.progress().messages.len() == 11);
    a.send(OUT, 8, SendFlags::MAY_BATCH);
    assert_eq!(a.progress().completed, 12);
    until(|| b.progress().messages.len() == 12);
}

#[test]
fn a_long_batch_leaves_without_progress() {
    for length in [8, 1025, 100_000] {
        let (mut a, mut b) = Node::pair();
        for _ in 0..2000 {
            a.send(OUT, length, SendFlags::MAY_BATCH);
        }
        until(|| !b.progress().messages.is_empty());
    }
}

#[test]
fn mixed_sizes_survive_short_writes_and_reads() {
    let small_sockets = [("socket_buffer", "64k")];
    let [mut a, mut b] = [(); 2].map(|()| Node::open("lo", &small_sockets).unwrap());
    a.connect(&mut b);
    let mut random = fastrand::Rng::with_seed(1);
    let lengths = Vec::from_iter((0..600).map(|_| random.usize(..=MIB) >> random.u8(..21)));
    let mut sent = 0;
    until(|| {
        while let Some(&length) = lengths.get(sent)
            && a.send(OUT, length, SendFlags(random.u32(..8).min(1))) != Posted::WouldBlock
        {
            sent += 1;
        }
        a.progress();
        b.record.has_enough = random.bool();
        b.progress().messages.len() == lengths.len()
    });
    for ((header, bytes), length) in b.record.messages.iter().zip(lengths) {
        assert!(header == b"head" && bytes == payload(length));
    }
}

#[test]
fn a_frame_may_arrive_a_byte_at_a_time() {
    let mut node = Node::loopback();
    let mut stranger = node.stranger();
    for byte in frame(&[9; 64], 3, b"abc").repeat(2) {
        stranger.write_all(&[byte]).unwrap();
        node.progress();
    }
    until(|| node.progress().messages.len() == 2);
    assert_eq!(node.record.messages, vec![(vec![9; 64], b"abc".into()); 2]);
}

#[test]
fn the_rest_of_a_payload_is_dropped_when_its_place_is_short() {
    let (mut a, mut b) = Node::pair();
    b.record.most_placed = Some(20_000);
    a.send(OUT, MIB, NOW);
    until(|| {
        a.progress();
        !b.progress().messages.is_empty()
    });
    assert!(b.record.messages.pop().unwrap().1 == payload(20_000));
    a.pass(&mut b, 5);
}

#[test]
fn messages_that_were_put_off_keep_the_worker_awake() {
    let mut node = Node::loopback();
    node.record.has_enough = true;
    let mut stranger = node.stranger();
    stranger.write_all(&frame(b"h", 0, b"").repeat(3)).unwrap();
    until(|| !node.progress().messages.is_empty());
    for count in 2..=3 {
        assert!(!node.interface.arm().unwrap());
        assert_eq!(node.progress().messages.len(), count);
    }
}

#[test]
fn a_connection_that_was_read_directly_still_wakes_the_worker() {
    let (mut a, mut b) = Node::pair();
    for _ in 0..1000 {
        b.progress();
    }
    until(|| {
        b.progress();
        b.interface.arm().unwrap()
    });
    a.send(OUT, 8, NOW);
    until(|| {
        let has_work = !b.interface.arm().unwrap();
        assert!(b.record.messages.is_empty());
        has_work
    });
    until(|| b.sleep_and_progress().messages.len() == 1);
}

#[test]
fn foreign_bytes_fail_only_their_connection() {
    let (mut a, mut b) = Node::pair();
    let cases = [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "framing"),
        (b"\n".to_vec(), "framing"),
        (frame(b"", 0, b""), "out of range"),
        (frame(&[0; 65], 0, b""), "out of range"),
        (frame(b"h", MIB as u32 + 1, b""), "out of range"),
    ];
    for (id, (bytes, cause)) in (2..).zip(cases) {
        let mut stranger = b.stranger();
        stranger.write_all(&bytes).unwrap();
        until(|| !b.progress().lost.is_empty());
        let (lost, reason) = b.record.lost.pop().unwrap();
        assert!(
            lost == ConnectionId(id) && reason.contains(cause),
            "{reason}"
        );
        assert!(b.record.messages.is_empty());
        a.pass(&mut b, 100);
    }
    assert!(b.record.lost.is_empty());
}

#[test]
fn a_payload_that_is_cut_short_fails() {
    let mut node = Node::loopback();
    node.stranger().write_all(&frame(b"h", 9, b"abc")).unwrap();
    until(|| !node.progress().lost.is_empty());
    node.interface.disconnect(IN, &mut node.record);
    assert_eq!((node.record.failed, node.record.messages.len()), (1, 0));
}

struct Counting;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

// SAFETY: every call goes to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, data: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(data, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_warm_sender_does_not_allocate() {
    let (mut a, mut b) = Node::pair();
    let counts = [(); 20].map(|()| {
        let before = ALLOCATIONS.get();
        a.send(OUT, 8, NOW);
        for length in [8, 2000, 8, 8, 2000, 2000, 8, 2000] {
            a.send(OUT, length, SendFlags::MAY_BATCH);
        }
        a.progress();
        let count = ALLOCATIONS.get() - before;
        until(|| b.progress().messages.len() == 9);
        b.record.messages.clear();
        count
    });
    assert_eq!(counts[1..], [0; 19]);
}
