//! Puts and gets through the plugin's own buffers, flushes, stalls, and keys that transports share.

use super::one_sided::{Lane, OPEN};
use crate::case::{Case, Must, Step, ensure, needs};
use crate::rig::Direction::{Get, Put};
use crate::rig::{End, FAR, Mode, NEAR, Rig, Shape, pattern};
use polyrail_loader::abi::Capabilities;

pub(super) const CASES: &[Case] = &[
    Case {
        name: "buffered.put",
        rule: "A buffered put keeps no token and none of its memory. After a flush it has written exactly its bytes, with no call by the peer.",
        run: put,
    },
    Case {
        name: "buffered.get",
        rule: "A complete buffered get has read exactly its bytes, with no key for the local memory and no call by the peer.",
        run: get,
    },
    Case {
        name: "buffered.order",
        rule: "Puts and gets take effect after the connection's earlier buffered puts, and with `orders_messages` so do messages.",
        run: order,
    },
    Case {
        name: "buffered.bounds",
        rule: "A buffered put that passes the end of a region fails, or its flush does, and it changes nothing outside it.",
        run: bounds,
    },
    Case {
        name: "buffered.disconnect",
        rule: "`disconnect` hands back the tokens of buffered gets and flushes, and the complete sends behind them still arrive.",
        run: disconnect,
    },
    Case {
        name: "stalls.quiet",
        rule: "A connection that works is not stalled, even while its peer computes.",
        run: quiet,
    },
    Case {
        name: "stalls.give_up",
        rule: "After `give_up`, `disconnect` hands back every token. The peer gets no message without those before it, and other connections go on working.",
        run: give_up,
    },
    Case {
        name: "capabilities.common_keys",
        rule: "With `COMMON_KEYS`, a registration by another of the module's transports serves this one.",
        run: common_keys,
    },
];

const ROOM: usize = 64 << 10;

/// A connection whose peer is away, and the longest buffered transfer to try.
fn lane(rig: &mut Rig) -> Step<(Lane, usize)> {
    let longest = rig.ends[NEAR].device.buffered.max_length.min(ROOM / 2);
    needs(longest > 0, "buffered put and get")?;
    Ok((Lane::new(rig, Put, ROOM)?, longest))
}

fn sizes(longest: usize) -> impl Iterator<Item = (usize, usize)> {
    let lengths = [1, 3, 8, 63, 220, 221, 1000, longest - 1, longest];
    (1..).zip(lengths.map(|length| length.clamp(1, longest)))
}

fn flushed(rig: &mut Rig, lane: &Lane) -> Step {
    let started = rig.flush(lane.way)?;
    rig.finish(lane.way, started)?.must("flush").map(drop)
}

fn put(rig: &mut Rig) -> Step {
    let (lane, longest) = lane(rig)?;
    flushed(rig, &lane)?;
    for (offset, length) in sizes(longest) {
        let bytes = pattern::bytes(offset, length);
        let expected = lane.remote.after_writing(offset, &bytes);
        rig.put_buffered(lane.way, &bytes, (&lane.remote, offset))?
            .must("put")?;
        flushed(rig, &lane)?;
        let is_right = lane.remote.read_with_margins() == expected;
        ensure!(
            is_right,
            "after a put of {length} bytes and a flush, the memory is wrong"
        );
    }
    Ok(())
}

fn get(rig: &mut Rig) -> Step {
    let (lane, longest) = lane(rig)?;
    let source = pattern::bytes(5, ROOM);
    lane.remote.write(0, &source);
    for (offset, length) in sizes(longest) {
        let expected = lane.local.after_writing(offset, &source[3..][..length]);
        let started =
            rig.get_buffered(lane.way, (&lane.local, offset), (&lane.remote, 3), length)?;
        rig.finish(lane.way, started)?.must("get")?;
        let is_right = lane.local.read_with_margins() == expected;
        ensure!(
            is_right,
            "after a get of {length} bytes, the memory is wrong"
        );
    }
    Ok(())
}

fn order(rig: &mut Rig) -> Step {
    let (lane, longest) = lane(rig)?;
    // More than a send queue holds, in sizes that a plugin may treat differently.
    let overwrite = |rig: &mut Rig, seed: usize| {
        let mut last = Vec::new();
        for (round, length) in (0..300).zip([8, 1000, 16].into_iter().cycle()) {
            last = pattern::bytes(seed + round, length.min(longest));
            rig.put_buffered(lane.way, &last, (&lane.remote, 0))?
                .must("put")?;
        }
        Step::Ok(last)
    };
    let last = overwrite(rig, 0)?;
    let started = rig.get_buffered(lane.way, (&lane.local, 0), (&lane.remote, 0), last.len())?;
    rig.finish(lane.way, started)?.must("get")?;
    ensure!(
        lane.local.read().starts_with(&last),
        "a get overtook a put, or a put did"
    );
    if rig.ends[NEAR].device.buffered.orders_messages != 0 {
        let last = overwrite(rig, 1000)?;
        rig.ends[FAR].mode = Mode::Spinning;
        rig.exchange(lane.way, [Shape::of(8)])?;
        ensure!(
            lane.remote.read().starts_with(&last),
            "a message overtook a put"
        );
    }
    Ok(())
}

fn bounds(rig: &mut Rig) -> Step {
    let (lane, longest) = lane(rig)?;
    needs(
        rig.transport().has_registration() && longest > 1,
        "registration table",
    )?;
    let before = lane.remote.read_with_margins();
    let partly = lane.remote.after_writing(ROOM - 1, b"a");
    rig.ends[FAR].mode = Mode::Spinning;
    if rig
        .put_buffered(lane.way, b"ab", (&lane.remote, ROOM - 1))?
        .is_ok()
    {
        let started = rig.flush(lane.way)?;
        ensure!(
            rig.finish(lane.way, started)?.is_err(),
            "the put and its flush succeeded"
        );
    }
    let after = lane.remote.read_with_margins();
    ensure!(
        after == before || after == partly,
        "it changed memory outside the region"
    );
    Ok(())
}

fn disconnect(rig: &mut Rig) -> Step {
    let (lane, longest) = lane(rig)?;
    for _ in 0..4 {
        rig.put_buffered(lane.way, &pattern::bytes(1, longest), (&lane.remote, 0))?
            .must("put")?;
        rig.get_buffered(lane.way, (&lane.local, 0), (&lane.remote, 0), longest)?
            .must("get")?;
    }
    rig.flush(lane.way)?.must("flush")?;
    rig.offer(lane.way, &Shape::of(8)).must("send")?;
    rig.ends[NEAR].disconnect(lane.way.out)?;
    rig.ends[FAR].mode = Mode::Spinning;
    super::ending::drained(rig, lane.way)
}

fn quiet(rig: &mut Rig) -> Step {
    needs(rig.transport().has_stalls(), "stalls table")?;
    let way = rig.link()?;
    for mode in [Mode::Spinning, Mode::Away] {
        rig.ends[FAR].mode = mode;
        rig.offer(way, &Shape::of(8)).must("send")?;
        rig.linger()?;
        let stalled = rig.ends[NEAR].interface().stalled();
        ensure!(stalled.is_empty(), "it lists {stalled:?}");
    }
    rig.ends[FAR].mode = Mode::Spinning;
    Ok(())
}

fn give_up(rig: &mut Rig) -> Step {
    needs(rig.transport().has_stalls(), "stalls table")?;
    let (ended, kept) = (rig.link()?, rig.link()?);
    rig.flood(ended, 500)?;
    for (end, id) in [(NEAR, ended.out), (FAR, ended.into)] {
        rig.ends[end].interface().give_up(id);
        rig.ends[end].disconnect(id)?;
        rig.linger()?;
    }
    rig.compare(ended)?;
    rig.exchange(kept, [Shape::of(10)])?;
    rig.exchange(kept.back(), [Shape::of(10)])
}

fn common_keys(rig: &mut Rig) -> Step {
    let shares = |device: &polyrail_loader::driver::Device| {
        device.capabilities.contains(Capabilities::COMMON_KEYS)
    };
    needs(shares(&rig.ends[NEAR].device), "common keys")?;
    let (plugin, values) = (rig.subject.plugin.clone(), rig.subject.values.clone());
    let (own, mut has_twin) = (rig.transport().name().to_owned(), false);
    for index in (0..plugin.transports.len()).filter(|&it| plugin.transports[it] != own) {
        let Ok(other) = plugin.start(index, &values) else {
            continue;
        };
        let twin_of = |end: &End| {
            let mut devices = other.devices().into_iter().flatten();
            devices.find(|it| it.name == end.device.name && shares(it))
        };
        let (Some(near), Some(far)) = (twin_of(&rig.ends[NEAR]), twin_of(&rig.ends[FAR])) else {
            continue;
        };
        let first = rig.ends.len();
        for device in [near, far] {
            rig.ends.push(End::open(other.clone(), device)?);
        }
        for direction in [Put, Get] {
            let mut lane = Lane::new(rig, direction, 100)?;
            (lane.local, lane.remote) =
                (rig.area(first, 100, OPEN)?, rig.area(first + 1, 100, OPEN)?);
            lane.check(rig, &[(1, 2, 90)])?;
        }
        has_twin = true;
    }
    needs(has_twin, "other transport on this device")
}
