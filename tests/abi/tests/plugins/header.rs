//! `plugin.h` says what the Rust tables say, and what it said when it was frozen.

use polyrail_abi_tests::{FROZEN_HEADER, FROZEN_TABLES, HEADER, TABLES, header, in_repository};
use std::fs;

fn read(path: &str) -> String {
    fs::read_to_string(in_repository(path)).unwrap()
}

/// Each constant and type of a header, without comments or layout. The helpers are no part of the ABI.
fn declarations(header: &str) -> Vec<String> {
    let (tables, _) = header.split_once("/* Helpers.").unwrap();
    let pieces = tables.split("/*");
    let code = String::from_iter(pieces.map(|it| it.split_once("*/").map_or(it, |it| it.1)));
    let mut found: Vec<String> = Vec::new();
    for line in code.lines() {
        if line.starts_with('#') || line.starts_with("typedef") {
            found.push(String::new());
        }
        if let Some(last) = found.last_mut() {
            last.extend(line.split_whitespace().map(|word| format!("{word} ")));
        }
    }
    found
}

/// The frozen declarations that `header` lacks.
fn broken_promises(header: &str) -> Vec<String> {
    let (mut frozen, current) = (declarations(&read(FROZEN_HEADER)), declarations(header));
    frozen.retain(|declaration| !current.contains(declaration));
    frozen
}

#[test]
fn the_header_is_generated_from_the_tables() {
    let is_current = read(HEADER) == header(TABLES).unwrap();
    assert!(is_current, "{HEADER} is stale; run `cargo xtask abi`");
}

#[test]
fn no_table_or_constant_differs_from_the_frozen_copy() {
    let broken = broken_promises(&header(TABLES).unwrap());
    assert!(
        broken.is_empty(),
        "these changed; add a new table instead: {broken:#?}"
    );
}

#[test]
fn the_two_frozen_copies_agree() {
    let from_rust = declarations(&header(FROZEN_TABLES).unwrap());
    assert_eq!(from_rust, declarations(&read(FROZEN_HEADER)));
}

#[test]
fn the_guard_sees_each_kind_of_change_and_allows_growth() {
    let header = read(HEADER);
    for (old, new, count) in [
        ("STATUS_DENIED (-9)", "STATUS_DENIED (-10)", 1),
        ("size_t max_payload;", "uint32_t max_payload;", 1),
        (
            "} PolyrailWakeupTable;",
            "  void (*more)(void);\n} PolyrailWakeupTable;",
            1,
        ),
        ("size_t payload_length);", "size_t length);", 1),
        (
            "/* Helpers.",
            "#define POLYRAIL_TABLE_ID_NEW 99\n/* Helpers.",
            0,
        ),
        ("The most parts", "A limit on the parts", 0),
    ] {
        assert!(header.contains(old), "{old}");
        assert_eq!(
            broken_promises(&header.replace(old, new)).len(),
            count,
            "{new}"
        );
    }
}
