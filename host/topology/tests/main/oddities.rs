//! Forms that real machines' files have.

use polyrail_topology::{DeviceKind, Fabric, PathClass, Topology};

use crate::{id, load};

fn hwloc(version: u8, objects: &str) -> Topology {
    let machine = format!(r#"<object type="Machine">{objects}</object>"#);
    load(format!(
        r#"<topology version="{version}.0">{machine}</topology>"#
    ))
    .unwrap()
}

fn pci(bus: u8, kind: &str, inside: &str) -> String {
    format!(
        r#"<object type="PCIDev" pci_busid="0000:0{bus}:00.0" pci_type="{kind}">{inside}</object>"#
    )
}

fn net(name: &str, osdev_type: u8) -> String {
    format!(r#"<object type="OSDev" name="{name}" osdev_type="{osdev_type}"/>"#)
}

fn nic_names(topology: &Topology) -> Vec<String> {
    let nics = topology.devices().filter(|it| it.kind.is_nic());
    nics.flat_map(|nic| nic.names.clone()).collect()
}

#[test]
fn a_console_chip_is_no_gpu() {
    let kinds = [
        "0300 [1002:515e]",
        "0380 [1a03:2000]",
        "0300 [1002:744c]",
        "0380 [1002:740c]",
    ];
    let devices = String::from_iter((1..).zip(kinds).map(|(bus, kind)| pci(bus, kind, "")));
    assert_eq!(hwloc(2, &devices).gpus(), [id("03:00.0"), id("04:00.0")]);
}

#[test]
fn devices_that_share_a_bus_id_lose_no_nic() {
    let disk = pci(1, "0107 [8086:0001]", "");
    let [first, second] = ["eth0", "eth1"].map(|name| pci(1, "0200 [8086:1521]", &net(name, 2)));
    for objects in [[&*disk, &first], [&first, &disk]] {
        let topology = hwloc(2, &objects.concat());
        assert_eq!(topology.preferred_nics(), [id("01:00.0")]);
    }
    let topology = hwloc(2, &(first + &second));
    assert_eq!(nic_names(&topology), ["eth0", "eth1"]);
    assert!(topology.warnings()[0].contains("0000:01:00.0 is listed twice"));
}

#[test]
fn a_nic_with_no_pci_parent_is_kept() {
    // Type 2 is a network interface in version 2, and memory in version 3.
    let objects = net("two", 2) + &net("sixteen", 16);
    assert_eq!(nic_names(&hwloc(2, &objects)), ["two"]);
    assert_eq!(nic_names(&hwloc(3, &objects)), ["sixteen"]);

    let inside =
        r#"<pci busid="0001:00:00.0" class="0x030200"/><nic><net name="bond0" port="0"/></nic>"#;
    let topology = load(format!(
        r#"<system><cpu numaid="0">{inside}</cpu></system>"#
    ))
    .unwrap();
    let nic = topology.preferred_nics()[0];
    assert!(nic.is_stand_in());
    assert_eq!(
        topology.path(&topology.gpus()[0].into(), &nic.into()).class,
        PathClass::Node
    );
    assert_eq!(load(topology.to_saved()).unwrap(), topology);
}

#[test]
fn a_fabric_is_told_by_its_ids_and_survives_saving() {
    let kinds = [
        "0207 [15b3:101b]",
        "0200 [17db:0501]",
        "0200 [1d0f:efa1]",
        "0200 [1d0f:ec20]",
    ];
    let devices = String::from_iter((1..).zip(kinds).map(|(bus, kind)| pci(bus, kind, "")));
    let topology = load(hwloc(2, &devices).to_saved()).unwrap();
    let fabrics = Vec::from_iter(topology.devices().map(|it| it.fabric()));
    assert_eq!(
        fabrics,
        [
            Some(Fabric::Verbs),
            Some(Fabric::Slingshot),
            Some(Fabric::Efa),
            None
        ]
    );
    assert_eq!(
        topology.device(id("04:00.0")).unwrap().kind,
        DeviceKind::Nic
    );
}
