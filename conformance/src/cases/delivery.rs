//! What a sender is told of how far its messages have come.

use crate::case::{Case, Must, Step, ensure, needs};
use crate::rig::{FAR, LONGEST, Mode, NEAR, Rig, Shape, Way};
use polyrail_loader::abi::Position;

pub(super) const CASES: &[Case] = &[
    Case {
        name: "delivery.counts",
        rule: "Each message that is taken raises `sent`, and one that is refused does not. Neither counter falls, and `delivered` never passes `sent`.",
        run: counts,
    },
    Case {
        name: "delivery.unaided",
        rule: "`delivered` reaches `sent` with no call by the peer, as long as the peer's side has room.",
        run: unaided,
    },
    Case {
        name: "delivery.true",
        rule: "A message that counts as delivered arrives with no further call by the sender.",
        run: is_true,
    },
    Case {
        name: "delivery.lost",
        rule: "A lost connection still answers, and does not count a message whose send fails.",
        run: lost,
    },
];

/// One direction of a connection, whose every position is checked against the last.
struct Watched {
    way: Way,
    last: Position,
    /// Where each message ends.
    ends: Vec<u64>,
}

impl Watched {
    /// Starts once all that the connection has carried is delivered, and sends the receiver away.
    fn new(rig: &mut Rig, reversed: bool) -> Step<Self> {
        needs(rig.transport().has_delivery(), "delivery table")?;
        let way = rig.link()?;
        let mut watched = Self {
            way: if reversed { way.back() } else { way },
            last: Position::default(),
            ends: Vec::new(),
        };
        watched.await_all(rig)?;
        watched.ends = vec![watched.last.sent; rig.sender(watched.way).sent.len()];
        rig.ends[watched.way.to].mode = Mode::Away;
        Ok(watched)
    }

    fn ask(&mut self, rig: &mut Rig) -> Step<Position> {
        let now = rig.ends[self.way.from].interface().delivery(self.way.out);
        let now = now.expect("the table is there");
        let before = std::mem::replace(&mut self.last, now);
        ensure!(now.delivered <= now.sent, "it overstated: {now:?}");
        let grew = now.sent >= before.sent && now.delivered >= before.delivered;
        ensure!(grew, "the position fell from {before:?} to {now:?}");
        Ok(now)
    }

    fn offer(&mut self, rig: &mut Rig, shape: &Shape) -> Step<bool> {
        let before = self.ask(rig)?.sent;
        let taken = rig.offer(self.way, shape).must("send")?;
        let after = self.ask(rig)?.sent;
        ensure!(taken || after == before, "a refused message raised `sent`");
        ensure!(!taken || after > before, "a message did not raise `sent`");
        self.ends.extend(taken.then_some(after));
        Ok(taken)
    }

    /// Sends until the transport pushes back or has taken a lot.
    fn flood(&mut self, rig: &mut Rig, payload: usize) -> Step {
        let (shape, mut refusals) = (Shape::of(payload.min(rig.max_payload())), 0);
        for _ in 0..(LONGEST / shape.parts[0]).min(2000) {
            if refusals < 8 && !self.offer(rig, &shape)? {
                refusals += 1;
                rig.ends[self.way.from].progress()?;
            }
        }
        Ok(())
    }

    fn await_all(&mut self, rig: &mut Rig) -> Step {
        rig.wait("`delivered` to reach `sent`", |rig| {
            self.ask(rig).map(|now| now.delivered == now.sent)
        })
    }

    /// How many messages the last position counted as delivered.
    fn delivered(&self) -> usize {
        self.ends.partition_point(|&end| end <= self.last.delivered)
    }

    /// Brings the receiver back, and sees everything arrive.
    fn finish(mut self, rig: &mut Rig) -> Step {
        rig.ends[self.way.to].mode = Mode::Spinning;
        rig.deliver(self.way)?;
        self.await_all(rig)
    }
}

fn counts(rig: &mut Rig) -> Step {
    for (payload, uses_short) in [(40, true), (60_000, false)] {
        let mut watched = Watched::new(rig, false)?;
        rig.ends[NEAR].uses_short = uses_short;
        watched.flood(rig, payload)?;
        watched.finish(rig)?;
    }
    // The second connection may get the id of the first.
    let way = rig.link()?;
    rig.ends[NEAR].disconnect(way.out)?;
    let out = rig.start_connecting(NEAR, FAR)?;
    let fresh = rig.ends[NEAR].interface().delivery(out);
    let is_settled = fresh.is_some_and(|it| it.delivered == it.sent);
    ensure!(is_settled, "a new connection starts at {fresh:?}");
    Ok(())
}

fn unaided(rig: &mut Rig) -> Step {
    for reversed in [false, true] {
        let mut watched = Watched::new(rig, reversed)?;
        for (payload, may_batch) in [(0, false), (500, true)] {
            let shape = Shape {
                may_batch,
                ..Shape::of(payload)
            };
            rig.wait("room to send", |rig| watched.offer(rig, &shape))?;
            watched.await_all(rig)?;
        }
        watched.finish(rig)?;
    }
    Ok(())
}

fn is_true(rig: &mut Rig) -> Step {
    let mut watched = Watched::new(rig, false)?;
    watched.flood(rig, 60_000)?;
    watched.ask(rig)?;
    (rig.ends[NEAR].mode, rig.ends[FAR].mode) = (Mode::Away, Mode::Spinning);
    rig.receive(watched.way, watched.delivered())?;
    rig.ends[NEAR].mode = Mode::Spinning;
    watched.finish(rig)
}

fn lost(rig: &mut Rig) -> Step {
    let mut watched = Watched::new(rig, false)?;
    let way = watched.way;
    watched.flood(rig, 60_000)?;
    let sent = watched.last.sent;
    rig.ends[FAR].disconnect(way.into)?;
    rig.ends[FAR].mode = Mode::Spinning;
    rig.await_loss(NEAR, way.out)?;
    rig.linger()?;
    let last = watched.ask(rig)?;
    ensure!(
        last.sent == sent,
        "the loss moved `sent` from {sent}: {last:?}"
    );
    rig.ends[NEAR].disconnect(way.out)?;
    let (delivered, completed) = (watched.delivered(), rig.completed(way));
    ensure!(
        delivered <= completed,
        "it counted {delivered} messages as delivered, but only {completed} sends succeeded"
    );
    Ok(())
}
