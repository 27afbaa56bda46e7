//! The cheaper way for short messages.

use super::messages::mixed;
use super::wakeup;
use crate::case::{Case, Step, needs};
use crate::rig::{FAR, Mode, NEAR, Rig, Shape, Way};
use polyrail_loader::abi::SHORT_HEADER;

pub(super) const CASES: &[Case] = &[
    Case {
        name: "short.order",
        rule: "Short messages keep their order among the others, whichever end uses the table.",
        run: order,
    },
    Case {
        name: "short.sizes",
        rule: "A payload of any length up to the limit arrives intact, or is declined.",
        run: sizes,
    },
    Case {
        name: "short.back_pressure",
        rule: "`WOULD_BLOCK` takes nothing, and what `take` delivers makes room for the sender.",
        run: back_pressure,
    },
    Case {
        name: "short.other_work",
        rule: "`take` gives `PENDING` for other messages, batched sends and completions.",
        run: other_work,
    },
    Case {
        name: "short.peers",
        rule: "Each run names the connection that it came on.",
        run: peers,
    },
    Case {
        name: "short.loss",
        rule: "Short messages arrive before their connection is reported lost.",
        run: loss,
    },
    Case {
        name: "short.wakeup",
        rule: "A short message wakes a sleeping peer, and `take` makes room for a sleeping sender.",
        run: sleepers,
    },
];

/// A connection whose ends both use the table.
fn link(rig: &mut Rig) -> Step<Way> {
    needs(rig.transport().has_short(), "table for short messages")?;
    (rig.ends[NEAR].uses_short, rig.ends[FAR].uses_short) = (true, true);
    rig.link()
}

/// Mostly short messages, with another header or a batched send now and then.
fn traffic(rig: &Rig, count: usize) -> impl Iterator<Item = Shape> + use<> {
    let shapes = mixed(count, rig.max_payload()).enumerate();
    shapes.map(|(index, shape)| Shape {
        header: SHORT_HEADER + usize::from(index % 23 == 7),
        may_batch: index % 11 == 3,
        ..shape
    })
}

fn order(rig: &mut Rig) -> Step {
    let way = link(rig)?;
    for sides in [(true, true), (true, false), (false, true)] {
        (rig.ends[NEAR].uses_short, rig.ends[FAR].uses_short) = sides;
        rig.exchange(way, traffic(rig, 300))?;
        rig.linger()?;
        rig.compare(way)?;
    }
    Ok(())
}

fn sizes(rig: &mut Rig) -> Step {
    let way = link(rig)?;
    let lengths = (0..200).chain((200..=rig.max_payload().min(4096)).step_by(29));
    rig.exchange(way, lengths.map(Shape::of))
}

fn back_pressure(rig: &mut Rig) -> Step {
    let way = link(rig)?;
    for payload in [8, 100, 500] {
        rig.flood(way, payload)?;
        rig.exchange(way, traffic(rig, 50))?;
    }
    Ok(())
}

fn other_work(rig: &mut Rig) -> Step {
    let way = link(rig)?;
    rig.exchange(way, [Shape::of(8)])?;
    (rig.ends[NEAR].keeps_house, rig.ends[FAR].keeps_house) = (false, false);
    for shape in traffic(rig, 30) {
        rig.exchange(way, [shape])?;
    }
    Ok(())
}

fn peers(rig: &mut Rig) -> Step {
    let mut ways = vec![link(rig)?];
    for _ in 0..3 {
        let end = rig.sibling(NEAR)?;
        rig.ends[end].uses_short = true;
        ways.push(rig.connect(end, FAR)?);
    }
    for (shape, &way) in traffic(rig, 400).zip(ways.iter().cycle()) {
        rig.send(way, &shape)?;
    }
    ways.into_iter().try_for_each(|way| rig.deliver(way))
}

fn loss(rig: &mut Rig) -> Step {
    let way = link(rig)?;
    rig.flood(way, 8)?;
    let count = rig.completed(way);
    rig.ends[NEAR].disconnect(way.out)?;
    rig.await_loss(FAR, way.into)?;
    rig.receive(way, count)
}

fn sleepers(rig: &mut Rig) -> Step {
    let way = link(rig)?;
    wakeup::applies(rig)?;
    for payload in [8, 0, 300] {
        wakeup::fall_asleep(rig, FAR)?;
        rig.exchange(way, [Shape::of(payload)])?;
    }
    rig.flood(way, 40)?;
    rig.ends[FAR].mode = Mode::Away;
    wakeup::fall_asleep(rig, NEAR)?;
    rig.ends[FAR].mode = Mode::Spinning;
    rig.exchange(way, traffic(rig, 200))
}
