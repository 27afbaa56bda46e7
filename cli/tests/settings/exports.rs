//! An entry function that leaks from a binary with built-ins would capture the references of the
//! plugin that owns it.

use super::*;

fn exports(file: &Path) -> Vec<String> {
    let output = Command::new("nm")
        .args(["--dynamic", "--defined-only"])
        .arg(file)
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let listing = String::from_utf8(output.stdout).unwrap();
    listing
        .lines()
        .filter_map(|line| Some(line.rsplit_once(' ')?.1.to_owned()))
        .collect()
}

#[track_caller]
fn assert_no_entry(file: &Path) {
    let mut leaked = exports(file);
    leaked.retain(|name| name.starts_with("polyrail_plugin_"));
    assert_eq!(leaked, [""; 0], "in {}", file.display());
}

#[test]
fn the_command_exports_no_entry() {
    assert_no_entry(Path::new(PROGRAM));
}

#[test]
#[ignore = "needs libucp built: cargo xtask test plugin-files"]
fn libucp_exports_no_entry() {
    assert_no_entry(&build_folder().join("libucp.so"));
}

#[test]
#[ignore = "needs every plugin built: cargo xtask test plugin-files"]
fn a_plugin_exports_its_entry_and_nothing_else() {
    for (name, file) in plugins() {
        assert_eq!(exports(&file), [format!("polyrail_plugin_{name}_v1")]);
    }
}
