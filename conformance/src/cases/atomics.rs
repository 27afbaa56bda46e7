//! Atomics done by the device.

use crate::case::{Case, Must, Step, Stop, ensure, explained, needs};
use crate::rig::{Area, FAR, Mode, NEAR, Rig};
use polyrail_loader::abi::{Access, AtomicOps};

pub(super) const CASES: &[Case] = &[
    Case {
        name: "atomic.results_32",
        rule: "Each 32-bit atomic that the device claims changes only its word and gives the earlier value, with no call by the peer.",
        run: |rig| results(rig, 4),
    },
    Case {
        name: "atomic.results_64",
        rule: "Each 64-bit atomic that the device claims changes only its word and gives the earlier value, with no call by the peer.",
        run: |rig| results(rig, 8),
    },
    Case {
        name: "atomic.contended",
        rule: "Additions from two interfaces to one word each see a different value.",
        run: contended,
    },
    Case {
        name: "atomic.access",
        rule: "An atomic fails on memory that was not registered for atomics, or is no longer registered.",
        run: access,
    },
];

/// An operation, its name, and the word that it makes of `(word, operand, compare)`.
type Model = (AtomicOps, &'static str, fn(u64, u64, u64) -> u64);

const MODELS: [Model; 6] = [
    (AtomicOps::ADD, "add", |word, it, _| word.wrapping_add(it)),
    (AtomicOps::AND, "and", |word, it, _| word & it),
    (AtomicOps::OR, "or", |word, it, _| word | it),
    (AtomicOps::XOR, "xor", |word, it, _| word ^ it),
    (AtomicOps::SWAP, "swap", |_, it, _| it),
    (
        AtomicOps::COMPARE_SWAP,
        "compare-swap",
        |word, it, compare| {
            if word == compare { it } else { word }
        },
    ),
];

fn claimed(rig: &Rig, width: usize) -> Vec<Model> {
    let sets = [NEAR, FAR].map(|end| rig.ends[end].device.atomics);
    let sets = sets.map(|it| if width == 4 { it.ops32 } else { it.ops64 });
    let all = MODELS.into_iter();
    Vec::from_iter(all.filter(|model| sets.iter().all(|set| set.contains(model.0))))
}

fn words(rig: &mut Rig) -> Step<Area> {
    rig.area(FAR, 32, Access::LOCAL_WRITE | Access::REMOTE_ATOMIC)
}

fn in_memory(value: u64, width: usize) -> Vec<u8> {
    match width {
        4 => (value as u32).to_ne_bytes().to_vec(),
        _ => value.to_ne_bytes().to_vec(),
    }
}

fn results(rig: &mut Rig, width: usize) -> Step {
    let models = claimed(rig, width);
    needs(!models.is_empty(), &format!("{}-bit atomics", width * 8))?;
    let (way, area) = (rig.link()?, words(rig)?);
    rig.ends[FAR].mode = Mode::Away;
    let mask = u64::MAX >> (64 - 8 * width);
    // The sum carries out of either width, and no value reads the same in the other byte order.
    let (word, operand) = (0xf123_4567_89ab_cdef & mask, 0x8f0e_0d0c_fb0a_0908 & mask);
    for (op, name, model) in models {
        for (offset, compare) in [(width, word), (2 * width, word ^ (mask ^ mask >> 1))] {
            area.write(offset, &in_memory(word, width));
            let result = model(word, operand, compare);
            let expected = area.after_writing(offset, &in_memory(result, width));
            let started = rig.atomic(way, (op, width), (&area, offset), [operand, compare])?;
            let earlier = rig.finish(way, started)?.must(name)?;
            ensure!(earlier == word, "{name} on {word:#x} gave {earlier:#x}");
            ensure!(
                area.read_with_margins() == expected,
                "{name} of {operand:#x} on {word:#x} left the wrong bytes in memory"
            );
        }
    }
    Ok(())
}

fn contended(rig: &mut Rig) -> Step {
    const COUNT: u64 = 300;
    let adds = |&width: &usize| claimed(rig, width).iter().any(|it| it.0 == AtomicOps::ADD);
    let Some(width) = [8, 4].into_iter().find(adds) else {
        return needs(false, "atomic add");
    };
    let other = rig.sibling(NEAR)?;
    let (ways, area) = ([rig.link()?, rig.connect(other, FAR)?], words(rig)?);
    area.write(0, &in_memory(0, width));
    let mut started = Vec::new();
    for way in ways.into_iter().cycle().take(COUNT as usize) {
        let add = rig.atomic(way, (AtomicOps::ADD, width), (&area, 0), [1, 0])?;
        started.push((way, add));
    }
    let mut seen = Vec::new();
    for (way, add) in started {
        seen.push(rig.finish(way, add)?.must("add")?);
    }
    seen.sort_unstable();
    ensure!(seen.into_iter().eq(0..COUNT), "two additions saw one value");
    let summed = area.read()[..width] == in_memory(COUNT, width);
    ensure!(summed, "{COUNT} additions of 1 did not leave {COUNT}");
    Ok(())
}

fn access(rig: &mut Rig) -> Step {
    let first = |width| Some((claimed(rig, width).first()?.0, width));
    let Some(kind) = [8, 4].into_iter().find_map(first) else {
        return needs(false, "atomics");
    };
    needs(rig.transport().has_registration(), "registration table")?;
    let (read_only, revoked) = (rig.area(FAR, 32, Access::REMOTE_READ)?, words(rig)?);
    rig.deregister(&revoked);
    for (area, what) in [(read_only, "read-only"), (revoked, "deregistered")] {
        let (way, before) = (rig.link()?, area.read());
        let started = rig.atomic(way, kind, (&area, 0), [1, 0])?;
        let Err(error) = rig.finish(way, started)? else {
            return Err(Stop::Failed(format!(
                "an atomic on {what} memory succeeded"
            )));
        };
        explained("an atomic", &error)?;
        ensure!(area.read() == before, "an atomic changed {what} memory");
    }
    Ok(())
}
