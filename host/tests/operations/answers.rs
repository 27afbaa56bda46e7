//! Requests that a short message answers, on a warm connection, where they take the fewest steps.

use crate::rig::{EXACT, Fabric, Rig, assert_same, pattern};
use polyrail::{Atomic, AtomicOp, ErrorKind, Memory, Permissions, RemoteKey};

const LENGTH: usize = 16 << 10;

/// With memory that only messages reach, and with records to spare.
fn warm_rig() -> (Rig, Memory, RemoteKey) {
    let rig = Rig::with(Fabric::Shm, &[("progress.background", "false")]);
    let memory = (rig.far().context()).register(pattern(1, LENGTH), Permissions::READ_WRITE);
    let memory = memory.unwrap();
    let key = rig.near.remote_key(&memory.packed_key()).unwrap();
    rig.round_trip();
    let gets = Vec::from_iter((0..64).map(|_| rig.out.get(&key, 0, vec![0; 8])));
    gets.into_iter().for_each(|get| drop(rig.ok(get)));
    (rig, memory, key)
}

#[test]
fn answers_that_find_no_room_all_arrive_with_their_own_bytes() {
    let (rig, _memory, key) = warm_rig();
    let (contents, mut random) = (pattern(1, LENGTH), fastrand::Rng::with_seed(1));
    let mut gets = Vec::new();
    // Only the owner is polled, so its answers fill the ring and then the window.
    for count in 0..3000 {
        let most = [40, 1500, 8 << 10][count % 3];
        let (offset, length) = (random.usize(..8 << 10), random.usize(1..=most));
        gets.push((offset, rig.out.get(&key, offset, vec![0; length])));
        if random.u8(..8) == 0 {
            rig.far().progress();
        }
    }
    for (offset, get) in gets {
        let found = rig.ok(get).buffer;
        assert_same(&found, &contents[offset..][..found.len()]);
    }
}

#[test]
fn a_late_answer_does_not_end_the_operation_that_took_over_its_record() {
    let (rig, _memory, key) = warm_rig();
    let mut cancelled = rig.out.get(&key, 0, vec![0; 8]);
    cancelled.cancel();
    assert_eq!(
        cancelled.wait().unwrap_err().error.kind(),
        ErrorKind::Cancelled
    );
    let next = rig.out.get(&key, 8, vec![0; 8]);
    assert_same(&rig.ok(next).buffer, &pattern(1, LENGTH)[8..16]);
}

#[test]
fn a_flush_behind_a_cancelled_one_still_waits_for_its_own_put() {
    let (rig, memory, key) = warm_rig();
    rig.ok(rig.out.put(&key, 0, vec![1; 8]));
    rig.out.flush().cancel();
    rig.far().progress();
    let _put = rig.out.put(&key, 0, vec![2; 8]);
    let mut flush = rig.out.flush();
    (0..100).for_each(|_| _ = rig.near.progress());
    assert!(!flush.is_done());
    rig.ok(flush);
    let mut found = [0; 8];
    memory.read(0, &mut found).unwrap();
    assert_eq!(found, [2; 8]);
}

#[test]
fn a_flush_of_one_put_reports_that_it_was_refused() {
    let (rig, memory, key) = warm_rig();
    drop(memory);
    rig.ok(rig.out.put(&key, 0, vec![1; 8]));
    assert_eq!(rig.failure(rig.out.flush()), ErrorKind::AccessDenied);
    rig.ok(rig.out.flush());
}

#[test]
fn a_close_waits_for_requests_that_were_never_listed_and_a_forced_one_ends_them() {
    for is_forced in [false, true] {
        let (rig, _memory, key) = warm_rig();
        let endpoint = rig.near.connect(rig.far().address()).unwrap();
        let get = endpoint.get(&key, 0, vec![0; 8]);
        let atomic = endpoint.fetch_atomic(&key, 64, Atomic::u64(AtomicOp::Or, 0));
        let synchronous = endpoint.send_sync(1, "");
        if is_forced {
            endpoint.close_by_force();
            let kinds = [
                rig.failure(get),
                rig.failure(atomic),
                rig.failure(synchronous),
            ];
            assert_eq!(kinds, [ErrorKind::Cancelled; 3]);
            continue;
        }
        let mut close = endpoint.close();
        rig.ok(get);
        rig.ok(atomic);
        rig.round_trip();
        assert!(!close.is_done());
        rig.ok(rig.far().receive(1, EXACT, vec![0; 0]));
        rig.ok(synchronous);
        rig.ok(close);
    }
}
