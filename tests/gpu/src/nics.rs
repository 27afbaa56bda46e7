//! GPUDirect, through simulated NICs that read and write the pages that were registered.

use crate::application::{Application, Kind};
use crate::cuda::{self, GRANULE, Handle};
use crate::gpu::pattern;
use crate::group::Group;
use crate::side::{at, contents, whole};
use crate::{Check, Needs};
use polyrail::{MemoryType, Permissions};

pub const CHECKS: &[Check] = &[
    ("nics.any_two_gpus", Needs::Double, any_two_gpus),
    ("nics.large_pool", Needs::Double, large_pool),
    ("nics.small_window", Needs::Double, small_window),
    ("nics.remapped", Needs::CudaDouble, remapped),
    ("nics.freed", Needs::Double, freed),
];

const LENGTH: usize = 256 << 10;

/// Each GPU has only its own NIC near it. A receiver that has no endpoint cannot dial.
fn any_two_gpus(module: &str) {
    let places = [Some(0), Some(1), Some(2), None];
    let ends = places.iter().flat_map(|&from| places.map(|to| [from, to]));
    for (gpus, connects_back) in ends.flat_map(|gpus| [(gpus, true), (gpus, false)]) {
        let mut group = Group::new(module, 2, &[0, 1, 2], &[]);
        let endpoint = group.connect(0, 1);
        if connects_back {
            group.connect(1, 0);
        }
        let [ours, theirs] = [0, 1].map(|end| {
            let side = &group.sides[end];
            let place = gpus[end].map_or(MemoryType::Host, |_| side.device());
            let all = Permissions::READ_WRITE;
            side.context
                .allocate_on(place, gpus[end], LENGTH, all)
                .unwrap()
        });
        let key = group.sides[0]
            .engine
            .remote_key(&theirs.packed_key())
            .unwrap();
        for (way, round) in ["send", "put", "get"]
            .into_iter()
            .flat_map(|way| [0, 1, 2].map(|it| (way, it)))
        {
            let (bytes, address) = (pattern(way.len() + 9 * round, LENGTH), key.address());
            let (source, target) = if way == "get" {
                (&theirs, &ours)
            } else {
                (&ours, &theirs)
            };
            source.write(0, &bytes).unwrap();
            target.write(0, &vec![0; LENGTH]).unwrap();
            let moved = group.moved_directly(|group| {
                if way == "send" {
                    return group.send((0, 1), endpoint, whole(&ours), whole(&theirs));
                }
                let cookie = group.sides[0].start(|engine, _, cookie| match way {
                    "put" => engine.put(endpoint, whole(&ours), address, &key, cookie),
                    _ => engine.get(endpoint, whole(&ours), address, &key, cookie),
                });
                group.wait(0, cookie);
                let flush =
                    group.sides[0].start(|engine, _, cookie| engine.flush(endpoint, cookie));
                group.wait(0, flush);
            });
            let case = format!("{way} {round} between {gpus:?}, {connects_back}");
            assert!(contents(target) == bytes, "{case}");
            // The first transfers show which rails are needed.
            assert!(round < 2 || moved == LENGTH, "{case} was staged");
            group.settle();
        }
    }
}

/// A pool of 70 GB is registered once with each of 2 NICs by each of 8 contexts.
fn large_pool(module: &str) {
    const POOL: usize = 70_000_000_000;
    const PEERS: usize = 7;
    const MESSAGE: usize = 32 << 10;
    let application = Application::start(module);
    let pool = application.allocate(Kind::Plain, POOL);
    let mut group = Group::new(
        module,
        1 + PEERS,
        &[0, 0],
        &[("rendezvous.threshold", "16k")],
    );
    let endpoints =
        Vec::from_iter((1..=PEERS).map(|peer| [group.connect(0, peer), group.connect(peer, 0)]));
    let place = |slot: usize| pool + slot % 64 * (POOL / 64);
    let exchange = |group: &mut Group, rounds: std::ops::Range<usize>| {
        for round in rounds {
            let (peer, back) = (round % PEERS, round / PEERS % 2);
            let ends = [(0, 1 + peer), (1 + peer, 0)][back];
            group.send(
                ends,
                endpoints[peer][back],
                at(place(round), MESSAGE),
                at(place(round + 1), MESSAGE),
            );
        }
    };
    for _ in 0..3 {
        exchange(&mut group, 0..2 * PEERS);
        group.settle();
    }
    assert_eq!(group.total(|it| it.registrations), 2 * (1 + PEERS));
    application.write(place(0), &pattern(0, MESSAGE));
    assert_eq!(
        group.moved_directly(|group| exchange(group, 0..10_000)),
        10_000 * MESSAGE
    );
    assert_eq!(group.total(|it| it.registrations), 2 * (1 + PEERS));
    assert!(application.read(place(10_000), MESSAGE) == pattern(0, MESSAGE));
}

/// A NIC that cannot take a whole pool still moves its buffers, each registered once.
fn small_window(module: &str) {
    let application = Application::start(module);
    let pool = application.allocate(Kind::Plain, 1 << 30);
    let mut group = Group::new(module, 2, &[0], &[("simrdma.dmabuf_limit", "8M")]);
    let (endpoint, mut counts) = (group.connect(0, 1), Vec::new());
    for round in 0..3 {
        for slot in 0..4 {
            let (source, bytes) = (pool + (slot << 27) + 12_345, pattern(round + slot, LENGTH));
            let target = source + (1 << 29);
            application.write(source, &bytes);
            let send = |group: &mut Group| {
                group.send((0, 1), endpoint, at(source, LENGTH), at(target, LENGTH))
            };
            assert_eq!(group.moved_directly(send), LENGTH);
            assert!(application.read(target, LENGTH) == bytes);
        }
        counts.push(group.total(|it| it.registrations));
    }
    assert_eq!(counts, [8; 3]);
}

/// Buffers start in a mapping that stays, and end in one that gets other pages.
fn remapped(module: &str) {
    let application = Application::start(module);
    let mut group = Group::new(module, 2, &[0], &[]);
    let endpoint = group.connect(0, 1);
    let ends = [(); 2].map(|()| cuda::allocate_virtual(2, GRANULE, Handle::None) + GRANULE);
    let [source, target] = ends.map(|second| second - LENGTH / 2);
    for (round, (moved, registrations)) in [(None, 2), (None, 2), (Some(0), 3), (Some(1), 4)]
        .into_iter()
        .enumerate()
    {
        if let Some(end) = moved {
            cuda::unmap(ends[end], GRANULE);
            cuda::map(ends[end], GRANULE, Handle::None);
        }
        application.write(source, &pattern(round, LENGTH));
        let send = |group: &mut Group| {
            group.send((0, 1), endpoint, at(source, LENGTH), at(target, LENGTH))
        };
        assert_eq!(group.moved_directly(send), LENGTH);
        assert!(
            application.read(target, LENGTH) == pattern(round, LENGTH),
            "old pages in round {round}"
        );
        assert_eq!(group.total(|it| it.registrations), registrations);
    }
}

fn freed(module: &str) {
    let application = Application::start(module);
    let mut group = Group::new(module, 2, &[0], &[]);
    let endpoint = group.connect(0, 1);
    for kind in application.kinds().into_iter().take(3) {
        let block = application.allocate(kind, GRANULE);
        let send = |group: &mut Group| {
            group.send(
                (0, 1),
                endpoint,
                at(block, LENGTH),
                at(block + LENGTH, LENGTH),
            )
        };
        assert_eq!(group.moved_directly(send), LENGTH);
        application.expect_back(kind, block, GRANULE);
    }
}
