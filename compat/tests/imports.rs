//! The modules of libucp import one another in no circle.

use polyrail_testkit::in_repository;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// Each module's code by its path, such as `abi::constants`.
fn read(folder: &Path, prefix: &str, modules: &mut BTreeMap<String, String>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = format!("{prefix}{}", path.file_stem().unwrap().display());
        if path.is_dir() {
            read(&path, &format!("{name}::"), modules);
        } else {
            let name = name.trim_end_matches("::mod").to_owned();
            modules.insert(name, fs::read_to_string(path).unwrap());
        }
    }
}

/// The modules that are in a circle, or import from one. Each counts as importing its children.
fn tangled(modules: &BTreeMap<String, String>) -> Vec<&str> {
    let starts = |path: &str, module: &str| {
        let rest = path.strip_prefix(module);
        rest.is_some_and(|rest| !rest.starts_with(|c: char| c.is_alphanumeric() || c == '_'))
    };
    let imports = |name: &str, code: &str| {
        let lines = code.lines().filter(|it| !it.trim().starts_with("//"));
        let paths = lines.flat_map(|line| line.split("crate::").skip(1));
        let named = paths.map(|path| {
            let longest = modules.keys().rfind(|module| starts(path, module));
            longest.unwrap_or_else(|| panic!("{name}: `crate::{path}` names no one module"))
        });
        let children = modules.keys().filter(|module| starts(module, name));
        let all = named.chain(children).map(String::as_str);
        BTreeSet::from_iter(all.filter(|&module| module != name))
    };
    let graph = modules
        .iter()
        .map(|(name, code)| (&**name, imports(name, code)));
    let mut left = BTreeMap::from_iter(graph);
    while let Some((&leaf, _)) =
        (left.iter()).find(|(_, imports)| imports.iter().all(|it| !left.contains_key(it)))
    {
        left.remove(leaf);
    }
    left.into_keys().collect()
}

#[test]
fn imports_run_one_way() {
    let mut modules = BTreeMap::new();
    read(&in_repository("compat/src"), "", &mut modules);
    assert_eq!(tangled(&modules), [""; 0]);

    *modules.get_mut("request").unwrap() += "use crate::worker::Worker;";
    assert!(tangled(&modules).contains(&"request"));
}
