//! Has a C compiler compare every declaration in `sys` with a header.

use super::sys::{ALIASES, CONSTANTS, FIELDS, FUNCTIONS, STRUCTS};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

const PRELUDE: &str = "
#include <stddef.h>
#include <stdint.h>
typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64;
typedef int c_int; typedef void c_void;
typedef void (*event_handler)(gni_cq_entry_t *, void *);
#define SAME(value, type) __builtin_types_compatible_p(__typeof__(value), type)
";

fn in_c(rust: &str) -> String {
    rust.replace("*mut ", "") + &"*".repeat(rust.matches("*mut ").count())
}

fn facts() -> Vec<String> {
    let sizes = ALIASES.iter().chain(STRUCTS);
    let mut facts = Vec::from_iter(sizes.map(|(name, size)| format!("sizeof({name}) == {size}")));
    facts.extend(
        CONSTANTS
            .iter()
            .map(|(name, value)| format!("{name} == {value}")),
    );
    for ([name, field, kind], offset) in FIELDS {
        let field = field.trim_start_matches("r#");
        facts.push(format!("offsetof({name}, {field}) == {offset}"));
        facts.push(format!("SAME((({name} *)0)->{field}, {})", in_c(kind)));
    }
    for (name, result, parameters) in FUNCTIONS {
        let parameters = Vec::from_iter(parameters.iter().map(|kind| in_c(kind)));
        facts.push(format!("SAME({name}, {result}({}))", parameters.join(", ")));
    }
    facts
}

/// The compiler's complaints, if `header` contradicts any of `facts`.
fn compare(header: &Path, facts: &[String]) -> Result<(), String> {
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-include", "stdint.h", "-include"])
        .arg(header)
        .args(["-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let claims = facts
        .iter()
        .map(|fact| format!("_Static_assert({fact}, {fact:?});\n"));
    let source = PRELUDE.to_owned() + &String::from_iter(claims);
    // If the compiler gives up before reading this, its own message says why.
    let _ = compiler.stdin.take().unwrap().write_all(source.as_bytes());
    let output = compiler.wait_with_output().unwrap();
    let complaints = String::from_utf8_lossy(&output.stderr).into_owned();
    output.status.success().then_some(()).ok_or(complaints)
}

#[test]
fn the_double_declares_the_same() {
    let header = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/gni/double/ugni.h");
    compare(&header, &facts()).unwrap_or_else(|complaints| panic!("{complaints}"));
    let wrong = "SAME(GNI_EpBind, gni_return_t(gni_ep_handle_t, u32, u64))";
    assert!(
        compare(&header, &[wrong.into()])
            .unwrap_err()
            .contains(wrong)
    );
}

#[test]
#[ignore = "needs Cray's gni_pub.h, named by GNI_HEADER: cargo xtask test gni-header"]
fn crays_header_declares_the_same() {
    let header = std::env::var_os("GNI_HEADER").expect("set GNI_HEADER to the path of gni_pub.h");
    compare(header.as_ref(), &facts()).unwrap_or_else(|complaints| panic!("{complaints}"));
    println!("{} facts agree", facts().len());
}
