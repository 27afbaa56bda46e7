//! Listening, dialling and settings.

use crate::node::{IN, Node, OUT, start, until};
use polyrail_loader::abi::{DeviceFlags, ListenerId, Status};
use std::net::SocketAddr;

#[test]
fn loopback_is_within_the_node() {
    let mut devices = start(&[]).unwrap().devices().into_iter().flatten();
    let lo = devices.find(|device| device.name == "lo").unwrap();
    assert_eq!((lo.flags, lo.pci_bus_id), (DeviceFlags::INTRA_NODE, None));
}

#[test]
fn a_dialled_connection_has_the_chosen_ends() {
    let (mut a, mut b) = (Node::loopback(), Node::loopback());
    let (server, local) = (b.listen(), "127.0.0.9:0".parse::<SocketAddr>().unwrap());
    a.interface.dial(OUT, server, Some(local)).unwrap();
    a.pass(&mut b, 10);
    let (near, far) = a.interface.ends(OUT).unwrap();
    assert_eq!((near.ip(), far), (local.ip(), server));
    assert_eq!(b.interface.ends(IN).unwrap(), (far, near));
    assert_eq!(b.record.accepted, [ListenerId(7)]);

    let taken = a.interface.listen(ListenerId(0), server).unwrap_err();
    assert_eq!(taken.status(), Status::ADDRESS_IN_USE);
    b.interface.stop_listening(ListenerId(7));
    a.pass(&mut b, 10);
}

#[test]
fn a_refused_connection_is_lost_with_the_cause() {
    use rustix::net::{AddressFamily, SocketType, bind, getsockname, socket};
    let unheard = socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    bind(&unheard, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
    let address: SocketAddr = getsockname(&unheard).unwrap().try_into().unwrap();
    let mut node = Node::loopback();
    node.interface.dial(OUT, address, None).unwrap();
    until(|| !node.sleep_and_progress().lost.is_empty());
    let reason = &node.record.lost[0].1;
    assert!(reason.contains("refused") && reason.contains(&address.to_string()));
}

#[test]
fn a_bad_setting_is_named() {
    for setting in [
        ("port_range", "9-3"),
        ("timeout", "1s"),
        ("congestion", "?"),
    ] {
        let error = start(&[setting]).unwrap_err();
        assert!(error.message().contains(&format!("tcp.{}", setting.0)));
    }
}

#[test]
fn endless_timeouts_work() {
    let endless = [("timeout", "inf"), ("linger", "inf")];
    let (mut a, mut b) = (Node::open("lo", &endless).unwrap(), Node::loopback());
    a.connect(&mut b);
    assert_eq!(a.close().failed, 0);
}
