//! Links that go down and come back.

use super::faults::{cut_at, cut_the_wire};
use super::rig::*;
use super::spy::{self, Count};
use super::traffic::window;
use super::{Change, closes, until};
use polyrail::{Memory, RemoteKey};
use std::time::{Duration, Instant};

/// With these a device gives up within half a second, so that a short outage is as hard as a long one.
const HASTY: &[(&str, &str)] = &[("ib.retry", "50ms"), ("ib.keepalive", "200ms")];
const LARGE: usize = 300_000;

/// Messages and puts in both directions, and gets. The near side's link keeps its interface up and
/// loses its carrier, while the far side's interface is taken down.
struct Traffic {
    pair: Pair,
    to_near: polyrail::raw::EndpointId,
    memory: Memory,
    key: RemoteKey,
    /// The buffers of the operations under way, with what each must come to hold.
    targets: Vec<(Pages, &'static [u8])>,
    started: [usize; 2],
    round: usize,
}

impl Traffic {
    fn new(mut pair: Pair) -> Self {
        let (memory, key) = window(&pair, 8 + 2 * LARGE);
        memory.write(8 + LARGE, pattern(9, LARGE)).unwrap();
        let mut traffic = Self {
            to_near: pair.far.engine.connect(&pair.near.address()).unwrap(),
            pair,
            memory,
            key,
            targets: Vec::new(),
            started: [0; 2],
            round: 0,
        };
        traffic.start();
        traffic.finish();
        traffic
    }

    fn start(&mut self) {
        let (Pair { near, far, to_far }, key) = (&mut self.pair, &self.key);
        for length in [8, 5000, LARGE, 100] {
            self.round += 1;
            let bytes = pattern(self.round, length);
            let [mut there, mut here] = [length; 2].map(Pages::zeroed);
            far.start(|it| it.receive(1, !0, there.lend(), 0));
            near.start(|it| it.receive(1, !0, here.lend(), 0));
            near.start(|it| it.send(*to_far, 1, lend(bytes), 0));
            far.start(|it| it.send(self.to_near, 1, lend(bytes), 0));
            self.targets.extend([(there, bytes), (here, bytes)]);
        }
        let mut fetched = Pages::zeroed(LARGE);
        near.start(|it| {
            it.put(
                *to_far,
                lend(pattern(self.round, LARGE)),
                key.address() + 8,
                key,
                0,
            )
        });
        near.start(|it| {
            it.get(
                *to_far,
                fetched.lend(),
                key.address() + 8 + LARGE as u64,
                key,
                0,
            )
        });
        near.start(|it| it.flush(*to_far, 0));
        self.targets.push((fetched, pattern(9, LARGE)));
        self.started = [11, 8];
    }

    fn turn(&mut self) -> bool {
        let sides = [&mut self.pair.near, &mut self.pair.far];
        for (side, started) in sides.into_iter().zip(&mut self.started) {
            side.turn();
            assert!(side.events.is_empty(), "{:?}", side.events);
            *started -= side.ended.drain(..).map(succeeded).count();
        }
        self.started == [0; 2]
    }

    fn finish(&mut self) {
        until("the traffic", || self.turn());
        self.targets
            .drain(..)
            .for_each(|(mut target, bytes)| target.assert_holds(bytes));
        let mut found = Pages::zeroed(LARGE);
        self.memory.read(8, found.bytes()).unwrap();
        found.assert_holds(pattern(self.round, LARGE));
    }

    /// Leaves a put that the target has seen and undone, and of which the sender has had no word.
    fn leave_a_flag(&mut self) {
        let key = &self.key;
        self.pair
            .complete(|it, far| it.put(far, lend(&[1; 8]), key.address(), key, 0));
        self.pair
            .run("the flag", |_| self.memory.load(0).unwrap() != 0);
        self.memory.write(0, &[0; 8]).unwrap();
    }
}

/// Cuts every wire under pairs that are busy, and under as many that are idle.
pub fn survive<C>(outage: Duration, pairs: impl Fn() -> Vec<Pair>, cut: impl FnOnce() -> C) {
    let [mut busy, mut idle] =
        [(); 2].map(|()| Vec::from_iter(pairs().into_iter().map(Traffic::new)));
    busy.iter_mut()
        .chain(&mut idle)
        .for_each(Traffic::leave_a_flag);
    // The others start after the cut, behind a flag that their devices may not have reported.
    busy.iter_mut().step_by(2).for_each(Traffic::start);
    let (wire, start) = (cut(), Instant::now());
    // A round that had crossed the wire before the cut may still end, but no later one.
    let mut rounds = vec![0; busy.len()];
    while start.elapsed() < outage {
        for (traffic, rounds) in busy.iter_mut().zip(&mut rounds) {
            if traffic.turn() {
                *rounds += 1;
                assert_eq!(*rounds, 1, "the wire still carries");
                traffic.finish();
                traffic.start();
            }
        }
        assert!(idle.iter_mut().all(Traffic::turn));
        std::thread::sleep(Duration::from_millis(10));
    }
    drop(wire);
    idle.iter_mut().for_each(Traffic::start);
    for traffic in busy.iter_mut().chain(&mut idle) {
        traffic.finish();
        assert_eq!(traffic.memory.load(0).unwrap(), 0, "a put was done twice");
    }
}

#[test]
#[ignore = "runs in the VM"]
fn an_outage_that_outlasts_the_devices_retries_loses_nothing() {
    let unchecked = [UNCHECKED, &HASTY[..1]].concat();
    let both = |transport| [HASTY, &unchecked].map(|settings| Pair::across(transport, settings));
    let pairs = || Vec::from_iter(["rc", "ud"].into_iter().flat_map(both));
    survive(Duration::from_secs(3), pairs, cut_the_wire);
}

/// Joins two more devices, rxe2 and rxe3, by a wire of their own.
pub fn second_wire() -> Change {
    let script = "ip link add eth2 type veth peer name eth3
        for i in 2 3; do ip address add 198.51.100.$i/24 dev eth$i; ip link set eth$i mtu 9000 up; done
        for i in 2 3; do rdma link add rxe$i type rxe netdev eth$i; done
        until [ $(rdma link | grep -c ACTIVE) = 4 ]; do sleep 0.1; done";
    Change::new(
        script,
        "rdma link delete rxe2; rdma link delete rxe3; ip link delete eth2",
    )
}

/// The number of the far device that has the messages. Either may, since a slow handshake is raced
/// against the other's.
pub fn far_end_of_lane(pair: &Pair, transport: &str) -> u32 {
    let lanes = pair.lanes();
    let place = |device| {
        lanes
            .iter()
            .position(|it| *it == format!("{transport}/{device}"))
    };
    match ["rxe0:1", "rxe2:1"].map(place) {
        [Some(0), Some(1)] => 1,
        [Some(1), Some(0)] => 3,
        _ => panic!("{lanes:?}"),
    }
}

pub fn on_two_rails(transport: &str, settings: &[(&str, &str)]) -> Pair {
    let on = |devices| [&[("transports", transport), ("devices", devices)], settings].concat();
    let mut pair = Pair::of(
        Side::new(&on("rxe0:1,rxe2:1")),
        Side::new(&on("rxe1:1,rxe3:1")),
    );
    pair.run("the second rail", |pair| pair.lanes().len() == 2);
    pair.check(MIB);
    pair
}

#[test]
#[ignore = "runs in the VM"]
fn two_rails() {
    let _second = second_wire();
    for transport in ["rc", "ud"] {
        // No timeout could do this within the test's time.
        let settings = [UNCHECKED, &[("ib.retry", "600s")]].concat();
        let mut traffic = Traffic::new(on_two_rails(transport, &settings));
        let (lanes, far_end) = (
            traffic.pair.lanes(),
            far_end_of_lane(&traffic.pair, transport),
        );
        a_fence_waits_for_the_other_rails_writes_to_land(&mut traffic);
        traffic.start();
        let _cut = cut_at(far_end);
        traffic.finish();
        traffic.start();
        traffic.finish();
        assert_eq!(traffic.pair.lanes(), lanes[1..]);
        // What the lost rail still holds has come by the other, so no close waits for it.
        closes(traffic.pair);
    }
    // Neither rail may be given up for the other.
    let cut_both = || [1, 3].map(cut_at);
    survive(
        Duration::from_secs(2),
        || vec![on_two_rails("rc", HASTY)],
        cut_both,
    );
}

fn a_fence_waits_for_the_other_rails_writes_to_land(Traffic { pair, key, .. }: &mut Traffic) {
    let mut source = Pages::holding(pattern(0, LARGE));
    let [reads] = spy::during([Count::Reads], || {
        pair.complete(|it, far| it.put(far, source.lend(), key.address() + 8, key, 0));
    });
    assert_eq!(reads, 0);
    pair.near.engine.fence();
    let [reads] = spy::during([Count::Reads], || {
        pair.complete(|it, far| it.put(far, lend(&[0; 8]), key.address(), key, 0));
    });
    assert!(reads >= 2, "{reads} rails were read");
}
