//! Sharing equally near NICs out over GPUs and ranks.

use std::collections::BTreeMap;

use polyrail_topology::{BusId, Place, Topology};

use crate::{cpus, id, load};

/// Each NUMA node has four CPUs and one switch, with GPUs from bus `n0` and cards from bus `n8`.
fn machine(nodes: usize, gpus: usize, cards: usize, ports: usize) -> Topology {
    let mut xml = "<system>".to_owned();
    for node in 0..nodes {
        xml += &format!(
            "<cpu numaid='{node}' affinity='{:x}'><pci busid='1:{node}:0.0' class='0x060400'>",
            0xf << (4 * node)
        );
        for gpu in 0..gpus {
            xml += &format!("<pci busid='{node}{gpu}:00.0' class='0x030200'/>");
        }
        for nic in 0..cards * ports {
            xml += &format!(
                "<pci busid='{node}{:x}:00.{}' class='0x020700'/>",
                8 + nic / ports,
                nic % ports
            );
        }
        xml += "</pci></cpu>";
    }
    load(xml + "</system>").unwrap()
}

#[test]
fn gpus_split_their_nics_and_keep_cards_whole() {
    let topology = machine(2, 2, 2, 2);
    let mut nics = topology.preferred_nics();
    let shares = topology.nics_for_gpus(&nics);
    assert_eq!(shares[&id("00:00.0")], [id("08:00.0"), id("08:00.1")]);
    assert_eq!(shares[&id("11:00.0")], [id("19:00.0"), id("19:00.1")]);
    nics.reverse();
    assert_eq!(topology.nics_for_gpus(&nics), shares);
    assert!(topology.nics_for_gpus(&[]).values().all(Vec::is_empty));
}

#[test]
fn any_numbers_of_gpus_and_nics_come_out_even() {
    for (gpus, cards) in (1..=8).flat_map(|gpus| (1..=8).map(move |cards| (gpus, cards))) {
        let topology = machine(1, gpus, cards, 1);
        let nics = topology.preferred_nics();
        let shares = topology.nics_for_gpus(&nics);
        assert_even(shares.values().map(Vec::len));
        assert_even(
            nics.iter()
                .map(|nic| shares.values().filter(|share| share.contains(nic)).count()),
        );
    }
}

#[track_caller]
fn assert_even(counts: impl Iterator<Item = usize>) {
    let counts: Vec<usize> = counts.collect();
    let (least, most) = (counts.iter().min().unwrap(), counts.iter().max().unwrap());
    assert!(*least > 0 && most - least <= 1, "{counts:?}");
}

#[test]
fn a_user_with_a_choice_leaves_a_nic_to_one_with_none() {
    let topology = machine(2, 0, 1, 1);
    let shares = topology.spread(&[cpus("0-7"), cpus("0")], &topology.preferred_nics());
    assert_eq!(shares, [[id("18:00.0")], [id("08:00.0")]]);
}

#[test]
fn ranks_use_every_nic_equally_however_they_are_mapped() {
    for (nodes, cards, ports) in [
        (2, 2, 1),
        (2, 2, 2),
        (4, 2, 1),
        (2, 3, 1),
        (3, 3, 2),
        (4, 4, 2),
    ] {
        let topology = machine(nodes, 0, cards, ports);
        let nics = topology.preferred_nics();
        for each in 1..=3 {
            let ranks = each * nics.len();
            let mappings: [&dyn Fn(usize) -> Place; 3] = [
                &|rank| cpus(&(rank / (ranks / nodes) * 4).to_string()),
                &|rank| cpus(&(rank % nodes * 4).to_string()),
                &|_| cpus(&format!("0-{}", nodes * 4 - 1)),
            ];
            for (mapping, place_of) in mappings.iter().enumerate() {
                let mut users: BTreeMap<BusId, usize> = BTreeMap::new();
                for rank in 0..ranks {
                    *users
                        .entry(topology.nics_for_rank(&place_of(rank), rank, &nics)[0])
                        .or_default() += 1;
                }
                assert!(
                    users.values().all(|&count| count == each),
                    "{nodes} nodes, mapping {mapping}: {users:?}"
                );
            }
        }
    }
}

#[test]
fn a_ranks_second_nic_is_on_another_card() {
    let topology = machine(2, 0, 2, 2);
    let order = topology.nics_for_rank(&cpus("4"), 0, &topology.preferred_nics());
    assert_eq!(order, ["18:00.0", "19:00.0", "18:00.1", "19:00.1"].map(id));
}
