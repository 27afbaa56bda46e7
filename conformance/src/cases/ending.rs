//! Disconnecting, closing and losing a peer.

use crate::case::{Case, Must, Step, ensure, explained};
use crate::rig::{FAR, NEAR, Rig, Shape, Way};

pub(super) const CASES: &[Case] = &[
    Case {
        name: "disconnect.delivers",
        rule: "`disconnect` hands back every token. Sends reported complete still arrive, and then the peer sees the connection lost, once.",
        run: disconnect_delivers,
    },
    Case {
        name: "disconnect.receiving",
        rule: "`disconnect` hands back a placement that is partly filled, and the sender's tokens come back too.",
        run: while_receiving,
    },
    Case {
        name: "disconnect.early",
        rule: "A connection can be ended before it is up.",
        run: early,
    },
    Case {
        name: "disconnect.others",
        rule: "Ending one connection leaves the others working.",
        run: others,
    },
    Case {
        name: "close.delivers",
        rule: "`close` hands back every token. Sends reported complete still arrive, even if input was left unread, and then the peer sees the connection lost.",
        run: close_delivers,
    },
    Case {
        name: "lost.sending",
        rule: "Sending to a peer that has left raises no signal and ends in a `lost` event, after the messages that arrived.",
        run: sending_to_the_lost,
    },
];

/// Waits for the loss, and checks that all the sends reported complete came before it.
pub(super) fn drained(rig: &mut Rig, way: Way) -> Step {
    rig.await_loss(way.to, way.into)?;
    rig.linger()?;
    let (arrived, completed) = (rig.compare(way)?, rig.completed(way));
    ensure!(
        arrived >= completed,
        "{completed} sends were reported complete, but the connection was lost after {arrived}"
    );
    rig.ends[way.to].disconnect(way.into)
}

fn disconnect_delivers(rig: &mut Rig) -> Step {
    for (payload, reversed) in [(40, false), (60_000, true)] {
        let way = rig.link()?;
        let way = if reversed { way.back() } else { way };
        rig.offer(way.back(), &Shape::of(100)).must("send")?;
        rig.flood(way, payload)?;
        rig.ends[way.from].disconnect(way.out)?;
        drained(rig, way)?;
    }
    Ok(())
}

fn while_receiving(rig: &mut Rig) -> Step {
    let way = rig.link()?;
    let before = rig.ends[FAR].ledger.events;
    rig.flood(way, usize::MAX)?;
    rig.send(way, &Shape::of(8))?;
    rig.wait("a message", |rig| Ok(rig.ends[FAR].ledger.events > before))?;
    rig.ends[FAR].disconnect(way.into)?;
    rig.await_loss(NEAR, way.out)?;
    rig.ends[NEAR].disconnect(way.out)
}

fn early(rig: &mut Rig) -> Step {
    let out = rig.start_connecting(NEAR, FAR)?;
    rig.ends[NEAR].disconnect(out)?;
    rig.linger()?;
    rig.link().map(drop)
}

fn others(rig: &mut Rig) -> Step {
    let (ended, kept) = (rig.link()?, rig.link()?);
    rig.send(kept, &Shape::of(500))?;
    rig.send(ended, &Shape::of(500))?;
    rig.ends[NEAR].disconnect(ended.out)?;
    drained(rig, ended)?;
    rig.exchange(kept, [Shape::of(10)])?;
    rig.exchange(kept.back(), [Shape::of(10)])
}

fn close_delivers(rig: &mut Rig) -> Step {
    let way = rig.link()?;
    rig.flood(way, 60_000)?;
    rig.offer(way.back(), &Shape::of(100)).must("send")?;
    rig.close_during(NEAR, |rig| rig.await_loss(FAR, way.into))?;
    drained(rig, way)
}

fn sending_to_the_lost(rig: &mut Rig) -> Step {
    let way = rig.link()?;
    rig.send(way, &Shape::of(200))?;
    rig.wait("a send to complete", |rig| {
        Ok(rig.completed(way) == rig.sender(way).sent.len())
    })?;
    rig.ends[NEAR].disconnect(way.out)?;
    for _ in 0..20 {
        if rig.sender(way.back()).lost.is_some() {
            break;
        }
        if let Err(error) = rig.offer(way.back(), &Shape::of(200)) {
            explained("send", &error)?;
            break;
        }
    }
    drained(rig, way)
}
