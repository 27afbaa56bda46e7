//! A plugin's own counters and checks.

use super::messages::mixed;
use crate::case::{Case, Must, Step, ensure, needs};
use crate::rig::{FAR, NEAR, Rig};
use polyrail_loader::abi::{MAX_COUNTERS, MIN_PAYLOAD, Severity};
use std::collections::HashSet;

pub(super) const CASES: &[Case] = &[
    Case {
        name: "counters.names",
        rule: "There are at most 32 counters, which never change, each with help and a distinct name of lower-case letters, digits and underscores.",
        run: names,
    },
    Case {
        name: "counters.values",
        rule: "`read` writes the values asked for and no more, and a total never falls.",
        run: values,
    },
    Case {
        name: "checks.findings",
        rule: "The checks run beside open connections without disturbing them, and each finding is one line of a known severity.",
        run: findings,
    },
];

const UNWRITTEN: u64 = 0xdead_beef_dead_beef;

fn names(rig: &mut Rig) -> Step {
    needs(rig.transport().has_counters(), "counters table")?;
    let counters = rig.transport().counters();
    ensure!(
        counters.len() <= MAX_COUNTERS,
        "it has {} counters",
        counters.len()
    );
    ensure!(
        counters == rig.transport().counters(),
        "two listings of the counters differ"
    );
    let mut seen = HashSet::new();
    for counter in &counters {
        let name = &counter.name;
        let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
        ensure!(
            !name.is_empty() && name.bytes().all(allowed),
            "{name:?} is not a valid name"
        );
        ensure!(seen.insert(name), "{name:?} is declared twice");
        ensure!(!counter.help.is_empty(), "{name} has no help");
    }
    Ok(())
}

fn read(rig: &mut Rig, end: usize, count: usize) -> Step<Vec<u64>> {
    let mut values = vec![UNWRITTEN; count + MAX_COUNTERS];
    rig.ends[end]
        .interface()
        .read_counters(&mut values[..count]);
    let beyond = values.split_off(count);
    ensure!(
        beyond.iter().all(|&it| it == UNWRITTEN),
        "read wrote more than the {count} values asked for"
    );
    ensure!(
        !values.contains(&UNWRITTEN),
        "read left out one of {count} values"
    );
    Ok(values)
}

fn values(rig: &mut Rig) -> Step {
    needs(rig.transport().has_counters(), "counters table")?;
    let counters = rig.transport().counters();
    read(rig, NEAR, counters.len() / 2)?;
    let mut earlier = [NEAR, FAR].map(|_| vec![0; counters.len()]);
    let mut look = |rig: &mut Rig| {
        for end in [NEAR, FAR] {
            let now = read(rig, end, counters.len())?;
            for (counter, (before, now)) in counters.iter().zip(earlier[end].iter().zip(&now)) {
                ensure!(
                    !counter.is_total || now >= before,
                    "{} fell from {before} to {now}",
                    counter.name
                );
            }
            earlier[end] = now;
        }
        Ok(())
    };
    look(rig)?;
    let way = rig.link()?;
    rig.exchange(way, mixed(50, MIN_PAYLOAD))?;
    look(rig)?;
    rig.ends[NEAR].disconnect(way.out)?;
    rig.await_loss(FAR, way.into)?;
    look(rig)
}

fn findings(rig: &mut Rig) -> Step {
    let run = |rig: &Rig| {
        rig.subject
            .plugin
            .run_checks(&rig.subject.values)
            .must("run")
    };
    needs(run(rig)?.is_some(), "checks table")?;
    let way = rig.link()?;
    for (severity, text) in run(rig)?.unwrap_or_default() {
        ensure!(
            severity.0 <= Severity::BROKEN.0,
            "{text:?} has the unknown severity {}",
            severity.0
        );
        ensure!(
            !text.is_empty() && !text.contains('\n'),
            "{text:?} is not one line"
        );
    }
    rig.exchange(way, mixed(10, MIN_PAYLOAD))
}
