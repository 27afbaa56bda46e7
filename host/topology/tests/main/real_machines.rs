//! Real machines' files, checked against a walk of each file's own tree that shares no code with
//! the crate. They are in `../shared/topologies`, or the folder that `TOPOLOGY_SAMPLES` names.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{env, fs};

use polyrail_topology::{BusId, PathClass, Topology};
use roxmltree::{Document, Node, ParsingOptions};

use crate::{between, id, load};

pub fn sample(name: &str) -> PathBuf {
    let beside = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/topologies");
    env::var_os("TOPOLOGY_SAMPLES")
        .map_or(beside, PathBuf::from)
        .join(name)
}

fn samples(folder: &str) -> Vec<PathBuf> {
    let files: Vec<_> = fs::read_dir(sample(folder))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert!(!files.is_empty());
    files
}

/// Where the file puts a device.
pub struct Spot {
    node: Option<String>,
    host_bridge: String,
    /// From the root port down, both ends of every link but the last.
    bridges: Vec<String>,
}

fn expected_class(a: &Spot, b: &Spot) -> PathClass {
    let common = a
        .bridges
        .iter()
        .zip(&b.bridges)
        .take_while(|(x, y)| x == y)
        .count();
    if a.host_bridge == b.host_bridge && common > 0 {
        // Crossing one switch passes two of its ports.
        let passed = a.bridges.len() + b.bridges.len() - 2 * common;
        return if passed <= 2 {
            PathClass::Pix
        } else {
            PathClass::Pxb
        };
    }
    let is_flat = a.bridges.is_empty() || b.bridges.is_empty();
    match (&a.node, &b.node) {
        (Some(x), Some(y)) if x != y => PathClass::Sys,
        (Some(_), Some(_)) if a.host_bridge == b.host_bridge => PathClass::Phb,
        (Some(_), Some(_)) => PathClass::Node,
        _ if a.host_bridge == b.host_bridge && !is_flat => PathClass::Phb,
        _ => PathClass::Unknown,
    }
}

/// `spots` holds the file's network adapters and compute devices, and perhaps more.
pub fn check(file: &Path, spots: &BTreeMap<BusId, Spot>) -> Topology {
    let topology = Topology::load(file).unwrap();
    let name = file.display();
    assert!(!spots.is_empty(), "{name}");
    for (a, spot_a) in spots {
        for (b, spot_b) in spots.iter().filter(|(b, _)| *b != a) {
            let class = topology.pcie_path(&(*a).into(), &(*b).into()).class;
            assert_eq!(class, expected_class(spot_a, spot_b), "{name}: {a} and {b}");
        }
    }

    let nics = topology.preferred_nics();
    let shares = topology.nics_for_gpus(&nics);
    let users = |nic: &BusId| shares.values().filter(|share| share.contains(nic)).count();
    for (gpu, share) in shares.iter().filter(|_| !nics.is_empty()) {
        let class = |nic: &BusId| expected_class(&spots[gpu], &spots[nic]);
        let best = nics.iter().map(class).min().unwrap();
        assert!(
            !share.is_empty() && share.iter().all(|nic| class(nic) == best),
            "{name}: {gpu}"
        );
        let loads: BTreeSet<usize> = nics
            .iter()
            .filter(|nic| class(nic) == best)
            .map(users)
            .collect();
        assert!(
            loads.len() == 1 && !loads.contains(&0),
            "{name}: {gpu}: {loads:?}"
        );
    }
    assert_eq!(load(topology.to_saved()).unwrap(), topology, "{name}");
    topology
}

fn walk_xml(file: &Path, spot_of: impl Fn(Node) -> Option<(BusId, Spot)>) -> BTreeMap<BusId, Spot> {
    let text = fs::read_to_string(file).unwrap();
    let options = ParsingOptions {
        allow_dtd: true,
        ..Default::default()
    };
    Document::parse_with_options(&text, options)
        .unwrap()
        .descendants()
        .filter_map(spot_of)
        .collect()
}

fn is_of_interest(class: &str) -> bool {
    ["02", "03", "0b40", "0c06"]
        .iter()
        .any(|start| class.trim_start_matches("0x").starts_with(start))
}

pub fn walk_hwloc(file: &Path) -> BTreeMap<BusId, Spot> {
    walk_xml(file, |device| {
        device
            .attribute("pci_type")
            .filter(|class| is_of_interest(class))?;
        let above = || device.ancestors().skip(1);
        let mut bridges: Vec<String> = above()
            .filter_map(|node| node.attribute("pci_busid"))
            .map(Into::into)
            .collect();
        bridges.reverse();
        let nodeset = above().find_map(|node| node.attribute("nodeset"))?;
        let is_one_node = u64::from_str_radix(&nodeset[2..], 16)
            .unwrap()
            .is_power_of_two();
        let host_bridge = above().find(|node| node.attribute("bridge_type") == Some("0-1"))?;
        let spot = Spot {
            node: is_one_node.then(|| nodeset.into()),
            host_bridge: format!("{:?}", host_bridge.id()),
            bridges,
        };
        Some((id(device.attribute("pci_busid")?), spot))
    })
}

#[test]
#[ignore = "needs ../shared/topologies"]
fn hwloc_files() {
    for file in samples("hwloc") {
        check(&file, &walk_hwloc(&file));
    }
}

#[test]
#[ignore = "needs ../shared/topologies"]
fn nccl_files() {
    for file in samples("nccl") {
        let spots = walk_xml(&file, |device| {
            device
                .attribute("class")
                .filter(|class| is_of_interest(class))?;
            let mut chain: Vec<&str> = device
                .ancestors()
                .filter_map(|node| node.attribute("busid"))
                .collect();
            chain.reverse();
            // Put back the ports that the format leaves out.
            let mut bridges: Vec<String> = chain
                .iter()
                .flat_map(|id| [format!("port to {id}"), id.to_string()])
                .collect();
            let own = bridges.pop()?;
            let node = device
                .ancestors()
                .find_map(|node| node.attribute("numaid"))
                .map(Into::into);
            Some((
                id(&own),
                Spot {
                    node,
                    host_bridge: chain[0].into(),
                    bridges,
                },
            ))
        });
        assert_eq!(check(&file, &spots).gpus().len(), 8);
    }
}

#[test]
#[ignore = "needs ../shared/topologies"]
fn sysfs_snapshots() {
    for file in samples("sysfs") {
        let unpacked = tempfile::tempdir().unwrap();
        let status = std::process::Command::new("tar")
            .arg("-xf")
            .arg(&file)
            .arg("-C")
            .arg(unpacked.path())
            .status();
        assert!(status.unwrap().success());
        let top = fs::read_dir(&unpacked)
            .unwrap()
            .next()
            .unwrap()
            .unwrap()
            .path();
        let devices = top.join("sys/devices").canonicalize().unwrap();
        let mut spots = BTreeMap::new();
        for entry in fs::read_dir(top.join("sys/bus/pci/devices")).unwrap() {
            let folder = entry.unwrap().path().canonicalize().unwrap();
            let read = |name| {
                fs::read_to_string(folder.join(name))
                    .unwrap()
                    .trim()
                    .to_owned()
            };
            if is_of_interest(&read("class")) || read("class").starts_with("0x0100") {
                let parts = folder.strip_prefix(&devices).unwrap().iter();
                let mut bridges: Vec<String> =
                    parts.map(|part| part.to_str().unwrap().into()).collect();
                let (own, host_bridge) = (bridges.pop().unwrap(), bridges.remove(0));
                let node = Some(read("numa_node")).filter(|node| node != "-1");
                spots.insert(
                    id(&own),
                    Spot {
                        node,
                        host_bridge,
                        bridges,
                    },
                );
            }
        }
        assert_eq!(check(&file, &spots), Topology::load(&unpacked).unwrap());
    }
}

#[test]
#[ignore = "needs ../shared/topologies"]
fn each_machine_has_the_gpus_and_nics_it_is_known_for() {
    // GPUs, fabric NICs, NICs for each GPU, and whether all the GPUs are linked.
    for (name, gpus, nics, each, linked) in [
        ("hwloc/aws-p5.48xl.xml", 8, 32, 4, false),
        ("hwloc/aws-p4d.24xl.xml", 8, 4, 1, false),
        ("hwloc/coral-lassen.xml", 4, 4, 1, false),
        ("hwloc/cts1-pascal.xml", 2, 1, 1, false),
        ("hwloc/dgx2.xml", 16, 0, 0, true),
        ("hwloc/eas-tioga.xml", 8, 4, 1, true),
        ("hwloc/epyc-corona.xml", 4, 1, 1, false),
        ("nccl/azure-ndv4.xml", 8, 8, 1, false),
        ("sysfs/32intel64-2p8co2t+8ve.tar.bz2", 8, 2, 1, false),
    ] {
        let topology = Topology::load(sample(name)).unwrap();
        let shares = topology.nics_for_gpus(&topology.preferred_nics());
        let used: BTreeSet<_> = shares.values().flatten().collect();
        assert_eq!(
            (shares.len(), topology.preferred_nics().len(), used.len()),
            (gpus, nics, nics),
            "{name}"
        );
        assert!(shares.values().all(|share| share.len() == each), "{name}");
        for (a, b) in shares
            .keys()
            .flat_map(|a| shares.keys().map(move |b| (a, b)))
            .filter(|(a, b)| a != b)
        {
            assert_eq!(
                topology.path(&(*a).into(), &(*b).into()).class == PathClass::Nvl,
                linked,
                "{name}"
            );
        }
    }
}

#[test]
#[ignore = "needs ../shared/topologies"]
fn the_vendors_file_restores_the_switches_of_a_p4d() {
    let mut topology = Topology::load(sample("hwloc/aws-p4d.24xl.xml")).unwrap();
    assert_eq!(
        between(&topology, "10:1c.0", "10:1b.0").class,
        PathClass::Phb
    );
    topology.correct_with(sample("nccl/aws-p4d.xml")).unwrap();
    let classes =
        ["10:1b.0", "20:1b.0", "90:1b.0"].map(|nic| between(&topology, "10:1c.0", nic).class);
    assert_eq!(classes, [PathClass::Pix, PathClass::Node, PathClass::Sys]);
    assert_eq!(
        topology.device(id("10:1b.0")).unwrap().names,
        ["rdmap16s27"]
    );
}
