//! Each kind of file, read correctly.

use polyrail_topology::PathClass::{Node, Nvl, Phb, Pix, Sys, Unknown};
use polyrail_topology::{CpuSet, DEFAULT_LINK_BANDWIDTH, Place};
use serde_json::Value;

use crate::{between, cpus, device, id, load};

pub const HWLOC: &str = include_str!("data/hwloc.xml");
pub const NCCL: &str = include_str!("data/nccl.xml");
/// Never edit this file: users have files like it.
pub const SAVED_V1: &str = include_str!("data/saved-v1.json");
/// A NIC at 11:00.0 on PCIe 2.0 x4, and one NUMA node of four CPUs.
pub const ARCHIVE: &[u8] = include_bytes!("data/one-nic.tar.bz2");

#[test]
fn hwloc_xml() {
    let topology = load(HWLOC).unwrap();
    assert_eq!(topology.gpus(), [id("13:00.0"), id("80:01.0")]);
    assert_eq!(topology.preferred_nics(), [id("14:00.0")]);
    let summary = |a, b| {
        let path = between(&topology, a, b);
        (path.class, path.bandwidth)
    };
    // The switch's narrow link to the host is not on the way between its own devices.
    assert_eq!(summary("13:00.0", "14:00.0"), (Pix, 16_000_000_000));
    assert_eq!(summary("80:01.0", "14:00.0"), (Sys, 8_000_000_000));
    assert_eq!(summary("13:00.0", "80:01.0"), (Nvl, 75_000_000_000));
    assert_eq!(summary("13:00.0", "00:03.0").0, Unknown);
    assert_eq!(topology.path(&cpus("64"), &device("80:01.0")).class, Phb);
    assert_eq!(
        topology.path(&Place::Numa(0), &Place::Numa(8)).latency_ns,
        400
    );
    assert_eq!(topology.caches()[0].cpus.to_string(), "0-1");
}

#[test]
fn nccl_xml() {
    let topology = load(NCCL).unwrap();
    let to_nic = between(&topology, "13:00.0", "14:00.0");
    assert_eq!(
        (to_nic.class, to_nic.bandwidth),
        (Pix, DEFAULT_LINK_BANDWIDTH)
    );
    let to_gpu = between(&topology, "13:00.0", "23:00.0");
    assert_eq!((to_gpu.class, to_gpu.bandwidth), (Nvl, 100_000_000_000));
    assert_eq!(between(&topology, "23:00.0", "14:00.0").class, Node);
    assert_eq!(between(&topology, "23:00.0", "81:00.0").class, Unknown);
    assert_eq!(
        topology.numa_nodes().next().unwrap().cpus.to_string(),
        "0-3,32"
    );
    assert_eq!(topology.device(id("14:00.0")).unwrap().names, ["mlx5_0"]);
}

#[test]
fn a_packed_snapshot() {
    let path = load(ARCHIVE).unwrap().path(&cpus("3"), &device("11:00.0"));
    assert_eq!((path.class, path.bandwidth), (Phb, 2_000_000_000));
}

#[test]
fn version_1_of_the_saved_form_opens_with_nothing_lost() {
    let topology = load(SAVED_V1).unwrap();
    let path = between(&topology, "13:00.0", "14:00.0");
    assert_eq!((path.class, path.bandwidth), (Phb, 8_000_000_000));
    let as_json = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    assert_eq!(as_json(&topology.to_saved()), as_json(SAVED_V1));
    let with_a_new_field =
        SAVED_V1.replace("\"kind\": \"gpu\"", "\"kind\": \"gpu\", \"model\": [1]");
    assert_eq!(load(with_a_new_field).unwrap(), topology);
}

#[test]
fn files_mean_the_same_however_an_editor_saved_them() {
    for clean in [HWLOC, NCCL, SAVED_V1] {
        for variant in [
            format!("\u{feff}{clean}"),
            clean.replace('\n', "\r\n"),
            format!("\n  \n{clean}\n\n"),
        ] {
            assert_eq!(load(variant).unwrap(), load(clean).unwrap());
        }
    }
    let typed = NCCL
        .replace("16.0 GT/s PCIe", " 16GT/s")
        .replace("\"16\"", "'x16'")
        .replace("0x0", "0X0");
    assert_eq!(load(typed).unwrap(), load(NCCL).unwrap());
}

#[test]
fn cpu_lists_are_read_in_any_order_and_written_in_one() {
    let set: CpuSet = "70, 2-5,0,4-6".parse().unwrap();
    assert_eq!(set.to_string(), "0,2-6,70");
    for bad in ["3-1", "0-4294967295", "a"] {
        assert!(bad.parse::<CpuSet>().is_err(), "{bad}");
    }
    assert!(!CpuSet::of_this_thread().is_empty());
}
