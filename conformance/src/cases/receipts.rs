//! What a connection that is given up says of its puts.

use super::one_sided::Lane;
use crate::case::{Case, Must, Step, Stop, ensure, explained, needs};
use crate::rig::Direction::Put;
use crate::rig::{FAR, Mode, NEAR, Rig, pattern};
use polyrail_loader::abi::Question;

pub(super) const CASES: &[Case] = &[
    Case {
        name: "receipts.exact",
        rule: "After `disconnect`, the doubts and the peer's receipt tell exactly which bytes of the unfinished puts have landed.",
        run: |rig| exact(rig, false),
    },
    Case {
        name: "receipts.disconnected",
        rule: "The peer gives that receipt even if it has disconnected too.",
        run: |rig| exact(rig, true),
    },
    Case {
        name: "receipts.untrusted",
        rule: "A question that names no connection fails and does no harm.",
        run: untrusted,
    },
];

const PUTS: usize = 8;
const ROOM: usize = 64 << 10;

fn lane(rig: &mut Rig) -> Step<Lane> {
    needs(rig.transport().has_receipts(), "receipts table")?;
    Lane::new(rig, Put, PUTS * ROOM)
}

fn ask(rig: &Rig, question: Question) -> polyrail_loader::driver::Result<u64> {
    let far = &rig.ends[FAR];
    far.transport.receipt(far.device.index, question)
}

fn exact(rig: &mut Rig, both_disconnect: bool) -> Step {
    let (lane, device) = (lane(rig)?, rig.ends[NEAR].device.clone());
    let source = pattern::bytes(3, PUTS * ROOM);
    lane.local.write(0, &source);
    lane.remote
        .write(0, &Vec::from_iter(source.iter().map(|byte| !byte)));
    // The offset and length of each, and the operation of one that is not buffered.
    let mut puts = Vec::new();
    for offset in (0..PUTS).map(|index| index * ROOM) {
        let (short, there) = (device.buffered.max_length.min(ROOM), (&lane.remote, offset));
        if short > 0 && offset / ROOM % 2 == 1 {
            let bytes = &source[offset..][..short];
            rig.put_buffered(lane.way, bytes, there)?.must("put")?;
            puts.push((offset, short, None));
        } else {
            let length = device.one_sided.max_put.min(ROOM);
            let started = rig.transfer(lane.way, Put, (&lane.local, offset), there, length)?;
            puts.push((offset, length, Some(started.must("put")?)));
        }
    }
    let Some((question, doubts)) = rig.ends[NEAR].interface().doubts(lane.way.out) else {
        return Err(Stop::Failed("it gave no doubts".into()));
    };
    rig.ends[NEAR].disconnect(lane.way.out)?;
    if both_disconnect {
        rig.ends[FAR].disconnect(lane.way.into)?;
        rig.ends[FAR].mode = Mode::Spinning;
        rig.linger()?;
    }
    let receipt = match doubts.is_empty() {
        true => None,
        false => Some(ask(rig, question).must("receipt")?),
    };
    rig.linger()?;
    let found = lane.remote.read();
    for (offset, length, operation) in puts {
        let local = operation.map_or(0, |_| lane.local.address + offset);
        let wanted = (local, (lane.remote.address + offset) as u64);
        let doubt = (doubts.iter()).find(|it| (it.local, it.remote_address) == wanted);
        let result = operation.map(|it| &rig.ends[NEAR].ledger.operations[it].result);
        let has_failed = matches!(result, Some(Some(Err(_))));
        ensure!(
            doubt.is_some() || !has_failed,
            "a put that failed is not listed"
        );
        let told = doubt.map_or(Some(length), |it| it.bytes_landed(length, receipt));
        let has_landed = |at: &usize| found[*at] == source[*at];
        let front = (offset..offset + length).take_while(has_landed).count();
        let all = (offset..offset + length).filter(has_landed).count();
        ensure!(
            told == Some(front) && front == all,
            "of a put of {length} bytes, {all} have landed, and the receipt says {told:?}"
        );
    }
    Ok(())
}

fn untrusted(rig: &mut Rig) -> Step {
    let lane = lane(rig)?;
    for words in [[0; 2], [u64::MAX; 2], [0x5555_5555_5555_5555, 1]] {
        match ask(rig, Question { words }) {
            Ok(receipt) => return Err(Stop::Failed(format!("it answered {receipt}"))),
            Err(error) => explained("receipt", &error)?,
        }
    }
    lane.check(rig, &[(1, 2, 1)])
}
