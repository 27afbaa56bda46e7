//! Reading sysfs trees, and correcting them with a file.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use polyrail_topology::PathClass::{Node, Nvl, Phb, Pix, Pxb, Sys, Unknown};
use polyrail_topology::{DEFAULT_LINK_BANDWIDTH, DeviceKind, GpuLinkKind, Place, Topology};
use tempfile::TempDir;

use crate::{between, cpus, device, file_with, id, load};

const GPU: &str = "0x030200";
const INFINIBAND: &str = "0x020700";
const ETHERNET: &str = "0x020000";
const GEN3_X8: u64 = 7_876_923_072;
const GEN4_X16: u64 = 31_507_692_304;

struct Sysfs(TempDir);

impl Sysfs {
    /// Two NUMA nodes of four CPUs, with an L3 cache for each pair.
    fn new() -> Self {
        let sysfs = Self(TempDir::new().unwrap());
        for (node, cpus, distances) in [(0, "0-3", "10 21"), (1, "4-7", "21 10")] {
            sysfs.write(
                &format!("devices/system/node/node{node}"),
                &[("cpulist", cpus), ("distance", distances)],
            );
        }
        for cpu in 0..8 {
            let pair = format!("{}-{}", cpu & !1, cpu | 1);
            let cache = [
                ("level", "3"),
                ("size", "8192K"),
                ("shared_cpu_list", &pair),
            ];
            sysfs.write(&format!("devices/system/cpu/cpu{cpu}/cache/index3"), &cache);
        }
        sysfs
    }

    fn root(&self) -> PathBuf {
        self.0.path().join("sys")
    }

    fn write(&self, folder: &str, files: &[(&str, &str)]) {
        let folder = self.root().join(folder);
        fs::create_dir_all(&folder).unwrap();
        for (name, value) in files {
            fs::write(folder.join(name), format!("{value}\n")).unwrap();
        }
    }

    fn link(&self, folder: &str, name: &str, target: &str) {
        self.write(folder, &[]);
        symlink(target, self.root().join(folder).join(name)).unwrap();
    }

    /// Adds the device at the end of `chain`, whose links are all PCIe 4.0 x16, and returns its folder.
    fn add(&self, chain: &str, class: &str, node: &str) -> String {
        let mut folder = "devices".to_owned();
        let mut name = String::new();
        for part in chain.split(' ') {
            name = if part.len() == 7 {
                format!("0000:{part}")
            } else {
                part.to_owned()
            };
            folder = format!("{folder}/{name}");
            self.write(
                &folder,
                &[
                    ("current_link_speed", "16.0 GT/s PCIe"),
                    ("current_link_width", "16"),
                ],
            );
        }
        self.write(&folder, &[("class", class), ("numa_node", node)]);
        self.link("bus/pci/devices", &name, &format!("../../../{folder}"));
        folder
    }

    fn scan(&self) -> Topology {
        Topology::scan(self.root())
    }
}

/// A GPU at 13:00.0, and NICs at every distance from it.
fn server() -> Sysfs {
    let sysfs = Sysfs::new();
    let switch = "pci0000:10 10:01.0 11:00.0";
    sysfs.add(&format!("{switch} 12:00.0 13:00.0"), GPU, "0");
    for function in 0..2 {
        let port = sysfs.add(&format!("{switch} 12:04.0 14:00.{function}"), ETHERNET, "0");
        sysfs.write(
            &port,
            &[
                ("current_link_speed", "8 GT/s"),
                ("current_link_width", "8"),
            ],
        );
        sysfs.link(
            "class/infiniband",
            &format!("roce{function}"),
            &format!("../../{port}/infiniband/roce{function}"),
        );
    }
    sysfs.add(
        &format!("{switch} 12:08.0 15:00.0 16:00.0 17:00.0"),
        INFINIBAND,
        "0",
    );
    sysfs.add("pci0000:10 10:02.0 18:00.0", INFINIBAND, "0");
    sysfs.add("pci0000:20 20:01.0 21:00.0", INFINIBAND, "0");
    sysfs.add(
        "pci0000:80 80:01.0 81:00.0 82:00.0 83:00.0",
        INFINIBAND,
        "1",
    );
    sysfs.add("pci0000:90 90:01.0 91:00.0", INFINIBAND, "-1");
    sysfs
}

#[test]
fn classes_and_latencies_rise_with_distance() {
    let topology = server().scan();
    let nics = [
        "14:00.0", "17:00.0", "18:00.0", "21:00.0", "83:00.0", "91:00.0",
    ];
    let paths = nics.map(|nic| between(&topology, "13:00.0", nic));
    assert_eq!(
        paths.map(|path| path.class),
        [Pix, Pxb, Phb, Node, Sys, Unknown]
    );
    assert!(
        paths.is_sorted_by(|a, b| a.latency_ns < b.latency_ns),
        "{paths:?}"
    );
    assert_eq!(
        [paths[0].bandwidth, paths[1].bandwidth],
        [GEN3_X8, GEN4_X16]
    );
    assert!(paths[5].bandwidth < paths[4].bandwidth && paths[4].bandwidth < paths[3].bandwidth);
}

#[test]
fn the_binding_and_the_buffers_node_count() {
    let topology = server().scan();
    let to_nic = |place: Place| topology.path(&place, &device("21:00.0"));
    let paths = [cpus("1"), cpus("0-7"), cpus("5"), cpus("99")].map(to_nic);
    assert_eq!(paths.map(|path| path.class), [Phb, Sys, Sys, Unknown]);
    assert!(paths.is_sorted_by(|a, b| a.distance() < b.distance()));
    assert_eq!(
        [0, 1, 9].map(|node| to_nic(Place::Numa(node)).class),
        [Phb, Sys, Unknown]
    );
    assert_eq!(to_nic(cpus("")).class, Unknown);
}

#[test]
fn cpus_that_share_a_cache_are_nearer() {
    let topology = server().scan();
    assert_eq!(topology.caches().len(), 4);
    assert_eq!(topology.caches()[0].bytes, Some(8 << 20));
    let paths = ["1", "2", "4"].map(|other| topology.path(&cpus("0"), &cpus(other)));
    assert_eq!(
        paths.map(|path| (path.class, path.latency_ns)),
        [(Node, 30), (Node, 100), (Sys, 210)]
    );
}

#[test]
fn the_ports_of_a_card_share_its_link() {
    let topology = server().scan();
    let links = topology.shared_links(&["17:00.0", "14:00.1", "14:00.0", "ee:00.0"].map(id));
    let found: Vec<_> = links
        .iter()
        .map(|link| (link.devices.len(), link.bandwidth))
        .collect();
    assert_eq!(found, [(2, Some(GEN3_X8)), (1, Some(GEN4_X16)), (1, None)]);
    let port = topology.device(id("14:00.1")).unwrap();
    assert_eq!(
        (port.kind, &port.names[..]),
        (DeviceKind::FabricNic, &["roce1".to_owned()][..])
    );
}

#[test]
fn job_start_reads_only_the_named_devices_and_agrees_with_the_scan() {
    let sysfs = server();
    let named = ["00000000:13:00.0", "0000:17:00.0", "0000:EE:00.0", "eth0"];
    let topology = Topology::for_devices(sysfs.root(), &named, None).unwrap();
    assert_eq!(topology.devices().count(), 2);
    assert_eq!(
        between(&topology, "13:00.0", "17:00.0"),
        between(&sysfs.scan(), "13:00.0", "17:00.0")
    );
    assert_eq!(between(&topology, "13:00.0", "ee:00.0").class, Unknown);
    let warnings = topology.warnings().join("\n");
    assert!(
        warnings.contains("0000:ee:00.0 is not in") && warnings.contains("\"eth0\" is not a PCI"),
        "{warnings}"
    );
}

#[test]
fn an_idle_gpu_counts_at_the_best_speed_of_both_ends() {
    let sysfs = Sysfs::new();
    let gpu = sysfs.add("pci0000:10 10:01.0 11:00.0", GPU, "0");
    sysfs.write(
        &gpu,
        &[
            ("current_link_speed", "2.5 GT/s PCIe"),
            ("max_link_speed", "32.0 GT/s PCIe"),
        ],
    );
    sysfs.write(
        &format!("{gpu}/.."),
        &[("max_link_speed", "16.0 GT/s PCIe")],
    );
    assert_eq!(
        sysfs
            .scan()
            .path(&Place::Numa(0), &device("11:00.0"))
            .bandwidth,
        GEN4_X16
    );
}

#[test]
fn wide_domains_and_unreadable_links_are_taken_in() {
    let sysfs = Sysfs::new();
    let nic = sysfs.add("pci10000:00 10000:00:04.0", INFINIBAND, "1");
    sysfs.write(
        &nic,
        &[
            ("current_link_speed", "Unknown"),
            ("current_link_width", "255"),
        ],
    );
    sysfs.add("pci0000:00 00:04.0", INFINIBAND, "-1");
    let topology = sysfs.scan();
    let path = topology.path(&cpus("4"), &device("10000:00:04.0"));
    assert_eq!((path.class, path.bandwidth), (Phb, DEFAULT_LINK_BANDWIDTH));
    assert_eq!(
        between(&topology, "10000:00:04.0", "00:04.0").class,
        Unknown
    );
}

#[test]
fn without_sysfs_everything_is_unknown() {
    let nowhere = TempDir::new().unwrap().path().join("sys");
    let topology = Topology::for_devices(&nowhere, &["0000:01:00.0"], None).unwrap();
    assert_eq!(topology.path(&cpus("0"), &device("01:00.0")).class, Unknown);
    assert!(Topology::scan(&nowhere).warnings()[0].contains("mount sysfs"));
}

#[test]
fn gpu_links_come_from_the_driver_or_a_plugin() {
    let sysfs = server();
    sysfs.add("pci0000:a0 a0:01.0 a1:00.0", GPU, "1");
    sysfs.add("pci0000:b0 b0:01.0 b1:00.0", GPU, "1");
    let nodes = "devices/virtual/kfd/kfd/topology/nodes";
    sysfs.write(
        &format!("{nodes}/1"),
        &[("properties", "simd_count 440\nlocation_id 4864\ndomain 0")],
    );
    sysfs.write(
        &format!("{nodes}/2"),
        &[("properties", "simd_count 440\nlocation_id 41216\ndomain 0")],
    );
    sysfs.write(
        &format!("{nodes}/1/io_links/0"),
        &[("properties", "type 11\nnode_to 2\nmax_bandwidth 50000")],
    );
    let mut topology = sysfs.scan();
    let path = between(&topology, "13:00.0", "a1:00.0");
    assert_eq!((path.class, path.bandwidth), (Nvl, 50_000_000_000));
    assert_eq!(
        topology
            .pcie_path(&device("13:00.0"), &device("a1:00.0"))
            .class,
        Sys
    );

    topology.add_gpu_link(GpuLinkKind::NvLink, id("a1:00.0"), None, 300);
    assert_eq!(between(&topology, "a1:00.0", "b1:00.0").class, Node);
    topology.add_gpu_link(GpuLinkKind::NvLink, id("b1:00.0"), None, 200);
    assert_eq!(between(&topology, "a1:00.0", "b1:00.0").bandwidth, 200);
}

#[test]
fn a_snapshot_and_a_saved_file_give_the_same_machine() {
    let sysfs = server();
    let topology = sysfs.scan();
    assert_eq!(Topology::load(sysfs.root()).unwrap(), topology);
    assert_eq!(Topology::load(sysfs.0.path()).unwrap(), topology);
    assert_eq!(load(topology.to_saved()).unwrap(), topology);
}

const CORRECTION: &str = r#"<system version="1">
  <cpu numaid="1" affinity="f0">
    <pci busid="ffff:ff:01.0" class="0x060400" link_speed="16 GT/s" link_width="16">
      <pci busid="0000:00:04.0"/> <pci busid="0000:00:06.0"/> <pci busid="0000:00:1f.0"/>
    </pci>
  </cpu>
</system>"#;

#[test]
fn a_file_corrects_a_virtual_machine() {
    let sysfs = Sysfs::new();
    for (slot, class) in [(4, GPU), (5, INFINIBAND), (6, INFINIBAND)] {
        sysfs.add(&format!("pci0000:00 00:0{slot}.0"), class, "-1");
    }
    assert_eq!(between(&sysfs.scan(), "00:04.0", "00:06.0").class, Unknown);
    assert!(
        sysfs
            .scan()
            .warnings()
            .iter()
            .any(|warning| warning.contains("flat"))
    );

    let file = file_with(CORRECTION);
    let topology = Topology::for_devices(
        sysfs.root(),
        &["00:04.0", "00:05.0", "00:06.0"],
        Some(file.path()),
    )
    .unwrap();
    let path = between(&topology, "00:04.0", "00:06.0");
    assert_eq!((path.class, path.bandwidth), (Pix, GEN4_X16));
    assert_eq!(between(&topology, "00:04.0", "00:05.0").class, Unknown);
    assert_eq!(topology.path(&cpus("4"), &device("00:06.0")).class, Phb);
    assert_eq!(
        topology.nics_for_gpus(&topology.preferred_nics())[&id("00:04.0")],
        [id("00:06.0")]
    );
    assert!(topology.device(id("00:1f.0")).is_none());

    // A job that uses none of the file's devices is still on the file's machine.
    let shared_memory_only = Topology::for_devices(sysfs.root(), &[], Some(file.path())).unwrap();
    assert_eq!(shared_memory_only.warnings(), [""; 0]);
}

#[test]
fn another_machines_correction_changes_nothing_and_says_so() {
    let before = server().scan();
    let mut after = before.clone();
    after
        .correct_with(file_with(CORRECTION.replace("f0", "ff")))
        .unwrap();
    assert_eq!(after.to_saved(), before.to_saved());
    assert!(after.warnings()[0].contains("lists none of the devices here"));
}
