//! Descriptors follow live connections, not history or the number of regions.

use crate::{alone, context, limit};
use polyrail::{Address, Permissions, Worker};
use rustix::process::{Resource, getrlimit};
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

fn mappings() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.matches("polyrail-region").count()
}

#[test]
fn regions_and_their_keys_share_one_descriptor_and_stay_direct() {
    alone(|| {
        limit(Resource::Nofile, 1024);
        let (owner, peer) = (context(&[]), Worker::new(&context(&[])).unwrap());
        let before = open_descriptors();
        for (count, length, most_mappings) in [(20_000, 100, 4000), (1100, 300_000, 4400)] {
            let regions = Vec::from_iter((0..count).map(|_| {
                let memory = owner.allocate(length, Permissions::READ_WRITE).unwrap();
                (peer.remote_key(&memory.packed_key()).unwrap(), memory)
            }));
            assert_eq!(open_descriptors(), before + 1);
            assert!(mappings() <= most_mappings);
            for (number, (key, _)) in (1..).zip(&regions) {
                // SAFETY: the key maps the memory, which is page-aligned and has no other user.
                unsafe { key.direct_pointer().unwrap().cast::<u64>().write(number) };
            }
            for (number, (_, memory)) in (1..).zip(&regions) {
                assert_eq!(memory.load(0), Ok(number));
            }
        }
        assert_eq!((open_descriptors(), mappings()), (before, 0));
    });
}

/// Each side sends before it hears the other, as in an all-to-all, so each pair connects twice.
#[test]
fn one_worker_serves_260_peers_with_1024_descriptors() {
    const PEERS: u64 = 260;
    alone(|| {
        let context = context(&[]);
        let hub = Worker::new(&context).unwrap();
        let (mut near, mut far) = UnixStream::pair().unwrap();
        let length = hub.address().as_bytes().len();
        // SAFETY: the harness's other thread only waits, so it holds no lock.
        if unsafe { libc::fork() } == 0 {
            drop(near);
            let most = getrlimit(Resource::Nofile).maximum;
            limit(Resource::Nofile, most.unwrap());
            let context = crate::context(&[]);
            let peers = Vec::from_iter((0..PEERS).map(|tag| {
                let worker = Worker::new(&context).unwrap();
                let endpoint = worker.connect(hub.address()).unwrap();
                drop(endpoint.send(tag, "to the hub"));
                far.write_all(worker.address().as_bytes()).unwrap();
                (worker, endpoint)
            }));
            let _ = far.read(&mut [0]);
            far.set_nonblocking(true).unwrap();
            while far.read(&mut [0]).is_err() {
                peers.iter().for_each(|(worker, _)| _ = worker.progress());
            }
            // SAFETY: nothing needs cleaning up.
            unsafe { libc::_exit(0) };
        }
        drop(far);
        limit(Resource::Nofile, 1024);
        let before = open_descriptors();
        let sends = Vec::from_iter((0..PEERS).map(|_| {
            let mut address = vec![0; length];
            near.read_exact(&mut address).unwrap();
            let endpoint = hub
                .connect(&Address::from_bytes(&address).unwrap())
                .unwrap();
            (endpoint.send(0, "from the hub"), endpoint)
        }));
        near.write_all(&[0]).unwrap();
        for tag in 0..PEERS {
            let received = hub.receive(tag, u64::MAX, vec![0; 10]).wait().unwrap();
            assert_eq!(received.buffer, b"to the hub");
        }
        // A worker opens a few more when it first sleeps.
        assert!(open_descriptors() <= before + 2 * PEERS as usize + 8);
        for (send, endpoint) in sends {
            send.wait().unwrap();
            endpoint.flush().wait().unwrap();
        }
        drop(near);
    });
}
