//! The table of functions in `docs/ucx.md`: what the library exports, with the comment on each.

use super::*;
use polyrail_testkit::{built, in_repository};
use std::collections::BTreeMap;
use std::fs;

const START: &str = "<!-- generated from compat/src -->\n";

/// The comment above each entry point that has one.
fn notes() -> BTreeMap<String, String> {
    let mut notes = BTreeMap::new();
    for file in fs::read_dir(in_repository("compat/src")).unwrap() {
        let code = fs::read_to_string(file.unwrap().path()).unwrap_or_default();
        for item in code.split("\n\n") {
            if let Some((comment, rest)) = item.split_once("#[unsafe(no_mangle)]\nextern \"C\" fn ")
            {
                let lines =
                    Vec::from_iter(comment.lines().filter_map(|line| line.strip_prefix("/// ")));
                notes.insert(rest.split('(').next().unwrap().to_owned(), lines.join(" "));
            }
        }
    }
    notes
}

#[test]
#[ignore = "needs libucp built: cargo xtask test ucp"]
fn the_table_of_functions_is_current() {
    let mut nm = Command::new("nm");
    nm.env("LC_ALL", "C")
        .args(["--dynamic", "--defined-only", "--format=just-symbols"]);
    let (exports, notes) = (nm.arg(built("libucp.so")).succeeds_within(60), notes());
    let (mut table, mut plain) = (
        "\n| Function | Difference from UCX |\n|---|---|\n".to_owned(),
        Vec::new(),
    );
    let (functions, others): (Vec<_>, Vec<_>) =
        exports.lines().partition(|it| it.starts_with("ucp_"));
    assert_eq!(others, ["ucs_log_dispatch", "ucs_status_string"]);
    for name in functions {
        match notes.get(name).filter(|note| !note.is_empty()) {
            Some(note) => table += &format!("| `{name}` | {note} |\n"),
            None => plain.push(format!("`{name}`")),
        }
    }
    let lines = Vec::from_iter(plain.chunks(4).map(|names| names.join(", ")));
    table += &format!(
        "\nThese behave as UCX documents them:\n{}.\n",
        lines.join(",\n")
    );

    let file = in_repository("docs/ucx.md");
    let page = fs::read_to_string(&file).unwrap();
    let (before, found) = page.split_once(START).unwrap();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(file, [before, START, &table].concat()).unwrap();
    }
    assert!(
        found == table,
        "docs/ucx.md is stale; run `UPDATE_DOCS=1 cargo xtask test ucp`"
    );
}
