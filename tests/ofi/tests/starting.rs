//! When the module starts, what it offers, and what it says when it cannot.

use crate::Fabric;
use crate::actor::Actor;
use polyrail_testkit::Limited;

/// With no provider named, on a machine whose sysfs shows the hardware of `profile`.
fn with_hardware(profile: &str) -> Fabric {
    let fabric = Fabric::doubled(profile).without("POLYRAIL_OFI_PROVIDER");
    let verbs = |driver| {
        format!("mkdir -p infiniband/dev0/device; ln -s ../{driver} infiniband/dev0/device/driver")
    };
    let hardware = match profile {
        "efa" => verbs("efa"),
        "opx" => verbs("hfi1"),
        "cxi" => "mkdir -p cxi/cxi0".to_owned(),
        other => verbs(other),
    };
    (fabric.host()).sh(&format!(
        "mount -t tmpfs tmpfs /sys/class; cd /sys/class; {hardware}"
    ));
    fabric
}

/// What `polyrail modules` says of ofi, which `polyrail doctor` must say too.
#[track_caller]
fn assert_says(fabric: &Fabric, words: &[&str]) {
    for command in ["modules", "doctor"] {
        let report = fabric.polyrail(command).ends_within(300).text;
        let report = Vec::from_iter(report.split_whitespace()).join(" ");
        assert!(words.iter().all(|word| report.contains(word)), "{report}");
    }
}

#[test]
#[ignore = "needs root and libfabric's headers: cargo xtask test ofi"]
fn a_machine_with_other_hardware_never_opens_libfabric() {
    let fabric = with_hardware("mlx5_core").without("POLYRAIL_TRANSPORTS");
    let maps = Actor::on(&fabric).proc_file("maps");
    assert!(maps.contains("libpolyrail_ofi") && !maps.contains("libfabric"));
    let report = fabric.polyrail("modules").succeeds_within(120);
    assert!(
        report.contains("no EFA, Slingshot or Omni-Path device"),
        "{report}"
    );
}

#[test]
#[ignore = "needs root and libfabric's headers: cargo xtask test ofi"]
fn hardware_is_found_with_its_bus_ids_and_speeds_and_gives_rails() {
    for (profile, first, second) in [
        ("efa", "rdmap0s0", "rdmap1s0"),
        ("cxi", "cxi0", "cxi1"),
        ("opx", "hfi1_0", "hfi1_1"),
    ] {
        let fabric =
            with_hardware(profile).with("POLYRAIL_TEST_OFI_DEVICES", "0000:4f:00.0,0001:c5:1f.7");
        let info = fabric.polyrail("info").succeeds_within(120);
        let has = |device, bus_id| {
            info.lines()
                .any(|it| it.contains(device) && it.contains(bus_id))
        };
        assert!(
            has(first, "0000:4f:00.0") && has(second, "0001:c5:1f.7"),
            "{info}"
        );
        let lanes = fabric.polyrail("lanes --remote").succeeds_within(120);
        for device in [first, second] {
            let is_rail =
                |line: &str| line.starts_with(&format!("ofi/{device} ")) && line.contains("bulk");
            assert!(lanes.lines().any(is_rail), "{lanes}");
        }
        let [near, far] = [(); 2].map(|()| Actor::on(&fabric));
        near.meets("peer", &far);
    }
}

#[test]
#[ignore = "needs root and libfabric's headers: cargo xtask test ofi"]
fn what_is_missing_is_named_with_its_fix() {
    let cxi = with_hardware("cxi");
    assert_says(
        &cxi.without("SLINGSHOT_VNIS"),
        &["a Slingshot device", "needs a VNI", "SLINGSHOT_VNIS"],
    );
    assert_says(
        &cxi.with("POLYRAIL_TEST_OFI", "efa"),
        &["offers no cxi device", "install a libfabric that has it"],
    );
    assert_says(
        &cxi.with("POLYRAIL_TEST_OFI_MINOR", "16"),
        &["version 1.16", "install 1.17 or later"],
    );
    assert_says(
        &cxi.with("POLYRAIL_OFI_PROVIDER", " Tcpp "),
        &["ofi.provider is \"tcpp\"", "fi_info -l"],
    );
    assert_says(
        &cxi.with("POLYRAIL_OFI_SOCKET_DEVICE", "eth7"),
        &["ofi.socket_device is \"eth7\"", "these are: lo"],
    );
    assert_says(
        &with_hardware("opx").without("FI_OPX_UUID"),
        &["job key", "FI_OPX_UUID"],
    );
    std::fs::write(cxi.folder.join("lib/libfabric.so.1"), "").unwrap();
    assert_says(&cxi, &["libfabric.so.1", "install libfabric"]);
}

#[test]
#[ignore = "needs root and libfabric's headers: cargo xtask test ofi"]
fn a_peer_of_another_job_is_refused_with_the_cause() {
    let fabric = Fabric::doubled("cxi");
    let [near, far] = ["12", "14"].map(|vni| Actor::on(&fabric.with("SLINGSHOT_VNIS", vni)));
    let mut answer = near.ask(&format!("connect peer {}", far.ask("address")));
    if answer == "ok" {
        answer = near.ask("send peer 1 1 8");
    }
    assert!(
        answer.contains("another value of SLINGSHOT_VNIS"),
        "{answer}"
    );
}

#[test]
#[ignore = "needs root and libfabric's headers: cargo xtask test ofi"]
fn puts_and_gets_are_offered_only_where_they_are_safe_and_wanted() {
    let efa = Fabric::doubled("efa");
    for (fabric, puts, gets) in [
        (efa.clone(), true, true),
        (efa.with("POLYRAIL_TEST_OFI_OLD_EFA", "1"), false, true),
        (efa.with("POLYRAIL_OFI_ONE_SIDED", "off"), false, false),
    ] {
        for (case, is_offered) in [("put.many", puts), ("get.many", gets)] {
            let report = fabric
                .polyrail(&format!("check ofi --case {case}"))
                .ends_within(300)
                .text;
            let outcome = if is_offered { "ok" } else { "n/a" };
            assert!(
                report
                    .lines()
                    .any(|it| it.starts_with(outcome) && it.contains(case)),
                "{report}"
            );
        }
        if !gets {
            crate::traffic::every_operation(&fabric);
        }
    }
}
