use super::*;

#[test]
fn transports_and_devices_narrow_the_resources() {
    let machine = Machine::with(&["net", "local"]);
    for (transports, devices, expected) in [
        ("fast", "all", "fast/hca0:1 fast/hca0:2 fast/eth0"),
        ("^slow", "hca0:2", "local/memory fast/hca0:2"),
        ("^SLOW", "hca0", "local/memory fast/hca0:1 fast/hca0:2"),
        ("all", "^hca*, memory, docker*", "fast/eth0 slow/eth0"),
        ("self, local", "eth0", "local/memory"),
    ] {
        let modules = machine.load(&[
            ("POLYRAIL_TRANSPORTS", transports),
            ("POLYRAIL_DEVICES", devices),
        ]);
        assert_eq!(resources(&modules), expected);
        assert_eq!(modules.warnings(), [""; 0]);
    }
}

#[test]
fn everything_left_out_has_a_reason() {
    let machine = Machine::with(&["net"]);
    let modules = machine.load(&[("POLYRAIL_TRANSPORTS", "fast"), ("UCX_NET_DEVICES", "hca0")]);
    let skipped = modules.skipped().iter();
    let skipped: Vec<_> = skipped
        .map(|it| format!("{}/{}: {}", it.transport, it.device, it.reason))
        .collect();
    assert_eq!(
        skipped,
        [
            "fast/eth0: left out by devices = \"hca0\", from UCX_NET_DEVICES",
            "fast/eth1: the link is down",
            "slow/: left out by transports = \"fast\", from POLYRAIL_TRANSPORTS",
        ]
    );
    for variable in ["POLYRAIL_TRANSPORTS", "POLYRAIL_DEVICES"] {
        assert_ends(
            &machine.load(&[(variable, "none")]),
            "net",
            State::Disabled,
            variable,
        );
    }
}

#[test]
fn a_user_can_only_narrow_the_policy_on_devices() {
    let machine = Machine::with(&["net"]);
    machine.write("etc/conf.d/site.toml", "policy.devices = \"hca0\"");
    let modules = machine.load(&[("UCX_NET_DEVICES", "eth0,hca0:1")]);
    assert_eq!(resources(&modules), "fast/hca0:1 slow/hca0:1");
    let eth0 = modules
        .skipped()
        .iter()
        .find(|it| it.device == "eth0")
        .unwrap();
    assert!(eth0.reason.ends_with("site.toml:1"), "{eth0:?}");
}

#[test]
fn a_name_that_matches_nothing_is_reported_with_the_nearest() {
    let machine = Machine::with(&["net", "local"]);
    for (key, list, advice) in [
        (
            "modules",
            "nte",
            "\"nte\" matches no module; did you mean \"net\"?",
        ),
        (
            "modules",
            "^ib,cdua",
            "\"cdua\" matches no module; did you mean \"cuda\"?",
        ),
        (
            "transports",
            "^fsat,rc",
            "\"fsat\" matches no transport; did you mean \"fast\"?",
        ),
        (
            "devices",
            "hca1:2",
            "\"hca1:2\" matches no device; did you mean \"hca0:2\"?",
        ),
    ] {
        let variable = format!("POLYRAIL_{}", key.to_uppercase());
        let warning = format!("{variable}: in {key}, {advice}");
        assert_eq!(machine.load(&[(&variable, list)]).warnings(), [warning]);
    }
    // `ib0` may be a device of the transport that was never started.
    let modules = machine.load(&[
        ("POLYRAIL_TRANSPORTS", "fast"),
        ("POLYRAIL_DEVICES", "ib0,eht0"),
    ]);
    assert!(
        matches!(modules.warnings(), [only] if only.contains("eht0")),
        "{:?}",
        modules.warnings()
    );
}

#[test]
fn a_required_module_must_load() {
    let machine = Machine::with(&["net", "troubled"]);
    let require = |names| machine.try_load(&[("POLYRAIL_MODULES_REQUIRED", names)]);
    require("NET").unwrap();
    for (names, problem) in [
        ("net, ib", "unavailable: not installed"),
        ("troubled", "rejected"),
        ("nett", "did you mean \"net\"?"),
    ] {
        let error = require(names).unwrap_err().to_string();
        assert!(
            error.contains(problem) && error.contains("POLYRAIL_MODULES_REQUIRED"),
            "{error}"
        );
    }
}

#[test]
fn a_plugin_receives_its_settings() {
    let machine = Machine::with(&["net"]);
    machine.write(
        "etc/polyrail.toml",
        "[net]\npayload = \"1 MiB\"\ndelay = \"2 ms\"",
    );
    let received = |variables: &[(&str, &str)]| {
        let device = machine.load(variables).resources()[0].device.clone();
        (device.max_payload, device.costs.latency_ns)
    };
    assert_eq!(received(&[]), (1 << 20, 2_000_000));
    assert_eq!(
        received(&[("POLYRAIL_NET_PAYLOAD", "auto")]),
        (64 << 10, 2_000_000)
    );
    let error = machine
        .try_load(&[("POLYRAIL_NET_DELAY", "soon")])
        .unwrap_err();
    assert!(
        error
            .to_string()
            .starts_with("POLYRAIL_NET_DELAY: net.delay cannot be"),
        "{error}"
    );
}

#[test]
fn only_an_opened_module_has_misspelt_keys() {
    let machine = Machine::with(&["net"]);
    for (modules, count) in [("all", 1), ("^net", 0)] {
        let mut config =
            machine.config(&[("POLYRAIL_NET_DELAYS", "1"), ("POLYRAIL_MODULES", modules)]);
        Modules::load(&mut config, &[]).unwrap();
        assert_eq!(config.warnings().len(), count);
    }
}

#[test]
fn device_memory_counts_as_a_transport_of_its_modules_name() {
    let machine = Machine::with(&["gpu"]);
    for (variable, value, state, reason) in [
        (
            "POLYRAIL_TRANSPORTS",
            "self,gpu",
            State::Loaded,
            "memory of gpu0",
        ),
        ("POLYRAIL_TRANSPORTS", "self", State::Disabled, "transports"),
        (
            "POLYRAIL_GPU_MODULES",
            "none",
            State::Disabled,
            "gpu.modules",
        ),
        (
            "POLYRAIL_GPU_COUNT",
            "0",
            State::Unavailable,
            "no accelerator",
        ),
    ] {
        let modules = machine.load(&[(variable, value)]);
        assert_ends(&modules, "gpu", state, reason);
        assert_eq!(
            modules.device_memory().len(),
            usize::from(state == State::Loaded)
        );
        assert_eq!(modules.warnings(), [""; 0]);
    }
}
