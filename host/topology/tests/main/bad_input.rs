//! Files that cannot be used, and what is said about them.

use polyrail_topology::Topology;

use crate::files::{ARCHIVE, HWLOC, NCCL, SAVED_V1};
use crate::{file_with, load};

#[track_caller]
fn assert_refused(contents: impl AsRef<[u8]>, expected: &str) {
    let message = load(contents).unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn a_malformed_file_names_the_line() {
    assert_refused(
        NCCL.replace("</gpu>\n      </pci>", "</gpu>\n      </pic>"),
        "line 9: malformed XML",
    );
    assert_refused(NCCL.replace("0000:14:00.0", "14"), "line 10: bad busid");
    assert_refused(
        format!("\n\n{}", NCCL.replace("Unknown", "fast")),
        "line 12: bad link_speed",
    );
    assert_refused(
        NCCL.replace("numaid=\"0\"", ""),
        "line 2: <cpu> needs the attribute numaid",
    );
    assert_refused(
        NCCL.replace("<pci busid=\"0000:81", "<pcie busid=\"0000:81"),
        "line 18: expected <pci>",
    );
    assert_refused(
        HWLOC.replace("10 40 40 10", "10 40 40"),
        "line 36: a matrix of 2 objects",
    );
    assert_refused(HWLOC.replace("10 40 40 10", "10 far"), "line 38: \"far\"");
    assert_refused(
        HWLOC.replace(" version=\"2.0\"", ""),
        "line 3: only hwloc XML of version 2 or 3",
    );
    assert_refused(
        HWLOC.lines().take(20).collect::<Vec<_>>().join("\n"),
        "line 20: the file ends",
    );
    assert_refused(
        SAVED_V1.replace("0-3,8", "many"),
        "line 3: \"many\" is not a CPU list",
    );
}

#[test]
fn the_wrong_kind_of_file_says_what_is_wanted() {
    assert_refused(
        SAVED_V1.replace("fabric_nic", "NIC"),
        "line 8: unknown variant `NIC`",
    );
    assert_refused("", "is empty; expected hwloc XML");
    assert_refused("\nGPU0 X PIX", "line 2: not the start of hwloc XML");
    assert_refused("<svg/>", "not <svg>");
    assert_refused("{\"paths\": []}", "not --json");
    assert_refused([0xff, 0xfe, b'<', 0], "save it as UTF-8");
    assert_refused(
        SAVED_V1.replace("topology\": 1", "topology\": 2"),
        "use a newer Polyrail",
    );
    assert_refused(&ARCHIVE[..ARCHIVE.len() / 2], "not a whole .tar.bz2");
    let empty = tempfile::tempdir().unwrap();
    assert!(
        Topology::load(&empty)
            .unwrap_err()
            .to_string()
            .contains("not a sysfs snapshot")
    );
    let missing = Topology::for_devices(&empty, &[], Some(&empty.path().join("gone.xml")));
    assert!(missing.unwrap_err().to_string().contains("gone.xml"));
}

#[test]
fn nesting_stops_at_256_levels() {
    let nested = |levels: usize| {
        let switches = "<pci busid='0:1:0.0' note='/>'><!-- </pci> -->".repeat(levels - 2);
        format!(
            "<system><cpu numaid='0'>{switches}{}</cpu></system>",
            "</pci>".repeat(levels - 2)
        )
    };
    assert_eq!(
        load(nested(256))
            .unwrap()
            .devices()
            .next()
            .unwrap()
            .route
            .len(),
        254
    );
    assert_refused(nested(257), "more than 256 levels");
    assert_refused("<a>".repeat(1_000_000), "more than 256 levels");
    assert_refused(
        format!("{{\"a\": {}", "[".repeat(1_000_000)),
        "more than 256 levels",
    );
    assert_refused("<!DOCTYPE a [<!ENTITY b '<a>'>]><a>&b;</a>", "DOCTYPE");
}

#[test]
fn size_stops_at_64_mib() {
    let file = file_with(NCCL);
    file.as_file().set_len((64 << 20) + 1).unwrap();
    assert!(
        Topology::load(&file)
            .unwrap_err()
            .to_string()
            .contains("more than 64 MiB")
    );
}

#[test]
fn a_file_cut_short_anywhere_is_refused() {
    for whole in [HWLOC, NCCL, SAVED_V1] {
        for length in (0..whole.trim_end().len()).step_by(13) {
            assert!(load(&whole[..length]).is_err(), "{length}");
        }
    }
}
