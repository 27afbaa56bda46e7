//! Each module of the host imports only from those after it in the table of `docs/architecture.md`.

use polyrail_testkit::in_repository;
use std::fs;
use std::path::Path;

/// Every part may hold a `Context`, which in turn owns what a process has of several of them.
const SHARED: &str = "context";

fn code_in(path: &Path) -> String {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        return String::from_iter(entries.map(|entry| code_in(&entry.unwrap().path())));
    }
    let text = fs::read_to_string(path).unwrap();
    String::from_iter(text.lines().filter(|line| !line.trim().starts_with("//")))
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    let parts = text.split(|c: char| !c.is_alphanumeric() && c != '_');
    parts.filter(|word| !word.is_empty())
}

/// The first name of each path that starts with `crate::`.
fn imported(code: &str) -> impl Iterator<Item = &str> {
    code.split("crate::").skip(1).flat_map(|path| {
        let paths = match path.strip_prefix('{') {
            Some(list) => Vec::from_iter(list.split(';').next().unwrap().split(',')),
            None => vec![path],
        };
        paths.into_iter().filter_map(|path| words(path).next())
    })
}

#[test]
fn imports_run_down_the_table() {
    let page = fs::read_to_string(in_repository("docs/architecture.md")).unwrap();
    let table = page
        .lines()
        .skip_while(|line| !line.starts_with("| Module of `host/src`"));
    let rows = table.skip(2).map_while(|line| line.split('|').nth(1));
    let order = Vec::from_iter(rows.flat_map(words));
    let root = code_in(&in_repository("host/src/lib.rs"));
    // The module that a name is, or that the root exports it from. Other crates' names have none.
    let place = |name: &str| {
        let mut exports = root.split(';').filter_map(|it| it.split_once("pub use "));
        let export = exports.find(|it| words(it.1).skip(1).any(|word| word == name));
        let place = |module| order.iter().position(|&it| it == module);
        place(name).or_else(|| place(words(export?.1).next()?))
    };
    let (mut upward, mut count) = (Vec::new(), 0);
    for entry in fs::read_dir(in_repository("host/src")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap();
        if module == "lib" {
            continue;
        }
        let own = place(module).unwrap_or_else(|| panic!("the table lacks `{module}`"));
        for (name, at) in imported(&code_in(&path)).filter_map(|it| Some((it, place(it)?))) {
            count += 1;
            if at < own && order[at] != SHARED {
                upward.push(format!("{module} uses {name}"));
            }
        }
    }
    assert!(count > 500, "only {count} imports were found");
    assert_eq!(upward, [""; 0]);
}
