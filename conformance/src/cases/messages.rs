//! Sending and receiving.

use crate::case::{Case, Step, needs};
use crate::rig::{FAR, Mode, NEAR, Rig, Shape};
use polyrail_loader::abi::{MAX_HEADER, MAX_PARTS};

pub(super) const CASES: &[Case] = &[
    Case {
        name: "send.order",
        rule: "Messages arrive intact, exactly once and in order.",
        run: order,
    },
    Case {
        name: "send.headers",
        rule: "A header of 1 to 64 bytes arrives apart from the payload, and is read only during the call.",
        run: headers,
    },
    Case {
        name: "send.sizes",
        rule: "A payload of any length arrives intact, and is not read once its send is complete.",
        run: sizes,
    },
    Case {
        name: "send.max_payload",
        rule: "A payload of `max_payload` bytes (tried up to 8 MiB) fits beside the longest header.",
        run: max_payload,
    },
    Case {
        name: "send.gather",
        rule: "A payload is its 0 to 4 parts joined, of which any may be empty.",
        run: gather,
    },
    Case {
        name: "send.batch",
        rule: "A `MAY_BATCH` message keeps its place in the order, and leaves without a later send.",
        run: batch,
    },
    Case {
        name: "send.back_pressure",
        rule: "A send to a peer that makes no call does not wait, and `WOULD_BLOCK` takes nothing.",
        run: back_pressure,
    },
    Case {
        name: "send.both_ways",
        rule: "Two peers that have filled the connection in both directions still make progress.",
        run: both_ways,
    },
    Case {
        name: "send.complete",
        rule: "A send reported complete reaches a live peer with no further call by the sender.",
        run: complete,
    },
    Case {
        name: "receive.enough",
        rule: "The answer `ENOUGH` delays messages at most, and loses none.",
        run: enough,
    },
    Case {
        name: "receive.short_placement",
        rule: "A placement shorter than the payload takes its start, and the rest is dropped.",
        run: short_placement,
    },
    Case {
        name: "progress.idle",
        rule: "`progress` returns `WOULD_BLOCK` once nothing moves.",
        run: idle,
    },
];

/// Mostly small messages, with a larger one now and then, to cross between a transport's paths.
pub(super) fn mixed(count: usize, longest: usize) -> impl Iterator<Item = Shape> {
    let mut random = fastrand::Rng::with_seed(7);
    (0..count).map(move |index| {
        let limit = if index % 16 == 5 { 100_000 } else { 300 };
        Shape::of(random.usize(..=longest.min(limit)))
    })
}

fn order(rig: &mut Rig) -> Step {
    let way = rig.link()?;
    for way in [way, way.back()] {
        rig.exchange(way, mixed(300, rig.max_payload()))?;
        rig.linger()?;
        rig.compare(way)?;
    }
    Ok(())
}

fn headers(rig: &mut Rig) -> Step {
    let way = rig.link()?;
    let shape = |header, payload| Shape {
        header,
        ..Shape::of(payload)
    };
    let shapes = (1..=MAX_HEADER).flat_map(|header| [shape(header, 0), shape(header, 61)]);
    rig.exchange(way, shapes)
}

fn sizes(rig: &mut Rig) -> Step {
    let way = rig.link()?;
    let longest = rig.max_payload();
    let edges = (7..=18).flat_map(|power| [-17, -16, -1, 0, 1].map(|by| (1 << power) + by));
    let sizes = (0..=100).chain(edges).map(|size: i32| size as usize);
    rig.exchange(way, sizes.filter(|&size| size <= longest).map(Shape::of))
}

fn max_payload(rig: &mut Rig) -> Step {
    let way = rig.link()?;
    let longest = Shape {
        header: MAX_HEADER,
        ..Shape::of(rig.max_payload())
    };
    rig.exchange(way, [longest.clone(), Shape::of(1)])?;
    rig.exchange(way.back(), [longest])
}

fn gather(rig: &mut Rig) -> Step {
    let way = rig.link()?;
    let large = rig.max_payload().min(200_000) / MAX_PARTS;
    let lists = [
        vec![],
        vec![0; MAX_PARTS],
        vec![1, 2],
        vec![0, 7, 0],
        vec![3, 0, 50, 1],
        vec![1, large, 0, large - 1],
        vec![large; MAX_PARTS],
    ];
    let shapes = lists.map(|parts| Shape {
        parts,
        ..Shape::of(0)
    });
    rig.exchange(way, shapes)
}

fn batch(rig: &mut Rig) -> Step {
    let way = rig.link()?;
    let shapes = mixed(150, rig.max_payload()).enumerate();
    let shapes = shapes.map(|(index, shape)| Shape {
        may_batch: index % 40 != 9,
        ..shape
    });
    rig.exchange(way, shapes)
}

fn back_pressure(rig: &mut Rig) -> Step {
    let way = rig.link()?;
    for payload in [40, 60_000] {
        rig.flood(way, payload)?;
        rig.exchange(way, [Shape::of(9)])?;
    }
    Ok(())
}

fn both_ways(rig: &mut Rig) -> Step {
    let way = rig.link()?;
    rig.flood(way, 60_000)?;
    rig.flood(way.back(), 60_000)?;
    rig.exchange(way, [Shape::of(9)])?;
    rig.exchange(way.back(), [Shape::of(9)])
}

fn complete(rig: &mut Rig) -> Step {
    let way = rig.link()?;
    for (payload, may_batch) in [(8, false), (8, true), (1 << 20, false)] {
        let shape = Shape {
            may_batch,
            ..Shape::of(rig.max_payload().min(payload))
        };
        rig.send(way, &shape)?;
        rig.wait("a send to complete", |rig| {
            Ok(rig.completed(way) == rig.sender(way).sent.len())
        })?;
        receive_unaided(rig, way)?;
    }
    rig.flood(way, 60_000)?;
    receive_unaided(rig, way)
}

fn receive_unaided(rig: &mut Rig, way: crate::rig::Way) -> Step {
    rig.ends[NEAR].mode = Mode::Away;
    rig.receive(way, rig.completed(way))?;
    rig.ends[NEAR].mode = Mode::Spinning;
    Ok(())
}

fn enough(rig: &mut Rig) -> Step {
    let way = rig.link()?;
    rig.ends[FAR].ledger.sated = true;
    rig.exchange(way, mixed(100, rig.max_payload()))
}

fn short_placement(rig: &mut Rig) -> Step {
    let way = rig.link()?;
    let large = rig.max_payload().min(300_000);
    for room in [0, 1, large / 2 + 1] {
        rig.ends[FAR].ledger.room = Some(room);
        rig.exchange(way, [large, 5, large, 0, large - 1].map(Shape::of))?;
    }
    needs(rig.ends[FAR].ledger.placements > 0, "use for `place`")
}

fn idle(rig: &mut Rig) -> Step {
    rig.link()?;
    rig.wait("progress to say that nothing moved", |rig| {
        Ok(!(rig.ends[NEAR].progress()? | rig.ends[FAR].progress()?))
    })
}
