//! Put, get, atomics, fence and flush.

use crate::rig::{Fabric, Rig, Site, assert_same, finish, pattern, progress_until};
use crate::tags::Words;
use polyrail::{
    Atomic, AtomicOp, ErrorKind, Memory, Packed, Permissions, RemoteKey, Request, Worker,
};

on_fabrics!(
    put_and_get_move_every_size,
    lists_and_packed_values_are_put_and_got,
    every_atomic_gives_the_earlier_value,
    a_fence_orders_a_small_put_after_a_large_one,
    a_get_does_not_see_a_later_write,
    a_flush_of_the_worker_covers_every_endpoint,
    bad_access_fails_at_the_initiator_and_writes_nothing,
    permissions_are_enforced,
    released_memory_cannot_be_reached,
);

/// Allocated and registered memory, which take different routes, each with its key.
fn regions(rig: &Rig, length: usize, permissions: Permissions) -> [(Memory, RemoteKey); 2] {
    let context = rig.far().context();
    let allocated = context.allocate(length, permissions);
    let registered = context.register(vec![0; length], permissions);
    [allocated.unwrap(), registered.unwrap()].map(|memory| {
        let key = rig.near.remote_key(&memory.packed_key()).unwrap();
        (memory, key)
    })
}

fn contents(memory: &Memory) -> Vec<u8> {
    let mut bytes = vec![0; memory.len()];
    memory.read(0, &mut bytes).unwrap();
    bytes
}

fn put_and_get_move_every_size(fabric: Fabric) {
    let rig = Rig::new(fabric);
    for size in rig.sizes() {
        for (memory, key) in regions(&rig, size + 16, Permissions::READ_WRITE) {
            let bytes = pattern(size as u64, size);
            rig.ok(rig.out.put(&key, 3, bytes.clone()));
            rig.ok(rig.out.flush());
            assert_same(&contents(&memory), &[&[0; 3], &*bytes, &[0; 13]].concat());

            memory.write(5, &pattern(9, size)).unwrap();
            let got = rig.ok(rig.out.get(&key, 5, vec![0; size]));
            assert_eq!(got.length, size);
            assert_same(&got.buffer, &pattern(9, size));
        }
    }
}

fn a_get_does_not_see_a_later_write(fabric: Fabric) {
    let rig = Rig::new(fabric);
    for size in [16, 300_000] {
        for (memory, key) in regions(&rig, size, Permissions::READ_WRITE) {
            memory.write(0, &pattern(1, size)).unwrap();
            let first = rig.out.get(&key, 0, vec![0; size]);
            let put = rig
                .out
                .put(&key, size - 1, vec![!pattern(1, size)[size - 1]]);
            let second = rig.out.get(&key, 0, vec![0; 8]);
            let add = rig.out.atomic(&key, 0, Atomic::u64(AtomicOp::Add, 1));
            assert_same(&rig.ok(first).buffer, &pattern(1, size));
            assert_same(&rig.ok(second).buffer, &pattern(1, size)[..8]);
            rig.ok(put);
            rig.ok(add);
            rig.ok(rig.out.flush());
        }
    }
}

fn lists_and_packed_values_are_put_and_got(fabric: Fabric) {
    let rig = Rig::new(fabric);
    for (memory, key) in regions(&rig, 400_000, Permissions::READ_WRITE) {
        let pieces = Vec::from_iter((0..20).map(|seed| pattern(seed, 20_000)));
        rig.ok(rig.out.put(&key, 0, pieces.clone()));
        rig.ok(rig.out.flush());
        assert_same(&contents(&memory), &pieces.concat());
        let got = rig.ok(rig.out.get(&key, 0, vec![vec![0; 50_000]; 8]));
        assert_same(&got.buffer.concat(), &pieces.concat());

        rig.ok(rig.out.put(&key, 8, Packed::new(Words(vec![1, 2, 3]))));
        rig.near.fence();
        let got = rig.ok(rig.out.get(&key, 12, Packed::new(Words(vec![0; 2]))));
        assert_eq!(got.buffer.into_inner(), Words(vec![2, 3]));
    }
}

fn every_atomic_gives_the_earlier_value(fabric: Fabric) {
    use AtomicOp::*;
    let rig = Rig::new(fabric);
    let steps = [
        (Swap, 0xf0, 0xf0),
        (Add, 0x0f, 0xff),
        (And, 0x3c, 0x3c),
        (Or, 0x81, 0xbd),
        (Xor, 0xff, 0x42),
        (CompareSwap(0x41), 1, 0x42),
        (CompareSwap(0x42), 7, 7),
        (Add, u64::MAX, 6),
    ];
    for (memory, key) in regions(&rig, 24, Permissions::READ_WRITE) {
        for (wide, fetch) in [(true, true), (true, false), (false, true), (false, false)] {
            memory.write(0, &[0; 24]).unwrap();
            let mut before = 0;
            for (op, operand, after) in steps {
                let atomic = match wide {
                    true => Atomic::u64(op, operand),
                    false => Atomic::u32(op, operand as u32),
                };
                if fetch {
                    assert_eq!(rig.ok(rig.out.fetch_atomic(&key, 8, atomic)).buffer, before);
                } else {
                    rig.ok(rig.out.atomic(&key, 8, atomic));
                    rig.ok(rig.out.flush());
                }
                let mut expected = [0; 24];
                match wide {
                    true => expected[8..16].copy_from_slice(&u64::to_ne_bytes(after)),
                    false => expected[8..12].copy_from_slice(&u32::to_ne_bytes(after as u32)),
                }
                assert_eq!(contents(&memory), expected, "{atomic:?}");
                before = after;
            }
        }
    }
}

fn a_fence_orders_a_small_put_after_a_large_one(fabric: Fabric) {
    const DATA: usize = 600_000;
    let rails = [("sim.devices", "2"), ("simrdma.devices", "2")];
    let rig = Rig::with(fabric, &rails);
    let flags = regions(&rig, 8, Permissions::READ_WRITE);
    let mut round = 0;
    for (data, data_key) in regions(&rig, DATA, Permissions::READ_WRITE) {
        for (flag, flag_key) in &flags {
            round += 1;
            drop(rig.out.put(&data_key, 0, pattern(round, DATA)));
            rig.near.fence();
            drop(rig.out.put(flag_key, 0, round.to_ne_bytes().to_vec()));
            rig.until(|| flag.load(0).unwrap() == round);
            assert_same(&contents(&data), &pattern(round, DATA));
        }
    }
}

fn a_flush_of_the_worker_covers_every_endpoint(fabric: Fabric) {
    let site = Site::new(fabric, &[]);
    let workers = [(); 4].map(|()| site.worker());
    let targets = Vec::from_iter(workers.iter().map(|target| {
        let memory = target
            .context()
            .register(vec![0; 99_000], Permissions::READ_WRITE);
        let memory = memory.unwrap();
        let key = workers[0].remote_key(&memory.packed_key()).unwrap();
        let endpoint = workers[0].connect(target.address()).unwrap();
        drop(endpoint.put(&key, 0, pattern(1, 99_000)));
        (memory, endpoint)
    }));
    finish(&workers.each_ref(), workers[0].flush()).unwrap();
    for (memory, _) in &targets {
        assert_same(&contents(memory), &pattern(1, 99_000));
    }
}

fn bad_access_fails_at_the_initiator_and_writes_nothing(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let add = Atomic::u64(AtomicOp::Add, 1);
    for (memory, key) in regions(&rig, 100, Permissions::READ_WRITE) {
        for (offset, length) in [(0, 101), (100, 1), (99, 2), (usize::MAX, 2), (1 << 63, 8)] {
            let put = rig.out.put(&key, offset, vec![1; length]);
            assert_eq!(rig.failure(put), ErrorKind::AccessDenied);
            let get = rig.out.get(&key, offset, vec![1; length]);
            assert_eq!(rig.failure(get), ErrorKind::AccessDenied);
        }
        for offset in [4, 9, 96, 104] {
            assert!(rig.end(rig.out.atomic(&key, offset, add)).is_err());
            assert!(rig.end(rig.out.fetch_atomic(&key, offset, add)).is_err());
        }
        rig.ok(rig.out.flush());
        assert_eq!(contents(&memory), [0; 100]);

        let packed = memory.packed_key();
        for place in 0..packed.len() {
            let mut damaged = packed.clone();
            damaged[place] ^= 0x10;
            assert!(rig.near.remote_key(&damaged).is_err(), "at byte {place}");
            assert!(rig.near.remote_key(&packed[..place]).is_err());
        }
    }
}

fn permissions_are_enforced(fabric: Fabric) {
    let rig = Rig::new(fabric);
    for (permissions, gets, puts) in [
        (Permissions::NONE, false, false),
        (Permissions::READ, true, false),
        (Permissions::WRITE, false, true),
    ] {
        for (memory, key) in regions(&rig, 8, permissions) {
            assert_eq!(rig.end(rig.out.get(&key, 0, vec![0; 8])).is_ok(), gets);
            assert_eq!(rig.end(rig.out.put(&key, 0, vec![1; 8])).is_ok(), puts);
            let add = rig.out.atomic(&key, 0, Atomic::u64(AtomicOp::Add, 1));
            assert_eq!(rig.failure(add), ErrorKind::AccessDenied);
            rig.ok(rig.out.flush());
            assert_eq!(contents(&memory), [u8::from(puts); 8]);
            assert!(key.direct_pointer().is_none());
        }
    }
}

fn released_memory_cannot_be_reached(fabric: Fabric) {
    // A write may end before it arrives, and is then refused by the flush.
    fn refusal<B: Send>(rig: &Rig, request: Request<B>) -> ErrorKind {
        match rig.end(request) {
            Ok(_) => rig.failure(rig.out.flush()),
            Err(failed) => failed.error.kind(),
        }
    }
    let rig = Rig::new(fabric);
    let add = Atomic::u64(AtomicOp::Add, 1);
    for (memory, key) in regions(&rig, 1 << 20, Permissions::READ_WRITE) {
        rig.ok(rig.out.get(&key, 0, vec![0; 8]));
        drop(memory);
        for size in [8, 1 << 20] {
            let get = rig.out.get(&key, 0, vec![0; size]);
            assert_eq!(rig.failure(get), ErrorKind::AccessDenied);
            let put = rig.out.put(&key, 0, vec![0; size]);
            assert_eq!(refusal(&rig, put), ErrorKind::AccessDenied);
            rig.round_trip();
            drop(rig.end(rig.out.flush()));
        }
        let fetch = rig.out.fetch_atomic(&key, 0, add);
        assert_eq!(rig.failure(fetch), ErrorKind::AccessDenied);
        let post = rig.out.atomic(&key, 0, add);
        assert_eq!(refusal(&rig, post), ErrorKind::AccessDenied);
        rig.round_trip();
    }
}

#[test]
fn a_local_peer_has_a_direct_pointer_to_allocated_memory() {
    let rig = Rig::new(Fabric::Shm);
    let [(allocated, key), (_registered, indirect)] = regions(&rig, 64, Permissions::READ_WRITE);
    // SAFETY: the key keeps 64 bytes mapped, and nothing else uses them now.
    unsafe { key.direct_pointer().unwrap().add(8).write_bytes(0x11, 8) };
    assert_eq!(allocated.load(8).unwrap(), 0x1111_1111_1111_1111);
    assert!(indirect.direct_pointer().is_none());
}

#[test]
fn memory_is_allocated_at_a_fixed_address() {
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        let rig = Rig::new(fabric);
        // SAFETY: the reservation is new, and the memory takes it over.
        let (place, memory) = unsafe {
            let (anywhere, none) = (std::ptr::null_mut(), ProtFlags::empty());
            let place = mmap_anonymous(anywhere, 1 << 16, none, MapFlags::PRIVATE).unwrap();
            let place = std::ptr::NonNull::new(place.cast::<u8>()).unwrap();
            let context = rig.far().context();
            assert!(
                context
                    .allocate_at(place.add(1), 8, Permissions::READ)
                    .is_err()
            );
            (
                place,
                context
                    .allocate_at(place, 1 << 16, Permissions::READ_WRITE)
                    .unwrap(),
            )
        };
        assert_eq!(memory.as_ptr(), place.as_ptr());
        let key = rig.near.remote_key(&memory.packed_key()).unwrap();
        rig.ok(rig.out.put(&key, 0, pattern(1, 1 << 16)));
        rig.ok(rig.out.flush());
        assert_same(&contents(&memory), &pattern(1, 1 << 16));
    }
}

#[test]
fn atomics_from_different_transports_are_atomic_together() {
    const EACH: u64 = 5000;
    let all = [
        ("transports", "shm,tcp,simrdma"),
        ("devices", "memory,lo,simrdma0"),
    ];
    let site = Site::new(Fabric::Shm, &[("simrdma.coherent", "false")]);
    let owner = Worker::new(&site.context_with(&all)).unwrap();
    let counter = owner
        .context()
        .allocate(8, Permissions::READ_WRITE)
        .unwrap();
    let (address, packed) = (owner.address(), counter.packed_key());
    let mut seen = std::thread::scope(|scope| {
        let threads = ["shm", "tcp", "simrdma"].map(|transport| {
            let context = site.context_with(&[all[1], ("transports", transport)]);
            let packed = &packed;
            scope.spawn(move || {
                let worker = Worker::new(&context).unwrap();
                let endpoint = worker.connect(address).unwrap();
                let key = worker.remote_key(packed).unwrap();
                let add = |_| endpoint.fetch_atomic(&key, 0, Atomic::u64(AtomicOp::Add, 1));
                let adds = Vec::from_iter((0..EACH).map(add));
                Vec::from_iter(
                    adds.into_iter()
                        .map(|add| finish(&[&worker], add).unwrap().buffer),
                )
            })
        });
        progress_until(&[&owner], || {
            threads.iter().all(|thread| thread.is_finished())
        });
        threads.map(|thread| thread.join().unwrap()).concat()
    });
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..3 * EACH));
}
