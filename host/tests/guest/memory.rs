//! Running out of memory is an error.

use crate::{alone, context};
use polyrail::raw::Buffer;
use polyrail::{ErrorKind, Packed, Permissions, Result, Unpack, Worker};
use rustix::process::{Resource, Rlimit, setrlimit};

/// Lets the process grow by this many bytes.
fn allow(bytes: u64) {
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: u64 = sizes.split(' ').next().unwrap().parse().unwrap();
    let (current, maximum) = (
        Some(pages * rustix::param::page_size() as u64 + bytes),
        None,
    );
    setrlimit(Resource::As, Rlimit { current, maximum }).unwrap();
}

/// Makes things until that fails, and checks that it works again once they are gone.
fn exhaust<T>(mut make: impl FnMut() -> Result<T>) {
    let mut made = Vec::with_capacity(1 << 20);
    allow(8 << 20);
    let error = loop {
        match make() {
            Ok(thing) => made.push(thing),
            Err(error) => break error,
        }
    };
    assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
    assert!(error.to_string().contains("ulimit -v"), "{error}");
    assert!(made.len() > 100, "it made only {}", made.len());
    made.clear();
    make().unwrap();
}

#[test]
fn too_many_allocations_fail() {
    alone(|| {
        let context = context(&[]);
        exhaust(|| context.allocate(1, Permissions::READ_WRITE));
    });
}

#[test]
fn too_many_registrations_fail() {
    alone(|| {
        let context = context(&[]);
        exhaust(|| context.register(vec![0; 8], Permissions::READ));
    });
}

#[test]
fn too_many_keys_fail() {
    alone(|| {
        let context = context(&[]);
        let memory = context.allocate(1, Permissions::READ_WRITE).unwrap();
        let (worker, key) = (Worker::new(&context).unwrap(), memory.packed_key());
        exhaust(|| worker.remote_key(&key));
    });
}

#[test]
fn a_buffer_that_needs_too_much_fails_its_request() {
    struct Greedy;

    impl Unpack for Greedy {
        fn capacity(&self) -> usize {
            1 << 30
        }

        fn unpack(&mut self, _: &[u8]) {}
    }

    alone(|| {
        let context = context(&[]);
        let (worker, list) = (Worker::new(&context).unwrap(), vec![vec![0]; 500_000]);
        let mut bytes = vec![0_u8; 64 << 20];
        let quarters = [0, 1, 2, 3].map(|index| bytes.as_mut_ptr().wrapping_add(index << 24));
        // SAFETY: the pieces are distinct parts of the bytes.
        let halves = |first: usize| unsafe {
            Buffer::gather([first, first + 2].map(|it| (quarters[it].cast_const(), 1 << 24)))
        };
        allow(4 << 20);
        for error in [
            worker
                .receive(1, 0, Packed::new(Greedy))
                .wait()
                .err()
                .unwrap()
                .error,
            worker.receive(1, 0, list).wait().err().unwrap().error,
            context.copy(halves(0), halves(1)).unwrap_err(),
        ] {
            assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
        }
    });
}
