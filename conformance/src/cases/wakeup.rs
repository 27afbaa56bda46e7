//! Sleeping until an interface has work.

use super::messages::mixed;
use crate::case::{Case, Step, ensure, needs};
use crate::rig::{FAR, Mode, NEAR, Rig, Shape};
use std::os::fd::AsRawFd;

pub(super) const CASES: &[Case] = &[
    Case {
        name: "wakeup.idle",
        rule: "An idle interface can be armed, and its descriptor, which never changes, is then not readable.",
        run: idle,
    },
    Case {
        name: "wakeup.message",
        rule: "After `arm` returns `OK`, a message makes the descriptor readable.",
        run: message,
    },
    Case {
        name: "wakeup.waiting_work",
        rule: "Work that came before `arm`, or was left after `ENOUGH`, gives `WOULD_BLOCK` or a readable descriptor.",
        run: waiting_work,
    },
    Case {
        name: "wakeup.connection",
        rule: "A connection comes up while both ends call only when their descriptors are readable.",
        run: connection,
    },
    Case {
        name: "wakeup.room",
        rule: "After `arm` returns `OK`, a completion or room for a blocked send makes the descriptor readable.",
        run: room,
    },
    Case {
        name: "wakeup.loss",
        rule: "After `arm` returns `OK`, a lost connection makes the descriptor readable.",
        run: loss,
    },
    Case {
        name: "wakeup.knock",
        rule: "A knock makes the other end's descriptor readable though it is not armed, and delivers nothing.",
        run: knock,
    },
    Case {
        name: "wakeup.disarm",
        rule: "`disarm` loses no message, and the next `arm` works like any other.",
        run: disarm,
    },
];

pub(super) fn applies(rig: &Rig) -> Step {
    needs(rig.transport().has_wakeup(), "wake-up table")
}

/// Waits until `end` is armed and has nothing to wake for.
pub(super) fn fall_asleep(rig: &mut Rig, end: usize) -> Step {
    rig.ends[end].mode = Mode::Sleeping;
    rig.wait("an idle interface to be armed and stay quiet", |rig| {
        Ok(rig.ends[end].asleep && !rig.ends[end].readable()?)
    })
}

fn idle(rig: &mut Rig) -> Step {
    applies(rig)?;
    let descriptor = |rig: &mut Rig| {
        let descriptor = rig.ends[FAR].interface().descriptor();
        descriptor.map(|it| it.as_raw_fd())
    };
    let first = descriptor(rig);
    fall_asleep(rig, FAR)?;
    rig.ends[FAR].mode = Mode::Spinning;
    rig.link()?;
    fall_asleep(rig, FAR)?;
    ensure!(descriptor(rig) == first, "the descriptor changed");
    Ok(())
}

fn knock(rig: &mut Rig) -> Step {
    applies(rig)?;
    let way = rig.link()?;
    for way in [way, way.back()] {
        rig.exchange(way, [Shape::of(8)])?;
        rig.wait("a descriptor to fall quiet", |rig| {
            Ok(!rig.ends[way.to].readable()?)
        })?;
        rig.ends[way.to].mode = Mode::Away;
        needs(rig.ends[way.from].interface().knock(way.out), "knock table")?;
        rig.wait("the knock", |rig| rig.ends[way.to].readable())?;
        rig.ends[way.to].mode = Mode::Spinning;
        rig.exchange(way, [Shape::of(8)])?;
    }
    Ok(())
}

fn disarm(rig: &mut Rig) -> Step {
    applies(rig)?;
    needs(rig.transport().has_knock(), "knock table")?;
    let way = rig.link()?;
    for mode in [Mode::Spinning, Mode::Sleeping] {
        fall_asleep(rig, way.to)?;
        let end = &mut rig.ends[way.to];
        end.interface().disarm();
        (end.mode, end.asleep) = (Mode::Spinning, false);
        if mode == Mode::Sleeping {
            fall_asleep(rig, way.to)?;
        }
        rig.exchange(way, [Shape::of(8)])?;
    }
    Ok(())
}

fn message(rig: &mut Rig) -> Step {
    applies(rig)?;
    let way = rig.link()?;
    for way in [way, way.back()] {
        rig.ends[way.from].mode = Mode::Spinning;
        for payload in [8, 0, rig.max_payload().min(1 << 20), 8] {
            fall_asleep(rig, way.to)?;
            rig.exchange(way, [Shape::of(payload)])?;
        }
    }
    Ok(())
}

fn waiting_work(rig: &mut Rig) -> Step {
    applies(rig)?;
    let way = rig.link()?;
    rig.ends[FAR].ledger.sated = true;
    rig.flood(way, 40)?;
    rig.ends[FAR].mode = Mode::Sleeping;
    let count = rig.sender(way).sent.len();
    rig.wait("messages that came before arm", |rig| {
        // A worker that has what it waited for may arm straight after a call that moved.
        if !rig.ends[FAR].asleep {
            rig.ends[FAR].arm()?;
        }
        Ok(rig.compare(way)? == count)
    })
}

fn connection(rig: &mut Rig) -> Step {
    applies(rig)?;
    fall_asleep(rig, NEAR)?;
    fall_asleep(rig, FAR)?;
    rig.link().map(drop)
}

fn room(rig: &mut Rig) -> Step {
    applies(rig)?;
    let way = rig.link()?;
    for payload in [40, 60_000] {
        rig.flood(way, payload)?;
        rig.ends[FAR].mode = Mode::Away;
        fall_asleep(rig, NEAR)?;
        rig.ends[FAR].mode = Mode::Sleeping;
        rig.exchange(way, mixed(50, rig.max_payload()))?;
        rig.ends[NEAR].mode = Mode::Spinning;
    }
    Ok(())
}

fn loss(rig: &mut Rig) -> Step {
    applies(rig)?;
    let way = rig.link()?;
    fall_asleep(rig, FAR)?;
    rig.ends[NEAR].disconnect(way.out)?;
    rig.await_loss(FAR, way.into)
}
