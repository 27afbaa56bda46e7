use polyrail_plugin_api::{Module, entry};

use super::*;

/// Every attempt at `local`, with a built-in one as the last resort.
fn attempts(machine: &Machine, variables: &[(&str, &str)]) -> Vec<(State, Option<PathBuf>)> {
    fn built_in() -> Module {
        Module::new("local", "0")
    }
    let modules = Modules::load(
        &mut machine.config(variables),
        &[("local", entry!(built_in))],
    )
    .unwrap();
    let local = modules
        .reports()
        .iter()
        .filter(|report| report.name == "local");
    local
        .map(|report| (report.state, report.path.clone()))
        .collect()
}

#[test]
fn the_first_usable_plugin_of_a_name_wins() {
    let machine = Machine::with(&[]);
    let broken = machine.write("a/libpolyrail_local.so", "");
    let good = machine.link_fixture("b/libpolyrail_local.so");
    machine.link_fixture("c/libpolyrail_local.so");
    let search = |dirs: &[&str]| {
        let path = env::join_paths(dirs.iter().map(|dir| machine.path(dir))).unwrap();
        attempts(
            &machine,
            &[("POLYRAIL_PLUGIN_PATH", path.to_str().unwrap())],
        )
    };
    let rejected = (State::Rejected, Some(broken));
    assert_eq!(
        search(&["a", "b", "c"]),
        [rejected.clone(), (State::Loaded, Some(good))]
    );
    assert_eq!(search(&["a", "a/."]), [rejected, (State::Loaded, None)]);
}

#[test]
fn the_policy_covers_built_ins() {
    let machine = Machine::with(&[]);
    machine.write("etc/polyrail.toml", "policy.modules = \"shm\"");
    assert_eq!(
        attempts(&machine, &[("POLYRAIL_MODULES", "local")]),
        [(State::Disabled, None)]
    );
}

#[test]
fn what_is_not_there_is_said_to_be_missing() {
    let machine = Machine::with(&[]);
    let modules = machine.load(&[(
        "POLYRAIL_PLUGIN_PATH",
        machine.path("gone").to_str().unwrap(),
    )]);
    assert_ends(
        &modules,
        "ib",
        State::Unavailable,
        "not installed: no libpolyrail_ib.so in ",
    );
    assert!(matches!(modules.warnings(), [only] if only.contains("cannot search")));
}

#[test]
fn a_library_finds_the_plugins_of_its_own_prefix() {
    for place in ["lib/polyrail/ucx/libucp.so.0", "lib/libapplication.so"] {
        let machine = Machine::with(&[]);
        machine.link_fixture("lib/polyrail/libpolyrail_net.so");
        // A copy, since the dynamic loader knows a file by its inode.
        let library = machine.write(place, fs::read(rust_fixture()).unwrap());
        let link = machine.path("elsewhere/link.so");
        std::os::unix::fs::symlink(library, &link).unwrap();
        // SAFETY: the fixture defines the function with this type, and stays loaded.
        let loaded = unsafe {
            let library = Box::leak(Box::new(libloading::Library::new(link).unwrap()));
            library
                .get::<extern "C" fn() -> usize>(b"count_loaded_modules")
                .unwrap()()
        };
        assert_eq!(loaded, 1, "{place}");
    }
}
