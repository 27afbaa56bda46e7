//! What arrives from another process that then makes no more calls.

use crate::peer::{Peer, sleep_for_good};
use crate::rig::{EXACT, Fabric, Rig, assert_same, finish, pattern, progress_until};
use polyrail::{Endpoint, Permissions, Worker};

on_fabrics!(
    [shm Shm, tcp Tcp]
    completed_sends_arrive_while_their_sender_sleeps,
    completed_sends_arrive_after_their_sender_exits,
    a_lone_send_travels_while_its_sender_computes,
    a_death_is_noticed_with_no_progress_call,
    a_message_can_be_longer_than_4_gib,
);

const SIZES: [usize; 6] = [0, 8, 1 << 20, 3000, 60_000, 1];

fn send_burst(endpoint: &Endpoint) {
    let sizes = (0..).zip(SIZES.repeat(20));
    let sends = Vec::from_iter(sizes.map(|(tag, size)| endpoint.send(tag, pattern(tag, size))));
    for send in sends {
        send.wait().unwrap();
    }
}

fn receive_burst(worker: &Worker) {
    for (tag, size) in (0..).zip(SIZES.repeat(20)) {
        let done = finish(&[worker], worker.receive(0, 0, vec![0; size])).unwrap();
        assert_same(&done.buffer, &pattern(tag, size));
    }
}

fn completed_sends_arrive_while_their_sender_sleeps(fabric: Fabric) {
    let (worker, mut peer) = Peer::start(fabric, |_worker, endpoint| {
        send_burst(&endpoint);
        sleep_for_good();
    });
    receive_burst(&worker);
    assert!(!peer.has_exited());
}

fn completed_sends_arrive_after_their_sender_exits(fabric: Fabric) {
    let (worker, mut peer) = Peer::start(fabric, |worker, endpoint| {
        send_burst(&endpoint);
        for tag in 0..3 {
            endpoint.send_blocking(tag, &pattern(tag, 8000)).unwrap();
        }
        drop(worker);
    });
    receive_burst(&worker);
    progress_until(&[&worker], || peer.has_exited());
    for tag in 0..3 {
        let done = finish(&[&worker], worker.receive(tag, EXACT, vec![0; 8000])).unwrap();
        assert_same(&done.buffer, &pattern(tag, 8000));
    }
    assert_eq!(worker.counters().failed_peers, 0);
}

fn a_lone_send_travels_while_its_sender_computes(fabric: Fabric) {
    let (worker, _peer) = Peer::start(fabric, |worker, endpoint| {
        endpoint.send_sync(1, "").wait().unwrap();
        worker.progress();
        let _unwatched = endpoint.send(2, "lone");
        sleep_for_good();
    });
    finish(&[&worker], worker.receive(1, EXACT, vec![0; 0])).unwrap();
    let done = finish(&[&worker], worker.receive(2, EXACT, vec![0; 4])).unwrap();
    assert_eq!(done.buffer, b"lone");
}

fn a_death_is_noticed_with_no_progress_call(fabric: Fabric) {
    let (worker, peer) = Peer::start(fabric, |_worker, endpoint| {
        endpoint.send_sync(1, "").wait().unwrap();
        sleep_for_good();
    });
    finish(&[&worker], worker.receive(1, EXACT, vec![0; 0])).unwrap();
    assert_eq!(worker.counters().failed_peers, 0);
    drop(peer);
    progress_until(&[], || {
        std::thread::sleep(std::time::Duration::from_millis(1));
        worker.counters().failed_peers == 1
    });
}

const BLOCK: usize = 4 << 20;
const BLOCKS: usize = 1026;
/// The blocks where an offset cut to 31 or 32 bits would show.
const MARKED: [usize; 7] = [0, 1, 511, 512, 1023, 1024, 1025];

/// Maps a long range in little memory: all blocks but the marked ones are the same pages.
fn thin_mapping() -> *mut u8 {
    use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};
    let pages = rustix::fs::memfd_create("block", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
    rustix::fs::ftruncate(&pages, BLOCK as u64).unwrap();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let (private, over) = (
        MapFlags::PRIVATE | MapFlags::NORESERVE,
        MapFlags::SHARED | MapFlags::FIXED,
    );
    // SAFETY: only parts of the new range are replaced.
    unsafe {
        let start = mmap_anonymous(std::ptr::null_mut(), BLOCKS * BLOCK, access, private).unwrap();
        for block in (0..BLOCKS).filter(|block| !MARKED.contains(block)) {
            mmap(start.add(block * BLOCK), BLOCK, access, over, &pages, 0).unwrap();
        }
        start.cast()
    }
}

fn a_message_can_be_longer_than_4_gib(fabric: Fabric) {
    let (rig, length) = (Rig::new(fabric), BLOCKS * BLOCK);
    let [source, target] = [&rig.near, rig.far()].map(|worker| {
        // SAFETY: the range stays mapped for good.
        unsafe {
            worker
                .context()
                .register_raw(thin_mapping(), length, Permissions::NONE)
        }
        .unwrap()
    });
    for block in MARKED {
        source
            .write(block * BLOCK, &pattern(block as u64, BLOCK))
            .unwrap();
    }
    let send = rig.out.send(1, source.window(0, length).unwrap());
    let receive = rig
        .far()
        .receive(1, EXACT, target.window(0, length).unwrap());
    assert_eq!(rig.ok(receive).length, length);
    rig.ok(send);
    let mut found = vec![0; BLOCK];
    for block in MARKED {
        target.read(block * BLOCK, &mut found).unwrap();
        assert_same(&found, &pattern(block as u64, BLOCK));
    }
}
