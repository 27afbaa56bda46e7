//! Taking lent memory back before its operation ends.

use crate::case::{Case, Step, ensure, needs};
use crate::rig::{FAR, Mode, NEAR, Rig, Shape, UNTOUCHED};

pub(super) const CASES: &[Case] = &[
    Case {
        name: "recall.send",
        rule: "A recalled send no longer reads its memory, and still arrives intact and completes.",
        run: send,
    },
    Case {
        name: "recall.moved",
        rule: "A placement can always be recalled. The rest of its payload goes to the new memory, at the same offsets.",
        run: |rig| placement(rig, &[true, true]),
    },
    Case {
        name: "recall.dropped",
        rule: "A placement that is recalled with no new memory drops the rest of its payload, and later messages are intact.",
        run: |rig| placement(rig, &[true, false]),
    },
];

fn send(rig: &mut Rig) -> Step {
    needs(rig.transport().has_recall(), "recall table")?;
    let (way, part) = (rig.link()?, rig.max_payload().min(20_000) / 3);
    let mut recalled = 0;
    for parts in [vec![], vec![9], vec![part, 0, 1, part]] {
        let batched = Shape {
            parts,
            may_batch: true,
            ..Shape::of(0)
        };
        for _ in 0..3 {
            rig.send(way, &batched)?;
            recalled += rig.ends[NEAR].recall_sends(way.out);
        }
        rig.deliver(way)?;
    }
    for payload in [60_000, usize::MAX] {
        rig.flood(way, payload)?;
        recalled += rig.ends[NEAR].recall_sends(way.out);
        rig.exchange(way, [Shape::of(9)])?;
    }
    needs(recalled > 0, "pending send that it could give back")
}

/// Recalls a half-filled placement once for each of `keeps`, which says whether to give new memory.
fn placement(rig: &mut Rig, keeps: &[bool]) -> Step {
    needs(rig.transport().has_recall(), "recall table")?;
    let way = rig.link()?;
    rig.flood(way, usize::MAX)?;
    // With the sender away, the last payload may stay unfinished.
    rig.ends[NEAR].mode = Mode::Away;
    let complete = rig.completed(way);
    let open = |rig: &Rig| rig.ends[FAR].ledger.open_placement(way.into);
    rig.wait("a message", |rig| {
        Ok(open(rig).is_some() || rig.compare(way)? >= complete)
    })?;
    for _ in 0..1000 {
        if open(rig).is_none() {
            rig.ends[FAR].progress()?;
        }
    }
    rig.ends[NEAR].mode = Mode::Spinning;
    let Some(index) = open(rig) else {
        rig.deliver(way)?;
        return needs(false, "placement that outlasted a call");
    };
    let mut former = Vec::new();
    for &keep in keeps {
        former.push(rig.ends[FAR].recall_placement(index, keep)?);
    }
    let delivered = rig.exchange(way, [Shape::of(9)]);
    let untouched = former.iter().all(|it| *it == vec![UNTOUCHED; it.len()]);
    if delivered.is_err() || !untouched {
        // The plugin may still write to them.
        std::mem::forget(former);
    }
    ensure!(untouched, "it wrote to a placement after giving it back");
    delivered
}
