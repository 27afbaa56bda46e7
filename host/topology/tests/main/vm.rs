//! A real kernel's sysfs, in an emulated machine with two NUMA nodes and a PCIe switch on each.

use std::collections::BTreeSet;
use std::env;
use std::path::Path;
use std::process::Command;

use polyrail_topology::{PathClass, Topology};

use crate::real_machines::{check, walk_hwloc};

const IN_GUEST: &str = "TOPOLOGY_TEST_IN_GUEST";
const CHECKED: &str = "the guest agrees with lstopo";

#[test]
#[ignore = "needs QEMU and lstopo"]
fn classes_agree_with_lstopo() {
    if env::var_os(IN_GUEST).is_some() {
        return in_guest();
    }
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/rdma-vm"))
        .arg(env::current_exe().unwrap())
        .args([
            "--ignored",
            "--nocapture",
            "--exact",
            "vm::classes_agree_with_lstopo",
        ])
        .envs([
            (IN_GUEST, "1"),
            ("RDMA_VM_NUMA", "1"),
            ("RDMA_VM_TIMEOUT", "900"),
        ])
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains(CHECKED), "{said}");
    println!("{said}");
}

fn in_guest() {
    let folder = tempfile::tempdir().unwrap();
    let xml = folder.path().join("guest.xml");
    assert!(
        Command::new("lstopo-no-graphics")
            .arg(&xml)
            .status()
            .unwrap()
            .success()
    );
    let spots = walk_hwloc(&xml);
    let scanned = check(Path::new("/sys"), &spots);
    check(&xml, &spots);

    let nics = scanned.preferred_nics();
    let names: Vec<String> = nics.iter().map(ToString::to_string).collect();
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    let at_start = Topology::for_devices("/sys", &names, None).unwrap();
    let mut classes = BTreeSet::new();
    for (index, &a) in nics.iter().enumerate() {
        for &b in &nics[..index] {
            let path = scanned.path(&a.into(), &b.into());
            assert_eq!(at_start.path(&a.into(), &b.into()), path);
            classes.insert(path.class);
        }
    }
    assert_eq!(nics.len(), 4);
    assert_eq!(classes, BTreeSet::from([PathClass::Pix, PathClass::Sys]));
    println!("{CHECKED}: {nics:?}");
}
