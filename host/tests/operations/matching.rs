//! Matching compared with a model that searches two lists.

use crate::rig::{Fabric, Rig};
use polyrail::{ErrorKind, Request};

struct Posted {
    tag: u64,
    mask: u64,
    request: Request<Vec<u8>>,
}

fn number(rig: &Rig, request: Request<Vec<u8>>) -> u64 {
    u64::from_ne_bytes(rig.ok(request).buffer.try_into().unwrap())
}

#[test]
fn matching_agrees_with_a_naive_model() {
    for seed in 0..24 {
        let rig = Rig::new([Fabric::Loopback, Fabric::Shm][seed as usize % 2]);
        let mut random = fastrand::Rng::with_seed(seed);
        let masks = Vec::from_iter((0..1 + seed).map(|_| random.u64(..256) | random.u64(..256)));
        let (mut posted, mut waiting) = (Vec::<Posted>::new(), Vec::<(u64, u64)>::new());
        let mut send_share = 0;
        for serial in 0..1500_u64 {
            // Long runs of one kind let the queues grow until they are indexed.
            if serial % 150 == 0 {
                send_share = random.choice([5, 50, 95]).unwrap();
            }
            let (tag, mask) = (random.u64(..256), *random.choice(&masks).unwrap());
            if random.u8(..100) < send_share {
                let held = rig.far().counters().unexpected_bytes;
                rig.ok(rig.out.send(tag, serial.to_ne_bytes().to_vec()));
                let matches = |receive: &Posted| (tag ^ receive.tag) & receive.mask == 0;
                match posted.iter().position(matches) {
                    Some(place) => assert_eq!(number(&rig, posted.remove(place).request), serial),
                    None => {
                        waiting.push((tag, serial));
                        rig.until(|| rig.far().counters().unexpected_bytes > held);
                    }
                }
                continue;
            }
            let place = waiting.iter().position(|held| (held.0 ^ tag) & mask == 0);
            let probed = rig.far().probe(tag, mask).map(|found| found.tag);
            assert_eq!(probed, place.map(|place| waiting[place].0), "seed {seed}");
            if random.u8(..10) == 0 && !posted.is_empty() {
                let mut request = posted.remove(random.usize(..posted.len())).request;
                request.cancel();
                assert_eq!(rig.failure(request), ErrorKind::Cancelled);
                continue;
            }
            let request = match random.bool().then(|| rig.far().claim(tag, mask)).flatten() {
                Some(message) => message.receive(vec![0; 8]),
                None => rig.far().receive(tag, mask, vec![0; 8]),
            };
            match place {
                Some(place) => assert_eq!(number(&rig, request), waiting.remove(place).1),
                None => posted.push(Posted { tag, mask, request }),
            }
        }
        assert!(posted.iter_mut().all(|receive| !receive.request.is_done()));
    }
}
