use super::*;
use State::{Disabled, Loaded, Rejected, Unavailable};

/// Loads a machine on which `name` is bad, and sees the good module through.
#[track_caller]
fn assert_alone_ends(machine: &Machine, name: &str, state: State, reason: &str) {
    let modules = machine.load(&[]);
    assert_ends(&modules, name, state, reason);
    assert_eq!(
        report(&modules, name).path,
        Some(machine.path(&plugin_file(name)))
    );
    let warns = state == Rejected || report(&modules, name).reason.contains("it needs");
    assert_eq!(modules.warnings().len(), usize::from(warns));
    assert_eq!(resources(&modules), "local/memory");
}

#[test]
fn a_file_cut_anywhere_is_truncated() {
    let machine = Machine::with(&["local"]);
    let whole = fs::read(machine.compile("whole.so", "polyrail_plugin_bad_v1", &[])).unwrap();
    for length in (4..whole.len())
        .step_by(397)
        .chain([63, 64, whole.len() - 1])
    {
        machine.write(&plugin_file("bad"), &whole[..length]);
        assert_alone_ends(&machine, "bad", Rejected, "truncated");
    }

    // With no section headers at the end to be missed, the segments must tell.
    let mut bare = whole[..4097].to_vec();
    bare[0x28..0x30].fill(0);
    bare[0x3c..0x40].fill(0);
    machine.write(&plugin_file("bad"), bare);
    assert_alone_ends(&machine, "bad", Rejected, "truncated");
}

#[test]
fn files_that_are_no_library_for_this_machine() {
    let machine = Machine::with(&["local"]);
    let whole = fs::read(machine.compile("whole.so", "polyrail_plugin_bad_v1", &[])).unwrap();
    let patched = |offset: usize, bytes: &[u8]| {
        [&whole[..offset], bytes, &whole[offset + bytes.len()..]].concat()
    };
    let object = fs::read(machine.compile("whole.o", "entry", &["-c"])).unwrap();
    for (bytes, reason) in [
        (Vec::new(), "empty"),
        (
            b"version https://git-lfs.example/spec/v1\n".to_vec(),
            "not an ELF",
        ),
        (
            patched(18, &object::elf::EM_386.to_ne_bytes()),
            "another architecture: x86, not",
        ),
        (patched(4, &[object::elf::ELFCLASS32]), "word size"),
        (object, "not a shared library"),
    ] {
        machine.write(&plugin_file("bad"), bytes);
        assert_alone_ends(&machine, "bad", Rejected, reason);
    }
}

#[test]
fn things_that_are_no_file() {
    let machine = Machine::with(&["local"]);
    let path = machine.path(&plugin_file("bad"));
    std::os::unix::fs::symlink("gone", &path).unwrap();
    assert_alone_ends(&machine, "bad", Rejected, "cannot be read");
    fs::remove_file(&path).unwrap();
    assert!(
        Command::new("mkfifo")
            .arg(&path)
            .status()
            .unwrap()
            .success()
    );
    assert_alone_ends(&machine, "bad", Rejected, "not a regular file");
}

#[test]
fn a_missing_dependency_is_named() {
    let machine = Machine::with(&["local"]);
    let vendor = machine.compile(
        "libvendor.so.7",
        "vendor_call",
        &["-Wl,-soname,libvendor.so.7"],
    );
    let needed = "-DNEEDED=vendor_call";
    machine.compile(
        &plugin_file("bad"),
        "polyrail_plugin_bad_v1",
        &[needed, vendor.to_str().unwrap()],
    );
    assert_alone_ends(
        &machine,
        "bad",
        Unavailable,
        "missing library libvendor.so.7",
    );

    // Bound at once, or the process would end at the first call.
    machine.compile(&plugin_file("bad"), "polyrail_plugin_bad_v1", &[needed]);
    assert_alone_ends(&machine, "bad", Unavailable, "vendor_call");
}

#[test]
fn a_library_without_the_right_entry() {
    for (entry, reason) in [
        (
            "unrelated",
            "lacks the entry function polyrail_plugin_bad_v1",
        ),
        (
            "polyrail_plugin_other_v1",
            "but has polyrail_plugin_other_v1",
        ),
        (
            "polyrail_plugin_bad_v2",
            "ABI version 2, and this host has version 1",
        ),
        (
            "polyrail_plugin_bad_v1",
            "ModuleTable differs from this host's (16 bytes",
        ),
    ] {
        let machine = Machine::with(&["local"]);
        machine.compile(&plugin_file("bad"), entry, &[]);
        assert_alone_ends(&machine, "bad", Rejected, reason);
    }
}

#[test]
fn plugins_that_load_and_then_fail() {
    for (name, state, reason) in [
        ("changed", Rejected, "ModuleTable differs"),
        ("troubled", Rejected, "the firmware is haunted"),
        ("unbuilt", Rejected, "no module table"),
        ("impostor", Rejected, "calls it \"net\""),
        ("baddefault", Rejected, "baddefault.depth"),
        ("rival", Unavailable, "the module local already offers"),
    ] {
        assert_alone_ends(&Machine::with(&["local", name]), name, state, reason);
    }
}

#[test]
fn a_missing_driver_or_device_is_unavailable() {
    let machine = Machine::with(&["local", "troubled"]);
    for (trouble, reason) in [
        ("driver", "no driver is installed"),
        ("devices", "no device"),
    ] {
        let modules = machine.load(&[("POLYRAIL_TROUBLED_TROUBLE", trouble)]);
        assert_ends(&modules, "troubled", Unavailable, reason);
        assert_ends(&modules, "local", Loaded, "local on memory");
        assert_eq!(modules.skipped()[0].transport, "troubled");
    }
}

#[test]
fn an_excluded_or_unsafe_plugin_runs_no_code() {
    let machine = Machine::with(&[]);
    let marker = machine.path("marker");
    let flag = format!("-DMARKER={marker:?}");
    let plugin = machine.compile(&plugin_file("loud"), "polyrail_plugin_loud_v1", &[&flag]);
    let assert_silent = |variables: &[(&str, &str)], state, reason: &str| {
        assert_ends(&machine.load(variables), "loud", state, reason);
        assert!(!marker.exists(), "its constructor ran despite {reason}");
    };
    assert_silent(
        &[("POLYRAIL_MODULES", "^LOUD")],
        Disabled,
        "from POLYRAIL_MODULES",
    );
    assert_silent(&[("UCX_MODULES", "ib")], Disabled, "from UCX_MODULES");
    for policy in ["modules = \"shm\"", "plugin_dirs = []"] {
        let site = machine.write("etc/polyrail.toml", format!("[policy]\n{policy}"));
        assert_silent(
            &[("POLYRAIL_MODULES", "loud")],
            Disabled,
            &format!("{}:2", site.display()),
        );
        fs::remove_file(site).unwrap();
    }
    set_mode(&plugin, 0o757);
    assert_silent(&[], Rejected, "writable by anyone");

    set_mode(&plugin, 0o755);
    machine.load(&[]);
    assert!(marker.exists(), "the fixture proves nothing");
}
