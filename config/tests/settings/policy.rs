use std::os::unix::fs::symlink;

use super::*;

#[test]
fn every_site_file_adds_a_ceiling_and_nobody_else_does() {
    let machine = Machine::with_site_file("[policy]\nmodules = \"shm, tcp\"");
    let second = machine.write("etc/conf.d/b.toml", "[POLICY]\nModules = \"all\"");
    machine.write(
        "home/.config/polyrail/polyrail.toml",
        "[policy]\nmodules = \"ib\"",
    );
    let mut config = machine.load(&[("POLYRAIL_POLICY_MODULES", "ib")]).unwrap();
    assert_says(
        config.set("policy.modules", "all").unwrap_err(),
        &["site's files"],
    );

    let ceilings = config.policy().modules().iter();
    let ceilings: Vec<_> = ceilings.map(|(list, at)| format!("{list} {at}")).collect();
    let first = machine.path("etc/polyrail.toml");
    assert_eq!(
        ceilings,
        [format!("shm,tcp {first}:2"), format!("all {second}:2")]
    );
    assert_eq!(config.warnings().len(), 2);
}

#[test]
fn a_policy_that_cannot_be_understood_is_an_error() {
    for (text, cause) in [
        ("[policy]\nmodule = \"shm\"", "did you mean policy.modules?"),
        ("[polcy]\ndevices = \"lo\"", "did you mean policy.devices?"),
        ("[policy]\nmodules = \"shm,^ib\"", "leading ^"),
        ("[policy]\nmodules = \"^ib;gni\"", "commas"),
        ("[policy]\nencryption = true", "required"),
        ("[policy]\nmodules = shm", "not valid TOML"),
    ] {
        let error = Machine::with_site_file(text).load(&[]).unwrap_err();
        assert_says(error, &["polyrail.toml:2", cause]);
    }
}

#[test]
fn a_site_file_that_cannot_be_read_is_an_error() {
    for name in ["etc/polyrail.toml", "etc/conf.d", "etc/conf.d/a.toml"] {
        let machine = Machine::new();
        let path = machine.write(name, "");
        fs::remove_file(&path).unwrap();
        symlink(machine.path("unmounted"), &path).unwrap();
        assert_says(machine.load(&[]).unwrap_err(), &["cannot read", name]);
    }
}

#[test]
fn plugin_directories_are_judged_by_where_a_file_really_is() {
    let machine = Machine::with_site_file("policy.plugin_dirs = [\"../opt\"]");
    let inside = machine.write("opt/vendor/a.so", "");
    let outside = machine.write("opt-other/b.so", "");
    symlink(&outside, machine.path("opt/link.so")).unwrap();
    let config = machine.load(&[]).unwrap();
    let forbidden = |path: &str| config.policy().forbids_location(path.as_ref()).is_some();
    assert!(!forbidden(&inside));
    assert!(forbidden(&outside));
    assert!(forbidden(&machine.path("opt/link.so")));
    assert!(forbidden(&machine.path("opt/../opt-other/b.so")));
}

#[test]
fn nobody_lifts_a_sites_demand_for_encryption() {
    let machine = Machine::with_site_file("[policy]\nencryption = \"Required\"");
    machine.write("etc/conf.d/b.toml", "policy.encryption = \"optional\"");
    let mut config = machine
        .load(&[("POLYRAIL_ENCRYPTION", "optional")])
        .unwrap();
    config.set("encryption", "optional").unwrap();
    let demand = config.encryption_required().unwrap();
    assert_says(demand, &["policy.encryption", "polyrail.toml:2"]);
    assert_eq!(Config::defaults().encryption_required(), None);
}
