//! Small operations allocate nothing once they are warm, in the host or in a plugin.

use polyrail::{
    ActiveMessage, ActiveOptions, Atomic, AtomicOp, Config, Context, Permissions, Request, Worker,
};
use std::alloc::{GlobalAlloc, Layout, System};
use std::time::{Duration, Instant};
use std::{cell::Cell, rc::Rc};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const ROUNDS: u64 = 3000;

/// A warm-up can miss a queue's deepest moment, so the best of a few runs counts.
fn assert_no_allocations(what: &str, mut round: impl FnMut()) {
    let counts = [(); 4].map(|()| {
        let before = ALLOCATIONS.get();
        (0..ROUNDS).for_each(|_| round());
        ALLOCATIONS.get() - before
    });
    assert!(counts.contains(&0), "{what}: {counts:?} in {ROUNDS} rounds");
}

fn until(workers: &[Worker; 2], mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(60));
        workers.iter().for_each(|worker| _ = worker.progress());
    }
}

fn finish<B: Send>(workers: &[Worker; 2], mut request: Request<B>) -> B {
    until(workers, || request.is_done());
    request.wait().unwrap().buffer
}

fn small_operations_allocate_nothing(transport: &str) {
    let mut config = Config::defaults();
    config.set("transports", transport).unwrap();
    config.set("devices", "memory,lo").unwrap();
    let context = Context::with_config(config).unwrap();
    let workers = &[(); 2].map(|()| Worker::new(&context).unwrap());
    let [near, far] = workers;
    let out = near.connect(far.address()).unwrap();
    let room = Cell::new(vec![0; 8]);

    assert_no_allocations("expected", || {
        let receive = far.receive(1, u64::MAX, room.take());
        finish(workers, out.send(1, "8 bytes."));
        room.set(finish(workers, receive));
    });
    assert_no_allocations("unexpected", || {
        finish(workers, out.send(1, "8 bytes."));
        until(workers, || far.probe(0, 0).is_some());
        room.set(finish(workers, far.receive(0, 0, room.take())));
    });

    let handled = Rc::new(Cell::new(false));
    let flag = handled.clone();
    far.on_message(1, 8, move |_: ActiveMessage| flag.set(true))
        .unwrap();
    assert_no_allocations("active", || {
        let options = ActiveOptions::default();
        finish(workers, out.send_active(1, b"head", "8 bytes.", options));
        until(workers, || handled.take());
    });

    let memory = context
        .register(vec![0; 8], Permissions::READ_WRITE)
        .unwrap();
    let key = near.remote_key(&memory.packed_key()).unwrap();
    assert_no_allocations("one-sided", || {
        finish(workers, out.put(&key, 0, "8 bytes."));
        finish(
            workers,
            out.fetch_atomic(&key, 0, Atomic::u64(AtomicOp::Add, 1)),
        );
        room.set(finish(workers, out.get(&key, 0, room.take())));
        finish(workers, out.flush());
    });
}

#[test]
fn over_shm() {
    small_operations_allocate_nothing("shm");
}

#[test]
fn over_tcp() {
    small_operations_allocate_nothing("tcp");
}
