//! Descriptors, backlogs and memory.

use crate::child::{Child, alone, limit_descriptors};
use crate::strays::knock;
use crate::worker::{Worker, pattern, wait_for};
use polyrail_loader::abi::Status;
use polyrail_loader::driver::Allocation;
use std::fs::File;
use std::time::Duration;

#[test]
fn a_full_backlog_only_delays_a_connection() {
    let (mut sender, mut receiver) = (Worker::new(), Worker::new());
    while knock(&receiver).is_ok() {}
    let id = sender.connect(&receiver.address).unwrap();
    assert!(!sender.send(id, b"h", b"").unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| receiver.until(|receiver| receiver.heard.messages.len() == 1));
        sender.until(|sender| sender.send(id, b"h", b"").unwrap());
    });
    assert_eq!(receiver.heard.accepted.len(), 1);
}

#[test]
fn a_process_out_of_descriptors_uses_its_spares_and_then_says_so() {
    let mut child = Child::spawn(|parent| {
        limit_descriptors(64);
        let mut worker = Worker::new();
        let mut hoard = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
        let address = worker.address.clone();
        // SAFETY: no address is named.
        let allocation = unsafe { Allocation::new(&worker.transport, None, 1) };
        for error in [
            worker.connect(&address).unwrap_err(),
            allocation.unwrap_err(),
        ] {
            assert_eq!(error.status(), Status::EXHAUSTED);
            assert!(error.message().contains("ulimit -n"));
        }
        // Room for the socket, but not for the files that come over it.
        hoard.pop();
        parent.tell(&address);
        worker.until(|worker| worker.heard.messages.len() == 2);
    });
    let (mut peer, address) = (Worker::new(), child.channel.hear());
    let first = peer.connect(&address).unwrap();
    assert!(peer.send(first, b"h", b"").unwrap());
    let second = peer.connect(&address).unwrap();
    peer.until(|peer| !peer.heard.lost.is_empty());
    let (lost, reason) = peer.heard.lost.remove(0);
    assert!(lost == second && reason.contains("ulimit -n"), "{reason}");
    assert!(peer.send(first, b"h", b"").unwrap());
    child.finish();
}

#[test]
fn a_connection_takes_one_descriptor_on_each_side_until_either_ends_it() {
    alone(|| {
        let open = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let (mut near, mut far) = (Worker::new(), Worker::new());
        let before = open();
        let pairs = Vec::from_iter((0..20).map(|_| near.join(&mut far)));
        assert_eq!(open(), before + 40);
        pairs[..10].iter().for_each(|pair| near.disconnect(pair.0));
        pairs[10..].iter().for_each(|pair| far.disconnect(pair.1));
        for worker in [&mut near, &mut far] {
            worker.until(|worker| worker.heard.lost.len() == 10);
        }
        assert_eq!(open(), before);
        pairs[10..].iter().for_each(|pair| near.disconnect(pair.0));
        pairs[..10].iter().for_each(|pair| far.disconnect(pair.1));
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(!maps.contains("polyrail-connection"));
    });
}

/// The memory behind this process's connections, in KiB.
fn connection_memory() -> u64 {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let segments = maps.split("memfd:polyrail-connection").skip(1);
    let kib = segments.map(|segment| {
        let (_, rest) = segment.split_once("Pss:").unwrap();
        rest.split_whitespace()
            .next()
            .unwrap()
            .parse::<u64>()
            .unwrap()
    });
    kib.sum()
}

#[test]
fn a_window_grows_only_with_its_traffic_while_the_reader_keeps_up() {
    alone(|| {
        let (mut near, mut far) = (Worker::new(), Worker::new());
        let (id, _) = near.join(&mut far);
        let payload = pattern(7, 32 << 10);
        let [early, later] = [40, 1000].map(|count| {
            for _ in 0..count {
                assert!(near.send(id, b"h", &payload).unwrap());
                while far.progress(false) {}
                assert!(far.heard.messages.pop().unwrap().2 == payload);
            }
            connection_memory()
        });
        assert!(early <= 128 && later > 512, "{early} and {later} KiB");
    });
}

#[test]
fn a_connection_shrinks_to_its_rings_once_traffic_stops() {
    alone(|| {
        let mut workers = [Worker::new(), Worker::new()];
        let [near, far] = &mut workers;
        let ids = <[_; 2]>::from(near.join(far));
        let payload = pattern(6, 30_000);
        let rings = 48.max(rustix::param::page_size() as u64 / 1024);
        for _ in 0..2 {
            for (worker, id) in workers.iter_mut().zip(ids) {
                worker.fill(id, &payload);
                worker.fill(id, b"");
            }
            assert!(connection_memory() > 900);
            wait_for(|| {
                for worker in &mut workers {
                    if !worker.interface().arm().unwrap()
                        || worker.is_readable_within(Duration::ZERO)
                    {
                        worker.progress(true);
                    }
                }
                connection_memory() <= rings
            });
        }
        let messages = workers.iter().flat_map(|worker| &worker.heard.messages);
        assert!(
            messages
                .clone()
                .all(|message| message.2.is_empty() || message.2 == payload)
        );
        assert!(messages.count() > 60);
    });
}
