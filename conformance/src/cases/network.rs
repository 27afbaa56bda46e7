//! Several flows over one device, and encryption.

use super::manager;
use crate::case::{Case, Step, ensure, needs};
use crate::rig::{FAR, NEAR, Rig, Shape, Way};
use polyrail_loader::abi::{FlowState, Pressure};

pub(super) const CASES: &[Case] = &[
    Case {
        name: "flows.state",
        rule: "An open connection is `SOLITARY` always or never. Otherwise `delivered` grows with what arrives, and it ends `IDLE`.",
        run: state,
    },
    Case {
        name: "encryption.owner",
        rule: "An address holds what proves its owner. Those of two interfaces differ in at least 12 bytes, and a copy with the last of these changed leads nowhere.",
        run: owner,
    },
    Case {
        name: "encryption.server",
        rule: "A connection that was dialled by socket address has proved its server, and `peer` names it.",
        run: server,
    },
];

fn ask(rig: &mut Rig, way: Way) -> FlowState {
    rig.ends[way.from].interface().flow_state(way.out)
}

fn state(rig: &mut Rig) -> Step {
    needs(rig.transport().has_flows(), "flows table")?;
    let (way, length) = (rig.link()?, rig.max_payload());
    let first = ask(rig, way);
    let is_solitary = first.pressure == Pressure::SOLITARY;
    rig.exchange(way, (0..4).map(|_| Shape::of(length)))?;
    let mut last = first;
    rig.wait("the connection to be idle", |rig| {
        let now = ask(rig, way);
        let is_alike = is_solitary == (now.pressure == Pressure::SOLITARY);
        let before = std::mem::replace(&mut last, now);
        let grew = now.delivered >= before.delivered;
        ensure!(is_alike && grew, "it went from {before:?} to {now:?}");
        Ok(is_solitary || now.pressure == Pressure::IDLE)
    })?;
    let counted = last.delivered - first.delivered;
    ensure!(
        is_solitary || counted >= 2 * length as u64,
        "it counted {counted} of {} bytes",
        4 * length
    );
    Ok(())
}

fn owner(rig: &mut Rig) -> Step {
    needs(rig.transport().is_encrypted(), "encryption table")?;
    let way = rig.link()?;
    let sibling = rig.sibling(FAR)?;
    let (own, other) = (rig.ends[FAR].address()?, rig.ends[sibling].address()?);
    let differing = Vec::from_iter((0..own.len()).filter(|&at| other.get(at) != Some(&own[at])));
    let count = differing.len();
    ensure!(
        count >= 12,
        "two addresses differ in {count} bytes, too few for a key"
    );
    let mut damaged = own;
    damaged[differing[count - 1]] ^= 1;
    let started = rig.connect_to(NEAR, &damaged);
    rig.await_refusal(NEAR, started)?;
    rig.exchange(way, [Shape::of(100)])
}

fn server(rig: &mut Rig) -> Step {
    needs(rig.transport().is_encrypted(), "encryption table")?;
    let (_, address) = manager::listen(rig)?;
    let way = manager::connect(rig, address, None)?;
    let identity = rig.ends[NEAR].interface().peer_identity(way.out);
    let is_named = identity.is_some_and(|it| !it.name.is_empty());
    ensure!(is_named, "`peer` gave no name for the server");
    Ok(())
}
