//! Listening and connecting by socket address.

use super::{messages::mixed, wakeup};
use crate::case::{Case, Must, Step, Stop, ensure, explained, needs};
use crate::rig::{FAR, NEAR, Rig, Shape, Way};
use polyrail_loader::abi::{ListenerId, Status};
use std::net::SocketAddr;

pub(super) const CASES: &[Case] = &[
    Case {
        name: "manager.dial",
        rule: "`listen` gives the port that it bound, and dialling it makes an ordinary connection, accepted with that listener's id.",
        run: dial,
    },
    Case {
        name: "manager.ends",
        rule: "`ends` gives both socket addresses of a connection, on which its two sides agree.",
        run: ends,
    },
    Case {
        name: "manager.address_in_use",
        rule: "Listening on an address that is taken fails with `ADDRESS_IN_USE`.",
        run: address_in_use,
    },
    Case {
        name: "manager.stop",
        rule: "After `stop_listening` the connections already reported stay open, and a new one fails.",
        run: stop,
    },
    Case {
        name: "manager.wakeup",
        rule: "After `arm` returns `OK`, a connection to a listener makes the descriptor readable.",
        run: wakes,
    },
];

pub(super) fn listen(rig: &mut Rig) -> Step<(ListenerId, SocketAddr)> {
    needs(rig.transport().has_manager(), "connection manager")?;
    let (listener, address) = rig.listen(FAR)?;
    let bound = address.port() != 0 && address.ip() == rig.subject.listen_on;
    ensure!(bound, "listen says that it bound {address}");
    Ok((listener, address))
}

pub(super) fn connect(rig: &mut Rig, remote: SocketAddr, local: Option<SocketAddr>) -> Step<Way> {
    let out = rig.dial(NEAR, remote, local).must("dial")?;
    let way = rig.greet(NEAR, out, FAR)?;
    rig.exchange(way.back(), [Shape::of(8)])?;
    Ok(way)
}

fn dial(rig: &mut Rig) -> Step {
    for (listener, address) in [listen(rig)?, listen(rig)?] {
        let way = connect(rig, address, None)?;
        let found = rig.sender(way.back()).listener;
        ensure!(
            found == Some(listener),
            "a connection to {listener:?} was accepted on {found:?}"
        );
        rig.exchange(way, mixed(40, rig.max_payload()))?;
        rig.ends[NEAR].disconnect(way.out)?;
        rig.await_loss(FAR, way.into)?;
        rig.ends[FAR].disconnect(way.into)?;
    }
    Ok(())
}

fn ends(rig: &mut Rig) -> Step {
    let (_, address) = listen(rig)?;
    for local in [None, Some(SocketAddr::new(address.ip(), 0))] {
        let way = connect(rig, address, local)?;
        let near = rig.ends[NEAR].interface().ends(way.out).must("ends")?;
        let far = rig.ends[FAR].interface().ends(way.into).must("ends")?;
        ensure!(
            near.1 == address && near == (far.1, far.0),
            "after dialling {address}, one side gives {near:?} and the other {far:?}"
        );
    }
    Ok(())
}

fn address_in_use(rig: &mut Rig) -> Step {
    let (_, address) = listen(rig)?;
    let Err(error) = rig.ends[NEAR].interface().listen(ListenerId(0), address) else {
        return Err(Stop::Failed(format!("two interfaces listen on {address}")));
    };
    ensure!(
        error.status() == Status::ADDRESS_IN_USE,
        "listen failed with status {}: {error}",
        error.status().0
    );
    explained("listen", &error)
}

fn stop(rig: &mut Rig) -> Step {
    let (listener, address) = listen(rig)?;
    // This connection also keeps the port from going to a stranger.
    let way = connect(rig, address, None)?;
    rig.ends[FAR].interface().stop_listening(listener);
    let started = rig.dial(NEAR, address, None);
    rig.await_refusal(NEAR, started)?;
    rig.exchange(way, [Shape::of(100)])?;
    rig.exchange(way.back(), [Shape::of(100)])
}

fn wakes(rig: &mut Rig) -> Step {
    let (_, address) = listen(rig)?;
    wakeup::applies(rig)?;
    wakeup::fall_asleep(rig, NEAR)?;
    wakeup::fall_asleep(rig, FAR)?;
    connect(rig, address, None).map(drop)
}
