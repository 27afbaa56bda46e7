//! Compares every size, offset and constant with UCX's own headers, and the functions with its
//! declarations. `POLYRAIL_TEST_UCX` names the prefix of a UCX other than the system's.

use super::{CONSTANTS, STRUCTURES};
use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::Path;
use std::process::Command;

pub struct Structure {
    pub c_type: &'static str,
    pub size: usize,
    pub fields: &'static [Field],
}

pub struct Field {
    pub name: &'static str,
    pub offset: usize,
    pub size: usize,
    /// The name and number of the mask's bit for it, if it has one.
    pub bit: &'static [(&'static str, u32)],
}

/// Runs the C compiler on `code` after UCP's headers.
fn compile(mode: &str, code: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("check.c");
    std::fs::write(
        &file,
        format!("#include <stddef.h>\n#include <ucp/api/ucp.h>\n{code}"),
    )
    .unwrap();
    let prefix = std::env::var("POLYRAIL_TEST_UCX").unwrap_or_else(|_| "/usr".to_owned());
    let mut cc = Command::new("cc");
    let output = (cc
        .args(mode.split(' '))
        .arg(format!("-I{prefix}/include"))
        .arg(file))
    .output()
    .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
}

#[test]
#[ignore = "needs UCX's headers: cargo xtask test ucp"]
fn sizes_offsets_and_constants_are_those_of_the_headers() {
    let headers = compile("-E -dD", "");
    let declared = BTreeSet::from_iter(words(&headers));
    let minor: i64 = compile("-E -P", "UCP_API_MINOR")
        .lines()
        .last()
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    // Older headers lack the later names, and their structures end sooner.
    let is_latest = minor >= super::UCP_API_MINOR.into();
    let has = |name: &str| is_latest || declared.contains(name);
    let (mut code, mut count) = (String::new(), 0);
    let mut check = |claim: String| {
        writeln!(code, "_Static_assert({claim}, \"{claim}\");").unwrap();
        count += 1;
    };
    for (name, value) in CONSTANTS
        .iter()
        .filter(|it| has(it.0) && it.0 != "UCP_API_MINOR")
    {
        check(format!("{name} == {value}"));
    }
    for Structure {
        c_type,
        size,
        fields,
    } in STRUCTURES.iter().filter(|it| has(it.c_type))
    {
        let exists = |field: &&Field| field.bit.iter().all(|bit| has(bit.0));
        let whole = fields.iter().all(|field| exists(&field));
        check(format!(
            "sizeof({c_type}) {} {size}",
            if whole { "==" } else { "<=" }
        ));
        for Field {
            name,
            offset,
            size,
            bit,
        } in fields.iter().filter(exists)
        {
            check(format!("offsetof({c_type}, {name}) == {offset}"));
            check(format!("sizeof((({c_type} *)0)->{name}) == {size}"));
            bit.iter()
                .for_each(|(name, bit)| check(format!("{name} == 1ull << {bit}")));
        }
    }
    compile("-fsyntax-only", &code);
    assert!(count > 400, "only {count} facts were compared");
}

#[test]
#[ignore = "needs UCX's headers and libucp built: cargo xtask test ucp"]
fn every_declared_function_is_exported() {
    let program = std::env::current_exe().unwrap();
    let library = program
        .parent()
        .and_then(Path::parent)
        .unwrap()
        .join("libucp.so");
    let listing = Command::new("nm")
        .arg("-D")
        .arg(library)
        .output()
        .unwrap()
        .stdout;
    let listing = String::from_utf8(listing).unwrap();
    let exported = BTreeSet::from_iter(words(&listing));
    let declarations = compile("-fsyntax-only -aux-info /dev/stdout", "");
    let external = declarations
        .lines()
        .filter(|line| line.contains("*/ extern "));
    let names = external.filter_map(|line| words(line.split_once(" (")?.0).last());
    let names = Vec::from_iter(names.filter(|name| name.starts_with("ucp_")));
    assert!(names.len() > 100, "{names:?}");
    let missing = names.into_iter().filter(|name| !exported.contains(name));
    assert_eq!(Vec::from_iter(missing), [""; 0]);
}
