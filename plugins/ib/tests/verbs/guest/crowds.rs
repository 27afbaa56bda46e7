//! One worker and many peers.

use super::rig::*;
use super::spy::{self, Count};
use super::until;
use polyrail::Permissions;

fn on(transport: &str, device: &str, settings: &[(&str, &str)]) -> Side {
    Side::new(&[&[("transports", transport), ("devices", device)], settings].concat())
}

fn run_until_ended(hub: &mut Side, spokes: &mut [Side], counts: [usize; 2]) {
    until("every operation", || {
        hub.turn();
        spokes.iter_mut().for_each(Side::turn);
        hub.ended.len() == counts[0] && spokes.iter().all(|it| it.ended.len() == counts[1])
    });
    let sides = spokes.iter_mut().chain([hub]);
    sides.for_each(|it| it.ended.drain(..).for_each(|it| _ = succeeded(it)));
}

/// The hub reads from each peer and each peer from the hub, through two pairs in each direction.
#[test]
#[ignore = "runs in the VM"]
fn ud_does_rdma_with_more_peers_than_it_has_queue_pairs() {
    let most = spy::most_pairs(rdma_with_six_peers);
    assert!((2..=4).contains(&most), "{most}");
}

fn rdma_with_six_peers() {
    const PEERS: usize = 6;
    const LENGTH: usize = MIB / 4;
    let mut hub = on("ud", "rxe0:1", &[("ib.pairs", "2")]);
    let mut spokes = [(); PEERS].map(|()| on("ud", "rxe1:1", &[]));
    let outward = spokes
        .each_ref()
        .map(|it| hub.engine.connect(&it.address()).unwrap());
    let inward = spokes
        .each_mut()
        .map(|it| it.engine.connect(&hub.address()).unwrap());
    let mut pages = [(); PEERS].map(|()| [LENGTH; 3].map(Pages::zeroed));
    for round in 0..2 {
        let [reads] = spy::during([Count::Reads], || {
            for (index, [source, here, there]) in pages.iter_mut().enumerate() {
                source
                    .bytes()
                    .copy_from_slice(pattern(round + index, LENGTH));
                hub.start(|it| it.receive(index as u64, !0, here.lend(), 0));
                hub.start(|it| it.send(outward[index], 0, source.lend(), 0));
                spokes[index].start(|it| it.receive(0, !0, there.lend(), 0));
                spokes[index].start(|it| it.send(inward[index], index as u64, source.lend(), 0));
            }
            run_until_ended(&mut hub, &mut spokes, [2 * PEERS, 2]);
        });
        assert_eq!(reads, 2 * PEERS as u64);
        for (index, [_, here, there]) in pages.iter_mut().enumerate() {
            here.assert_holds(pattern(round + index, LENGTH));
            there.assert_holds(pattern(round + index, LENGTH));
        }
    }

    // Short puts are not worth another peer's pair, and go as messages where they have none.
    let memories =
        (spokes.each_ref()).map(|it| it.engine.context().allocate(8, Permissions::WRITE).unwrap());
    let [made] = spy::during([Count::Pairs], || {
        for (memory, &peer) in memories.iter().zip(&outward) {
            let key = hub.engine.remote_key(&memory.packed_key()).unwrap();
            hub.start(|it| it.put(peer, lend(&[1; 8]), key.address(), &key, 0));
        }
        hub.start(|it| it.flush_all(0));
        run_until_ended(&mut hub, &mut spokes, [PEERS + 1, 0]);
    });
    assert!(
        memories
            .iter()
            .all(|it| it.load(0).unwrap() == u64::from_ne_bytes([1; 8]))
    );
    assert!(made <= 4, "{made}");
}

#[test]
#[ignore = "runs in the VM"]
fn peers_that_compute_do_not_hold_every_send_buffer() {
    let few = [
        ("ib.receive_buffers", "128"),
        ("progress.background", "false"),
    ];
    let mut hub = on("rc", "rxe0:1", &few);
    let mut spokes = [(); 6].map(|()| on("rc", "rxe1:1", &few));
    let outward = spokes
        .each_ref()
        .map(|it| hub.engine.connect(&it.address()).unwrap());
    outward
        .into_iter()
        .for_each(|peer| hub.start(|it| it.flush(peer, 0)));
    run_until_ended(&mut hub, &mut spokes, [6, 0]);
    // More than the idle ones have buffers for.
    for &peer in &outward[1..] {
        (0..120).for_each(|_| hub.start(|it| it.send(peer, 1, lend(pattern(0, 1000)), 0)));
    }
    let mut target = Pages::zeroed(8000);
    for round in 0..20 {
        spokes[0].start(|it| it.receive(2, !0, target.lend(), 0));
        hub.start(|it| it.send(outward[0], 2, lend(pattern(round, 8000)), 0));
        until("the message", || {
            hub.turn();
            spokes[0].turn();
            spokes[0].ended.pop_front().map(succeeded).is_some()
        });
        target.assert_holds(pattern(round, 8000));
    }
    assert!(hub.ended.len() < 5 * 120 + 20, "none was held up");
    run_until_ended(&mut hub, &mut spokes, [5 * 120 + 20, 0]);
    hub.start(|it| it.flush_all(0));
    run_until_ended(&mut hub, &mut spokes, [1, 0]);
}

/// The kernel counts the registered buffers, and the queues are mapped from the device.
#[test]
#[ignore = "runs in the VM"]
fn an_unused_port_costs_under_a_megabyte() {
    let kibibytes = || {
        let read = |file| std::fs::read_to_string(file).unwrap();
        let (status, maps) = (read("/proc/self/status"), read("/proc/self/maps"));
        let pinned = status
            .lines()
            .find_map(|it| it.strip_prefix("VmPin:"))
            .unwrap();
        let queues = maps
            .lines()
            .filter(|it| it.contains("/uverbs"))
            .map(|line| {
                let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
                let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).unwrap());
                (end - start) >> 10
            });
        [
            pinned.trim_end_matches("kB").trim().parse().unwrap(),
            queues.sum::<usize>(),
        ]
    };
    let before = kibibytes();
    let _side = on("rc,ud,rdmacm", "rxe0:1,rdmacm", &[]);
    let after = kibibytes();
    let [buffers, queues] = [0, 1].map(|it| after[it] - before[it]);
    eprintln!("{buffers} KiB of buffers and {queues} KiB of queues");
    assert!(buffers > 0 && queues > 0 && (buffers + queues) << 10 < 1_000_000);
}
