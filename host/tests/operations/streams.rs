//! Streams of bytes.

use crate::rig::{Fabric, Rig, assert_same, pattern};

on_fabrics!(
    [shm Shm, tcp Tcp, minimal Minimal, rdma Rdma]
    a_full_receive_waits_at_every_size,
    bytes_keep_their_order_however_they_are_cut,
    each_pair_of_endpoints_has_its_own_stream,
);

fn a_full_receive_waits_at_every_size(fabric: Fabric) {
    let rig = Rig::new(fabric);
    for size in rig.sizes().into_iter().filter(|&size| size > 0) {
        let bytes = pattern(1, size);
        let mut receive = rig.back.receive_stream_exact(vec![0; size]);
        rig.ok(rig.out.send_stream(bytes[..size - 1].to_vec()));
        rig.round_trip();
        assert!(!receive.is_done());
        rig.ok(rig.out.send_stream(bytes[size - 1..].to_vec()));
        assert_same(&rig.ok(receive).buffer, &bytes);
    }
}

fn bytes_keep_their_order_however_they_are_cut(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let mut random = fastrand::Rng::with_seed(5);
    let (bytes, mut found) = (pattern(2, 3 << 20), Vec::new());
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        let length = random.usize(..1 << random.clone().usize(1..18));
        let piece = rest.split_off(..length.min(rest.len())).unwrap();
        drop(rig.out.send_stream(piece.to_vec()));
    }
    while found.len() < bytes.len() {
        let room = vec![0; random.usize(1..90_000).min(bytes.len() - found.len())];
        let done = match random.u8(..3) {
            0 => rig.ok(rig.back.receive_stream(room)),
            1 => rig.ok(rig.back.receive_stream_exact(room)),
            _ => {
                let chunk = rig.back.take_stream_chunk().unwrap();
                found.extend_from_slice(chunk.as_deref().unwrap_or_default());
                continue;
            }
        };
        assert!(done.length > 0);
        found.extend_from_slice(&done.buffer[..done.length]);
    }
    assert_same(&found, &bytes);
    assert_eq!(rig.far().counters().unexpected_bytes, 0);
}

fn each_pair_of_endpoints_has_its_own_stream(fabric: Fabric) {
    let rig = Rig::new(fabric);
    let pairs = [(); 3].map(|()| {
        let out = rig.near.connect(rig.far().address()).unwrap();
        (out, rig.far().connect(rig.near.address()).unwrap())
    });
    assert!(rig.far().next_ready_stream().is_none());
    for (index, text) in [(2, "two"), (0, "zero")] {
        let (out, back) = &pairs[index];
        rig.ok(out.send_stream(text));
        let mut ready = None;
        rig.until(|| {
            ready = rig.far().next_ready_stream();
            ready.is_some()
        });
        assert_eq!(ready.unwrap().id(), back.id());
        assert!(pairs[1].1.take_stream_chunk().unwrap().is_none());
        assert_eq!(
            *back.take_stream_chunk().unwrap().unwrap(),
            *text.as_bytes()
        );
    }
}

#[test]
fn an_endpoint_to_its_own_worker_reads_what_it_wrote() {
    let rig = Rig::new(Fabric::Loopback);
    for size in rig.sizes().into_iter().filter(|&size| size > 0) {
        drop(rig.out.send_stream(pattern(1, size)));
        let done = rig.ok(rig.out.receive_stream_exact(vec![0; size]));
        assert_same(&done.buffer, &pattern(1, size));
        assert!(rig.back.take_stream_chunk().unwrap().is_none());
    }
}
