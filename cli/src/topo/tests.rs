use std::fs;

use polyrail_topology::Topology;
use serde_json::json;

use super::{Args, json::Report, run, svg, text};

const MACHINE: &str = r#"<system version="1">
  <cpu numaid="0" affinity="0f">
    <pci busid="0000:01:00.0" class="0x060400" link_speed="16 GT/s" link_width="16">
      <pci busid="0000:03:00.0" class="0x030200" link_speed="16 GT/s" link_width="16"/>
      <pci busid="0000:04:00.0" class="0x020700" link_speed="8 GT/s" link_width="8">
        <nic><net name="NAME"/></nic>
      </pci>
      <pci busid="0000:04:00.1" class="0x020700" link_speed="8 GT/s" link_width="8"/>
    </pci>
  </cpu>
  <cpu numaid="1" affinity="f0"><pci busid="0000:81:00.0" class="0x020000"/></cpu>
</system>"#;

fn machine(nic_name: &str) -> Topology {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, MACHINE.replace("NAME", nic_name)).unwrap();
    Topology::load(&file).unwrap()
}

#[test]
fn text_has_the_tree_the_matrix_and_each_gpus_nics() {
    let expected = "\
2 NUMA nodes, 1 GPU, 3 NICs

NUMA node 0: CPUs 0-3
  host bridge above 0000:01:00.0
  └─ switch 0000:01:00.0 (31.5 GB/s)
     ├─ GPU0 0000:03:00.0 (31.5 GB/s)
     ├─ NIC0 0000:04:00.0 mlx5_0 (7.9 GB/s)
     └─ NIC1 0000:04:00.1 (same link)
NUMA node 1: CPUs 4-7
  host bridge above 0000:81:00.0
  └─ NIC2 0000:81:00.0 (? GB/s)

      GPU0  NIC0  NIC1  NUMA  CPUS
GPU0  X     PIX   PIX   0     0-3
NIC0  PIX   X     PIX   0     0-3
NIC1  PIX   PIX   X     0     0-3

NVL: NVLink or XGMI; PIX: at most one PCIe switch; PXB: several PCIe switches; PHB: one host bridge
NODE: within a NUMA node; SYS: between NUMA nodes; ?: not known

GPU   BUS ID        PATH  NICS
GPU0  0000:03:00.0  PIX   NIC0 mlx5_0, NIC1 0000:04:00.1";
    let topology = machine("mlx5_0");
    assert_eq!(text::report(&topology, false), expected);
    assert!(text::report(&topology, true).contains("NIC2  SYS   SYS   SYS   X     1     4-7"));
}

#[test]
fn json_names_devices_by_bus_id() {
    let report = serde_json::to_value(Report::of(&machine("mlx5_0"))).unwrap();
    assert_eq!(
        report["nics_for_gpu"],
        json!({"0000:03:00.0": ["0000:04:00.0", "0000:04:00.1"]})
    );
    assert_eq!(report["paths"].as_array().unwrap().len(), 4 * 3);
    let first = &report["paths"][0];
    assert_eq!(
        [&first["a"], &first["b"], &first["class"]],
        ["0000:03:00.0", "0000:04:00.0", "PIX"]
    );
}

#[test]
fn names_stay_text_in_the_picture() {
    let picture = svg::draw(&machine("&lt;/text>&lt;script/>&amp;]]>&#x9b;"), false);
    let document = roxmltree::Document::parse(&picture).unwrap();
    assert!(
        !document
            .descendants()
            .any(|node| node.has_tag_name("script"))
    );
    let shown = "NIC0 0000:04:00.0 </text><script/>&]]>\u{fffd}";
    assert!(
        document
            .descendants()
            .any(|node| node.text() == Some(shown))
    );
}

#[test]
fn a_machine_of_which_nothing_is_known_is_still_shown() {
    let nothing = Topology::default();
    assert_eq!(
        text::report(&nothing, false),
        "0 NUMA nodes, 0 GPUs, 0 NICs"
    );
    roxmltree::Document::parse(&svg::draw(&nothing, false)).unwrap();
}

#[test]
fn saving_writes_a_file_that_loads_and_never_replaces_the_input() {
    let folder = tempfile::tempdir().unwrap();
    let (input, saved) = (folder.path().join("in.xml"), folder.path().join("out.json"));
    fs::write(&input, MACHINE).unwrap();
    let save_to = |file: &std::path::Path| {
        run(Args {
            from: Some(input.clone()),
            correction: None,
            all: false,
            json: false,
            svg: None,
            save: Some(file.to_owned()),
        })
    };
    save_to(&saved).unwrap();
    assert_eq!(Topology::load(&saved).unwrap(), machine("NAME"));
    assert!(
        save_to(&input)
            .unwrap_err()
            .to_string()
            .contains("is being read")
    );
    assert_eq!(fs::read_to_string(&input).unwrap(), MACHINE);
}
