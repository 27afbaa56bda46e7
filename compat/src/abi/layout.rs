//! Compares every size, offset and constant with UCX's own headers, and the functions with its
//! declarations. `POLYRAIL_TEST_UCX` names the prefix of a UCX other than the system's.

use super::{CONSTANTS, STRUCTURES};
use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::Path;
use std::process::Command;

pub struct Constants {
    pub about: &'static str,
    pub c_type: &'static str,
    /// Each name, its value, and how that is written.
    pub values: &'static [(&'static str, i64, &'static str)],
}

pub struct Structure {
    pub about: &'static str,
    pub name: &'static str,
    pub c_type: &'static str,
    /// The enum of its mask's bits, if it has one to itself.
    pub bits: &'static [&'static str],
    pub size: usize,
    pub fields: &'static [Field],
}

pub struct Field {
    pub name: &'static str,
    /// Its C type if that is stated, and its Rust type.
    pub kinds: &'static [&'static str],
    pub offset: usize,
    pub size: usize,
    /// The name and number of the mask's bit for it, if it has one.
    pub bit: &'static [(&'static str, u32)],
}

fn theirs() -> String {
    std::env::var("POLYRAIL_TEST_UCX").unwrap_or_else(|_| "/usr".to_owned())
}

const OURS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/dev");

/// Runs the C compiler on `code` after the headers of UCP under `prefix`.
fn compile(prefix: &str, mode: &str, code: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("check.c");
    std::fs::write(
        &file,
        format!("#include <stddef.h>\n#include <ucp/api/ucp.h>\n{code}"),
    )
    .unwrap();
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
    check_layout(&theirs());
}

#[test]
fn our_own_headers_have_the_same_layout() {
    check_layout(OURS);
}

fn check_layout(prefix: &str) {
    let headers = compile(prefix, "-E -dD", "");
    let declared = BTreeSet::from_iter(words(&headers));
    let minor: i64 = compile(prefix, "-E -P", "UCP_API_MINOR")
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
    let grows = [
        "UCP_API_MINOR",
        "UCS_MEMORY_TYPE_LAST",
        "UCS_MEMORY_TYPE_UNKNOWN",
    ];
    let minor_is_ours = minor == i64::from(super::UCP_API_MINOR);
    let constants = CONSTANTS.iter().flat_map(|group| group.values);
    for (name, value, _) in
        constants.filter(|it| has(it.0) && (minor_is_ours || !grows.contains(&it.0)))
    {
        check(format!("{name} == {value}"));
    }
    for Structure {
        c_type,
        size,
        fields,
        ..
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
            ..
        } in fields.iter().filter(exists)
        {
            check(format!("offsetof({c_type}, {name}) == {offset}"));
            check(format!("sizeof((({c_type} *)0)->{name}) == {size}"));
            bit.iter()
                .for_each(|(name, bit)| check(format!("{name} == 1ull << {bit}")));
        }
    }
    compile(prefix, "-fsyntax-only", &code);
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
    let declarations = compile(&theirs(), "-fsyntax-only -aux-info /dev/stdout", "");
    let external = declarations
        .lines()
        .filter(|line| line.contains("*/ extern "));
    let names = external.filter_map(|line| words(line.split_once(" (")?.0).last());
    let names = Vec::from_iter(names.filter(|name| name.starts_with("ucp_")));
    assert!(names.len() > 100, "{names:?}");
    let missing = names.into_iter().filter(|name| !exported.contains(name));
    assert_eq!(Vec::from_iter(missing), [""; 0]);
}

/// C lets a name be declared twice only with the same type.
#[test]
#[ignore = "needs UCX's headers: cargo xtask test ucp"]
fn our_own_headers_declare_what_ucx_does() {
    let functions = |prefix: &str| {
        let listing = compile(prefix, "-fsyntax-only -aux-info /dev/stdout", "");
        let lines = listing
            .lines()
            .filter_map(|line| line.split_once("*/ extern "));
        let own = lines.map(|it| it.1).filter(|it| it.contains("ucp_"));
        own.map(|it| format!("{it}\n")).collect::<String>()
    };
    let (ours, theirs) = (functions(OURS), functions(&theirs()));
    compile(OURS, "-fsyntax-only -Werror", &theirs);
    let preprocessed = compile(&self::theirs(), "-E -P", "");
    let ours = ours + &compile(OURS, "-E -P", "");
    let is_public = |word: &&str| word.starts_with("ucp_") || word.starts_with("UCP_");
    let names = |text| BTreeSet::from_iter(words(text).filter(is_public));
    let missing = &names(&preprocessed) - &names(&ours);
    assert_eq!(missing, BTreeSet::new());
    compile(
        OURS,
        "-fsyntax-only -Wall -Wextra -Werror -pedantic -std=c99",
        "",
    );
}
