//! Windows and copies on the same bytes of a memory.

use polyrail::{
    Atomic, AtomicOp, Config, Context, Endpoint, ErrorKind, Memory, Permissions, Request, Worker,
};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// Long enough that a send to the worker itself reads its window in place.
const LENGTH: usize = 1 << 16;
const EXACT: u64 = u64::MAX;

/// A worker, an endpoint to itself, and a memory of two halves.
fn rig() -> (Worker, Endpoint, Memory) {
    let mut config = Config::defaults();
    config.set("transports", "shm").unwrap();
    let context = Context::with_config(config).unwrap();
    let worker = Worker::new(&context).unwrap();
    let endpoint = worker.connect(worker.address()).unwrap();
    let bytes = [pattern(), vec![0; LENGTH]].concat();
    let memory = context.register(bytes, Permissions::READ_WRITE).unwrap();
    (worker, endpoint, memory)
}

fn pattern() -> Vec<u8> {
    Vec::from_iter((0..LENGTH).map(|index| (index % 251) as u8))
}

#[track_caller]
fn succeed<B: Send>(mut request: Request<B>) -> B {
    assert!(request.wait_at_most(Duration::from_secs(120)));
    request.wait().unwrap().buffer
}

#[track_caller]
fn assert_refused<B: Send>(mut request: Request<B>) {
    assert!(request.wait_at_most(Duration::from_secs(5)));
    let failed = request.wait().map(drop).unwrap_err();
    assert_eq!(failed.error.kind(), ErrorKind::InvalidArgument);
    assert!(failed.error.to_string().contains("overlap"));
    assert!(failed.buffer.is_some());
}

#[test]
fn a_window_that_is_being_received_into_cannot_be_sent() {
    let (worker, endpoint, memory) = rig();
    let window = memory.window(0, LENGTH).unwrap();
    let receive = worker.receive(7, EXACT, window.clone());
    assert_refused(endpoint.send(7, window.clone()));
    assert_refused(worker.receive(8, EXACT, memory.window(LENGTH - 1, 2).unwrap()));
    succeed(endpoint.send(7, memory.window(LENGTH, LENGTH).unwrap()));
    succeed(receive);
    let receive = worker.receive(7, EXACT, vec![1; LENGTH]);
    succeed(endpoint.send(7, window));
    assert_eq!(succeed(receive), [0; LENGTH]);
}

#[test]
fn many_sends_share_a_window_and_keep_writers_out() {
    let (worker, endpoint, memory) = rig();
    let window = memory.window(0, LENGTH).unwrap();
    let sends = [1, 2, 3].map(|tag| endpoint.send_sync(tag, window.clone()));
    memory.read(0, &mut [0; 8]).unwrap();
    memory.load(0).unwrap();
    for (tag, send) in (1..).zip(sends) {
        assert_refused(worker.receive(tag, EXACT, window.clone()));
        assert!(memory.write(LENGTH - 1, &[0]).is_err());
        assert!(memory.atomic(0, Atomic::u64(AtomicOp::Add, 1)).is_err());
        let received = succeed(worker.receive(tag, EXACT, vec![0; LENGTH]));
        assert!(received == pattern());
        succeed(send);
    }
    memory.write(0, &[0]).unwrap();
}

#[test]
fn a_window_is_free_when_its_request_ends_whether_or_not_that_is_seen() {
    let (worker, endpoint, memory) = rig();
    let window = memory.window(0, 8).unwrap();
    let unseen = worker.receive(1, EXACT, window.clone());
    assert!(memory.read(7, &mut [0]).is_err() && memory.load(0).is_err());
    succeed(endpoint.send_sync(1, "12345678"));
    assert_eq!(memory.load(0), Ok(u64::from_ne_bytes(*b"12345678")));
    drop(unseen);

    // A dropped receive is cancelled, but a dropped send goes on.
    drop(worker.receive(2, EXACT, window.clone()));
    drop(endpoint.send_sync(2, window));
    assert!(memory.write(0, &[0]).is_err());
    assert_eq!(succeed(worker.receive(2, EXACT, vec![0; 8])), b"12345678");
    while worker.progress() {}
    memory.write(0, &[0]).unwrap();
}

#[test]
fn a_put_or_get_cannot_overlap_itself() {
    let (worker, endpoint, memory) = rig();
    let key = worker.remote_key(&memory.packed_key()).unwrap();
    let window = memory.window(0, LENGTH).unwrap();
    assert_refused(endpoint.put(&key, LENGTH - 1, window.clone()));
    assert_refused(endpoint.get(&key, 1, window.clone()));
    succeed(endpoint.put(&key, LENGTH, window));
    succeed(endpoint.flush());
    let mut copy = vec![0; LENGTH];
    memory.read(LENGTH, &mut copy).unwrap();
    assert!(copy == pattern());
}

#[test]
fn copies_from_several_threads_take_turns() {
    let ((.., memory), done) = (rig(), AtomicBool::new(false));
    memory.write(0, &[0; LENGTH]).unwrap();
    let is_whole = std::thread::scope(|scope| {
        for value in [1, 2] {
            let (memory, done, bytes) = (&memory, &done, vec![value; LENGTH]);
            scope.spawn(move || {
                while !done.load(Relaxed) {
                    memory.write(0, &bytes).unwrap();
                }
            });
        }
        let (mut seen, mut changes, mut is_whole) = (vec![0; LENGTH], 0, true);
        while is_whole && changes < 50 {
            let before = seen[0];
            is_whole = memory.read(0, &mut seen).is_ok() && seen[1..] == seen[..LENGTH - 1];
            changes += usize::from(seen[0] != before);
        }
        done.store(true, Relaxed);
        is_whole
    });
    assert!(is_whole);
}
