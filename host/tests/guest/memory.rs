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

#[test]
fn a_streamed_message_of_512_mib_needs_under_16_mib() {
    const LENGTH: usize = 512 << 20;

    /// Marks each piece with its place, and counts the marks that arrive.
    struct Marks(usize);

    impl polyrail::PackPieces for Marks {
        fn length(&self) -> usize {
            LENGTH
        }

        fn pack_piece(&mut self, offset: usize, piece: &mut [u8]) -> std::io::Result<()> {
            for place in (offset.next_multiple_of(4096)..offset + piece.len()).step_by(4096) {
                piece[place - offset] = (place >> 12) as u8;
            }
            Ok(())
        }
    }

    impl polyrail::UnpackPieces for Marks {
        fn capacity(&self) -> usize {
            LENGTH
        }

        fn unpack_piece(&mut self, offset: usize, piece: &[u8]) -> std::io::Result<()> {
            for place in (offset.next_multiple_of(4096)..offset + piece.len()).step_by(4096) {
                self.0 += usize::from(piece[place - offset] == (place >> 12) as u8);
            }
            Ok(())
        }
    }

    alone(|| {
        let context = context(&[]);
        let [near, far] = [(); 2].map(|()| Worker::new(&context).unwrap());
        let endpoint = near.connect(far.address()).unwrap();
        let mut flush = endpoint.flush();
        while !flush.is_done() {
            _ = near.progress() | far.progress();
        }
        allow(15 << 20);
        let mut send = endpoint.send(1, polyrail::Streamed::new(Marks(0)));
        let mut receive = far.receive(1, 0, polyrail::Streamed::new(Marks(0)));
        while !(send.is_done() && receive.is_done()) {
            _ = near.progress() | far.progress();
        }
        send.wait().unwrap();
        assert_eq!(receive.wait().unwrap().buffer.into_inner().0, LENGTH >> 12);
    });
}
