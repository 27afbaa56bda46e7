//! Making connections.

use crate::case::{Case, Must, Step, ensure, needs};
use crate::rig::{FAR, Mode, NEAR, Rig, Shape, joined};
use polyrail_loader::abi::ListenerId;
use std::thread;

pub(super) const CASES: &[Case] = &[
    Case {
        name: "connect.two_way",
        rule: "A connection is reported by `accepted`, and carries messages both ways.",
        run: two_way,
    },
    Case {
        name: "connect.busy_peer",
        rule: "No call waits for a peer: a connection to one that makes no call comes up once it does.",
        run: busy_peer,
    },
    Case {
        name: "connect.crossed",
        rule: "Two interfaces that connect to each other at once get two connections.",
        run: crossed,
    },
    Case {
        name: "connect.many",
        rule: "An interface keeps its connections apart, to one peer or to several.",
        run: many,
    },
    Case {
        name: "connect.refused",
        rule: "A connection that the host refuses causes no more events there, and its other end sees it lost.",
        run: refused,
    },
    Case {
        name: "connect.gone",
        rule: "Connecting to an interface that has closed fails, at once or by a `lost` event.",
        run: gone,
    },
    Case {
        name: "connect.reused_id",
        rule: "After `disconnect` an id can name a new connection, which gets nothing of the old one.",
        run: reused_id,
    },
    Case {
        name: "threads.transport",
        rule: "Calls on a transport may come from any threads at once.",
        run: shared_transport,
    },
    Case {
        name: "threads.interface",
        rule: "Calls on an interface need not all come from the same thread.",
        run: moved_interface,
    },
];

fn two_way(rig: &mut Rig) -> Step {
    let way = rig.link()?;
    let listener = rig.sender(way.back()).listener;
    ensure!(
        rig.manager_only() || listener == Some(ListenerId::NONE),
        "a connection to the interface's own address was accepted on {listener:?}"
    );
    Ok(())
}

fn busy_peer(rig: &mut Rig) -> Step {
    rig.ends[FAR].mode = Mode::Away;
    let out = rig.start_connecting(NEAR, FAR)?;
    rig.linger()?;
    rig.ends[FAR].mode = Mode::Spinning;
    rig.greet(NEAR, out, FAR).map(drop)
}

fn crossed(rig: &mut Rig) -> Step {
    let there = rig.start_connecting(NEAR, FAR)?;
    let here = rig.start_connecting(FAR, NEAR)?;
    for way in [rig.greet(NEAR, there, FAR)?, rig.greet(FAR, here, NEAR)?] {
        rig.exchange(way, [Shape::of(100)])?;
        rig.exchange(way.back(), [Shape::of(200)])?;
    }
    Ok(())
}

fn many(rig: &mut Rig) -> Step {
    let senders = [NEAR, NEAR, NEAR, rig.sibling(NEAR)?, rig.sibling(FAR)?];
    let started = senders.map(|from| rig.start_connecting(from, FAR));
    let mut ways = Vec::new();
    for (from, out) in senders.into_iter().zip(started) {
        let way = rig.greet(from, out?, FAR)?;
        ways.extend([way, way.back()]);
    }
    for round in 0..10 {
        for &way in &ways {
            rig.send(way, &Shape::of(round * 50))?;
        }
    }
    ways.into_iter().try_for_each(|way| rig.deliver(way))
}

fn refused(rig: &mut Rig) -> Step {
    rig.ends[FAR].ledger.refuses = true;
    let out = rig.start_connecting(NEAR, FAR)?;
    rig.await_refusal(NEAR, Ok(out))?;
    rig.linger()?;
    rig.ends[FAR].ledger.refuses = false;
    rig.link().map(drop)
}

fn gone(rig: &mut Rig) -> Step {
    needs(!rig.manager_only(), "address on a manager-only device")?;
    let address = rig.ends[FAR].address()?;
    // Having been in use keeps a port from going to a stranger straight away.
    let way = rig.link()?;
    rig.close_during(FAR, |rig| {
        rig.await_loss(NEAR, way.out)?;
        rig.ends[NEAR].disconnect(way.out)
    })?;
    let started = rig.connect_to(NEAR, &address);
    rig.await_refusal(NEAR, started)
}

fn reused_id(rig: &mut Rig) -> Step {
    for round in 0..4 {
        let way = rig.link()?;
        let way = if round % 2 == 0 { way } else { way.back() };
        // Left unread, so that it would turn up on the next connection.
        rig.offer(way.back(), &Shape::of(64)).must("send")?;
        rig.ends[way.from].disconnect(way.out)?;
        rig.await_loss(way.to, way.into)?;
        rig.ends[way.to].disconnect(way.into)?;
    }
    Ok(())
}

fn shared_transport(rig: &mut Rig) -> Step {
    let sides = [NEAR, FAR].map(|end| {
        (
            rig.ends[end].transport.clone(),
            rig.ends[end].device.clone(),
        )
    });
    let subject = &rig.subject;
    let work = || {
        Rig::run_on(subject.clone(), sides.clone(), |rig| {
            let way = rig.link()?;
            rig.area(NEAR, 4096, polyrail_loader::abi::Access::LOCAL_WRITE)?;
            rig.exchange(way, (0..20).map(Shape::of))
        })
    };
    thread::scope(|scope| {
        let threads = [(); 3].map(|()| scope.spawn(work));
        threads.into_iter().try_for_each(joined)
    })
}

fn moved_interface(rig: &mut Rig) -> Step {
    let way = thread::scope(|scope| joined(scope.spawn(|| rig.link())))?;
    rig.send(way, &Shape::of(300))?;
    thread::scope(|scope| joined(scope.spawn(|| rig.deliver(way))))?;
    rig.exchange(way.back(), [Shape::of(300)])
}
