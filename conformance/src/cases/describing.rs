//! What a plugin says about itself, its devices and its addresses.

use crate::case::{Case, Must, Step, ensure, explained, needs};
use crate::rig::{FAR, NEAR, Rig};
use polyrail_loader::abi::{MAX_ADDRESS, Reach};
use std::collections::HashSet;

pub(super) const CASES: &[Case] = &[
    Case {
        name: "module.names",
        rule: "Transports and settings have distinct names of lower-case letters, digits and underscores, and each setting has help.",
        run: names,
    },
    Case {
        name: "module.devices",
        rule: "The devices never change, have distinct names and a bandwidth, and an unusable one gives its reason.",
        run: devices,
    },
    Case {
        name: "address.own",
        rule: "Each interface has an address of its own, of at most 255 bytes, which does not change.",
        run: own_address,
    },
    Case {
        name: "address.reach",
        rule: "`reach` accepts the address of a peer that can be connected to, and causes no traffic.",
        run: reach,
    },
    Case {
        name: "address.malformed",
        rule: "A peer's address is untrusted: a damaged one does no harm, and a failure writes its reason and frees the id.",
        run: malformed,
    },
];

fn names(rig: &mut Rig) -> Step {
    let plugin = &rig.subject.plugin;
    let settings = Vec::from_iter(plugin.settings.iter().map(|it| it.name.clone()));
    for list in [&vec![plugin.name.clone()], &plugin.transports, &settings] {
        let mut seen = HashSet::new();
        for name in list {
            let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
            let valid = !name.is_empty() && name.bytes().all(allowed);
            ensure!(valid, "{name:?} is not a valid name");
            ensure!(seen.insert(name), "{name:?} is declared twice");
        }
    }
    for setting in &plugin.settings {
        ensure!(!setting.help.is_empty(), "{} has no help", setting.name);
    }
    Ok(())
}

fn devices(rig: &mut Rig) -> Step {
    let list = || {
        let devices = rig.transport().devices().into_iter();
        Vec::from_iter(devices.map(|device| device.map_err(|it| (it.name, it.reason))))
    };
    ensure!(list() == list(), "two listings of the devices differ");
    let mut seen = HashSet::new();
    for device in list() {
        let name = match device {
            Ok(device) => {
                let name = device.name;
                ensure!(device.costs.bandwidth > 0, "{name} has a bandwidth of 0");
                name
            }
            Err((name, reason)) => {
                explained("describe", &polyrail_loader::driver::Error::failed(reason))?;
                name
            }
        };
        ensure!(!name.is_empty(), "a device has no name");
        ensure!(seen.insert(name.clone()), "two devices are named {name}");
    }
    Ok(())
}

fn addressed(rig: &Rig) -> Step {
    needs(!rig.manager_only(), "address on a manager-only device")
}

fn own_address(rig: &mut Rig) -> Step {
    addressed(rig)?;
    rig.sibling(FAR)?;
    let list = |rig: &mut Rig| Step::from_iter(rig.ends.iter_mut().map(|end| end.address()));
    let before: Vec<_> = list(rig)?;
    let distinct = HashSet::<_>::from_iter(&before).len() == before.len();
    ensure!(distinct, "two interfaces have the same address");
    rig.link()?;
    ensure!(list(rig)? == before, "an interface's address changed");
    Ok(())
}

fn reach(rig: &mut Rig) -> Step {
    addressed(rig)?;
    let address = rig.ends[FAR].address()?;
    let reach = rig.ends[NEAR].interface().reach(&address).must("reach")?;
    let known = [Reach::ROUTED, Reach::DIRECT].contains(&reach);
    ensure!(known, "reach gave the unknown answer {}", reach.0);
    rig.linger()?;
    ensure!(rig.ends[FAR].ledger.events == 0, "the peer saw an event");
    Ok(())
}

fn malformed(rig: &mut Rig) -> Step {
    addressed(rig)?;
    let address = rig.ends[FAR].address()?;
    // Only `reach` sees these, since one may happen to name a stranger.
    let cut = (0..address.len()).map(|length| address[..length].to_vec());
    let filled = [0, 0xff].map(|byte| [vec![byte; address.len()], vec![byte; MAX_ADDRESS]]);
    for damaged in cut.chain(filled.into_iter().flatten()) {
        match rig.ends[NEAR].interface().reach(&damaged) {
            Ok(_) => ensure!(!damaged.is_empty(), "reach accepted an empty address"),
            Err(error) => explained("reach", &error)?,
        }
    }
    let started = rig.connect_to(NEAR, &[]);
    rig.await_refusal(NEAR, started)?;
    rig.link().map(drop)
}
