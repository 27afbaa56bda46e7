//! A message whose length and offsets need more than 32 bits.

use crate::rig::{EXACT, Fabric, LIMIT, Site, assert_same, pattern};
use polyrail::raw::{Buffer, Engine, Event, Started};
use std::{iter::repeat_n, time::Instant};

on_fabrics!([shm Shm, tcp Tcp] a_message_beyond_4_gib_arrives);

const PIECE: usize = 1 << 20;
const LENGTH: usize = (4 << 30) + 2 * PIECE;

/// The first piece, the second over and over, and the third. So 3 MiB stand for the whole.
fn stretched(bytes: &mut [u8]) -> Buffer {
    let start = bytes.as_mut_ptr();
    let pieces = [0]
        .into_iter()
        .chain(repeat_n(1, LENGTH / PIECE - 2))
        .chain([2]);
    // SAFETY: the test drops its engines before the bytes.
    unsafe { Buffer::gather(pieces.map(|index| (start.add(index * PIECE).cast_const(), PIECE))) }
}

fn a_message_beyond_4_gib_arrives(fabric: Fabric) {
    let (mut sent, mut received) = (pattern(1, 3 * PIECE), vec![0; 3 * PIECE]);
    let site = Site::new(fabric, &[]);
    let mut engines = [(); 2].map(|()| Engine::new(&site.context()).unwrap());
    let [near, far] = &mut engines;
    let endpoint = near.connect(far.address()).unwrap();
    for started in [
        far.receive(7, EXACT, stretched(&mut received), 0),
        near.send(endpoint, 7, stretched(&mut sent), 1),
    ] {
        assert!(matches!(started, Started::Pending(_)));
    }
    let (start, mut lengths) = (Instant::now(), [None; 2]);
    while lengths.contains(&None) {
        assert!(start.elapsed() < 4 * LIMIT, "it never arrived");
        for engine in &mut engines {
            engine.progress();
            if let Some(Event::Completed(ended)) = engine.next_event() {
                assert_eq!(ended.error, None);
                lengths[ended.cookie as usize] = Some(ended.outcome.length);
            }
        }
    }
    drop(engines);
    assert_eq!(lengths[0], Some(LENGTH));
    assert_same(&received, &sent);
}
